"""Tells which framework an object is from, without importing any."""

from typing import Literal


def framework_of(obj: object) -> Literal["langgraph", "crewai"] | None:
    """Return the framework that defines `obj`'s class, or `obj` itself if it is a class."""
    for base in (obj if isinstance(obj, type) else type(obj)).__mro__:
        package = base.__module__.partition(".")[0]
        if package == "langgraph":
            return "langgraph"
        if package == "crewai":
            return "crewai"
    return None
