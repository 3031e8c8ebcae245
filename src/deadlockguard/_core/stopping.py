"""Stops an activity from outside, together with all that is part of its call.

Guarantees:
- The caller gets control back at once wherever that is possible: a coroutine is cancelled, a call
  on a worker is left behind, and a guarded wait is ended.
- Blocked sync code is then unwound, at most once for each thread, by the watchdog.
- Only the stopped call is touched. That is its own thread or task, its guarded calls, and the
  threads and tasks with its context that it was waiting for, unless another caller was as well.
- In observe mode nothing is stopped, and the incident says what would have been done.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from contextvars import Context

from deadlockguard._core import clock, contexts, reporting, waiting
from deadlockguard._core.activity import Activity
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._core.unwinding import UNWINDING, Unwinding
from deadlockguard._cpython import readings
from deadlockguard._cpython.thread_or_task import ThreadOrTask
from deadlockguard._model.incident import Step
from deadlockguard.errors import Abandoned, IncidentError


def stop(activity: Activity, error: IncidentError) -> bool:
    """Make `activity` end with `error`, and record its incident. Return False if it goes on."""
    with mutex:
        if activity.observes:
            reporting.observe(error.incident, activity)
            return False
        if not activity.stop(error):
            return False
        if not error.incident.steps:
            error.incident.steps.append(Step("stopped"))
        reporting.record(error.incident, activity)
        # Its callers get their full time to carry on without it.
        activity.timer.touch(clock.now())
        _fence(activity)
    return True


def abandon(activity: Activity, reason: BaseException | None = None) -> None:
    """Fence an activity whose caller has gone, such as by KeyboardInterrupt. It is no incident."""
    with mutex:
        if not activity.fenced and not activity.observes:
            activity.stop(reason or Abandoned())
            _fence(activity)


def _fence(activity: Activity) -> None:
    with readings.shared():
        family = [activity]
        for member in family:
            # Each is stopped before its children are read: see `Activity.__enter__`.
            member.stop(Abandoned())
            _note_awaited(member)
            for child in [child for child in list(member.children) if not child.fenced]:
                if _is_part_of(member, child):
                    family.append(child)
                else:
                    child.leave_parent()
        _release_threads(family)
    for loop in contexts.loops_of(family):
        if asyncio.current_task(loop) is not None:
            # The task may be halfway through handing a call to a pool, which does not show it yet.
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_look_again, family, context=Context())
    for wait in [wait for member in family for wait in runtime.waits_of.get(member, ())]:
        if not wait.done and wait.activity and wait.activity.includes(wait.runs_on):
            wait.resolve(error=Abandoned())
    waiting.review_soon()
    _wake_callers(family)


def _note_awaited(member: Activity) -> None:
    if member.fenced:
        awaited = contexts.all_waited_for(member.runs_on) if member.runs_on else {}
        if isinstance(member.runs_on, int):
            awaited = dict.fromkeys(contexts.only_started(member, awaited), True) | awaited
        member.leave_running(clock.now() + UNWINDING, awaited)


def _is_part_of(member: Activity, child: Activity) -> bool:
    """Tell a call's own child from one that a batcher or worker, started by it, is running."""
    if child.work.outlives_caller:
        return False
    if child.work.kind == "task":
        return True  # The framework waits for it, wherever it runs.
    if not child.caller or member.includes(child.caller, child.thread):
        return True
    return contexts.is_one_call(child.caller, child.thread) and not contexts.is_shared(child.caller)


def _look_again(family: list[Activity]) -> None:
    with mutex, readings.shared():
        for member in family:
            _note_awaited(member)
        _release_threads(family)


def _wake_callers(family: list[Activity]) -> None:
    woken = set()
    for member in family:
        wake = member.wake
        # One cancellation unwinds every coroutine of a task, and the outermost answers for it.
        if wake is not None and member.fenced and (member.moved or member.runs_on not in woken):
            woken.add(member.runs_on)
            wake()


def _is_on_its_thread(runs_on: ThreadOrTask) -> bool:
    """Say no for a suspended task, which is cancelled instead. One that runs may be blocked."""
    return isinstance(runs_on, int) or asyncio.current_task(runs_on.get_loop()) is runs_on


def _release_threads(family: list[Activity]) -> None:
    """Keep stopped work from holding up its pools and the exit, and have it unwound."""
    stopped = [member for member in family if member.fenced]
    unwinding = runtime.part(Unwinding)
    for member in stopped:
        if member.requests or (member.frame and _is_on_its_thread(member.runs_on)):
            unwinding.add(member)
    awaited = {other for member in stopped for other in member.awaited}
    unwinding.add_jobs(family[0], awaited, contexts.loops_of(stopped))
