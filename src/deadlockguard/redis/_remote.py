"""Stand-ins for the activities and waits of other workers, so that the core's rules apply."""

from __future__ import annotations

import json
from typing import Any

from deadlockguard._core import clock
from deadlockguard._core.activity import Activity
from deadlockguard._core.deadlock_rules import Standing
from deadlockguard._core.runs import Run
from deadlockguard._core.timer import Timer
from deadlockguard._core.wait_graph import Owner, Wait, who
from deadlockguard._core.work import Work
from deadlockguard._model.durations import NEVER
from deadlockguard._model.incident import Party

Record = dict[str, Any]

_WAIT_FIELDS = ("name", "label", "site", "is_lock", "unwinds", "has_default", "fix")


class RemoteActivity(Activity):
    def __init__(self, record: Record, worker: str, offset: float = 0.0) -> None:
        self.name, self.site, self.worker = record["name"], record.get("site"), worker
        self.work = Work(self.name, record.get("kind", "function"))
        self.priority = record.get("priority", 0)
        self.timer = Timer(None)
        self.timer.first_started = record.get("born", 0.0) - offset
        self.lost_at = -NEVER if record.get("abandoned") else NEVER
        self.parent = None
        self.run = Run(self, None, None)

    def party(self) -> Party:
        return Party(self.name, site=self.site, worker=self.worker)


class RemoteWait(Wait):
    def __init__(
        self, record: Record, activity: Activity | None, worker: str, offset: float
    ) -> None:
        vars(self).update({name: record[name] for name in _WAIT_FIELDS})
        self.activity, self.worker, self.began = activity, worker, record["began"] - offset
        self.standing = Standing(*record["standing"])


class RemoteWaiters(Wait):
    """Stands in a lock's queue for other workers' waiters, whose priority holders inherit."""

    def __init__(self, priority: int) -> None:
        self.runs_on, self.activity, self.priority = 0, None, priority


def activity_record(activity: Activity, offset: float) -> Record:
    return {
        "name": activity.name,
        "kind": activity.work.kind,
        "born": activity.timer.first_started + offset,
    }


def wait_record(wait: Wait, offset: float) -> Record:
    standing = wait.standing
    times = {"began": wait.began + offset, "standing": standing._replace(age=standing.age - offset)}
    return {name: getattr(wait, name) for name in _WAIT_FIELDS} | times


def holder_note(holder: Owner, worker: str) -> str:
    """Return what the waiters in other workers are told of a holder."""
    activity = holder[1]
    note: Record = {"name": who(*holder), "worker": worker}
    if activity is not None:
        note |= {"priority": activity.priority, "abandoned": activity.lost_at <= clock.now()}
        if note["abandoned"]:
            note["site"] = activity.party().site
    return json.dumps(note)


def noted_holder(note: str) -> RemoteActivity:
    record = json.loads(note)
    return RemoteActivity(record, record["worker"])
