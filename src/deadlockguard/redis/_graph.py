"""One worker's part of the wait-for graph, as data, and the parts of all as one graph.

A part has what can be reached from the holders of shared locks, and stops at waits for shared
locks: Redis knows whose tickets those wait for. A vertex that is in no part is free.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

from deadlockguard._core.activity import Activity
from deadlockguard._core.deadlock_rules import FREE, Need
from deadlockguard._core.deadlocks import Deadlock
from deadlockguard._core.wait_graph import Gate, Vertex, View, Wait
from deadlockguard._model.durations import NEVER
from deadlockguard._waits.plain.scene import InferredWait
from deadlockguard.redis import _remote
from deadlockguard.redis._lock_state import SharedWait
from deadlockguard.redis._remote import Record, RemoteActivity, RemoteWait

if TYPE_CHECKING:
    from deadlockguard.redis._session import Session


class GraphPart:
    """It is read under the mutex. Two readings give the same key only to the same vertex."""

    def __init__(self, session: Session, view: View) -> None:
        self._session, self._view, self._offset = session, view, session.server.offset
        #: Each is `[any_of, blockers]`, or for a wait for a shared lock, `[name, permits]`.
        self.needs: dict[str, list[object]] = {}
        self.vertices: dict[str, Vertex] = {}
        self._unread: list[str] = []
        for ticket, lease in list(session.leases.items()):
            if lease.is_live() and view.needs(lease.holder)[1]:
                self.needs[ticket] = [False, [self._add(lease.holder, ticket)]]
        for key in self._unread:
            self._read(key, self.vertices[key])

    def shared_waits(self) -> list[str]:
        return [key for key in self.needs if isinstance(self.vertices.get(key), SharedWait)]

    def to_json(self) -> str:
        activities: dict[str, Record] = {}
        records = {key: self._record(vertex, activities) for key, vertex in self.vertices.items()}
        who = {"id": self._session.id, "name": self._session.name}
        return json.dumps(who | {"needs": self.needs, "records": records, "activities": activities})

    def _add(self, vertex: Vertex, place: str) -> str:
        if isinstance(vertex, tuple):
            runs_on, activity = vertex
            key = f"owner {runs_on if isinstance(runs_on, int) else id(runs_on)} {_key(activity)}"
        elif isinstance(vertex, InferredWait):
            key = f"inferred {hash(vertex.place)}"
        elif isinstance(vertex, Wait):
            key = f"wait {id(vertex)} {vertex.began}"
        else:  # A gate is made afresh at each reading.
            key = f"gate {hash((place, vertex.label))}"
        key = f"{self._session.id}/{key}"
        if key not in self.vertices:
            self.vertices[key] = vertex
            self._unread.append(key)
        return key

    def _read(self, key: str, vertex: Vertex) -> None:
        if isinstance(vertex, SharedWait):
            if vertex.limit == NEVER and not vertex.is_attempt:
                self.needs[key] = [vertex.label, vertex.lock.permits]
            return
        any_of, blockers = self._view.needs(vertex)
        if blockers:
            self.needs[key] = [any_of, [self._add(b, f"{key} {i}") for i, b in enumerate(blockers)]]

    def _record(self, vertex: Vertex, activities: dict[str, Record]) -> Record:
        if isinstance(vertex, Gate):
            return {"gate": vertex.label, "fix": vertex.fix}
        activity = vertex[1] if isinstance(vertex, tuple) else vertex.activity
        for caller in activity.lineage() if activity else ():
            if _key(caller) not in activities:
                record = _remote.activity_record(caller, self._offset)
                activities[_key(caller)] = record | {"parent": _key(caller.parent)}
        of_wait = _remote.wait_record(vertex, self._offset) if isinstance(vertex, Wait) else {}
        return of_wait | {"activity": _key(activity)}


def _key(activity: Activity | None) -> str:
    return "" if activity is None else f"{id(activity)} {activity.timer.first_started}"


class SharedGraph:
    """The parts that the workers last published. They were read at different times."""

    def __init__(self, parts: Sequence[str | None]) -> None:
        self._parts = {part["id"]: part for part in map(json.loads, filter(None, parts))}
        self.claims = {k: v for part in self._parts.values() for k, v in part["needs"].items()}
        self.locks = sorted({need[0] for need in self.claims.values() if isinstance(need[0], str)})
        #: These are the tickets and notes of each lock's holders.
        self.holders: dict[str, list[tuple[str, str | None]]] = {}

    def needs(self, key: str) -> Need[str]:
        first, second = self.claims.get(key, FREE)
        if not isinstance(first, str):
            return first, second
        holders = self.holders[first]
        if len(holders) < second:
            return FREE
        # As for a local semaphore, an abandoned holder is no way out.
        return True, [t for t, note in holders if not (note and json.loads(note).get("abandoned"))]

    def holdings_in(self, deadlock: Mapping[str, Sequence[str]]) -> list[str]:
        """List each lock that a member holds, followed by its ticket."""
        pairs = [(lock, t) for lock, held in self.holders.items() for t, _ in held if t in deadlock]
        return [word for pair in pairs for word in pair]

    def stand_ins(
        self, deadlock: Mapping[str, Sequence[str]], offset: float
    ) -> tuple[Deadlock, dict[Vertex, str]]:
        """Return the deadlock as the core would find it in one process, and each vertex's key."""
        activities = {w: self._activities(w, offset) for w in set(map(worker_of, deadlock))}
        vertices: dict[str, Vertex] = {}
        tickets = []
        for number, key in enumerate(deadlock):
            part = self._parts[worker_of(key)]
            if (record := part["records"].get(key)) is None:
                tickets.append(key)
            elif "gate" in record:
                vertices[key] = Gate(record["gate"], (), fix=record["fix"])
            else:
                activity = activities[part["id"]].get(record["activity"])
                is_wait = "label" in record
                wait = RemoteWait(record, activity, part["name"], offset) if is_wait else None
                vertices[key] = wait or (number, activity)
        keys = {vertex: key for key, vertex in vertices.items()}
        vertices |= {ticket: vertices[deadlock[ticket][0]] for ticket in tickets}
        return {v: [vertices[b] for b in deadlock[key]] for v, key in keys.items()}, keys

    def _activities(self, worker: str, offset: float) -> dict[str, RemoteActivity]:
        part = self._parts[worker]
        records = cast(dict[str, Record], part["activities"])
        found = {key: RemoteActivity(r, part["name"], offset) for key, r in records.items()}
        for key, record in records.items():
            found[key].parent = found.get(record["parent"])
        return found


def worker_of(key: str) -> str:
    return key.partition("/")[0]
