"""Works out what a function may return, without running any of it.

The result is never too small: whatever cannot be followed is `Vague.ANYTHING`.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from types import FunctionType, MethodType, ModuleType

from deadlockguard._static.code import MISSING, look_up, unwrapped
from deadlockguard._static.return_syntax import ReturnSyntax, return_syntax

# These bound the calls followed, and the expressions looked at, for one function.
_MOST_CALLS_DEEP = 5
_MOST_STEPS = 5000
_COPYING = {"copy", "model_copy", "model_dump"}


class Vague(Enum):
    ANYTHING = auto()
    DATA = auto()
    """It is a dict, or the function's own input."""


@dataclass(slots=True)
class Known:
    value: object
    certain: bool = True
    """Some input leads to it, as far as can be seen."""


@dataclass(slots=True)
class Items:
    """A list or tuple, with what each of its items may be."""

    items: list[list[Value]]
    fixed: bool = True
    """Each item is there exactly once. That is not so in a comprehension."""


@dataclass(slots=True)
class Built:
    """A new instance of a class."""

    cls: type
    args: list[list[Value]]
    keywords: dict[str, list[Value]]


@dataclass(frozen=True)
class Instance:
    """Stands for `self`, where only the class is at hand."""

    cls: type


Value = Vague | Known | Items | Built
_ANYTHING: list[Value] = [Vague.ANYTHING]


def returned_by(
    function: object, args: Sequence[Value], watch: tuple[type, ...] = ()
) -> list[Value]:
    """Return what `function(*args)` may give. Instances of the `watch` classes are `Built`."""
    return _ReturnReader(watch).call(function, [[arg] for arg in args], {})


@dataclass(slots=True)
class _ImaginedCall:
    function: FunctionType
    syntax: ReturnSyntax
    arguments: dict[str, list[Value]]
    resolving: set[str]


class _ReturnReader:
    def __init__(self, watch: tuple[type, ...]) -> None:
        self._watch = watch
        self._depth = 0
        self._steps = 0

    def call(
        self, callee: object, args: list[list[Value]], keywords: dict[str, list[Value]] | None
    ) -> list[Value]:
        """`keywords` is None where `*` or `**` hides which parameters are given."""
        callee, *fallbacks = unwrapped(callee)
        values = self._call(callee, args, keywords)
        for fallback in fallbacks:
            values = values + self.call(fallback, args, None)
        return values

    def _call(
        self, callee: object, args: list[list[Value]], keywords: dict[str, list[Value]] | None
    ) -> list[Value]:
        if isinstance(callee, FunctionType):
            return self._run(callee, args, keywords)
        if isinstance(callee, MethodType):
            return self.call(callee.__func__, [[Known(callee.__self__)], *args], keywords)
        if isinstance(callee, partial):
            if keywords is not None:
                keywords = {k: [_settled(v, True)] for k, v in callee.keywords.items()} | keywords
            given = [[_settled(arg, True)] for arg in callee.args]
            return self.call(callee.func, given + args, keywords)
        if isinstance(callee, type):
            if callee in self._watch and keywords is not None:
                return [Built(callee, args, keywords)]
            is_data = issubclass(callee, dict) or hasattr(callee, "__pydantic_fields__")
            return [Vague.DATA] if is_data else _ANYTHING
        method = inspect.getattr_static(type(callee), "__call__", None)
        if isinstance(method, FunctionType):
            return self.call(method, [[Known(callee)], *args], keywords)
        return _ANYTHING

    def _run(
        self,
        function: FunctionType,
        args: list[list[Value]],
        keywords: dict[str, list[Value]] | None,
    ) -> list[Value]:
        syntax = return_syntax(function.__code__) if self._depth < _MOST_CALLS_DEEP else None
        if syntax is None:
            return _ANYTHING
        frame = _ImaginedCall(function, syntax, _bind(function, args, keywords), set())
        self._depth += 1
        values = [value for result in syntax.returns for value in self._read(result, frame)]
        self._depth -= 1
        return _doubted(values) if syntax.configured else values

    def _read(self, node: ast.expr | None, frame: _ImaginedCall) -> list[Value]:
        self._steps += 1
        match node if self._steps < _MOST_STEPS else None:
            case ast.Constant(value=value):
                return [Known(value)]
            case ast.Name(id=name):
                return self._name(name, frame)
            case ast.IfExp(body=body, orelse=orelse):
                return self._read(body, frame) + self._read(orelse, frame)
            case ast.Dict() | ast.DictComp():
                return [Vague.DATA]
            case ast.Call(ast.Attribute(owner, name)) if name in _COPYING:
                if self._read(owner, frame) == [Vague.DATA]:
                    return [Vague.DATA]
            case ast.BinOp(left, ast.BitOr(), right):
                if [Vague.DATA] in (self._read(left, frame), self._read(right, frame)):
                    return [Vague.DATA]
            case ast.Call() as call:
                return self._read_call(call, frame)
            case ast.Await(value=value):
                return self._read(value, frame)
            case ast.Attribute(value=owner, attr=name):
                return [_attribute(value, name) for value in self._read(owner, frame)]
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [Items([self._read(item, frame) for item in items])]
            case ast.ListComp(elt=item):
                return [Items([self._read(item, frame)], fixed=False)]
            case ast.BoolOp(values=operands):
                return _doubted([value for part in operands for value in self._read(part, frame)])
            case ast.Compare() | ast.UnaryOp(op=ast.Not()):
                return [Known(True, certain=False), Known(False, certain=False)]
            case ast.Subscript(value=owner):  # Command[Literal["a"]](...)
                watched = self._read(owner, frame)
                if all(isinstance(v, Known) and _is_among(v.value, self._watch) for v in watched):
                    return watched
        return _ANYTHING

    def _read_call(self, call: ast.Call, frame: _ImaginedCall) -> list[Value]:
        callees = self._read(call.func, frame)
        if not all(isinstance(callee, Known) for callee in callees):
            return _ANYTHING
        args: list[list[Value]] = []
        keywords: dict[str, list[Value]] | None = None
        if not any(isinstance(arg, ast.Starred) for arg in call.args):
            args = [self._read(arg, frame) for arg in call.args]
            if all(keyword.arg for keyword in call.keywords):
                keywords = {str(k.arg): self._read(k.value, frame) for k in call.keywords}
        known = (callee.value for callee in callees if isinstance(callee, Known))
        return [value for callee in known for value in self.call(callee, args, keywords)]

    def _name(self, name: str, frame: _ImaginedCall) -> list[Value]:
        syntax, code = frame.syntax, frame.function.__code__
        if name in syntax.rebound or name in frame.resolving:
            return _ANYTHING
        if name not in syntax.assigned and name not in frame.arguments:
            value = look_up(frame.function, name)
            if name in code.co_freevars:  # A factory may fill in more than this graph uses.
                return [
                    Known(value, False) if type(value) is str else _doubt(_settled(value, True))
                ]
            return [_settled(value, name.isupper())]
        frame.resolving.add(name)
        assigned = syntax.assigned.get(name, [])
        values = [value for source in assigned for value in self._read(source, frame)]
        frame.resolving.remove(name)
        values += frame.arguments.get(name, [])
        if syntax.uses[name] == 1 and len(assigned) + (name in frame.arguments) == 1:
            return values
        # Another use may test the value and turn aside, or add to a list.
        if syntax.uses[name] > 1:
            grown = Items([_ANYTHING], fixed=False)
            values = [grown if isinstance(value, Items) else value for value in values]
        return _doubted(values)


