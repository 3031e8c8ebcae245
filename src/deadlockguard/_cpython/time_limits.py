"""Recognises the blocks that cancel their task after a time, whatever they were imported as."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from types import FrameType, FunctionType
from typing import Any

_LIBRARIES = {"asyncio", "anyio", "async_timeout"}
_MAKERS = {
    *("timeout", "timeout_at", "Timeout"),
    *("fail_after", "fail_at", "move_on_after", "move_on_at"),
}


class TimeLimit(Enum):
    SET = auto()
    #: It was given None, as in `asyncio.timeout(None)`, though it may be rescheduled later.
    UNSET = auto()


def made_by(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TimeLimit | None:
    """Return the limit that this call makes, or None if it makes something else."""
    name = _name_in_library(function)
    if name == "CancelScope" and "deadline" in kwargs:
        return TimeLimit.SET
    if name not in _MAKERS:
        return None
    given = [*args, *(value for key, value in kwargs.items() if key != "shield")]
    return TimeLimit.UNSET if given and given[0] is None else TimeLimit.SET


def of_object(manager: Any) -> TimeLimit | None:
    """Return the limit of a context manager that was made before its `with` statement."""
    name = _name_in_library(type(manager))
    if name not in ("Timeout", "CancelScope"):
        return None
    deadline = manager.when() if hasattr(manager, "when") else manager.deadline
    if name == "CancelScope":
        return None if deadline == math.inf else TimeLimit.SET
    return TimeLimit.UNSET if deadline is None else TimeLimit.SET


def is_limit_frame(frame: FrameType) -> bool:
    """Tell whether this is the generator of a limit such as anyio's `fail_after`."""
    library = str(frame.f_globals.get("__name__")).partition(".")[0]
    return library in _LIBRARIES and frame.f_code.co_name in _MAKERS


def _name_in_library(thing: Any) -> str | None:
    # Only these exact types are asked, since any other object could run the user's code.
    if type(thing) not in (FunctionType, type):
        return None
    name: str = thing.__name__
    return name if str(thing.__module__).partition(".")[0] in _LIBRARIES else None
