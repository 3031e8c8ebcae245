"""Searches a folder for what can be checked, and says what it holds that cannot.

Config files are read without running anything. A Python file is imported only if one of the
project's own entry points imports it too, since any other may be a script that starts a run.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from deadlockguard._cli.check import projects
from deadlockguard._cli.check.documents import Entries, load
from deadlockguard._cli.check.python_files import Construct, constructs_in, syntax_error_in
from deadlockguard._cli.check.subject import BadTarget, NotChecked

AGENTS_NAME = re.compile(r"(?!.*tasks)(.+[_-])?agents([_-].+)?\.ya?ml")

_CONFIG_NAME = re.compile(r"langgraph\.json|crew\.jsonc?|flow\.ya?ml|.*tasks.*\.ya?ml")
_NOT_SOURCE = {"node_modules", "site-packages", "__pycache__", "build", "dist"}
_TEST_NAME = re.compile(r"tests?|test_.*\.py|.*_test\.py|conftest\.py")


class Importable(NamedTuple):
    """A Flow or crew that an entry point leads to."""

    construct: Construct
    #: The folder from which the project imports its file.
    root: Path


Found = str | Importable | NotChecked | BadTarget


def search(root: Path) -> Iterator[Found]:
    files = list(_files_under(root))
    configs = [f for f in files if _CONFIG_NAME.fullmatch(f.name) and not is_foreign(f)]
    yield from map(os.path.normpath, configs)
    in_use: dict[Path, Path] = {}
    for pyproject in (file for file in files if file.name == "pyproject.toml"):
        try:
            settings = projects.crewai_settings(pyproject)
        except BadTarget as problem:
            yield problem
            continue
        if definition := projects.definition_of(settings, pyproject.parent):
            yield os.path.normpath(definition)
        in_use |= projects.files_in_use(settings, pyproject.parent)
    with_config = {folder for f in configs if "tasks" in f.name for folder in [*f.parents][:2]}
    for file in files:
        is_test = any(map(_TEST_NAME.fullmatch, file.relative_to(root).parts))
        if file.suffix == ".py" and (file in in_use or not is_test):
            constructs = list(constructs_in(file))
            if not constructs and (error := syntax_error_in(file)):
                yield NotChecked(f"{file}:{error.lineno}", f"it cannot be parsed: {error.msg}.")
            for construct in constructs:
                if construct.kind != "@CrewBase class" or file.parent not in with_config:
                    yield _importable(construct, in_use.get(file))


def _files_under(root: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(root):
        if "pyvenv.cfg" in files and Path(parent) != root:
            folders.clear()
            continue
        folders[:] = sorted(f for f in folders if f not in _NOT_SOURCE and not f.startswith("."))
        yield from (Path(parent, name) for name in sorted(files))


def _importable(construct: Construct, root: Path | None) -> Importable | NotChecked:
    kind, path, line, name, is_top_level = construct
    if root and is_top_level and kind != "graph":
        return Importable(construct, root)
    what = f"the {kind} {'' if is_top_level else 'in '}{name}" if name else f"a {kind}"
    if kind == "graph":
        why = "no graph that was checked holds it"
    elif is_top_level:
        why = "no entry point of the project imports it"
    else:
        why = "only running the code makes it"
    if is_top_level:
        why += f". To import it, name {path}:{name}."
    else:
        why += ". Name a function that returns it as a target."
    note = NotChecked(f"{path}:{line}", f"{what}: {why}")
    if kind != "graph":
        return note
    return note._replace(graph_file=path, graph_name=name if is_top_level else None)


def is_foreign(path: Path) -> bool:
    """Tell whether a file is another tool's, though it has a name that CrewAI uses."""
    if AGENTS_NAME.fullmatch(path.name):
        word, is_ours = b"backstory", _holds_agents
    elif path.stem == "flow":
        word, is_ours = b"methods", _holds_flow
    elif path.stem == "crew":
        word, is_ours = b"tasks", _holds_crew
    elif "tasks" in path.name:
        word, is_ours = b"expected_output", holds_tasks
    else:
        return False
    has_agents = path.stem == "tasks" and any(
        not is_foreign(agents) for agents in path.parent.glob("agents.y*ml")
    )
    try:
        return not has_agents and not is_ours(load(path))
    except BadTarget:
        # If it looks like ours, reading it again will say what is wrong with it.
        return os.access(path, os.R_OK) and word not in path.read_bytes()


def _sections(content: object) -> list[Entries]:
    values = content.values() if isinstance(content, Entries) else ()
    return [value for value in values if isinstance(value, Entries)]


def holds_tasks(content: object) -> bool:
    return any(
        "expected_output" in task
        or isinstance(task.get("context"), list)
        or task.keys() >= {"description", "agent"}
        for task in _sections(content)
    )


def _holds_agents(content: object) -> bool:
    return any(agent.keys() & {"role", "goal", "backstory"} for agent in _sections(content))


def _holds_crew(content: object) -> bool:
    return isinstance(content, Entries) and "tasks" in content


def _holds_flow(content: object) -> bool:
    if not isinstance(content, Entries):
        return False
    methods = _sections(content.get("methods"))
    return (
        str(content.get("schema")).startswith("crewai.")
        or "conversational" in content
        or any(method.keys() & {"start", "listen", "do"} for method in methods)
    )
