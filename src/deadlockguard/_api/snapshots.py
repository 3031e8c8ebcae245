"""What every live activity is doing right now."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from deadlockguard._core import clock
from deadlockguard._core.activity import Activity
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._core.wait_graph import is_running
from deadlockguard._waits import lock_queue


@dataclass(frozen=True)
class ActivityState:
    """One live activity. Times are in seconds."""

    name: str
    kind: str
    run: str
    parent: str | None
    #: With what it inherits from the waiters for its locks.
    priority: int
    running_for: float
    silent_for: float
    #: The note of its last heartbeat.
    heartbeat: str | None
    holds: list[str]
    #: The locks, values, people and child activities that it waits for.
    waits_for: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def snapshot(limit: int | None = None) -> list[ActivityState]:
    """Every live activity in this process, oldest first, or the oldest `limit` of them."""
    with mutex:
        now = clock.now()
        return [_state(a, now) for a in list(runtime.live)[:limit]]


def _state(activity: Activity, now: float) -> ActivityState:
    inherited = map(lock_queue.priority_of, lock_queue.behind(activity.runs_on, activity))
    children = [child.name for child in list(activity.children) if is_running(child)]
    blocks = [child for child in list(activity.children) if child.work.kind == "block"]
    waited = [wait.label for a in (activity, *blocks) for wait in runtime.waits_of.get(a, ())]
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
        waits_for=waited + children,
    )