def _is_among(value: object, classes: tuple[type, ...]) -> bool:
    return any(value is cls for cls in classes)


def _bind(
    function: FunctionType, args: list[list[Value]], keywords: dict[str, list[Value]] | None
) -> dict[str, list[Value]]:
    code = function.__code__
    stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]
    positional = parameters[: code.co_argcount]
    bound = dict.fromkeys(parameters, _ANYTHING)
    if keywords or (keywords is not None and (function.__defaults__ or function.__kwdefaults__)):
        defaults = zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False)
        for name, default in (*defaults, *(function.__kwdefaults__ or {}).items()):
            # A framework fills in parameters such as `config=None`.
            bound[name] = _ANYTHING if default is None else [_settled(default, True)]
        bound.update((name, value) for name, value in keywords.items() if name in bound)
    bound.update(zip(positional, args, strict=False))
    return bound


def _settled(value: object, constant: bool) -> Value:
    """Trust an outside value only if it will be the same when the function runs."""
    if value is MISSING:
        return Vague.ANYTHING
    if isinstance(value, dict):
        return Vague.DATA
    if callable(value) or isinstance(value, ModuleType):
        return Known(value)
    if constant and isinstance(value, str | int | Enum):
        return Known(value)
    if constant and isinstance(value, tuple) and all(isinstance(item, str) for item in value):
        return Items([[Known(item)] for item in value])
    return Vague.ANYTHING


def _attribute(owner: Value, name: str) -> Value:
    if not isinstance(owner, Known):
        return Vague.ANYTHING
    holder = owner.value
    if isinstance(holder, Enum) and name in ("value", "name"):
        return Known(getattr(holder, name), owner.certain)
    if isinstance(holder, type) and issubclass(holder, Enum):
        return _settled(holder.__members__.get(name, MISSING), True)
    cls = holder.cls if isinstance(holder, Instance) else type(holder)
    value = inspect.getattr_static(cls if isinstance(holder, Instance) else holder, name, MISSING)
    if isinstance(value, staticmethod):
        return Known(value.__func__)
    if isinstance(value, FunctionType) and not isinstance(holder, type | ModuleType):
        is_method = inspect.getattr_static(cls, name, None) is value
        return Known(MethodType(value, holder)) if is_method else Vague.ANYTHING
    if isinstance(holder, type | ModuleType) or name.isupper():
        return _settled(value, name.isupper())
    return Vague.ANYTHING


def _doubted(values: list[Value]) -> list[Value]:
    return [_doubt(value) for value in values]


def _doubt(value: Value) -> Value:
    if isinstance(value, Known):
        return Known(value.value, certain=False)
    if isinstance(value, Items):
        return Items([_doubted(item) for item in value.items], value.fixed)
    return value
