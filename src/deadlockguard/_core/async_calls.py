"""Runs a stretch of async code for an activity, in its caller's task.

A task of its own would cost more than all the rest of the guard, and change what the code sees.
But awaiting it directly would trap the caller if it ignored cancellation. So we pass each step
through, and can stop doing so: what will not unwind is then finished in the background.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from types import CoroutineType
from typing import Any

from deadlockguard._core import clock, contexts
from deadlockguard._core.activity import Activity, active
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._core.unwinding import Unwinding
from deadlockguard._core.work import Args, Kwargs
from deadlockguard._cpython import tasks
from deadlockguard._model.durations import NEVER
from deadlockguard.errors import Abandoned, IncidentError

#: A cancelled coroutine gets this many seconds to clean up before its caller goes on without it.
GRACE = 0.1
#: If it is then cancelled again, it gets this many turns of its event loop, however busy that is.
_TURNS_TO_CLEAN_UP = 100


class _LeftBehind(set["asyncio.Task[None]"]):
    """The tasks that finish abandoned coroutines. An event loop holds its tasks only weakly."""


async def run_inline(
    activity: Activity, function: Callable[..., Awaitable[Any]], args: Args, kwargs: Kwargs
) -> Any:
    activity.enter(sys._getframe(), is_async=True)
    token = active.set(activity)
    driver = None
    try:
        driver = _Driver(activity, function(*args, **kwargs))
        activity.wake_with(driver)
        if activity.fenced:  # It was stopped before it could be woken.
            driver.close()
            raise Abandoned
        return await driver
    except asyncio.CancelledError:
        if driver is not None and driver.was_our_cancellation():
            raise Abandoned from None
        raise
    finally:
        if driver is not None:
            driver.finish()
        try:  # noqa: SIM105 (`suppress` would be a tenth of the cost of the call)
            active.reset(token)
        except ValueError:  # It was left behind, or is being collected, in another context.
            pass
        activity.leave()


class _Driver(Generator[Any, Any, Any]):
    __slots__ = (
        "_activity",
        "_awaited",
        "_cancelled",
        "_cancels",
        "_giving_up",
        "_scope",
        "_task",
        "cr_await",
    )

    def __init__(self, activity: Activity, awaitable: Any) -> None:
        # This is the name by which readers of stacks follow a chain of coroutines.
        self.cr_await = awaitable if type(awaitable) is CoroutineType else awaitable.__await__()
        self._activity = activity
        task = activity.runs_on
        self._task: Any = task
        self._awaited: Any = None
        self._cancels = 0 if isinstance(task, int) else tasks.cancellations(task)
        self._scope = tasks.anyio_scope(task)
        self._cancelled = self._giving_up = False

    def __await__(self) -> Generator[Any, Any, Any]:
        return self

    def __next__(self, resume: Callable[[Any], Any] | None = None, value: Any = None) -> Any:
        """Run one step. A task resumes its coroutine through this, so nothing stands between."""
        if self._giving_up:
            self._leave_behind()
            raise asyncio.CancelledError
        timer = self._activity.timer
        timer.resumed = clock.now()
        try:
            awaited = self._awaited = resume(value) if resume else self.cr_await.send(None)
        finally:
            timer.resumed = None
        return awaited

    def send(self, value: Any) -> Any:
        return self.__next__(self.cr_await.send, value)

    def throw(self, kind: Any, error: Any = None, traceback: Any = None) -> Any:
        return self.__next__(self.cr_await.throw, kind if error is None else error)

    def close(self) -> None:
        self.cr_await.close()

    def __call__(self) -> None:
        """Cancel the coroutine, from any thread."""
        task = self._task
        if isinstance(task, asyncio.Task):
            with suppress(RuntimeError):  # The loop has closed.
                task.get_loop().call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self._task is not None and not self._cancelled:
            self._cancelled = True
            self._task.get_loop().call_later(GRACE, self._give_up)
            tasks.cancel(self._task, contexts.serves_others)

    def _give_up(self) -> None:
        if self._task is not None:
            self._giving_up = True
            tasks.force_awake(self._task)

    def was_our_cancellation(self) -> bool:
        """Say no if another's came as well, or if the stop is an outer activity's to answer."""
        if not self._cancelled or not isinstance(self._activity.verdict, IncidentError):
            return False
        return bool(tasks.cancellations(self._task) <= self._cancels + 1)

    def finish(self) -> None:
        if self._cancelled:
            tasks.uncancel(self._task)
            with mutex:  # As it unwound, it may have cancelled tasks that were awaiting threads.
                runtime.part(Unwinding).add_jobs(self._activity)
        self._task = None

    def _leave_behind(self) -> None:
        finishing = _finish_alone(self.cr_await, self._awaited)
        finishing.send(None)  # A task that is cancelled before its first step would run nothing.
        task = asyncio.get_running_loop().create_task(finishing)
        tasks.hand_over(self.cr_await, task)
        tasks.hand_over_anyio_scopes(self._task, task, self._scope)
        self._activity.leave_running(NEVER, {task: False})
        left_behind = runtime.part(_LeftBehind)
        left_behind.add(task)
        task.add_done_callback(left_behind.discard)
        runtime.innermost[self._task] = self._activity


async def _finish_alone(steps: Any, awaited: Any) -> None:
    """Its result is dropped. A cancellation is passed on, and soon after that it is closed.

    That cancellation may come from one of its own timeouts, or from the end of `asyncio.run`,
    which it must not hold up.
    """
    turns_left, is_patient = NEVER, False
    with suppress(BaseException):
        while turns_left:
            error, turns_left = None, turns_left - 1
            try:
                await (asyncio.wait([awaited]) if is_patient else asyncio.sleep(0))
            except asyncio.CancelledError as cancelled:
                turns_left = min(turns_left, _TURNS_TO_CLEAN_UP)
                if awaited is None or not awaited.cancel(*cancelled.args):
                    error = cancelled
            if error is not None or awaited is None or awaited.done():
                awaited = steps.send(None) if error is None else steps.throw(error)
                if awaited is not None:
                    awaited._asyncio_future_blocking = False  # A task does this too.
            is_patient = awaited is not None and turns_left == NEVER
    # Left to the garbage collector, these would print errors that the user can do nothing about.
    if awaited is not None:
        awaited.add_done_callback(lambda future: future.cancelled() or future.exception())
    with suppress(BaseException):
        steps.close()
