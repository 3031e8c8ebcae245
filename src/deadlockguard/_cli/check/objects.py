"""Imports the graph, crew or Flow that a target names."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from deadlockguard._api.validation import read_topology
from deadlockguard._cli.check.documents import Entries
from deadlockguard._cli.check.subject import BadInput, Subject
from deadlockguard._model.frameworks import framework_of
from deadlockguard._model.topology import Place, Topology
from deadlockguard.errors import InvalidGraphError


def read_langgraph_json(config: Entries, path: Path) -> Iterator[Subject | BadInput]:
    graphs = config.section("graphs")
    if not graphs:
        raise config.fault("graphs", "it lists no graphs.")
    local = [d for d in config.typed("dependencies", list, "a list") or () if isinstance(d, str)]
    roots = [path.parent, *(path.parent / d for d in local if d.startswith("."))]
    for name, entry in graphs.items():
        target = entry.get("path") if isinstance(entry, Entries) else entry
        if not isinstance(target, str) or ":" not in target:
            yield graphs.fault(name, f'graph {name} must be given as "./file.py:name".')
            continue
        try:
            yield from read_objects(target, roots, name)
        except BadInput as problem:
            yield problem


def read_objects(target: str, roots: list[Path], name: str | None = None) -> list[Subject]:
    """Read `module:attr` or `file.py:attr`. A file alone gives all that it defines."""
    source, _, attribute = (target, "", "") if target.endswith(".py") else target.rpartition(":")
    place = Place(str(roots[0] / source) if source.endswith(".py") else source, None)
    try:
        with _running_user_code(target, roots):
            module = _import(source, roots[0])
            apps = {name or target: _resolve(module, attribute)} if attribute else _defined(module)
    except InvalidGraphError as refusal:  # A guarded graph validates itself as it is built.
        return [
            Subject(name or target, Topology("graph", [], findings=refusal.report.findings), place)
        ]
    if not apps:
        raise BadInput(f"{target} defines no graph, crew or Flow. Name one, as in {target}:build.")
    place = Place(module.__file__ or source, None)
    try:
        return [Subject(title, read_topology(app), place, app) for title, app in apps.items()]
    except (TypeError, ValueError) as error:
        raise BadInput(f"{target}: {error}") from error


@contextmanager
def _running_user_code(target: str, roots: list[Path]) -> Iterator[None]:
    """Make the project importable, and keep what it prints out of our output."""
    saved = sys.path[:], sys.argv
    sys.path[:0] = [str(folder.resolve()) for root in roots for folder in (root, root / "src")]
    sys.argv = [target]
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (BadInput, InvalidGraphError):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if Path(f.filename).is_relative_to(roots[0].resolve())]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise BadInput(
            f"{target} failed to load{where}: {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.path[:], sys.argv = saved


def _import(source: str, root: Path) -> ModuleType:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = (root / source).resolve()
    if not path.is_file():
        raise BadInput(f"{root / source}: no such file.")
    parts, folder = [] if path.stem == "__init__" else [path.stem], path.parent
    while (folder / "__init__.py").is_file():  # Its relative imports need its package.
        parts, folder = [folder.name, *parts], folder.parent
    sys.path.insert(0, str(folder))
    name = ".".join(parts)
    _forget_namesake(parts[0], folder)
    if (
        "." not in path.stem
        and (spec := importlib.util.find_spec(name))
        and spec.origin == str(path)
    ):
        return importlib.import_module(name)
    # The name is taken by a library, or is not one that can be imported.
    spec = importlib.util.spec_from_file_location(f"checked_{path.stem.replace('.', '_')}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_folders: dict[str, Path] = {}


def _forget_namesake(package: str, folder: Path) -> None:
    """Two projects in one check may each have a package called `agent`."""
    if _folders.get(package, folder) != folder:
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]
    if package not in sys.modules:
        _folders[package] = folder


def _is_app(value: Any) -> bool:
    if isinstance(value, type):
        return hasattr(value, "flow_definition") or hasattr(value, "is_crew_class")
    return bool(framework_of(value)) and any(hasattr(value, a) for a in ("nodes", "kickoff"))


def _defined(module: ModuleType) -> dict[str, object]:
    found = {
        name: value
        for name, value in vars(module).items()
        if _is_app(value) and (not isinstance(value, type) or value.__module__ == module.__name__)
    }
    # A compiled graph knows more than its builder, and an instance more than its class.
    covered = {id(getattr(value, "builder", type(value))) for value in found.values()}
    return {
        f"{module.__name__}:{name}": _built(value, name)
        for name, value in found.items()
        if id(value) not in covered
    }


def _resolve(module: ModuleType, attribute: str) -> object:
    try:
        value = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        names = [name for name, value in vars(module).items() if _is_app(value)]
        hint = f" It has {', '.join(names)}." if names else ""
        raise BadInput(f"{module.__name__} has no {attribute!r}.{hint}") from None
    return _built(value, attribute)


def _built(value: Any, name: str) -> object:
    """Call a `@CrewBase` class or a factory, which LangGraph's server would give a config."""
    if isinstance(value, type) and hasattr(value, "is_crew_class"):
        return value().crew()
    if not inspect.isroutine(value):
        return value
    parameters = inspect.signature(value).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    if needed and (len(needed) > 1 or ("conf" not in needed[0] and needed[0] != "cfg")):
        raise BadInput(
            f"{name} needs {', '.join(needed)}. Name a function that needs only a config."
        )
    result = value(**{parameter: {"configurable": {}} for parameter in needed})
    if inspect.isawaitable(result) or hasattr(result, "__aenter__"):
        import asyncio

        return asyncio.run(_awaited(result))
    if hasattr(result, "__enter__"):
        with result as app:
            return app
    return result


async def _awaited(result: Any) -> object:
    if inspect.isawaitable(result):
        return await result
    async with result as app:
        return app
