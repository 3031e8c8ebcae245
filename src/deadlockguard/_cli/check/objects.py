"""Imports the graph, crew or Flow that a target names."""

import importlib
import importlib.util
import os
import re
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
from deadlockguard._cli.check.factories import call_factory
from deadlockguard._cli.check.search import Importable
from deadlockguard._cli.check.subject import BadTarget, NotChecked, Subject
from deadlockguard._cpython.stacks import origin
from deadlockguard._model.frameworks import framework_of
from deadlockguard._model.topology import Place, Topology
from deadlockguard.errors import GuardError, InvalidGraphError

_JAVASCRIPT = (".ts", ".mts", ".cts", ".js", ".mjs", ".cjs")


def read_langgraph_json(config: Entries, path: Path) -> Iterator[Subject | BadTarget | NotChecked]:
    graphs = config.section("graphs")
    if not graphs:
        raise config.fault("graphs", "it lists no graphs.")
    local = [d for d in config.typed("dependencies", list, "a list") or () if isinstance(d, str)]
    folders = [path.parent / d for d in local if d.startswith(".")]
    # The server installs a folder that is itself a package under that folder's name.
    parents = [folder / ".." for folder in folders if (folder / "__init__.py").is_file()]
    roots = [path.parent, *folders, *parents]
    for name, entry in graphs.items():
        target = entry.get("path") if isinstance(entry, Entries) else entry
        if isinstance(target, str) and target.partition(":")[0].endswith(_JAVASCRIPT):
            yield NotChecked(str(path), f"the graph {name}: it is written in JavaScript.")
            continue
        if not isinstance(target, str) or ":" not in target:
            yield graphs.fault(name, f'graph {name} must be given as "./file.py:name".')
            continue
        try:
            yield from read_objects(target, roots, name, is_served=True)
        except BadTarget as problem:
            # The usual cause is a model's client that finds no key.
            may_lack_key = "env" in config and re.search("key|credential", str(problem), re.I)
            advice = ' The "env" of langgraph.json is not loaded, so set its variables first.'
            yield BadTarget(f"{problem}{advice}") if may_lack_key else problem


def read_importable(found: Importable) -> list[Subject] | list[NotChecked]:
    """It was not asked for by name, and may need a key or a package that this environment lacks."""
    kind, path, line, name, _ = found.construct
    module = ".".join(path.relative_to(found.root).with_suffix("").parts).removesuffix(".__init__")
    _forget_namesake(module.partition(".")[0], found.root.resolve())
    try:
        return read_objects(f"{module}:{name}", [found.root], f"{path}:{name}", file=path)
    except BadTarget as problem:
        return [NotChecked(f"{path}:{line}", f"the {kind} {name}: {problem}")]


def read_objects(
    target: str,
    roots: list[Path],
    name: str | None = None,
    *,
    is_served: bool = False,
    file: Path | None = None,
) -> list[Subject]:
    """Read `module:attr` or `file.py:attr`. A file alone gives all that it defines."""
    source, _, attribute = (target, "", "") if target.endswith(".py") else target.rpartition(":")
    place = Place(str(file or (roots[0] / source if source.endswith(".py") else source)), None)
    roots = [root.resolve() for root in roots]
    try:
        # The server runs in the folder of its config, and a graph may open files from there.
        with _running_user_code(target, roots, roots[0] if is_served else Path()):
            module = _import(source, roots[0])
            if attribute:
                apps = {name or target: _built(_resolve(module, attribute), attribute, is_served)}
            else:
                apps = _defined(module)
    except InvalidGraphError as refusal:  # A guarded graph validates itself as it is built.
        return [
            Subject(name or target, Topology("graph", [], findings=refusal.report.findings), place)
        ]
    if not apps:
        raise BadTarget(f"{target} defines no graph, crew or Flow. Name one, as in {target}:build.")
    place = Place(module.__file__ or source, None)
    try:
        return [Subject(title, read_topology(app), place, app) for title, app in apps.items()]
    except (TypeError, ValueError, GuardError) as error:
        raise BadTarget(f"{target}: {error}") from error


@contextmanager
def _running_user_code(target: str, roots: list[Path], workplace: Path) -> Iterator[None]:
    """Make the project importable, and keep what it prints out of our output."""
    saved, here = (sys.path[:], sys.argv), Path.cwd()
    sys.path[:0] = [str(folder) for root in roots for folder in (root, root / "src")]
    sys.argv = [target]
    os.chdir(workplace)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (BadTarget, InvalidGraphError):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if Path(f.filename).is_relative_to(roots[0])]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise BadTarget(
            f"{target} failed to load{where}: {type(error).__name__}: {error}"
        ) from error
    finally:
        sys.path[:], sys.argv = saved
        os.chdir(here)


def _import(source: str, root: Path) -> ModuleType:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = (root / source).resolve()
    if not path.is_file():
        raise BadTarget(f"{root / source}: no such file.")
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


def _forget_namesake(package: str, folder: Path) -> None:
    """Two projects in one check may each have a package called `agent`."""
    loaded = sys.modules.get(package)
    places = [*getattr(loaded, "__path__", ()), getattr(loaded, "__file__", None)]
    is_elsewhere = any(
        place and origin(place) == "user" and not Path(place).is_relative_to(folder)
        for place in places
    )
    if is_elsewhere and package != "__main__":
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]


def _is_app(value: Any) -> bool:
    if isinstance(value, type) and hasattr(value, "is_crew_class"):
        return True
    marks = ("plot",) if isinstance(value, type) else ("nodes", "kickoff")  # Only a Flow plots.
    return bool(framework_of(value)) and any(hasattr(value, mark) for mark in marks)


def _defined(module: ModuleType) -> dict[str, object]:
    found = {
        name: value
        for name, value in vars(module).items()
        if _is_app(value) and (not isinstance(value, type) or value.__module__ == module.__name__)
    }
    # A compiled graph knows more than its builder, and an instance more than its class.
    covered = {id(getattr(value, "builder", type(value))) for value in found.values()}
    return {
        f"{module.__name__}:{name}": _built(value, name, is_served=False)
        for name, value in found.items()
        if id(value) not in covered
    }


def _resolve(module: ModuleType, attribute: str) -> object:
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        names = [name for name, value in vars(module).items() if _is_app(value)]
        hint = f" It has {', '.join(names)}." if names else ""
        raise BadTarget(f"{module.__name__} has no {attribute!r}.{hint}") from None


def _built(value: Any, name: str, is_served: bool) -> object:
    if isinstance(value, type) and hasattr(value, "is_crew_class"):
        return value().crew()
    is_factory = callable(value) and not _is_app(value)
    return call_factory(value, name, is_served) if is_factory else value
