"""Finds a function's source and outlines it, once for each code object."""

import ast
import inspect
import linecache
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

from deadlockguard._cpython import collector
from deadlockguard._static.code import MOST_CACHED

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_NONE = ast.Constant(None)


@dataclass(frozen=True)
class Outline:
    """The parts of a function that settle what it returns."""

    returns: list[ast.expr]
    assigned: dict[str, list[ast.expr | None]]
    """What each local name is set to. None stands for anything but a plain assignment."""
    uses: Counter[str]
    rebound: frozenset[str]
    """Names from outside the function that may come to mean something else."""
    configured: bool
    """It tests something other than its input, so some returns may be switched off."""


@dataclass(frozen=True)
class _Module:
    functions: dict[tuple[str, int], list[tuple[_Function, ast.AST]]]
    """By name and first line, each with the outermost function that holds it."""
    globals_set: frozenset[str]


def outline(code: CodeType) -> Outline | None:
    """Return None if there is no source that matches `code`, or if it is a generator."""
    # Code objects from different files can compare equal.
    return _outline(code, code.co_filename)


@lru_cache(maxsize=MOST_CACHED)
def _outline(code: CodeType, file: str) -> Outline | None:
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        return None
    linecache.checkcache(file)
    module = _parse(_Lines(linecache.getlines(file)))
    found = _pick(code, module.functions.get((code.co_name, code.co_firstlineno), []))
    if found is None:
        return None
    function, outermost = found
    body = list(_own_nodes(function))
    if isinstance(function, ast.Lambda):
        returns = [function.body]
    else:
        returns = [node.value or _NONE for node in body if isinstance(node, ast.Return)]
        if _falls_through(function.body):
            returns.append(_NONE)
    if not _matches(code, returns):
        return None
    rebound = _rebound(outermost).intersection(code.co_freevars) if code.co_freevars else set()
    return Outline(
        returns,
        _assignments(function, body),
        Counter(n.id for n in ast.walk(function) if isinstance(n, ast.Name) and _is_load(n)),
        module.globals_set | rebound,
        any(
            _tests_setting(node.test, code) for node in body if isinstance(node, ast.If | ast.IfExp)
        ),
    )


@dataclass(frozen=True, eq=False)
class _Lines:
    """A file's lines as a cache key. linecache makes a new list whenever the file changes."""

    lines: list[str]

    def __hash__(self) -> int:
        return id(self.lines)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Lines) and other.lines is self.lines


@lru_cache(maxsize=16)
def _parse(source: _Lines) -> _Module:
    try:
        tree = collector.parse("".join(source.lines))
    except (SyntaxError, ValueError, RecursionError):
        return _Module({}, frozenset())
    functions: dict[tuple[str, int], list[tuple[_Function, ast.AST]]] = {}
    globals_set: set[str] = set()
    stack: list[tuple[ast.AST, ast.AST | None]] = [(tree, None)]
    while stack:
        node, outermost = stack.pop()
        if isinstance(node, _Function):
            outermost = outermost or node
            line = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            key = getattr(node, "name", "<lambda>"), line
            functions.setdefault(key, []).append((node, outermost))
        elif isinstance(node, ast.Global):
            globals_set.update(node.names)
        stack += ((child, outermost) for child in ast.iter_child_nodes(node))
    return _Module(functions, frozenset(globals_set))


def _pick(
    code: CodeType, candidates: list[tuple[_Function, ast.AST]]
) -> tuple[_Function, ast.AST] | None:
    """Tell lambdas on one line apart by the columns of their instructions."""
    if len(candidates) == 1:
        return candidates[0]
    spans: list[Any] = [span for span in code.co_positions() if span[3]]

    def held(function: _Function) -> int:
        body: Any = function.body if isinstance(function, ast.Lambda) else function
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return sum(start <= (a, c) and (b, d) <= end for a, b, c, d in spans)

    best = max(candidates, key=lambda c: (held(c[0]), c[0].col_offset), default=None)
    return best if best and held(best[0]) else None


def _matches(code: CodeType, returns: list[ast.expr]) -> bool:
    """Guard against a file that was edited after it was imported."""
    compiled: set[object] = set()
    pending: list[object] = [code]
    while pending:
        constant = pending.pop()
        if isinstance(constant, CodeType):
            pending += constant.co_consts
        elif isinstance(constant, tuple | frozenset):
            pending += constant
        else:
            compiled.add(constant)
    labels = (node for value in returns for node in ast.walk(value))
    return all(
        node.value in compiled
        for node in labels
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and node.value.isidentifier()
    )


def _own_nodes(function: _Function) -> Iterator[ast.AST]:
    """Yield the function's syntax in order, without that of the functions defined inside it."""
    stack = [*ast.iter_child_nodes(function)][::-1]
    while stack:
        yield (node := stack.pop())
        if not isinstance(node, _Function | ast.ClassDef):
            stack += [*ast.iter_child_nodes(node)][::-1]


def _is_load(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Load)


def _stored(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) if not _is_load(node):
                yield name
            case ast.arg(arg=name) | ast.MatchMapping(rest=str(name)):
                yield name
            case ast.alias():
                yield node.asname or node.name
            case _ if isinstance(defined := getattr(node, "name", None), str):
                yield defined


@lru_cache(maxsize=16)
def _rebound(function: ast.AST) -> set[str]:
    return {name for name, count in Counter(_stored(function)).items() if count > 1}


def _assignments(function: _Function, body: list[ast.AST]) -> dict[str, list[ast.expr | None]]:
    assigned: dict[str, list[ast.expr | None]] = {}
    for node in body:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                assigned.setdefault(name, []).append(value)
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                assigned.setdefault(name, []).append(value)
    stores = Counter(_stored(function))
    stores.subtract(node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg))
    stores[getattr(function, "name", "")] -= 1
    stores.subtract(
        node.target.id
        for node in body
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and not node.value
    )
    for name, count in stores.items():
        if count > len(assigned.get(name, ())):
            assigned.setdefault(name, []).append(None)
    return assigned


def _falls_through(block: list[ast.stmt]) -> bool:
    """Tell whether control may run off the end of `block`. When in doubt, it may."""
    match block[-1] if block else None:
        case ast.Return() | ast.Raise():
            return False
        case ast.If(body=body, orelse=orelse):
            return _falls_through(body) or _falls_through(orelse)
        case ast.With(body=body) | ast.AsyncWith(body=body):
            return _falls_through(body)
        case ast.Try(body=body, orelse=orelse, handlers=handlers):
            return any(map(_falls_through, [body + orelse, *(h.body for h in handlers)]))
        case ast.Match(cases=[*_, ast.match_case(ast.MatchAs(None), None)] as cases):
            return any(_falls_through(case.body) for case in cases)
    return True


def _tests_setting(test: ast.expr, code: CodeType) -> bool:
    match test:
        case ast.BoolOp(values=values):
            return any(_tests_setting(value, code) for value in values)
        case ast.UnaryOp(operand=operand):
            return _tests_setting(operand, code)
    names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    inputs = [name for name in parameters if name not in ("self", "cls")]
    varying = {*code.co_varnames, *code.co_cellvars}.difference(parameters).union(inputs[:1])
    return names.isdisjoint(varying) or not names.isdisjoint([*code.co_freevars, "self"])
