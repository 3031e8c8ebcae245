"""Finds a deadlock across workers, proves it, and has exactly one victim failed.

The published parts of the graph are stale, so a deadlock among them is only a suspicion. They were
read before the instant at which Redis listed the locks' holders. The victim's worker then sends a
probe, asking every member whether its waits are still the very same. A wait that existed before
that instant and after it existed at it, so if all say yes, the deadlock is real.

Last, it marks the victim in Redis, which refuses if another member is marked already. Two workers
with different views therefore cannot fail two.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from deadlockguard._core import clock, deadlocks
from deadlockguard._core.deadlines import silent_at
from deadlockguard._core.deadlock_rules import find_deadlock
from deadlockguard._core.deadlocks import Deadlock
from deadlockguard._core.runtime import mutex
from deadlockguard._core.timer import QUIET
from deadlockguard._core.wait_graph import View, Wait
from deadlockguard._model.incident import Incident
from deadlockguard._waits.plain.scene import InferredWait, Scene, Uninvolved
from deadlockguard.errors import DeadlockError
from deadlockguard.redis._graph import GraphPart, SharedGraph, worker_of
from deadlockguard.redis._remote import Record
from deadlockguard.redis._server import Operation

if TYPE_CHECKING:
    from deadlockguard.redis._session import Session

#: A deadlock that still seems to be there is taken up again after this many seconds.
_AGAIN = 0.3
#: Whoever closes a cycle sees it. The others read the graph only this often, to be safe.
_ROUTINE = 1.0
#: After this many seconds, a probe says too little of the present.
_FRESH = 5


@dataclass
class _Probe:
    deadlock: Deadlock
    #: These are the victim's key, and the need of each of this worker's members.
    victim: str
    claims: Record
    marking: Operation
    unheard: set[str]
    sent: float


class DeadlockSearch:
    """One worker's side of the search. It runs only on the session's thread."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._uninvolved: Uninvolved = {}
        self._published: Record = {}
        self._next_reading = 0.0
        self._suspected: dict[frozenset[str], float] = {}
        self._probes: dict[str, _Probe] = {}

    def look(self) -> None:
        """Publish this worker's part, and take up each deadlock that it seems to be in."""
        session, now = self._session, time.monotonic()
        self._probes = {k: probe for k, probe in self._probes.items() if now - probe.sent < _FRESH}
        if not (session.leases and session.waiting):
            return
        part = self._read(self._scene())
        starts = part.shared_waits()
        if not starts or (part.needs == self._published and now < self._next_reading):
            return
        graph = SharedGraph(session.server.call("graphs", session.id, part.to_json()))
        self._published, self._next_reading = part.needs, now + _ROUTINE
        seen, holders = session.server.call("holders", *graph.locks)
        graph.holders = dict(zip(graph.locks, holders, strict=True))
        self._suspected = {key: at for key, at in self._suspected.items() if now - at < _AGAIN}
        members: set[str] = set()
        for start in starts:
            deadlock = {} if start in members else find_deadlock(start, graph.needs)
            members.update(deadlock)
            if deadlock and not _is_the_watchdogs(deadlock, part):
                self._take_up(graph, deadlock, seen, now)

    def receive(self, message: str) -> None:
        match json.loads(message):
            case ["look"]:
                self._next_reading = 0.0
                self.look()
            case ["probe", number, asker, claims] if self._confirm(claims):
                self._tell({asker: ["yes", number, self._session.id]})
            case ["yes", number, member] if number in self._probes:
                self._probes[number].unheard.discard(member)
                self._break_if_proved(number)

    def _take_up(
        self, graph: SharedGraph, deadlock: Mapping[str, Sequence[str]], seen: int, now: float
    ) -> None:
        me = self._session.id
        if frozenset(deadlock) in self._suspected:
            self._next_reading = now
            return
        self._suspected[frozenset(deadlock)] = now
        stand_ins, keys = graph.stand_ins(deadlock, self._session.server.offset)
        if (verdict := deadlocks.judge(stand_ins)) is None:
            return
        victim = keys[verdict[0]]
        if worker_of(victim) != me:
            self._tell({worker_of(victim): ["look"]})
            return
        claims: dict[str, Record] = {}
        for key in deadlock:
            claims.setdefault(worker_of(key), {})[key] = graph.claims[key]
        waits = [keys[wait] for wait in deadlocks.members(stand_ins)]
        held = graph.holdings_in(deadlock)
        marking: Operation
        marking = "mark_victim", victim, seen, _FRESH * 1000, len(waits), *waits, *held
        number, mine = os.urandom(8).hex(), claims.pop(me)
        self._probes[number] = _Probe(stand_ins, victim, mine, marking, set(claims), now)
        self._next_reading = now + _AGAIN
        self._tell({member: ["probe", number, me, its] for member, its in claims.items()})
        self._break_if_proved(number)

    def _tell(self, messages: Mapping[str, list[object]]) -> None:
        self._session.server.call_all([("tell", to, json.dumps(m)) for to, m in messages.items()])

    def _confirm(self, claims: Record) -> dict[str, Wait]:
        """Return the waits among these vertices if all are as they were, and otherwise none."""
        scene = self._scene()
        part = self._read(scene)
        if any(part.needs.get(key) != need for key, need in claims.items()):
            return {}
        waits = {key: v for key in claims if isinstance(v := part.vertices.get(key), Wait)}
        locks = [w.claim.lock for w in waits.values() if isinstance(w, InferredWait) and w.claim]
        return {} if scene and locks and not scene.is_as_read(locks) else waits

    def _break_if_proved(self, number: str) -> None:
        if self._probes[number].unheard:
            return
        probe = self._probes.pop(number)
        waits = self._confirm(probe.claims)
        if not waits or not self._session.server.call(*probe.marking):
            return
        victim = waits[probe.victim]
        _, incident = cast(tuple[Wait, Incident], deadlocks.judge(probe.deadlock))
        with mutex:
            if victim.done:
                return
            if victim.observes:
                deadlocks.observe(incident, victim.activity, list(waits.values()))
            else:
                deadlocks.announce(incident, victim.activity, list(waits.values()))
                victim.fail(DeadlockError(incident))

    def _scene(self) -> Scene | None:
        """Once a wait has lasted, stacks are read too, for plain locks, joins and futures."""
        now = clock.now()
        with mutex:
            began = [next(iter(waiters)).began for waiters in self._session.waiting.values()]
        lasting = now - min(began, default=now) >= QUIET
        scene = Scene(silent_at(now), now, self._uninvolved) if lasting else None
        self._uninvolved = scene.uninvolved if scene else {}
        return scene

    def _read(self, scene: Scene | None) -> GraphPart:
        view = View(scene.inferred, thorough=True) if scene else View(thorough=True)
        with mutex:
            return GraphPart(self._session, view)


def _is_the_watchdogs(deadlock: Mapping[str, Sequence[str]], part: GraphPart) -> bool:
    """The core breaks a deadlock that is within this process and is seen only in its stacks."""
    is_local = all(key in part.needs for key in deadlock)
    return is_local and any(isinstance(part.vertices.get(key), InferredWait) for key in deadlock)
