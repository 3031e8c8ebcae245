"""Reads what a project's `pyproject.toml` declares: a CrewAI definition, and entry points."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deadlockguard._cli.check.python_files import imports_in, statements
from deadlockguard._cli.check.subject import BadTarget
from deadlockguard._model.graphs import reach

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def crewai_settings(pyproject: Path) -> dict[str, Any]:
    """Return nothing for a project that does not use CrewAI, whatever else is wrong with it."""
    try:
        text = pyproject.read_text("utf-8-sig")
        return tomllib.loads(text) if "crewai" in text.lower() else {}
    except (OSError, ValueError) as error:
        raise BadTarget(f"{pyproject}: {error}.") from error


def definition_of(settings: dict[str, Any], folder: Path) -> Path | None:
    match settings:
        case {"tool": {"crewai": {"type": "crew" | "flow", "definition": str(definition)}}}:
            return folder / definition
    return None


def files_in_use(settings: dict[str, Any], folder: Path) -> dict[Path, Path]:
    """Return the project's files that its entry points import, each with its import root."""
    in_use: dict[Path, Path] = {}
    for root in folder / "src", folder:
        entries = [file for module in _script_modules(settings) for file in _files_of(module, root)]
        in_use = dict.fromkeys(_imported_from(entries, root), root) | in_use
    return in_use


def _script_modules(settings: dict[str, Any]) -> list[str]:
    tables = []
    match settings:
        case {"project": {"scripts": dict(scripts)}}:
            tables.append(scripts)
    match settings:
        case {"tool": {"poetry": {"scripts": dict(scripts)}}}:
            tables.append(scripts)
    scripts_run = (script for table in tables for script in table.values())
    return [script.partition(":")[0].strip() for script in scripts_run if isinstance(script, str)]


def _imported_from(entries: list[Path], root: Path) -> list[Path]:
    def imported_by(file: Path) -> Iterator[Path]:
        for dots, module in imports_in(statements(file)):
            if dots <= len(file.relative_to(root).parts):
                yield from _files_of(module, file.parents[dots - 1] if dots else root)

    return list(reach(entries, imported_by))


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    """Yield the files that importing a dotted name runs. Its last part may be no module."""
    for part in module.split("."):
        if not part.isidentifier():
            return
        folder /= part
        yield from filter(Path.is_file, (folder / "__init__.py", folder.with_suffix(".py")))
