"""Works out what each target is, and finds the projects in a folder."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import tomllib

from deadlockguard._api.validation import read_topology
from deadlockguard._cli.check.crew_files import (
    read_flow_file,
    read_json_crew,
    read_yaml_agents,
    read_yaml_crew,
)
from deadlockguard._cli.check.documents import Entries, load
from deadlockguard._cli.check.subject import BadInput, Subject
from deadlockguard._model.topology import Place

_TARGETS = (
    "A target is module:attr, file.py:attr, a langgraph.json, a CrewAI project or config folder "
    "(tasks.yaml, crew.jsonc, flow.yaml), or a JSON edge list."
)
_CONFIG_NAME = re.compile(r"langgraph\.json|crew\.jsonc?|flow\.ya?ml|.*tasks.*\.ya?ml")
_AGENTS_NAME = re.compile(r"(.+[_-])?agents([_-].+)?\.ya?ml")
_SUFFIXES = (".yaml", ".yml", ".json", ".jsonc")
_TASK_KEYS = {"expected_output", "context", "agent"}
_NOT_SOURCE = {"node_modules", "site-packages", "__pycache__", "build", "dist"}


def looks_like_one(word: str) -> bool:
    return os.path.isdir(word) or word.lower().endswith((".py", *_SUFFIXES)) or _names_object(word)


def _names_object(word: str) -> bool:
    return re.fullmatch(r".+:[\w.]+", word) is not None


def expand(target: str) -> list[str]:
    """Return the config files in a folder, and any other target as it is."""
    if not os.path.isdir(target):
        return [target]
    found = dict.fromkeys(os.path.normpath(path) for path in _configs_under(Path(target)))
    if not found:
        raise BadInput(f"Nothing to check in {os.path.abspath(target)}. {_TARGETS}")
    return list(found)


def _configs_under(root: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(root):
        folder = Path(parent)
        if "pyvenv.cfg" in files and folder != root:
            folders.clear()
            continue
        folders[:] = sorted(f for f in folders if f not in _NOT_SOURCE and not f.startswith("."))
        for name in sorted(filter(_CONFIG_NAME.fullmatch, files)):
            if not _is_foreign(folder / name):
                yield folder / name
        if "pyproject.toml" in files:
            try:
                yield from _declared_in(folder / "pyproject.toml")
            except BadInput:
                yield folder / "pyproject.toml"  # Reading it will say what is wrong.


def _is_foreign(path: Path) -> bool:
    """Other tools use these file names too."""
    if path.suffix not in (".yaml", ".yml"):
        return False
    if path.stem not in ("tasks", "flow"):
        return not _mentions(path, b"expected_output")
    if path.stem == "tasks" and any(path.parent.glob("agents.y*ml")):
        return False
    try:
        content = load(path)
    except BadInput:
        return not _mentions(path, b"methods" if path.stem == "flow" else b"expected_output")
    return not (_holds_tasks(content) or (isinstance(content, Entries) and "methods" in content))


def _holds_tasks(content: object) -> bool:
    tasks = content.values() if isinstance(content, Entries) else ()
    return any(isinstance(task, Entries) and not _TASK_KEYS.isdisjoint(task) for task in tasks)


def _mentions(path: Path, word: bytes) -> bool:
    try:
        return word in path.read_bytes()
    except OSError:
        return True  # Reading it will say what is wrong.


def _declared_in(pyproject: Path) -> list[Path]:
    if not _mentions(pyproject, b"crewai"):
        return []
    try:
        settings = tomllib.loads(pyproject.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BadInput(f"{pyproject}: {error}.") from error
    match settings:
        case {"tool": {"crewai": {"type": "crew" | "flow", "definition": str(definition)}}}:
            return [pyproject.parent / definition]
    return []


def read(target: str) -> Sequence[Subject | BadInput]:
    """A fault that spoils only one of the target's graphs is returned in its place."""
    path = Path(target)
    if os.path.isfile(target) and path.suffix != ".py":
        return _read_file(path)
    if path.suffix == ".py" or _names_object(target):
        from deadlockguard._cli.check.objects import read_objects

        return read_objects(target, [Path()])
    raise BadInput(f"{target}: no such file or folder. {_TARGETS}")


def _read_file(path: Path) -> Sequence[Subject | BadInput]:
    if path.name == "pyproject.toml":
        if not (declared := _declared_in(path)):
            raise BadInput(f"{path}: it has no definition under [tool.crewai]. {_TARGETS}")
        return _read_config(declared[0])
    return _read_config(path)


def _read_config(path: Path) -> Sequence[Subject | BadInput]:
    if path.suffix.lower() not in _SUFFIXES:
        raise BadInput(f"{path}: not a YAML, JSON or Python file. {_TARGETS}")
    if _AGENTS_NAME.fullmatch(path.name) and "tasks" not in path.name:
        tasks = path.with_name(path.name.replace("agents", "tasks"))
        return [read_yaml_crew(tasks) if tasks.is_file() else read_yaml_agents(path)]
    if path.name in ("tasks.yaml", "tasks.yml"):
        return [read_yaml_crew(path)]
    match load(path):
        case list(edges) | {"edges": edges}:
            return [_read_edges(edges, path)]
        case Entries() as config if "graphs" in config:
            from deadlockguard._cli.check.objects import read_langgraph_json

            return list(read_langgraph_json(config, path))
        case Entries() as flow if "methods" in flow:
            return list(read_flow_file(flow, path))
        case Entries() as crew if "tasks" in crew:
            return [read_json_crew(crew, path.parent, str(path))]
        case content if _holds_tasks(content):
            return [read_yaml_crew(path)]
        case None:
            raise BadInput(f"{path}: the file is empty.")
    raise BadInput(f"{path}: it has no graphs, tasks, methods or edges. {_TARGETS}")


def _read_edges(edges: object, path: Path) -> Subject:
    try:
        topology = read_topology({"edges": edges})
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from error
    if not topology.nodes:
        raise BadInput(f"{path}: it lists no edges.")
    return Subject(str(path), topology, Place(str(path), 1))
