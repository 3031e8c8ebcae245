"""Blocks a thread or a task in a wait, once the wait has been checked."""

from __future__ import annotations

import asyncio
import concurrent.futures
from _thread import allocate_lock
from typing import Any

from deadlockguard._core import clock, deadlocks, delivery, reporting, watchdog
from deadlockguard._core.activity import QUIET
from deadlockguard._core.runs import stirred
from deadlockguard._core.runtime import mutex
from deadlockguard._core.wait_graph import Wait, waits
from deadlockguard._cpython.thread_or_task import settle, settle_soon
from deadlockguard._model.durations import NEVER
from deadlockguard._model.incident import Incident, Party
from deadlockguard.errors import Abandoned, IncidentError

#: This many waits that expire within this many seconds, without progress, are a stall.
_EXPIRIES, _EXPIRY_WINDOW = 5, 30.0

#: When every wait is next reviewed, due or not.
_next_sweep = 0.0


def block(wait: Wait) -> Any:
    gate = allocate_lock()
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
        concurrent.futures.wait(reporting.settle([incident]), delivery.PATIENCE)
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
            watchdog.wake_by(min(wait.due, wait.began + QUIET))


def _give_up(wait: Wait) -> None:
    """The strand was cancelled or interrupted, perhaps just as its wait ended."""
    with mutex:
        if wait.done:
            wait.undo()
        else:
            wait.resolve()


def _nobody_will_answer(wait: Wait) -> Incident | None:
    """The incident of a wait outside any guarded call, where no fallback can follow."""
    if not isinstance(wait.error, IncidentError):
        return None
    callers = wait.activity.lineage() if wait.activity else ()
    return None if any(a.work.kind != "block" for a in callers) else wait.error.incident


def _outcome(wait: Wait) -> Any:
    if wait.error is not None:
        raise wait.error
    if wait.activity is not None and not wait.expired:
        wait.activity.touch(clock.now())
    return wait.result


def _review(wait: Wait, now: float) -> None:
    wait.review(now)
    if not wait.done and now >= wait.expires:
        wait.expired = True
        if wait.expires > wait.began:  # a wait with no time at all is only a look
            _count_expiry(wait, now)
        wait.expire()


def _count_expiry(wait: Wait, now: float) -> None:
    activity = wait.activity
    if activity is None:
        return
    progress, earlier = activity.expiries or (activity.progress, [])
    recent = [t for t in earlier if progress == activity.progress and now - t <= _EXPIRY_WINDOW]
    activity.expiries = activity.progress, [*recent[-_EXPIRIES:], now]
    if len(recent) + 1 == _EXPIRIES:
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


def sweep_now() -> None:
    """Have every wait reviewed, since a lock's holder may have been abandoned."""
    global _next_sweep
    if waits:
        _next_sweep = 0.0
        watchdog.wake_by(clock.now())


def _review_all(now: float) -> float:
    """End the waits that have expired or are in vain."""
    global _next_sweep
    sweep = not now < _next_sweep <= now + QUIET
    if sweep:
        _next_sweep = now + QUIET
    due = NEVER
    for run in list(stirred):
        when = stirred.pop(run)
        with mutex:
            for alike in (run.expecting or {}).values():
                for wait in alike:
                    # Once now, so that a stream of endings cannot put it off, and once when due.
                    wait.due = min(wait.due, now)
        if when > now:
            due = min(due, stirred.setdefault(run, when))
    for wait in list(waits.values()):
        if sweep or wait.due <= now:
            with mutex:
                wait.due = wait.expires
                if not wait.done:
                    _review(wait, now)
                if not wait.has_one_blocker:
                    deadlocks.check(wait)  # it may have lost its last way out
        if not wait.done:
            due = min(due, wait.due, _next_sweep)
    return due


watchdog.duties.append(_review_all)
