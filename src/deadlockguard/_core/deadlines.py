"""The watchdog's round of the live activities, which enforces deadlines and notices silence."""

from __future__ import annotations

import time
from collections import deque

from deadlockguard._core import diagnosis, notices, reporting, stopping
from deadlockguard._core.activity import Activity
from deadlockguard._core.blocked_loops import BlockedLoops
from deadlockguard._core.contexts import BLOCKING
from deadlockguard._core.outages import Outages
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._core.timer import QUIET
from deadlockguard._cpython import blocking, readings, stacks
from deadlockguard._model.durations import AUTO, NEVER
from deadlockguard._model.incident import Incident
from deadlockguard._model.wording import seconds
from deadlockguard.errors import StallError

#: This many seconds of silence are reported where no `idle_timeout` is set.
STALL = 300.0
#: After this many seconds of stopping calls, their callers get a turn.
_TURN = 0.002


def patrol(now: float) -> float:
    due, quietest = NEVER, now
    overdue, silent = [], []
    # Children come first, because their stop is their caller's progress.
    for activity in reversed(live := list(runtime.live)):
        timer = activity.timer
        if timer.pauses or activity.fenced:
            continue
        if now - timer.progress >= QUIET:
            silent.append(activity)
        elif timer.progress < quietest:
            quietest = timer.progress
        limit = _limit(activity)
        if limit <= now:
            overdue.append(activity)
        elif limit < due:
            due = limit
        elif due == NEVER:
            due = now + STALL
    runtime.watchdog.pace_for(len(live))
    if (silent or overdue) and stacks.debugger_is_stopped():
        for activity in {*silent, *overdue}:
            activity.timer.excuse(now - activity.timer.progress, now)
    _look_at_silent(silent, now)
    runtime.part(Outages).note(overdue, now)
    due = min(due, _enforce_all(overdue, now))
    # One round serves all that have fallen silent since the last.
    routine = max(quietest + QUIET, now + QUIET / 4) + runtime.watchdog.slack
    return due if due == NEVER else min(due, routine)


def silent_at(now: float) -> list[Activity]:
    """Return the activities that have been silent for a while.

    A list that was kept between rounds would outlive them, and the watchdog would then run the
    finalizers of whatever their contexts hold.
    """
    live = reversed(list(runtime.live))
    return [a for a in live if now - a.timer.progress >= QUIET and not (a.timer.pauses or a.fenced)]


def _limit(activity: Activity) -> float:
    timer = activity.timer
    idle_ends = timer.progress + (STALL if timer.idle_limit == NEVER else timer.idle_limit)
    if timer.deadline <= idle_ends or timer.seen("stall") == timer.progress:
        return timer.deadline
    return idle_ends


def _look_at_silent(silent: list[Activity], now: float) -> None:
    loops = runtime.part(BlockedLoops)
    for activity in {a.thread: a for a in silent if a.is_async and a.work.has_deadline}.values():
        loops.look_at(activity, now)
    notices.long_waits(silent, now)


def _enforce_all(overdue: list[Activity], now: float) -> float:
    """Work in turns that are too short for Python to take the GIL away while we hold the mutex.

    Otherwise the callers just woken would queue for the mutex, and each would get its fallback only
    when all had been stopped.
    """
    due, waiting = NEVER, deque(overdue)
    with readings.shared():
        while waiting:
            with mutex:
                turn_ends = time.thread_time() + _TURN
                while waiting and time.thread_time() < turn_ends:
                    due = min(due, _enforce_if_due(waiting.popleft(), now))
            time.sleep(_TURN / 20)
    return due


def _enforce_if_due(activity: Activity, now: float) -> float:
    if _limit(activity) <= now and not activity.fenced:
        _enforce(activity, now)
    return NEVER if activity.fenced else min(max(_limit(activity), now + BLOCKING), now + QUIET)


def _enforce(activity: Activity, now: float) -> None:
    timer = activity.timer
    if activity.moved and activity.wake is None:
        return  # Its result is ready, and a busy caller has yet to collect it.
    if runtime.part(BlockedLoops).excuse(activity, now):
        return
    leaves = diagnosis.leaves(activity)
    if any(blocking.blocked_in(leaf.frames()) == blocking.PROMPT for leaf in leaves):
        timer.excuse(QUIET, now)  # It waits for a person, in `input()`.
    elif timer.deadline <= now:
        _pass_deadline(activity, now)
    elif timer.idle_limit != NEVER:
        _stall(activity, now)
    elif timer.first_time("stall", timer.progress) and leaves == [activity]:
        reporting.report(_silence(activity, "", now), activity)


def _pass_deadline(activity: Activity, now: float) -> None:
    work, timer = activity.work, activity.timer
    whose = "its fallback is " if work.kind == "fallback" else ""
    learned = "learned " if work.policy.timeout is AUTO else ""
    time_out(activity, f"{whose}past its {learned}{work.limit_name} of {seconds(timer.limit)}", now)
    if activity.observes:
        timer.lift_deadline()
    elif learned and activity.fenced:
        runtime.durations.stopped(work.kind, activity.qualified_name, timer.limit)


def _stall(activity: Activity, now: float) -> None:
    incident = _silence(activity, " (idle_timeout)", now)
    with mutex:
        if _limit(activity) <= now:  # It may have made progress meanwhile.
            _stop(activity, incident)
            activity.timer.first_time("stall", activity.timer.progress)


def _silence(activity: Activity, setting: str, now: float) -> Incident:
    silence = now - activity.timer.progress
    detail = f"no progress for {seconds(silence)}{setting}"
    return diagnosis.describe("stall", activity, detail, silence, now)


def time_out(activity: Activity, detail: str, now: float) -> bool:
    """Stop an activity as its timeout does. Return False if it had ended, or is only observed."""
    lasted = now - activity.timer.started
    return _stop(activity, diagnosis.describe("timeout", activity, detail, lasted, now))


def _stop(activity: Activity, incident: Incident) -> bool:
    incident.victim = activity.name
    return stopping.stop(activity, StallError(incident))
