"""Reads, without running it, the `@CrewBase` class that a config folder belongs to."""

import ast
import warnings
from pathlib import Path
from typing import NamedTuple


class CrewClass(NamedTuple):
    tasks: dict[str, str]
    """The key in `tasks.yaml` of each `@task` method, in the order in which they run."""
    agents: set[str]


def crew_class(config: Path) -> CrewClass:
    """Return empty names unless exactly one class beside the folder has `@task` methods."""
    classes = [
        node
        for path in sorted(config.resolve().parent.glob("*.py"))
        for node in _statements(path)
        if isinstance(node, ast.ClassDef) and _methods(node, "task")
    ]
    if len(classes) != 1:
        return CrewClass({}, set())
    tasks = {method.name: _config_key(method) for method in _methods(classes[0], "task")}
    return CrewClass(tasks, {method.name for method in _methods(classes[0], "agent")})


def _statements(path: Path) -> list[ast.stmt]:
    try:
        source = path.read_bytes()
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source).body if b"CrewBase" in source else []
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []


def _methods(cls: ast.ClassDef, decorator: str) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    return [
        node
        for node in cls.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        and any(getattr(d, "id", getattr(d, "attr", "")) == decorator for d in node.decorator_list)
    ]


def _config_key(method: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    for node in ast.walk(method):
        match node:
            case ast.Subscript(ast.Attribute(attr="tasks_config"), ast.Constant(str(key))):
                return key
    return method.name
