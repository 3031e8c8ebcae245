"""Lays the requests of a `with ThreadPoolExecutor()` block to the activity that opened it.

A standard pool passes no context on, so its jobs' model calls would have no limit, and would go on
after a stop. The end of the block waits for those jobs, so they cannot be work that outlives the
call. Any other pool may serve other callers, and is left alone.

The jobs do not join the activity in any other way. They would then share its values, and inherit
limits that move their code off the threads that the pool has set up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import Any

from deadlockguard._core.activity import Activity, active, after_its_end, current
from deadlockguard._cpython import pools
from deadlockguard._cpython.thread_or_task import current_thread_or_task

_opener: ContextVar[Activity | None] = ContextVar("deadlockguard_pool_opener", default=None)


def requester() -> Activity | None:
    """Return the activity that a request from this code is made for."""
    opener = _opener.get()
    if opener is None or active.get() is not None:
        return current()
    return after_its_end(opener) if opener.fenced or opener.over else opener


@functools.cache
def watch() -> None:
    real = ThreadPoolExecutor.__enter__

    @functools.wraps(real)
    def enter(self: Any) -> Any:
        activity = requester() if type(self) is ThreadPoolExecutor else None
        if activity is not None and activity.mode != "off":
            self.submit = functools.partial(_submit, self.submit, activity.id)
        return real(self)

    ThreadPoolExecutor.__enter__ = enter  # type: ignore[method-assign]


def _submit(
    submit: Callable[..., Future[Any]], opener: int, job: Any, /, *args: Any, **kwargs: Any
) -> Future[Any]:
    activity = requester()
    is_openers = activity is not None and activity.id == opener and not _is_in_a_request(activity)
    if is_openers and pools.context_of(job) is None:
        seen_as = Context()  # A stop finds the jobs of a call by their contexts.
        seen_as.run(active.set, activity)
        job = pools.Marked(functools.partial(_run, activity, job), seen_as)
    return submit(job, *args, **kwargs)


def _is_in_a_request(activity: Activity) -> bool:
    """A model that sends its request from a pool has been counted already."""
    return current_thread_or_task() in list((activity.requests or {}).values())


def _run(opener: Activity | None, job: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = _opener.set(opener)
    try:
        return job(*args, **kwargs)
    finally:
        _opener.reset(token)
