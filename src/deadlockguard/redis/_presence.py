"""What a worker says of itself, and what a watcher makes of that."""

from __future__ import annotations

import json
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from deadlockguard._api.snapshots import process_state
from deadlockguard._core import clock
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._core.wait_graph import who
from deadlockguard._model.incident import Incident
from deadlockguard.redis._server import Server

if TYPE_CHECKING:
    from deadlockguard.redis._session import Session

#: Heartbeats are at least this many seconds apart.
_BEAT = 0.35
_MOST_UNSENT = 1000
#: A heartbeat lists at most this many each of activities, holdings and waits.
_MOST = 200
#: A dead worker that had no work, as after an ordinary SIGTERM, is listed for this long.
_IDLE_DEAD_SECONDS = 60.0

Status = Literal["alive", "frozen", "dead"]


class HeartbeatSender:
    """Sends a worker's heartbeats and incidents. Incidents wait here while Redis is away."""

    def __init__(self, session: Session) -> None:
        self._session, self._due = session, 0.0
        self._incidents: deque[str] = deque(maxlen=_MOST_UNSENT)
        self.is_leaving, self.has_left = False, threading.Event()

    def add(self, incident: Incident) -> None:
        record = {"worker": self._session.name, "incident": incident.to_dict()}
        self._incidents.append(json.dumps(record, default=str))

    def beat(self) -> None:
        session, server, is_leaving = self._session, self._session.server, self.is_leaving
        while self._incidents:
            server.call("incident", self._incidents[0])
            self._incidents.popleft()
        if is_leaving:
            server.call("goodbye", session.id)
            self.has_left.set()
        elif time.monotonic() >= self._due:
            server.note_time(server.call("beat", session.id, _heartbeat(session)))
            self._due = time.monotonic() + _BEAT


def _heartbeat(session: Session) -> str:
    with mutex:
        now = clock.now()
        leases = [lease for lease in list(session.leases.values())[:_MOST] if lease.is_live()]
        shared = [wait for waiters in session.waiting.values() for wait in waiters][:_MOST]
        local = [wait for wait in list(runtime.waits.values())[:_MOST] if wait not in shared]
    state = process_state(_MOST) | {
        "holds": [{"name": who(*lease.holder), "lock": lease.state.name} for lease in leases],
        "waits": [
            {"name": w.name, "for": w.label, "shared": is_shared, "waited": now - w.began}
            | {"site": w.site}
            for is_shared, group in ((True, shared), (False, local))
            for w in group
        ],
    }
    return json.dumps(state, default=str)


@dataclass
class Presence:
    """One worker, as of its last heartbeat."""

    id: str
    status: Status
    silent_for: float
    state: dict[str, Any]

    @property
    def is_forgotten(self) -> bool:
        had_work = any(self.state[what] for what in ("live", "holds", "waits"))
        return self.status == "dead" and not had_work and self.silent_for >= _IDLE_DEAD_SECONDS


class Roster:
    """Reads the workers, and the incidents that it has not read before."""

    def __init__(self, server: Server, frozen_after: float) -> None:
        self.server, self.frozen_after = server, frozen_after
        self._after = "0-0"

    def read(self) -> tuple[list[Presence], list[dict[str, Any]]]:
        beats, entries = self.server.call("roster", self._after)
        if entries:
            self._after = entries[-1][0]
        workers = [w for beat in beats if not (w := self._presence(*beat)).is_forgotten]
        workers.sort(key=lambda worker: worker.state["worker"])
        return workers, [json.loads(fields[1]) for _, fields in entries]

    def _presence(self, worker: str, silence: int, listening: int, state: str) -> Presence:
        status: Status = "alive"
        if silence / 1000 >= self.frozen_after:
            # The system closes a dead process's connections, and keeps a frozen one's open.
            status = "frozen" if listening else "dead"
        return Presence(worker, status, silence / 1000, json.loads(state))
