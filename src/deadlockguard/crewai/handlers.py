"""Loads every handler, which must be done before the first object is extended."""

from deadlockguard.crewai import crews, executors, flows, people, private, tasks  # noqa: F401
from deadlockguard.crewai.events import listen

__all__ = ["listen"]

private.check()
