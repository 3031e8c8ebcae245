"""Tells which framework an object is from, without importing any."""

import sys
from types import FrameType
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


def called_as_tool() -> bool:
    """Tell whether it was a LangChain or CrewAI tool that called into the guard."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("deadlockguard."):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else ""
    return bool(module.startswith(("langchain_core.tools.", "crewai.tools.")))
