"""Tells an async attempt at a lock, which the user's own time limit will end, from a wait."""

from __future__ import annotations

import asyncio
import inspect
from types import FrameType

from deadlockguard._cpython import evaluate, lock_source, stacks

_WAIT_FOR = asyncio.wait_for.__code__
#: The frames of a task have these, up to where an activity or the event loop resumes them.
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def is_attempt(frame: FrameType | None) -> bool:
    """Whether the last thing entered on the way to `frame`, in its activity, is a time limit.

    One further out is a cap on the whole job, which would end a deadlock late and unexplained.
    """
    callers: list[FrameType] = []
    while frame is not None and frame.f_code.co_flags & _ASYNC:
        if frame.f_code is _WAIT_FOR:  # since Python 3.12 it starts no task
            return frame.f_locals["timeout"] is not None and not any(map(_has_entered, callers))
        if stacks.is_theirs(frame.f_code):
            if lock_source.may_limit_time(frame.f_code) and _has_entered(frame):
                return _ends_in_limit(frame) and not any(map(_has_entered, callers))
            callers.append(frame)
        frame = frame.f_back
    return False


def _ends_in_limit(frame: FrameType) -> bool:
    """`timeout(None)` limits nothing."""
    limit = lock_source.read(frame).last_limit
    if limit is None:
        return False
    given = [*limit.args, *(keyword.value for keyword in limit.keywords)]
    return not given or evaluate.evaluate(given[0], evaluate.Scope.of(frame)) is not None


def _has_entered(frame: FrameType) -> bool:
    reading = lock_source.read(frame)
    return reading.bounded or bool(reading.held)
