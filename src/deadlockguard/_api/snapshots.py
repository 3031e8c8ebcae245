"""What every live activity is doing right now. `dg.snapshot`, `top` and `watch` all show this.

Only the wait-for graph is read under the mutex. Stacks are read after it has been released, so that
looking at a busy process does not hold up its locks and stops.
"""

from __future__ import annotations

import heapq
import os
import re
import socket
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from operator import attrgetter
from typing import Any

from deadlockguard._core import clock, contexts, diagnosis
from deadlockguard._core.activity import Activity, is_running
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._core.wait_graph import Wait
from deadlockguard._cpython import readings
from deadlockguard._waits import lock_queue
from deadlockguard._waits.plain import claims


@dataclass(frozen=True)
class ActivityState:
    """One live activity. Times are in seconds."""

    name: str
    kind: str
    run: str
    parent: str | None
    #: This includes what it inherits from the waiters for its locks.
    priority: int
    running_for: float
    silent_for: float
    #: This is the note of its last heartbeat.
    heartbeat: str | None
    holds: list[str]
    #: These are the names of the locks, values, people and child activities that it waits for.
    waits_for: list[str]
    #: This is what `deadlockguard stop` takes.
    id: str
    parent_id: str | None
    labels: dict[str, Any]
    #: Its run has used this many model calls and tokens.
    model_calls: int
    tokens: int
    #: These say what it waits for, how long it has, and at which line of the user's code. They are
    #: None where that is not known, and for an activity that waits only for its children.
    waiting_for: str | None
    waited: float | None
    site: str | None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def snapshot(limit: int | None = None) -> list[ActivityState]:
    """Every live activity in this process, oldest first, or the oldest `limit` of them."""
    return _states(list(runtime.live)[:limit])


def process_state(limit: int) -> dict[str, Any]:
    """This process, with about `limit` activities: the longest waits, and their callers."""
    live = dict(runtime.live)
    chosen: set[Activity] = set()
    for activity in heapq.nsmallest(limit, live, attrgetter("timer.progress")):
        if len(chosen) < limit:
            chosen.update(caller for caller in activity.lineage() if caller in live)
    return {
        "worker": f"{socket.gethostname()}:{os.getpid()}",
        "pid": os.getpid(),
        "live": len(live),
        "activities": [vars(state) for state in _states(a for a in live if a in chosen)],
    }


def id_of(activity: Activity) -> str:
    """An ID that no other activity on this machine has, and from which `stop` finds the process."""
    return f"{os.getpid()}-{activity.id}"


def _waits(activity: Activity) -> list[Wait]:
    blocks = [child for child in list(activity.children) if child.work.kind == "block"]
    return [wait for each in (activity, *blocks) for wait in list(runtime.waits_of.get(each, ()))]


def _states(activities: Iterable[Activity]) -> list[ActivityState]:
    with mutex:
        now = clock.now()
        states = {activity: _state(activity, now) for activity in activities}
    with readings.shared():
        return [_with_stack(state, activity, now) for activity, state in states.items()]


def _state(activity: Activity, now: float) -> ActivityState:
    inherited = map(lock_queue.priority_of, lock_queue.behind(activity.runs_on, activity))
    children = [child.name for child in list(activity.children) if is_running(child)]
    waits = _waits(activity)
    above = next((a for a in activity.lineage() if a is not activity and a in runtime.live), None)
    since = min((wait.began for wait in waits), default=activity.timer.progress)
    has_work_below = any(map(is_running, activity.family()[1:]))
    return ActivityState(
        name=activity.name,
        kind=activity.work.kind,
        run=activity.run.name,
        parent=activity.parent.name if activity.parent else None,
        priority=max([activity.priority, *inherited]),
        running_for=now - activity.timer.started,
        silent_for=now - activity.timer.progress,
        heartbeat=activity.note,
        holds=[lock.name for lock in lock_queue.holdings(activity)],
        waits_for=[wait.label for wait in waits] + children,
        id=id_of(activity),
        parent_id=None if above is None else id_of(above),
        labels={"host": socket.gethostname(), "pid": os.getpid()} | activity.labels,
        model_calls=activity.run.ledger.calls,
        tokens=activity.run.ledger.tokens,
        waiting_for=" and ".join(wait.label for wait in waits) or None,
        waited=now - since if waits or not has_work_below else None,
        site=waits[0].site if waits else None,
    )


def _with_stack(state: ActivityState, activity: Activity, now: float) -> ActivityState:
    """Add what only its stack can say, if it waits for neither its children nor a guarded thing."""
    if state.waited is None or state.waiting_for is not None:
        return state
    found = diagnosis.waiting_for(activity)
    what = found.what and re.sub("^(is )?(waiting for|blocked in) (a wait for )?", "", found.what)
    if what is None and (lock := claims.wanted_in(activity.frames())):
        what = lock.label
    if contexts.blocker_of(activity, now) is activity:
        what = f"{what or 'its own code'}, which blocks the event loop"
    return replace(state, waiting_for=what, site=found.site)
