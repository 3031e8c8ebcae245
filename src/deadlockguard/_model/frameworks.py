"""Tells which framework an object is from, without importing any."""

import importlib
import sys
from collections.abc import Callable
from functools import cache
from types import FrameType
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


def called_as_tool() -> bool:
    """Whether it was a LangChain or CrewAI tool that called into the guard."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("deadlockguard."):
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "") if frame else ""
    return bool(module.startswith(("langchain_core.tools.", "crewai.tools.")))


@cache
def crewai_listener() -> Callable[[], None]:
    """Call it as a run opens, and the run will see the crews that its code kicks off."""
    try:
        adapter = importlib.import_module("deadlockguard.crewai._handlers")
    except Exception:  # an unsupported CrewAI fails `guard(crew)`, and no other run
        return lambda: None
    return cast(Callable[[], None], adapter.listen)
