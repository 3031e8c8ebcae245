"""Log lines about long waits. A notice is no incident, and nothing is stopped."""

from __future__ import annotations

import logging
import traceback

from deadlockguard._core import clock, diagnosis
from deadlockguard._core.activity import Activity, is_running
from deadlockguard._core.delivery import logger
from deadlockguard._core.runtime import runtime
from deadlockguard._core.timer import WORTH_TELLING
from deadlockguard._cpython import blocking, stacks
from deadlockguard._model import wording
from deadlockguard._model.incident import Incident, Party

#: A notice follows this many seconds of silence, and each name gets one in this many at most.
_LONG_WAIT, _BETWEEN_NOTICES = 30.0, 60.0


class _Noticed(dict[str, float]):
    """By name, when the last notice was logged."""


def long_waits(silent: list[Activity], now: float) -> None:
    """Log what the activities that have been silent for long are waiting for."""
    noticed = runtime.part(_Noticed)
    for name in [name for name, at in noticed.items() if not 0 <= now - at < _BETWEEN_NOTICES]:
        del noticed[name]
    for activity in [a for a in silent if now - a.timer.progress >= _LONG_WAIT]:
        timer, name = activity.timer, activity.qualified_name
        if timer.seen("notice") == timer.progress:
            continue
        timer.first_time("notice", timer.progress)
        if name not in noticed and _is_unusual(activity, now):
            noticed[name] = now
            incident = diagnosis.describe("stall", activity, _silent_for(activity), 0, now)
            incident.labels = activity.labels
            runtime.delivery.log(logging.WARNING, wording.notice("Still waiting", incident))


def _is_unusual(activity: Activity, now: float) -> bool:
    timer = activity.timer
    if any(map(is_running, list(activity.children))) or timer.deadline <= now:
        return False
    if runtime.durations.is_usual(
        activity.work.kind, activity.qualified_name, now - timer.progress
    ):
        return False
    return blocking.blocked_in(activity.frames()) != blocking.PROMPT


def _quiet_since(activity: Activity) -> float:
    return activity.timer.quiet_since if activity.over else activity.timer.progress


def _silent_for(activity: Activity) -> str:
    return f"no progress for {wording.seconds(clock.now() - _quiet_since(activity))}"


class _Interruption:
    """What a run was waiting for when an interruption reached its innermost activity."""

    def __init__(self) -> None:
        self.incident: Incident | None = None
        self.at = 0.0


def interrupted(activity: Activity, error: BaseException) -> None:
    """Note that Ctrl-C or a cancellation is passing through an activity, on its way out.

    The innermost one knows what was waited for. The outermost one shows that the run is ending.
    """
    if activity.mode == "off" or (activity.fenced and activity.verdict is not error):
        return
    calls = [a for a in activity.lineage() if a.work.kind != "block"]
    noted, now = calls[-1].run.part(_Interruption), clock.now()
    if now - noted.at >= WORTH_TELLING:
        noted.incident = None
    if noted.incident is None and now - _quiet_since(activity) >= WORTH_TELLING:
        noted.incident, noted.at = _last_wait(activity, error, now), now
    if activity is calls[-1] and activity.over and noted.incident is not None:
        logger.warning("%s", wording.notice(f"Ended by {type(error).__name__}", noted.incident))
        noted.incident = None


def _last_wait(activity: Activity, error: BaseException, now: float) -> Incident:
    if activity.frame is not None or any(map(is_running, list(activity.children))):
        incident = diagnosis.describe("stall", activity, _silent_for(activity), 0, now)
    else:
        chain = diagnosis.titled(activity, [activity.name])
        found = _from_traceback(activity, error)
        party = Party(activity.name, site=found.site, note=found.what, stack=found.stack)
        incident = Incident(
            "stall", chain, detail=_silent_for(activity), parties=[party], fix=found.fix
        )
    incident.labels = activity.labels
    return incident


def _from_traceback(activity: Activity, error: BaseException) -> diagnosis.Waiting:
    """The code has unwound by now, so its frames are only in the traceback."""
    frames = []
    link: BaseException | None = error
    while type(link) is type(error) and link is not None:  # A child task's comes second.
        frames += [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        link = link.__context__
    frames = [frame for frame in frames if stacks.origin(frame.f_code.co_filename) != "ours"]
    found = diagnosis.explain_for(activity, frames)
    if activity.last_request is not None and activity.last_request[0] == _quiet_since(activity):
        diagnosis.add_request(found, frames, *activity.last_request[1:])
    return found
