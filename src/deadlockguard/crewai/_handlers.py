"""Loads every handler, which must be done before the first object is extended."""

from deadlockguard.crewai import (
    _compat,
    _crews,  # noqa: F401
    _executors,  # noqa: F401
    _flows,  # noqa: F401
    _people,  # noqa: F401
    _tasks,  # noqa: F401
)
from deadlockguard.crewai._events import listen

__all__ = ["listen"]

_compat.check()
