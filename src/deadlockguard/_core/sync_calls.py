"""Runs a stretch of sync code for an activity: in place, or on a worker that can be left behind.

Guarantees:
- Code with no deadline, retries or fallback runs where it would have run unguarded.
- Code that moves keeps its caller's thread waiting. So an executor's bound holds for live work,
  and a stop gives the slot back.
- Code stays on a thread that has state which it would silently lose. It is stopped by unwinding.
"""

from __future__ import annotations

import asyncio
import queue
import sys
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from deadlockguard._core import notices, stopping
from deadlockguard._core.activity import Activity, active
from deadlockguard._core.outages import Outages
from deadlockguard._core.runtime import runtime
from deadlockguard._core.watchdog import is_exiting
from deadlockguard._core.work import Args, Kwargs
from deadlockguard._cpython.thread_or_task import settle_soon
from deadlockguard._model.incident import Incident
from deadlockguard.errors import Abandoned, StallError

#: This is a result, or an error. That is taken out of its list, so its traceback is in no cycle.
_Outcome = tuple[Any, list[BaseException]]
_LEFT_BEHIND: _Outcome = (None, [])

#: These are how sqlite3 and signal complain of being used on another thread.
_WRONG_THREAD = ("can only be used in that same thread", "only works in main thread")


_workers, _outages = runtime.workers, runtime.part(Outages)


def worker_for(activity: Activity, movable: bool, *, is_async: bool = False) -> WorkerCall | None:
    """Return a worker for an activity, or None if it is to run in place."""
    work = activity.work
    if not is_async:
        if not (movable or work.moves or (work.is_leaf and activity.run.bounded)):
            return None
        if work.policy.in_place or activity.observes or _is_tied_to_thread():
            return None
        if _outages.by_name:
            _outages.wait_for_turn(activity)
    if _workers.are_exhausted():
        if work.kind != "fallback" and work.has_deadline:
            _refuse(activity)
        if not is_async:
            return None
    try:
        return WorkerCall(activity)
    except RuntimeError:
        if is_exiting() and not is_async:
            return None
        raise


def _is_tied_to_thread() -> bool:
    """Tell whether this thread has a Streamlit context or an open Django transaction."""
    if getattr(threading.current_thread(), "streamlit_script_run_ctx", None) is not None:
        return True
    connections = getattr(sys.modules.get("django.db"), "connections", None)
    if connections is None or not sys.modules["django.conf"].settings.configured:
        return False
    return any(
        each.in_atomic_block or (each.connection is not None and not each.autocommit)
        for each in connections.all(initialized_only=True)
    )


def _refuse(activity: Activity) -> None:
    incident = Incident(
        "stall",
        [activity.name],
        victim=activity.name,
        detail=f"not started, as {len(_workers.stuck)} threads are stuck in abandoned calls",
        fix="give those calls timeouts of their own, or restart the process.",
    )
    stopping.stop(activity, StallError(incident))
    raise Abandoned


def run_here(activity: Activity, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    activity.enter(sys._getframe())
    token = active.set(activity)
    try:
        return function(*args, **kwargs)
    finally:
        try:
            active.reset(token)
        finally:  # An exception that unwinding left pending lands above.
            activity.leave()


class WorkerCall:
    """An activity's stay on one worker, in one context, however many stretches it runs there."""

    __slots__ = ("_activity", "_context", "_is_busy", "_worker")

    def __init__(self, activity: Activity) -> None:
        self._worker = _workers.take()
        self._worker.acts_as_daemon = threading.current_thread().daemon
        activity.move()
        self._activity = activity
        self._context = copy_context()
        self._context.run(active.set, activity)
        self._is_busy = False

    def run_once(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        try:
            return self.run(function, args, kwargs)
        finally:
            if self._activity.work.shares_context and not self._activity.fenced:
                self._share_context()
            self.end()

    def run(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        activity = self._activity
        # The class is looked up only now, because gevent may have replaced it.
        outcomes: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
        activity.enter()
        try:
            self._submit(outcomes.put, function, args, kwargs)
            outcome = outcomes.get()
        except BaseException as error:
            # A signal handler raised, and unguarded that would have interrupted the call.
            notices.interrupted(activity, error)
            stopping.abandon(activity, error)
            raise
        finally:
            activity.leave()
        return self._unwrap(outcome)

    async def arun(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """As with `asyncio.to_thread`, a cancelled caller leaves the call to run to its end."""
        finished: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        self._activity.enter(is_async=True)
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
        self._activity.wake_with(lambda: put(_LEFT_BEHIND))
        if self._activity.fenced:  # It was stopped before it could be woken.
            put(_LEFT_BEHIND)
            return
        self._is_busy = True
        self._worker.submit(lambda: put(self._context.run(self._call, function, args, kwargs)))

    def _call(
        self, function: Callable[..., Any], args: Args, kwargs: Kwargs, *, is_tidying: bool = False
    ) -> _Outcome:
        activity = self._activity
        activity.arrive(sys._getframe())
        try:
            if activity.fenced and not is_tidying:  # It was stopped before it could be seen here.
                raise Abandoned
            return function(*args, **kwargs), []
        except BaseException as error:
            # Nobody would take a stopped call's error out of its list.
            return _LEFT_BEHIND if activity.fenced else (None, [error])
        finally:
            activity.depart()
            self._is_busy = False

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
            if context is not None:  # Raising it again put what the caller is handling there.
                error.__context__ = context
            del error, context

    def _share_context(self) -> None:
        """Let the caller see the context variables that the call set, as it would in place."""
        for variable, value in self._context.items():
            if variable is not active and variable.get(self) is not value:
                variable.set(value)

    def end(self, tidy: Callable[[], object] | None = None) -> None:
        """Give the worker back. `tidy` runs on it first, whenever it is free."""
        if tidy is not None:
            self._worker.submit(
                lambda: self._context.run(self._call, tidy, (), {}, is_tidying=True)
            )
        # An exception that unwinding left pending must never meet another call.
        if self._is_busy or tidy is not None or self._activity.fenced:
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
