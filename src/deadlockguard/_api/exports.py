"""Loads public names and adapters on first use, so that a program pays only for what it calls.

The adapters are above this package, so they are loaded by name and never imported.
"""

from __future__ import annotations

import importlib
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def adapter(framework: str, module: str) -> Any:
    """Return a module of the adapter for "langgraph" or "crewai"."""
    return importlib.import_module(f"deadlockguard.{framework}.{module}")


def on_first_use(package: str, homes: dict[str, str]) -> Callable[[str], object]:
    """Make a package's `__getattr__`. `homes` gives the names, with spaces, in each module."""

    def load(name: str) -> object:
        home = next((home for home, names in homes.items() if name in names.split()), None)
        if home is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        found = getattr(importlib.import_module(f"{package}.{home}"), name)
        if "deadlockguard._core.runtime" in sys.modules:
            importlib.import_module("deadlockguard._api.wiring").connect()
        setattr(sys.modules[package], name, found)
        return found

    return load
