"""The CrewAI adapter. `_handlers` lists every method of CrewAI's that it wraps."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deadlockguard.crewai._guarded_crew import GuardedCrew
    from deadlockguard.crewai._guarded_flow import GuardedFlow
    from deadlockguard.crewai._outputs import is_partial

__all__ = ["GuardedCrew", "GuardedFlow", "is_partial"]

_MODULES = {
    "GuardedCrew": "_guarded_crew",
    "GuardedFlow": "_guarded_flow",
    "is_partial": "_outputs",
}

if not TYPE_CHECKING:
    # Each name loads on first use, because a CrewAI that supports crews may not support Flows.

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
