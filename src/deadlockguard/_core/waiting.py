"""Blocks a thread or a task in a wait, once the wait has been checked."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from typing import Any

from deadlockguard._core import clock, deadlocks, reporting
from deadlockguard._core.delivery import PATIENCE
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._core.timer import QUIET
from deadlockguard._core.wait_graph import Wait
from deadlockguard._cpython.thread_or_task import settle, settle_soon
from deadlockguard._model.durations import NEVER
from deadlockguard._model.incident import Incident, Party
from deadlockguard.errors import Abandoned, IncidentError

#: This many waits that expire within this many seconds, without progress, are a stall.
_EXPIRIES, _EXPIRY_WINDOW = 5, 30.0


def block(wait: Wait) -> Any:
    gate = threading.Lock()
    gate.acquire()

    def signal() -> bool:
        gate.release()
        return True

    wait.signal = signal
    try:
        _begin(wait)
        gate.acquire()
    except BaseException:
        _give_up(wait)
        raise
    if (incident := _nobody_will_answer(wait)) is not None:
        concurrent.futures.wait(reporting.settle([incident]), PATIENCE)
    return _outcome(wait)


async def ablock(wait: Wait) -> Any:
    loop = asyncio.get_running_loop()
    woken: asyncio.Future[None] = loop.create_future()

    def signal() -> bool:
        if asyncio._get_running_loop() is not loop:
            return settle_soon(woken)
        settle(woken)
        return True

    wait.signal, wait.is_async = signal, True
    try:
        _begin(wait)
        await woken
    except BaseException:
        _give_up(wait)
        raise
    if (incident := _nobody_will_answer(wait)) is not None:
        await reporting.await_receipts(reporting.settle([incident]))
    return _outcome(wait)


def _begin(wait: Wait) -> None:
    with mutex:
        if wait.activity is not None and wait.activity.fenced:
            wait.done = True
            raise Abandoned
        wait.begin()
        if not wait.done:
            _review(wait, wait.began)
            deadlocks.check(wait)
        if not wait.done:
            runtime.watchdog.wake_by(min(wait.due, wait.began + QUIET))


def _give_up(wait: Wait) -> None:
    """End the wait of code that was cancelled or interrupted, perhaps just as it was granted."""
    with mutex:
        if wait.done:
            wait.undo()
        else:
            wait.resolve()


def _nobody_will_answer(wait: Wait) -> Incident | None:
    """Return the incident of a wait outside any guarded call, where no fallback can follow."""
    if not isinstance(wait.error, IncidentError):
        return None
    callers = wait.activity.lineage() if wait.activity else ()
    return None if any(a.work.kind != "block" for a in callers) else wait.error.incident


def _outcome(wait: Wait) -> Any:
    if isinstance(wait.error, IncidentError):
        reporting.tell_of_detection(wait.error.incident)
    if wait.error is not None:
        raise wait.error
    if wait.activity is not None and not wait.expired:
        wait.activity.timer.touch(clock.now())
    return wait.result


def _review(wait: Wait, now: float) -> None:
    wait.review(now)
    if not wait.done and now >= wait.expires:
        wait.expired = True
        if wait.expires > wait.began:  # A wait with no time at all is only a look.
            _count_expiry(wait, now)
        wait.expire()


def _count_expiry(wait: Wait, now: float) -> None:
    activity = wait.activity
    if activity is None:
        return
    recent = activity.timer.count_expiry(now, _EXPIRY_WINDOW)
    if len(recent) == _EXPIRIES:
        incident = Incident(
            "stall",
            [wait.name, wait.label],
            detail=f"{_EXPIRIES} waits in a row expired",
            parties=[Party(wait.name, [], wait.label, now - recent[0], wait.site)],
            resources=[wait.label],
            fix=f"find out why {wait.label} never comes, and give up after a few tries.",
            time_to_detect=now - recent[0],
        )
        reporting.report(incident, activity)


def review_soon() -> None:
    """Have every wait reviewed, since a lock's holder may have been abandoned."""
    if runtime.waits:
        runtime.part(WaitReview).next_of_all = 0.0
        runtime.watchdog.wake_by(clock.now())


class WaitReview:
    """The watchdog's duty of ending the waits that have expired or are in vain."""

    #: This is when every wait is next reviewed, due or not.
    next_of_all = 0.0

    def __call__(self, now: float) -> float:
        all_are_due = not now < self.next_of_all <= now + QUIET
        if all_are_due:
            self.next_of_all = now + QUIET
        due = _hasten_expecting(now)
        for wait in list(runtime.waits.values()):
            if all_are_due or wait.due <= now:
                with mutex:
                    wait.due = wait.expires
                    if not wait.done:
                        _review(wait, now)
                    if not wait.has_one_blocker:
                        deadlocks.check(wait)  # It may have lost its last way out.
            if not wait.done:
                due = min(due, wait.due, self.next_of_all)
        return due


def _hasten_expecting(now: float) -> float:
    """Make the waits of each run in which an activity has ended due now, and again a little later.

    Without the first review, a stream of endings could put the second off for ever.
    """
    due = NEVER
    for run in list(runtime.runs_to_review):
        when = runtime.runs_to_review.pop(run)
        with mutex:
            for alike in (run.expecting or {}).values():
                for wait in alike:
                    wait.due = min(wait.due, now)
        if when > now:
            due = min(due, runtime.runs_to_review.setdefault(run, when))
    return due
