"""The real locks that a stack holds and wants, seen through whatever wraps them."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType, FunctionType, MethodType
from typing import Any

from deadlockguard._cpython import evaluate, lock_source, lock_wrappers, stacks
from deadlockguard._cpython.evaluate import UNKNOWN, Scope
from deadlockguard._cpython.frames import locals_of

LOCK, RLOCK = type(threading.Lock()), type(threading.RLock())

_ASYNC_ACQUIRE = asyncio.Lock.acquire.__code__
_DEEPEST_CALL = 3

#: A lock, and whether a `with` is on that very lock.
_Hold = tuple[Any, bool]


@dataclass(frozen=True)
class Claim:
    """One real lock that a stack holds or wants."""

    lock: Any
    #: Whether a `with` is on this very lock, and so keeps its bound `__exit__` alive.
    by_with: bool
    #: What the user calls the lock, or the thing that wraps it.
    named: Any
    #: The expression that took it, and the stack down to the frame that has that expression.
    node: ast.expr
    frames: list[FrameType]

    @property
    def label(self) -> str:
        theirs = [frame for frame in self.frames if stacks.is_theirs(frame.f_code)]
        return evaluate.label(self.node, self.named, theirs or self.frames)

    @property
    def site(self) -> str | None:
        """The line that asked for it, and not one inside a context manager that it used."""
        entering = (i for i, frame in enumerate(self.frames) if _is_entering(frame))
        return stacks.best_site(self.frames[: next(entering, None)])


def _is_entering(frame: FrameType) -> bool:
    return frame.f_code.co_name in ("__enter__", "__aenter__")


def held_in(frames: list[FrameType]) -> Iterator[Claim]:
    for index, frame in enumerate(frames):
        for use in lock_source.read(frame).held if stacks.is_theirs(frame.f_code) else ():
            for lock, by_with in _held_through(use, Scope.of(frame)):
                yield Claim(lock, by_with, lock, use.lock, frames[: index + 1])


def _held_through(use: lock_source.Use, scope: Scope) -> list[_Hold]:
    taken = evaluate.evaluate(use.lock, scope)
    holds = _holds_of(taken, use.by_with, scope.depth)
    if not holds:
        return []
    released = [evaluate.evaluate(node, scope) for node in use.released]
    suspects = [UNKNOWN, taken, *(lock for lock, _ in holds)]
    if any(other is suspect for other in released for suspect in suspects):
        return []
    called = (evaluate.evaluate(node, scope) for node in use.called)
    return [] if any(_lets_go(function, _DEEPEST_CALL) for function in called) else holds


def _holds_of(taken: Any, by_with: bool, depth: int) -> list[_Hold]:
    """Return the locks that are held because `taken` has been entered or acquired."""
    kind = type(taken)
    if kind in (LOCK, RLOCK, asyncio.Lock):
        return [(taken, by_with)] if _is_locked(taken) else []
    if kind in (threading.Condition, asyncio.Condition):
        return _holds_of(lock_wrappers.lock_of(taken), False, depth)
    if kind in (contextlib.ExitStack, contextlib.AsyncExitStack):
        return [
            hold
            for each in lock_wrappers.entered_on(taken)
            for hold in _holds_of(each, True, depth)
        ]
    if frame := lock_wrappers.generator_of(taken):
        return [(claim.lock, claim.by_with) for claim in held_in([frame])]
    if kind is Scope:
        uses = lock_source.read_at_yield(taken.code).held
        return [hold for use in uses for hold in _held_through(use, taken)]
    return _holds_of_wrapper(taken, by_with, depth)


def _holds_of_wrapper(wrapper: Any, by_with: bool, depth: int) -> list[_Hold]:
    for method in ("__enter__", "__aenter__") if by_with else ("acquire",):
        if call := evaluate.imagine(evaluate.attribute(wrapper, method), [], {}, depth):
            uses = lock_source.held_on_return(call.code)
            return [hold for use in uses for hold in _held_through(use, call)]
    return []


def _lets_go(function: Any, depth: int) -> bool:
    """Tell whether a function, or one that it calls, may release a lock that it did not take."""
    if type(function) is MethodType:
        function = function.__func__
    if type(function) is not FunctionType:
        return type(function) is type(print) and function.__name__ == "release"
    code = function.__code__
    if stacks.origin(code.co_filename) != "user":
        return False
    if "release" in code.co_names and not lock_source.releases_only_its_own(code):
        return True
    named = [function.__globals__.get(name) for name in code.co_names]
    return depth > 1 and any(_lets_go(callee, depth - 1) for callee in named)


def wanted_in(frames: list[FrameType]) -> Claim | None:
    """Return the lock on which the innermost frame is blocked, with no limit on its wait."""
    if not frames:
        return None
    if stacks.is_theirs(frames[-1].f_code):
        use = lock_source.read(frames[-1]).wanted
        lock = use and evaluate.evaluate(use.lock, Scope.of(frames[-1]))
        is_blocked = use and type(lock) in (LOCK, RLOCK) and _is_locked(lock)
        return Claim(lock, use.by_with, lock, use.lock, frames) if use and is_blocked else None
    is_async = frames[-1].f_code is _ASYNC_ACQUIRE
    lock = locals_of(frames[-1]).get("self") if is_async else lock_wrappers.entering_in(frames[-1])
    if not _is_locked(lock):
        return None
    last = max((i for i, frame in enumerate(frames) if stacks.is_theirs(frame.f_code)), default=0)
    inner = frames[min(last + 1, len(frames) - 1)]
    named = locals_of(inner).get("self") if _is_entering(inner) else lock
    use = lock_source.read(frames[last]).wanted
    by_with = is_async and _is_entering(inner) and named is lock and (use is None or use.by_with)
    return Claim(lock, by_with, named, use.lock if use else ast.Name("a lock"), frames[: last + 1])


def _is_locked(lock: Any) -> bool:
    if type(lock) is RLOCK:
        return rlock_owner(lock) != 0
    return type(lock) in (LOCK, asyncio.Lock) and bool(lock.locked())


def rlock_owner(lock: Any) -> int:
    found = re.search(r"owner=(\d+)", repr(lock))  # An RLock shows its owner in no other way.
    return int(found[1]) if found else 0
