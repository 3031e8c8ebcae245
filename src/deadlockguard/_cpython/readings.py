"""Lets stops that come together share one reading of every thread's stack.

A reading costs time for each thread. Without this, stopping the calls of a thousand threads in an
outage would take a million steps.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

#: Inside `shared`, this has the result of each reader, and until when it is fresh.
_taken: ContextVar[dict[Callable[[], Any], tuple[Any, float]] | None]
_taken = ContextVar("deadlockguard_readings", default=None)


@contextmanager
def shared() -> Iterator[None]:
    earlier = _taken.get()
    token = _taken.set({} if earlier is None else earlier)
    try:
        yield
    finally:
        _taken.reset(token)


def read(reader: Callable[[], T], *, is_brief: bool = False) -> T:
    """Call `reader`. Inside `shared`, its result is reused.

    With `is_brief` that is only for so long that reading takes a twentieth of the time.
    """
    taken = _taken.get()
    if taken is None:
        return reader()
    began = time.monotonic()
    if reader not in taken or (is_brief and began > taken[reader][1]):
        fresh = reader()
        taken[reader] = fresh, began + 20 * (time.monotonic() - began)
    result: T = taken[reader][0]
    return result
