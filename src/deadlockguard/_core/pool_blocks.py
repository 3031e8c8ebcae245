"""Makes the jobs of a `with ThreadPoolExecutor()` block part of the activity that opened it.

A standard pool passes no context on, so its jobs' model calls would have no limit, and would go on
after a stop. The end of the block waits for those jobs, so they cannot be work that outlives the
call. Any other pool may serve other callers, and is left alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from deadlockguard._core.activity import active, current
from deadlockguard._cpython import pools


@functools.cache
def watch() -> None:
    real = ThreadPoolExecutor.__enter__

    @functools.wraps(real)
    def enter(self: Any) -> Any:
        activity = current() if type(self) is ThreadPoolExecutor else None
        if activity is not None and activity.mode != "off":
            self.submit = functools.partial(_submit, self.submit, activity.id)
        return real(self)

    ThreadPoolExecutor.__enter__ = enter  # type: ignore[method-assign]


def _submit(
    submit: Callable[..., Future[Any]], opener: int, job: Any, /, *args: Any, **kwargs: Any
) -> Future[Any]:
    activity = current()
    if activity is not None and activity.id == opener and pools.context_of(job) is None:
        job = pools.WithVariable(job, active, activity)
    return submit(job, *args, **kwargs)
