"""The CrewAI adapter."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deadlockguard.crewai._guarding import GuardedCrew, GuardedFlow, is_partial

__all__ = ["GuardedCrew", "GuardedFlow", "is_partial"]

if not TYPE_CHECKING:  # validation alone needs none of the private names that these rely on

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}._guarding"), name)
