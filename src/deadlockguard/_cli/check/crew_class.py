"""Reads, without running it, the `@CrewBase` class that a config folder belongs to."""

import ast
import re
from pathlib import Path
from typing import Any, NamedTuple

from deadlockguard._cli.check.python_files import last_name, methods_with, statements

_CREW_BASE = re.compile(b"CrewBase")


class TaskMethod(NamedTuple):
    #: Its entry in `tasks.yaml`.
    key: str
    #: The fields of a `CrewTask` that its code sets, and that win over the entry's.
    fields: dict[str, Any]


class CrewClass(NamedTuple):
    #: The `@task` methods by name, in the order in which they run.
    tasks: dict[str, TaskMethod]
    agents: set[str]


def crew_class(config: Path) -> CrewClass:
    """Return empty names unless exactly one class beside the folder has `@task` methods."""
    classes = [
        node
        for path in sorted(config.resolve().parent.glob("*.py"))
        for node in statements(path, _CREW_BASE)
        if isinstance(node, ast.ClassDef) and methods_with(node, "task")
    ]
    if len(classes) != 1:
        return CrewClass({}, set())
    methods = methods_with(classes[0], "task")
    names = {method.name for method in methods}
    tasks = {m.name: TaskMethod(_config_key(m), _fields_set(m, names)) for m in methods}
    return CrewClass(tasks, {method.name for method in methods_with(classes[0], "agent")})


def _config_key(method: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    for node in ast.walk(method):
        match node:
            case ast.Subscript(ast.Attribute(attr="tasks_config"), ast.Constant(str(key))):
                return key
    return method.name


def _fields_set(method: ast.AST, tasks: set[str]) -> dict[str, Any]:
    calls = [node for node in ast.walk(method) if isinstance(node, ast.Call)]
    made = [call for call in calls if last_name(call.func) == "Task"]
    fields: dict[str, Any] = {}
    for keyword in made[0].keywords if len(made) == 1 else ():
        match keyword.arg, keyword.value:
            case "context", ast.List(items) if items and tasks.issuperset(map(last_name, items)):
                fields["context"] = [*map(last_name, items)]
            case "async_execution", ast.Constant(True):
                fields["is_async"] = True
    return fields
