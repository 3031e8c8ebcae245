"""Runs a stretch of sync code for an activity: in place, or on a worker that can be left behind."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from threading import get_ident
from typing import Any

from deadlockguard._core import stopping, watchdog
from deadlockguard._core.activity import Activity, active, inside
from deadlockguard._core.work import Args, Kwargs
from deadlockguard._core.workers import Worker
from deadlockguard._cpython import stacks
from deadlockguard._cpython.thread_or_task import settle_soon
from deadlockguard.errors import Abandoned

#: A result, or an error. That is taken out of its list, so that its traceback is in no cycle.
_Outcome = tuple[Any, list[BaseException]]
_LEFT_BEHIND: _Outcome = (None, [])

# How sqlite3 and signal complain of being used on another thread.
_WRONG_THREAD = ("can only be used in that same thread", "only works in main thread")


def move_of(activity: Activity, movable: bool) -> WorkerCall | None:
    """Moving breaks code that is tied to its thread, so it takes a reason that the user gave."""
    work = activity.work
    if work.policy.in_place or not (
        movable or work.moves or (work.is_leaf and activity.run.bounded)
    ):
        return None
    try:
        return WorkerCall(activity)
    except RuntimeError:
        if watchdog.is_exiting():
            return None
        raise


def run_here(activity: Activity, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    activity.enter()
    token = active.set(activity)
    try:
        return function(*args, **kwargs)
    finally:
        active.reset(token)
        activity.leave()


class WorkerCall:
    """An activity's stay on one worker, in one context, however many stretches it runs there."""

    __slots__ = ("_activity", "_context", "_worker", "busy")

    def __init__(self, activity: Activity) -> None:
        self._worker = Worker.take()
        activity.moved = True
        self._activity = activity
        self._context = copy_context()
        self._context.run(active.set, activity)
        self.busy = False

    def run(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        activity = self._activity
        outcomes: SimpleQueue[_Outcome] = SimpleQueue()
        activity.enter()
        try:
            self._submit(outcomes.put, function, args, kwargs)
            outcome = outcomes.get()
        except BaseException:  # a signal handler raised, which would have interrupted the call
            stopping.abandon(activity)
            raise
        finally:
            activity.leave()
        return self._unwrap(outcome)

    async def arun(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """As with `asyncio.to_thread`, a cancelled caller leaves the call to run to its end."""
        finished: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        self._activity.is_async = True
        self._activity.enter()
        try:
            self._submit(partial(settle_soon, finished), function, args, kwargs)
            outcome = await finished
        finally:
            self._activity.leave()
        return self._unwrap(outcome)

    def _submit(
        self,
        put: Callable[[_Outcome], object],
        function: Callable[..., Any],
        args: Args,
        kwargs: Kwargs,
    ) -> None:
        self._activity.wake = lambda: put(_LEFT_BEHIND)
        if self._activity.fenced:  # it was stopped before it could be woken
            put(_LEFT_BEHIND)
            return
        self.busy = True
        self._worker.submit(lambda: put(self._context.run(self._call, function, args, kwargs)))

    def _call(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> _Outcome:
        activity = self._activity
        thread = activity.runs_on = activity.thread = get_ident()
        inside[thread] = activity
        try:
            return function(*args, **kwargs), []
        except BaseException as error:
            return None, [error]
        finally:
            inside.pop(thread, None)
            activity.wake = None
            self.busy = False

    def _unwrap(self, outcome: _Outcome) -> Any:
        result, errors = outcome
        if outcome is _LEFT_BEHIND:
            raise Abandoned
        if not errors:
            return result
        error = errors.pop()
        _point_to_in_place(error, self._activity)
        context = error.__context__
        try:
            raise error
        finally:
            if context is not None:  # raising it again put what the caller is handling there
                error.__context__ = context
            del error, context

    def share_context(self) -> None:
        """Let the caller see the context variables that the call set, as it would in place."""
        for variable, value in self._context.items():
            if variable is not active and variable.get(self) is not value:
                variable.set(value)

    def end(self, tidy: Callable[[], object] | None = None) -> None:
        """Give the worker back. `tidy` runs on it first, whenever it is free."""
        if tidy is not None:
            self._worker.submit(lambda: self._context.run(self._call, tidy, (), {}))
        if self.busy or tidy is not None:
            self._worker.leave_behind()
        else:
            self._worker.release()


def _point_to_in_place(error: BaseException, activity: Activity) -> None:
    message = error.args[0] if error.args else None
    if not isinstance(message, str) or "in_place" in message or not activity.work.moves:
        return
    if any(complaint in message for complaint in _WRONG_THREAD):
        advice = (
            f"deadlockguard ran {activity.name} on another thread, so as to be able to stop it."
        )
        error.args = (f"{message} ({advice} Set in_place=True to prevent that.)", *error.args[1:])


stacks.ENTRANCES.update((run_here.__code__, WorkerCall._call.__code__))
