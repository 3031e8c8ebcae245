"""Stops an activity from outside, and fences all that it has started."""

from __future__ import annotations

from deadlockguard._core import clock, reporting, waiting
from deadlockguard._core.activity import Activity
from deadlockguard._core.runtime import mutex
from deadlockguard._core.wait_graph import waits, waits_of
from deadlockguard._cpython import concurrency
from deadlockguard._model.incident import Step
from deadlockguard.errors import Abandoned, IncidentError

#: Seconds for which code that was told to unwind may hold its locks before their waiters give up.
UNWINDING = 1.0


def stop(activity: Activity, error: IncidentError) -> bool:
    """Make `activity` end with `error`, and record its incident. False if it had already ended."""
    with mutex:
        activity.verdicts.append(error)
        if activity.verdicts[0] is not error or activity.fenced:
            return False
        if not error.incident.steps:
            error.incident.steps.append(Step("stopped"))
        reporting.record(error.incident, activity)
        activity.touch(clock.now())  # its callers get their full time to carry on without it
        _fence(activity)
    return True


def abandon(activity: Activity) -> None:
    """Fence an activity whose caller has gone, such as by KeyboardInterrupt. It is no incident."""
    with mutex:
        if not activity.fenced:
            activity.verdicts.append(Abandoned())
            _fence(activity)


def _fence(activity: Activity) -> None:
    now = clock.now()
    family = [activity]
    for member in family:
        member.fenced = True  # before its children are read: see Activity.__enter__
        if member is not activity:
            member.verdicts.append(Abandoned())
        family += [child for child in list(member.children) if not child.fenced]
    for member in family:
        # Code in a coroutine or in one of our waits is about to unwind. Other code may never.
        unwinds = not isinstance(member.runs_on, int) or member.runs_on in waits
        member.lost = now + UNWINDING if unwinds else now
    concurrency.detach_pool_threads(family)
    for wait in [wait for member in family for wait in waits_of.get(member, ())]:
        if not wait.done:
            wait.resolve(error=Abandoned())
    waiting.sweep_now()
    woken = set()
    for member in family:
        wake = member.wake
        # One cancellation unwinds every coroutine of a task, and the outermost answers for it.
        if wake is not None and (member.moved or member.runs_on not in woken):
            woken.add(member.runs_on)
            wake()
