"""Makes a call as an activity, with its retries and its fallback. Adapters call these."""

from __future__ import annotations

import inspect
import sys
from functools import partial
from typing import Any

from deadlockguard._core import reporting
from deadlockguard._core.activity import Activity, active
from deadlockguard._core.async_calls import run_inline
from deadlockguard._core.attempts import Attempts, Function, to_its_end
from deadlockguard._core.sync_calls import worker_for
from deadlockguard._core.waiting import ablock, block
from deadlockguard._core.work import Args, Kwargs, Work
from deadlockguard.errors import Abandoned

__all__ = ["Function", "acall", "call", "to_its_end"]


def call(
    work: Work, function: Function, args: Args, kwargs: Kwargs, *, movable: bool = False
) -> Any:
    """Call a sync function.

    `movable` says that this thread was made for this one call, so that nobody can tell if it moves.
    """
    attempts = Attempts(work, function, args, kwargs)
    try:
        while True:
            with attempts:
                while attempts.must_wait and (wait := attempts.next_wait()):
                    block(wait)
                if attempts.fallback is not None:
                    if attempts.is_skipped:
                        return attempts.succeeded(attempts.function())
                    function = partial(to_its_end, attempts.function)
                    args, kwargs = attempts.args, attempts.kwargs
                with attempts.activity as activity:
                    activity.work.starting(activity, args, kwargs)
                    if worker := worker_for(activity, movable):
                        result = worker.run_once(function, args, kwargs)
                    else:
                        # This is `run_here`, written out so that recursion costs one frame less.
                        activity.enter(sys._getframe())
                        token = active.set(activity)
                        try:
                            if activity.fenced:  # It was stopped before it could be seen here.
                                raise Abandoned
                            result = function(*args, **kwargs)
                        finally:
                            try:
                                active.reset(token)
                            finally:  # An exception that unwinding left pending lands above.
                                activity.leave()
                return attempts.succeeded(result)
    finally:
        attempts.close(attempts.activity)
        if attempts.activity.unsettled:
            reporting.see_delivered(attempts.activity)


async def acall(
    work: Work, function: Function, args: Args, kwargs: Kwargs, *, sync: bool = False
) -> Any:
    """Await an async function, or with `sync`, a sync one that runs on a worker."""
    attempts = Attempts(work, function, args, kwargs)
    may_await = True
    try:
        while True:
            with attempts:
                while attempts.must_wait and (wait := attempts.next_wait(is_async=True)):
                    await ablock(wait)
                if attempts.fallback is not None:
                    if attempts.is_skipped:
                        return attempts.succeeded(attempts.function())
                    function, args, kwargs = attempts.function, attempts.args, attempts.kwargs
                    sync = not inspect.iscoroutinefunction(function)
                with attempts.activity as activity:
                    activity.work.starting(activity, args, kwargs)
                    run = _run_sync if sync else run_inline
                    result = await run(activity, function, args, kwargs)
                return attempts.succeeded(result)
    except GeneratorExit:
        may_await = False  # The coroutine is being closed.
        raise
    finally:
        attempts.close(attempts.activity)
        if attempts.activity.unsettled and may_await:
            await reporting.asee_delivered(attempts.activity)


async def _run_sync(activity: Activity, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Run a sync function for async code, on a worker where it can be left behind."""
    worker = worker_for(activity, movable=True, is_async=True)
    assert worker is not None
    try:
        result = await worker.arun(function, args, kwargs)
    finally:
        worker.end()
    if activity.work.kind == "fallback" and inspect.isawaitable(result):
        return await run_inline(activity, lambda: result, (), {})
    return result
