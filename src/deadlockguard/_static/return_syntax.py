"""Picks out of a function's source the parts that settle what it returns."""

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

from deadlockguard._cpython import bytecode, source
from deadlockguard._cpython.source import Function

_NONE = ast.Constant(None)


@dataclass(frozen=True)
class ReturnSyntax:
    """The parts of a function that settle what it returns."""

    returns: list[ast.expr]
    assigned: dict[str, list[ast.expr | None]]
    """What each local name is set to. None stands for anything but a plain assignment."""
    uses: Counter[str]
    rebound: frozenset[str]
    """Names from outside the function that may come to mean something else."""
    configured: bool
    """It tests something other than its input, so some returns may be switched off."""


def return_syntax(code: CodeType) -> ReturnSyntax | None:
    """Return None if there is no source that matches `code`, or if it is a generator."""
    # Code objects from different files can compare equal.
    return _return_syntax(code, code.co_filename)


@lru_cache(maxsize=bytecode.MOST_CACHED)
def _return_syntax(code: CodeType, file: str) -> ReturnSyntax | None:
    found = None if bytecode.is_generator(code) else source.definition(code)
    if found is None or isinstance(found.node, ast.Module):
        return None
    function, outermost, body = found.node, found.outermost, found.own_nodes
    if isinstance(function, ast.Lambda):
        returns = [function.body]
    else:
        returns = [node.value or _NONE for node in body if isinstance(node, ast.Return)]
        if _falls_through(function.body):
            returns.append(_NONE)
    if not _matches(code, returns):
        return None
    rebound = _rebound(outermost).intersection(code.co_freevars) if code.co_freevars else set()
    return ReturnSyntax(
        returns,
        _assignments(function, body),
        Counter(n.id for n in ast.walk(function) if isinstance(n, ast.Name) and _is_load(n)),
        frozenset(found.file.globals_set | rebound),
        any(
            _tests_setting(node.test, code) for node in body if isinstance(node, ast.If | ast.IfExp)
        ),
    )


def _matches(code: CodeType, returns: list[ast.expr]) -> bool:
    """Guard against a file that was edited after it was imported."""
    compiled = {value for value in bytecode.constants_in(code) if isinstance(value, str)}
    labels = (node for value in returns for node in ast.walk(value))
    return all(
        node.value in compiled
        for node in labels
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and node.value.isidentifier()
    )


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


def _assignments(function: Function, body: list[ast.AST]) -> dict[str, list[ast.expr | None]]:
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
