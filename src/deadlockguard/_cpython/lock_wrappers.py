"""Finds the real lock behind a `Condition`, an `ExitStack` or a `@contextmanager`."""

from __future__ import annotations

import contextlib
import threading
from types import BuiltinMethodType, FrameType, MethodType
from typing import Any

from deadlockguard._cpython.frames import locals_of

_ENTER_CONDITION = threading.Condition.__enter__.__code__
_ENTER_ON_STACK = contextlib.ExitStack.enter_context.__code__
_GENERATOR_MANAGERS = (
    contextlib._GeneratorContextManager,
    contextlib._AsyncGeneratorContextManager,
)


def lock_of(condition: Any) -> Any:
    return condition._lock


def entered_on(stack: Any) -> list[Any]:
    """Return the context managers that an `ExitStack` has yet to leave."""
    exits = [leave for _, leave in list(stack._exit_callbacks)]
    return [leave.__self__ for leave in exits if type(leave) in (MethodType, BuiltinMethodType)]


def generator_of(manager: Any) -> FrameType | None:
    """Return the frame of a `@contextmanager`."""
    if type(manager) not in _GENERATOR_MANAGERS:
        return None
    return getattr(manager.gen, "gi_frame", None) or getattr(manager.gen, "ag_frame", None)


def entering_in(frame: FrameType) -> Any:
    """Return the lock that a frame of `Condition` or `ExitStack` is taking for its caller."""
    if frame.f_code is _ENTER_CONDITION:
        return lock_of(locals_of(frame)["self"])
    return locals_of(frame).get("cm") if frame.f_code is _ENTER_ON_STACK else None
