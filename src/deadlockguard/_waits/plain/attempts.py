"""Tells an async attempt at a lock, which the user's own time limit will end, from a wait."""

from __future__ import annotations

import ast
import asyncio
import inspect
import re
from collections.abc import Iterator
from types import FrameType

from deadlockguard._cpython import (
    bytecode,
    evaluate,
    lock_source,
    lock_wrappers,
    stacks,
    time_limits,
)
from deadlockguard._cpython.evaluate import Scope
from deadlockguard._cpython.frames import locals_of
from deadlockguard._cpython.time_limits import TimeLimit

_WAIT_FOR = asyncio.wait_for.__code__
#: The frames of a task have these flags, up to where an activity or the event loop resumes them.
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SOUNDS_LIKE_A_LIMIT = re.compile(r"timeout|fail_after|move_on_after", re.IGNORECASE)


def is_attempt(frame: FrameType | None) -> bool:
    """Tell whether the last thing entered on the way to `frame`, in its activity, is a time limit.

    A limit further out is a cap on the whole job, which would end a deadlock late and unexplained.
    """
    while frame is not None and frame.f_code.co_flags & _ASYNC:
        if frame.f_code is _WAIT_FOR:  # Since Python 3.12 it starts no task.
            return locals_of(frame).get("timeout") is not None
        if blocks := _blocks_in(frame):
            return blocks[-1] is TimeLimit.SET
        frame = frame.f_back
    return False


def limits_time(frame: FrameType) -> bool:
    """Tell whether `frame` will cancel what it awaits after a time."""
    if stacks.origin(frame.f_code.co_filename) == "standard":
        in_wait = frame.f_code.co_name in ("wait_for", "wait")
        return in_wait and locals_of(frame).get("timeout") is not None
    return any(_blocks_in(frame))


def _blocks_in(frame: FrameType) -> list[TimeLimit | None]:
    """List what a frame has entered, outermost first. None stands for all that is no limit."""
    if not stacks.is_theirs(frame.f_code) or not bytecode.may_enter(frame.f_code):
        return []
    entered = lock_source.read(frame).entered
    scope = Scope.of(frame) if entered else None
    return [block for node in entered if scope for block in _blocks_of(node, scope)]


def _blocks_of(node: ast.expr, scope: Scope) -> Iterator[TimeLimit | None]:
    """A context manager of the user's own stands for what it enters before it yields."""
    manager = evaluate.evaluate(node, scope)
    if limit := manager if type(manager) is TimeLimit else time_limits.of_object(manager):
        yield limit
    elif type(manager) is Scope and (entered := lock_source.read_at_yield(manager.code).entered):
        for inner in entered:
            yield from _blocks_of(inner, manager)
    elif frame := lock_wrappers.generator_of(manager):
        is_limit = time_limits.is_limit_frame(frame)
        yield from [TimeLimit.SET] if is_limit else _blocks_in(frame) or [None]
    else:
        # A limit that is written by hand shows nothing but its name. Believing that name at worst
        # leaves a deadlock to that limit, where doubting it could stop a healthy run.
        maker = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        is_limit = type(manager) is not asyncio.Lock and bool(_SOUNDS_LIKE_A_LIMIT.search(maker))
        yield TimeLimit.SET if is_limit else None
