"""The CrewAI adapter. `_handlers` lists every method of CrewAI's that it wraps."""

from typing import TYPE_CHECKING

from deadlockguard._api.exports import on_first_use

if TYPE_CHECKING:
    from deadlockguard.crewai._guarded_crew import GuardedCrew
    from deadlockguard.crewai._guarded_flow import GuardedFlow
    from deadlockguard.crewai._outputs import is_partial

__all__ = ["GuardedCrew", "GuardedFlow", "is_partial"]

if not TYPE_CHECKING:
    # Each name has its own module, because a CrewAI that supports crews may not support Flows.
    __getattr__ = on_first_use(
        __name__,
        {"_guarded_crew": "GuardedCrew", "_guarded_flow": "GuardedFlow", "_outputs": "is_partial"},
    )
