"""Finds the Flows, crews and graphs that a Python file makes, without running it."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from deadlockguard._cpython.source import parse

_FLOW_DECORATORS = {"start", "listen", "router"}
_GRAPH_MAKERS = {
    *("StateGraph", "GuardedStateGraph", "entrypoint", "create_agent", "create_react_agent"),
    *("create_deep_agent", "create_supervisor", "create_swarm"),
}
_CHAINED = ("add_", "set_", "compile", "with_config")
_CREW_MAKERS = {"Crew", "GuardedCrew"}
_WORTH_PARSING = re.compile("|".join(["Flow", "Crew", *_GRAPH_MAKERS]).encode())
_NAMES_FRAMEWORK = re.compile(rb"^\s*(?:from|import) (?:crewai|langgraph)", re.MULTILINE)


class Construct(NamedTuple):
    kind: Literal["Flow", "crew", "@CrewBase class", "graph"]
    path: Path
    line: int
    #: Its own name or, if it is not at the top level, that of the function or class around it.
    name: str
    #: Whether importing the file makes it, under that name.
    is_top_level: bool


def statements(path: Path, only_with: re.Pattern[bytes] | None = None) -> list[ast.stmt]:
    """Return nothing for a file that is not Python, or in which `only_with` is not found."""
    try:
        text = path.read_bytes()
        return parse(text).body if only_with is None or only_with.search(text) else []
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []


def syntax_error_in(path: Path) -> SyntaxError | None:
    """Return why a file that imports one of the frameworks cannot be parsed by this Python."""
    try:
        text = path.read_bytes()
        if _NAMES_FRAMEWORK.search(text):
            parse(text)
    except SyntaxError as error:
        return error
    except (OSError, ValueError, RecursionError):
        pass
    return None


def last_name(node: ast.expr) -> str:
    """Return `start` for `start`, `flow.start`, `start(...)` and `start[...]`."""
    while isinstance(node, ast.Call | ast.Subscript):
        node = node.func if isinstance(node, ast.Call) else node.value
    return str(getattr(node, "id", getattr(node, "attr", "")))


def methods_with(
    cls: ast.ClassDef, *decorators: str
) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    return [
        node
        for node in cls.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        and any(last_name(decorator) in decorators for decorator in node.decorator_list)
    ]


def constructs_in(path: Path) -> Iterator[Construct]:
    """Yield at most one of each kind from each statement at the top level."""
    body = statements(path, _WORTH_PARSING)
    has_graphs = _imports_from(body, ("langgraph", "langchain", "deepagents", "deadlockguard"))
    for statement in body:
        name = _name_given_by(statement)
        kinds: set[str] = set()
        for node in ast.walk(statement):
            kind = _kind_of(node)
            if kind is None or kind in kinds or (kind == "graph" and not has_graphs):
                continue
            kinds |= {kind, "crew"} if kind == "@CrewBase class" else {kind}
            is_own = _is_named_by(statement, node)
            yield Construct(kind, path, getattr(node, "lineno", 1), name, is_own and bool(name))


def _kind_of(node: ast.AST) -> Literal["Flow", "crew", "@CrewBase class", "graph"] | None:
    if isinstance(node, ast.ClassDef):
        if "CrewBase" in map(last_name, node.decorator_list):
            return "@CrewBase class"
        return "Flow" if node.bases and methods_with(node, *_FLOW_DECORATORS) else None
    if isinstance(node, ast.Call) and last_name(node.func) in _CREW_MAKERS:
        return "crew"
    return "graph" if isinstance(node, ast.Call) and last_name(node.func) in _GRAPH_MAKERS else None


def _name_given_by(statement: ast.stmt) -> str:
    match statement:
        case ast.Assign([ast.Name(name), *_]) | ast.AnnAssign(ast.Name(name)):
            return name
    return str(getattr(statement, "name", ""))


def _is_named_by(statement: ast.stmt, node: ast.AST) -> bool:
    """The decorator `@entrypoint()` turns its function into a graph."""
    made = _made_by(getattr(statement, "value", None))
    return node in (statement, made, *getattr(statement, "decorator_list", ()))


def _made_by(value: ast.expr | None) -> ast.expr | None:
    """Look through `guard(...)` and the chained calls of a graph's builder."""
    match value:
        case ast.Call(function, [first, *_]) if last_name(function) == "guard":
            return _made_by(first)
        case ast.Call(ast.Attribute(inner, name)) if name.startswith(_CHAINED):
            return _made_by(inner)
    return value


def _imports_from(body: list[ast.stmt], packages: tuple[str, ...]) -> bool:
    return any(module.startswith(packages) for _, module in imports_in(body))


def imports_in(body: list[ast.stmt]) -> Iterator[tuple[int, str]]:
    """Yield the leading dots and the name of each module that may be imported, at any depth."""
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            yield from ((node.level, prefix + alias.name) for alias in node.names)
