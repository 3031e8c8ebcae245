"""Finds the object that an expression names, without running any of the user's code.

A call is followed through its source. The result is then a guess, which the caller must check.
This finds the one object that a live frame means. `_static.returns` answers another question: every
value that a function could return, with no frame to look at.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import inspect
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from deadlockguard._cpython import lock_source, source, stacks, time_limits
from deadlockguard._cpython.frames import locals_of

UNKNOWN: Any = object()

_KEYS = (str, int, bytes, type(None))
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mod: operator.mod}
_DEEPEST = 6
_MANAGER_MAKERS = (
    contextlib.contextmanager(print).__code__,  # type: ignore[arg-type]
    contextlib.asynccontextmanager(print).__code__,  # type: ignore[arg-type]
)


@dataclass(frozen=True, eq=False)
class Scope:
    """The names of a frame, or with a `depth`, of a call that we only imagine."""

    code: CodeType
    locals: Mapping[str, Any]
    globals: dict[str, Any]
    depth: int = 0

    @staticmethod
    def of(frame: FrameType) -> Scope:
        return Scope(frame.f_code, locals_of(frame), frame.f_globals)


@dataclass(frozen=True, eq=False)
class _Instance:
    """An object that was made in a `with` statement, and so has no name by which to reach it."""

    kind: type
    init: Scope


def evaluate(node: ast.expr, scope: Scope) -> Any:
    """Return the object, or UNKNOWN.

    A call of a `@contextmanager` gives the scope of its generator, and a call that makes a time
    limit gives a `TimeLimit`.
    """
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return _variable(name, scope)
        case ast.Attribute(parent, name):
            return attribute(evaluate(parent, scope), _mangled(name, scope), scope.depth)
        case ast.Subscript(parent, key):
            return _item(evaluate(parent, scope), evaluate(key, scope))
        case ast.Call():
            return _call(node, scope)
        case ast.UnaryOp(ast.USub(), right):
            return evaluate(ast.BinOp(ast.Constant(0), ast.Sub(), right), scope)
        case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
            numbers = evaluate(left, scope), evaluate(right, scope)
            if all(type(number) is int for number in numbers):
                with contextlib.suppress(ZeroDivisionError):
                    return _ARITHMETIC[type(sign)](*numbers)
    return UNKNOWN


def _variable(name: str, scope: Scope) -> Any:
    code = scope.code
    if name not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        return scope.globals.get(name, len if name == "len" else UNKNOWN)
    if scope.depth and (values := lock_source.assigned(code, name)):
        return _only_one(values, scope)
    return scope.locals.get(name, UNKNOWN)


def _only_one(values: Iterable[ast.expr], scope: Scope) -> Any:
    """Return the object on which all of these agree, as far as they can be read."""
    if scope.depth >= _DEEPEST:
        return UNKNOWN
    deeper = replace(scope, depth=scope.depth + 1)
    found = [one for value in values if (one := evaluate(value, deeper)) is not UNKNOWN]
    return found[0] if found and all(one is found[0] for one in found) else UNKNOWN


def _mangled(name: str, scope: Scope) -> str:
    if not name.startswith("__") or name.endswith("__"):
        return name
    function = source.definition(scope.code)
    return f"_{function.class_name.lstrip('_')}{name}" if function and function.class_name else name


def attribute(parent: Any, name: str, depth: int = 0) -> Any:
    if parent is UNKNOWN:
        return UNKNOWN
    kind = parent.kind if type(parent) is _Instance else type(parent)
    if type(parent) is _Instance:
        if values := lock_source.assigned(parent.init.code, f"self.{name}"):
            return _only_one(values, parent.init)
        # A dataclass's `__init__` has no source.
        found = parent.init.locals.get(name, inspect.getattr_static(kind, name, UNKNOWN))
    else:
        found = inspect.getattr_static(parent, name, UNKNOWN)
    if found is UNKNOWN and name != "__pydantic_private__":  # A tool keeps its lock there.
        return _item(attribute(parent, "__pydantic_private__"), name)
    if type(found) is MemberDescriptorType:
        try:
            return found.__get__(parent)
        except (AttributeError, TypeError):
            return UNKNOWN
    if type(found) is property:
        return _result(imagine(found.fget, [parent], {}, depth))
    if type(found) is FunctionType and inspect.getattr_static(kind, name, None) is found:
        return MethodType(found, parent)
    if type(found) is classmethod:
        return MethodType(found.__func__, parent if issubclass(kind, type) else kind)
    return found.__func__ if type(found) is staticmethod else found


def _item(parent: Any, key: Any) -> Any:
    kind = type(parent)
    if issubclass(kind, dict):
        if type(key) in _KEYS:
            return dict.get(parent, key, UNKNOWN)
        return next((value for own, value in dict.copy(parent).items() if own is key), UNKNOWN)
    if kind in (list, tuple, str) and type(key) is int and -len(parent) <= key < len(parent):
        return parent[key]
    return UNKNOWN


def _call(node: ast.Call, scope: Scope) -> Any:
    if any(isinstance(argument, ast.Starred) for argument in node.args):
        return UNKNOWN
    args = [evaluate(argument, scope) for argument in node.args]
    kwargs = {given.arg: evaluate(given.value, scope) for given in node.keywords if given.arg}
    function = evaluate(node.func, scope)
    if type(function) is partial:
        args, kwargs = [*function.args, *args], function.keywords | kwargs
        function = function.func
    if limit := time_limits.made_by(function, args, kwargs):
        return limit
    if function is dict.get or function is dict.setdefault:
        owner = evaluate(node.func.value, scope) if isinstance(node.func, ast.Attribute) else None
        return _item(owner, args[0]) if args else UNKNOWN
    if function is len:
        return len(args[0]) if args and type(args[0]) in (list, tuple, dict) else UNKNOWN
    if issubclass(type(function), type):
        init = inspect.getattr_static(function, "__init__")
        made = imagine(init, [UNKNOWN, *args], kwargs, scope.depth)
        return UNKNOWN if made is None else _Instance(function, made)
    if type(function) is MethodType:
        args.insert(0, function.__self__)
        function = function.__func__
    if type(function) is FunctionType and function.__code__ in _MANAGER_MAKERS:
        return imagine(vars(function).get("__wrapped__"), args, kwargs, scope.depth) or UNKNOWN
    return _result(imagine(function, args, kwargs, scope.depth))


def imagine(function: Any, args: Sequence[Any], kwargs: dict[str, Any], depth: int) -> Scope | None:
    """Return the scope that a call of a plain function or method would start with."""
    if type(function) is MethodType:
        return imagine(function.__func__, [function.__self__, *args], kwargs, depth)
    if type(function) is not FunctionType or depth >= _DEEPEST:
        return None
    code = function.__code__
    if not stacks.is_theirs(code):
        return None
    places = code.co_varnames[: code.co_argcount]
    given = dict(zip(reversed(places), reversed(function.__defaults__ or ()), strict=False))
    given |= (function.__kwdefaults__ or {}) | dict(zip(places, args, strict=False)) | kwargs
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            given[name] = cell.cell_contents
    return Scope(code, given, function.__globals__, depth + 1)


def _result(call: Scope | None) -> Any:
    return UNKNOWN if call is None else _only_one(lock_source.returned(call.code), call)


def label(node: ast.expr, lock: object, frames: list[FrameType]) -> str:
    """Return the name by which the user knows a lock that the last of `frames` calls `node`."""
    written = _without_literals(node)
    for frame in reversed(frames):
        # A parameter is a different lock in each call, so a name from further out says more.
        own = locals_of(frame)
        shared = {name: own.get(name) for name in frame.f_code.co_freevars}
        known = [name for name, value in (frame.f_globals | shared).items() if value is lock]
        if known:
            return written if written in known else known[0]
    if isinstance(node, ast.Subscript):
        # The key is the user's data, so only its place in the container is told.
        parent = evaluate(node.value, Scope.of(frames[-1]))
        items = list(dict.values(parent)) if issubclass(type(parent), dict) else parent
        if type(items) in (list, tuple):
            place = next((i for i, item in enumerate(items) if item is lock), "?")
            return f"{_without_literals(node.value)}[#{place}]"
    return written


@lru_cache(maxsize=256)
def _without_literals(node: ast.expr) -> str:
    """A literal may be a password or an address, and a label goes into incidents."""

    class Blanker(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            is_literal = isinstance(node, ast.Constant) or type(node).__name__.endswith("Str")
            return ast.Constant(...) if is_literal else self.generic_visit(node)

    return ast.unparse(Blanker().visit(copy.deepcopy(node)))
