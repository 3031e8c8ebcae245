"""Works out what each target is, and reads it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from deadlockguard._api.validation import read_topology
from deadlockguard._cli.check import objects, projects
from deadlockguard._cli.check.crew_files import (
    read_flow_file,
    read_json_crew,
    read_yaml_agents,
    read_yaml_crew,
)
from deadlockguard._cli.check.documents import Entries, load
from deadlockguard._cli.check.search import (
    AGENTS_NAME,
    Found,
    Importable,
    holds_tasks,
    is_foreign,
    search,
)
from deadlockguard._cli.check.subject import BadTarget, NotChecked, Subject
from deadlockguard._model.topology import Place

_TARGETS = (
    "A target is module:attr, file.py:attr, a langgraph.json, a CrewAI project or config folder "
    "(tasks.yaml, crew.jsonc, flow.yaml), or a JSON edge list."
)
_SUFFIXES = (".yaml", ".yml", ".json", ".jsonc")

Outcome = Subject | BadTarget | NotChecked


def looks_like_one(word: str) -> bool:
    return os.path.isdir(word) or word.lower().endswith((".py", *_SUFFIXES)) or _names_object(word)


def _names_object(word: str) -> bool:
    return re.fullmatch(r".+:[\w.]+", word) is not None


def expand(target: str, skip_unknown: bool) -> list[Found]:
    """Return what a folder or a project holds, and any other target as it is."""
    path = Path(target)
    if os.path.isfile(target) and path.name == "pyproject.toml":
        settings = projects.crewai_settings(path)
        if definition := projects.definition_of(settings, path.parent):
            return [str(definition)]
        if not projects.files_in_use(settings, path.parent):
            raise BadTarget(
                f"{path}: it has no definition under [tool.crewai], and no entry point of a "
                f"CrewAI project. {_TARGETS}"
            )
        path = path.parent
    elif not os.path.isdir(target):
        if skip_unknown and os.path.isfile(target) and is_foreign(path):
            return [NotChecked(target, "it is not a CrewAI file.")]
        return [target]
    found = list(search(path))
    if all(isinstance(each, NotChecked) for each in found):
        nothing = "Nothing could be checked" if found else "Nothing to check"
        found.append(BadTarget(f"{nothing} in {os.path.abspath(path)}. {_TARGETS}"))
    return found


def read(target: Found) -> Sequence[Outcome]:
    """A fault that spoils only one of the target's graphs is returned in its place."""
    if isinstance(target, NotChecked | BadTarget):
        return [target]
    if isinstance(target, Importable):
        return objects.read_importable(target)
    path = Path(target)
    if os.path.isfile(target) and path.suffix != ".py":
        return _read_config(path)
    if path.suffix == ".py" or _names_object(target):
        return objects.read_objects(target, [Path()])
    raise BadTarget(f"{target}: no such file or folder. {_TARGETS}")


def _read_config(path: Path) -> Sequence[Outcome]:
    if path.suffix.lower() not in _SUFFIXES:
        raise BadTarget(f"{path}: not a YAML, JSON or Python file. {_TARGETS}")
    if AGENTS_NAME.fullmatch(path.name):
        tasks = path.with_name(path.name.replace("agents", "tasks"))
        return [read_yaml_crew(tasks) if tasks.is_file() else read_yaml_agents(path)]
    if path.name in ("tasks.yaml", "tasks.yml"):
        return [read_yaml_crew(path)]
    match load(path):
        case list(edges) | {"edges": edges}:
            return [_read_edges(edges, path)]
        case Entries() as config if "graphs" in config:
            return list(objects.read_langgraph_json(config, path))
        case Entries() as flow if "methods" in flow or "conversational" in flow:
            return list(read_flow_file(flow, path))
        case Entries() as crew if "tasks" in crew:
            return [read_json_crew(crew, path.parent, str(path))]
        case content if holds_tasks(content):
            return [read_yaml_crew(path)]
        case None:
            raise BadTarget(f"{path}: the file is empty.")
    raise BadTarget(f"{path}: it has no graphs, tasks, methods or edges. {_TARGETS}")


def _read_edges(edges: object, path: Path) -> Subject:
    try:
        topology = read_topology({"edges": edges})
    except ValueError as error:
        raise BadTarget(f"{path}: {error}") from error
    if not topology.nodes:
        raise BadTarget(f"{path}: it lists no edges.")
    return Subject(str(path), topology, Place(str(path), 1))
