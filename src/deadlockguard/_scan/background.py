"""Runs what may block on one of the core's workers, so that it cannot overrun the budget."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from deadlockguard._core.runtime import runtime
from deadlockguard._scan.records import OutOfTime

T = TypeVar("T")


def within(seconds: float, job: Callable[[], T]) -> T:
    """Return the job's result, or leave it running and raise `OutOfTime`."""
    if seconds <= 0:
        raise OutOfTime
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    runtime.workers.start(run)
    if not wait([future], seconds).done:
        raise OutOfTime
    return future.result()
