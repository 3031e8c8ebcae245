"""Finds a deadlock across workers, proves it, and has exactly one victim failed.

The published parts of the graph are stale, so a deadlock among them is only a suspicion. It was
read before the instant at which Redis listed the locks' holders. A probe then visits every worker
in it, each of which checks that its waits are still the very same. A wait that existed before that
instant and after it existed at it, so a probe that gets through has proved a real deadlock.

The victim's worker is visited last. It marks the victim in Redis, which refuses if another member
is marked already, so two probes with different views cannot fail two.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from deadlockguard.errors import DeadlockError
from deadlockguard.incidents.record import Incident
from deadlockguard.redis.graph import Graph, Part, worker_of
from deadlockguard.redis.remote import Record
from deadlockguard.runtime import clock, deadlines, deadlocks
from deadlockguard.runtime.activity import QUIET
from deadlockguard.runtime.plain.scene import Dull, Scene, Sighted
from deadlockguard.runtime.rules import find_deadlock
from deadlockguard.runtime.waits import View, Wait
from deadlockguard.runtime.watchdog import mutex

if TYPE_CHECKING:
    from deadlockguard.redis.worker import Worker

#: Starts a message that is a probe. Any other wakes the waiters for a lock.
MARK = "p"
#: Milliseconds after which a probe proves nothing about the present.
_FRESH = 2000


class Prober:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._dull: Dull = {}

    def look(self) -> None:
        """Publish this worker's part, and send a probe after each deadlock that it seems in."""
        worker = self._worker
        if not (worker.leases and worker.waiting):
            return
        part = self._read(self._scene())
        if not (starts := part.shared_waits()):
            return
        graph = Graph(worker.server.call("graphs", worker.id, part.to_json()))
        seen, holders = worker.server.call("holders", *graph.locks)
        graph.holders = dict(zip(graph.locks, holders, strict=True))
        probed: set[str] = set()
        for start in starts:
            deadlock = {} if start in probed else find_deadlock(start, graph.needs)
            if deadlock.keys() - probed and not _is_the_watchdogs(deadlock, part):
                probed.update(deadlock)
                self._probe(graph, deadlock, seen)

    def pass_on(self, message: str) -> None:
        """Check this worker's share of a probe, and send it on or fail its victim."""
        probe = json.loads(message.removeprefix(MARK))
        claims = probe["route"].pop(0)[1]
        scene = self._scene()
        part = self._read(scene)
        if any(part.needs.get(key) != need for key, need in claims.items()):
            return
        waits = [v for key in claims if isinstance(v := part.vertices.get(key), Wait)]
        locks = [w.claim.lock for w in waits if isinstance(w, Sighted) and w.claim]
        if scene and locks and not scene.is_as_read(locks):
            return
        if probe["route"]:
            self._send(probe)
        else:
            self._convict(probe, cast(Wait, part.vertices[probe["victim"]]), waits)

    def _scene(self) -> Scene | None:
        """Once a wait has lasted, stacks are read too, for plain locks, joins and futures."""
        now = clock.now()
        with mutex:
            began = [wait.began for waiters in self._worker.waiting.values() for wait in waiters]
        lasting = now - min(began, default=now) >= QUIET
        scene = Scene(deadlines.silent[:], now, self._dull) if lasting else None
        self._dull = scene.dull if scene else {}
        return scene

    def _read(self, scene: Scene | None) -> Part:
        view = View(scene.sighted, thorough=True) if scene else View(thorough=True)
        with mutex:
            return Part(self._worker, view)

    def _probe(self, graph: Graph, deadlock: Mapping[str, Sequence[str]], seen: int) -> None:
        stand_ins, keys = graph.stand_ins(deadlock, self._worker.server.offset)
        verdict = deadlocks.judge(stand_ins)
        if verdict is None:
            return
        victim, incident = keys[verdict[0]], verdict[1]
        claims: dict[str, Record] = {}
        for key in deadlock:
            claims.setdefault(worker_of(key), {})[key] = graph.claims[key]
        held = [(n, t) for n, holders in graph.holders.items() for t, _ in holders if t in deadlock]
        probe = {
            "route": sorted(claims.items(), key=lambda stop: stop[0] == worker_of(victim)),
            "victim": victim,
            "seen": seen,
            "waits": [keys[wait] for wait in deadlocks.members(stand_ins)],
            "held": [word for pair in held for word in pair],
            "incident": incident.to_dict(),
        }
        self._send(probe)

    def _send(self, probe: dict[str, Any]) -> None:
        self._worker.server.call("tell", probe["route"][0][0], MARK + json.dumps(probe))

    def _convict(self, probe: dict[str, Any], victim: Wait, waits: list[Wait]) -> None:
        evidence = probe["seen"], _FRESH, len(probe["waits"]), *probe["waits"], *probe["held"]
        if not self._worker.server.call("convict", probe["victim"], *evidence):
            return
        incident = Incident.from_dict(probe["incident"])
        with mutex:
            if not any(wait.done for wait in waits):
                deadlocks.announce(incident, victim.activity, waits)
                victim.fail(DeadlockError(incident))


def _is_the_watchdogs(deadlock: Mapping[str, Sequence[str]], part: Part) -> bool:
    """One within this process that takes a stack to see is broken by the core."""
    is_local = all(key in part.needs for key in deadlock)
    return is_local and any(isinstance(part.vertices.get(key), Sighted) for key in deadlock)
