"""Tells which framework an object is from, without importing any."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Literal, cast


def framework_of(obj: object) -> Literal["langgraph", "crewai"] | None:
    """Return the framework that defines `obj`'s class, or `obj` itself if it is a class."""
    for base in (obj if isinstance(obj, type) else type(obj)).__mro__:
        package = base.__module__.partition(".")[0]
        if package == "langgraph":
            return "langgraph"
        if package == "crewai":
            return "crewai"
    return None


@cache
def crewai_listener() -> Callable[[], None]:
    """Call it as a run opens, and the run will see the crews that its code kicks off."""
    try:
        adapter = importlib.import_module("deadlockguard.crewai.handlers")
    except Exception:  # an unsupported CrewAI fails `guard(crew)`, and no other run
        return lambda: None
    return cast(Callable[[], None], adapter.listen)
