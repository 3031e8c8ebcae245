"""The watchdog's duty of looking at silent activities, and of acting on what two looks agree on."""

from __future__ import annotations

import time
from collections.abc import Hashable

from deadlockguard._core import (
    chains,
    deadlocks,
    reporting,
    stopping,
    unwinding,
)
from deadlockguard._core.activity import Activity
from deadlockguard._core.deadlines import silent_at
from deadlockguard._core.deadlock_rules import find_deadlock
from deadlockguard._core.deadlocks import Deadlock
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._core.timer import QUIET
from deadlockguard._core.wait_graph import Vertex, View, Wait, is_running, owner
from deadlockguard._model.durations import NEVER
from deadlockguard._model.incident import Incident
from deadlockguard._waits.plain.scene import InferredWait, Scene, Uninvolved
from deadlockguard.errors import DeadlockError

_BETWEEN_LOOKS = 0.2
#: Looks take at most about one part in this many of the time.
_DUTY = 20


class Lookout:
    def __init__(self) -> None:
        self.in_child()

    def in_child(self) -> None:
        self.next_look = self.last_cost = self._longest_rest = 0.0
        self.uninvolved: Uninvolved = {}
        #: These are the deadlocks of the last look, and the activities that were stuck behind them.
        self.suspected: set[Hashable] = set()
        #: These ones need no more doing: they are reported, or were misread.
        self.reported: set[Hashable] = set()
        self.misread: set[Hashable] = set()

    def __call__(self, now: float) -> float:
        if now < self.next_look <= now + self._longest_rest:
            return self.next_look
        silent = silent_at(now)
        if not silent and not any(now - w.began >= QUIET for w in list(runtime.waits.values())):
            self.in_child()
            return NEVER
        began = time.thread_time()
        scene = Scene(silent, now, self.uninvolved)
        self.uninvolved, unsure = scene.uninvolved, self._look(scene)
        # A look that had to parse files says nothing of the next one's cost.
        cost = time.thread_time() - began
        rest, self.last_cost = 0 if unsure else min(cost, self.last_cost) * _DUTY, cost
        slack = 0 if unsure else runtime.watchdog.slack
        self._longest_rest = 2 * QUIET + slack
        self.next_look = now + min(max(_BETWEEN_LOOKS, rest), 2 * QUIET) + slack
        return self.next_look

    def _look(self, scene: Scene) -> bool:
        """Return whether it saw something that wants a second look."""
        found = _deadlocks_in(scene)
        seen: set[Hashable] = set()
        for key, (deadlock, stuck) in found.items():
            seen |= {key, *((key, activity) for activity in stuck)}
            if key in self.suspected and key not in self.misread:
                self._act(scene, key, deadlock, [a for a in stuck if (key, a) in self.suspected])
        unsure = bool(seen - self.suspected)
        self.suspected = seen
        self.reported &= seen
        self.misread &= seen
        return unsure

    def _act(self, scene: Scene, key: Hashable, deadlock: Deadlock, stuck: list[Activity]) -> None:
        fresh = [a for a in stuck if (key, a) not in self.reported]
        if not fresh and key in self.reported:
            return
        members = deadlocks.members(deadlock)
        locks = [m.claim.lock for m in members if isinstance(m, InferredWait) and m.claim]
        if locks and not scene.is_as_read(locks):
            self.misread.add(key)
            return
        _tell_apart(members)
        self.reported |= {key, *((key, activity) for activity in fresh)}
        with mutex:
            if any(member.done for member in members) or deadlocks.break_by_victim(deadlock):
                return
            if not any(member.is_observed for member in members):
                _fail_all(deadlock, fresh)


def _deadlocks_in(scene: Scene) -> dict[Hashable, tuple[Deadlock, list[Activity]]]:
    """Return each deadlock that needs a stack to be seen, with the activities that it blocks."""
    if not scene.wants and not runtime.waits:
        return {}
    inferred = (scene.inferred(runs_on) for runs_on in scene.all if runs_on not in runtime.waits)
    quick, thorough = View(scene.inferred), View(scene.inferred, thorough=True)
    starts: dict[Vertex, Activity | None] = {w: None for w in inferred if w and _search(w, quick)}
    if not starts:
        return {}
    starts |= {owner(a): a for a in silent_at(scene.now) if not a.children}
    starts |= {(s, a): a for s in scene.wants if (a := scene.activity(s)) and a.runs_on == s}
    found: dict[Hashable, tuple[Deadlock, list[Activity]]] = {}
    for start, activity in starts.items():
        deadlock = _search(start, quick) and _search(start, thorough)
        members = deadlocks.members(deadlock)
        if any(isinstance(member, InferredWait) for member in members):
            key = frozenset(m.place if isinstance(m, InferredWait) else m for m in members)
            stuck = found.setdefault(key, (deadlock, []))[1]
            if activity is not None and is_running(activity):
                stuck.append(activity)
    return {key: both for key, both in found.items() if both[1] or _has_guarded(both[0])}


def _search(start: Vertex, view: View) -> Deadlock:
    with mutex:
        return find_deadlock(start, view.needs)


def _has_guarded(deadlock: Deadlock) -> bool:
    return not all(isinstance(member, InferredWait) for member in deadlocks.members(deadlock))


def _tell_apart(members: list[Wait]) -> None:
    """One function's variable may be a different lock in each caller."""
    numbers: dict[str, dict[int, int]] = {}
    plain = [(m, id(m.claim.lock)) for m in members if isinstance(m, InferredWait) and m.claim]
    for member, lock in plain:
        same_name = numbers.setdefault(member.label, {})
        same_name.setdefault(lock, len(same_name) + 1)
    for member, lock in plain:
        if len(numbers[member.label]) > 1:
            member.label += f" #{numbers[member.label][lock]}"


def _fail_all(deadlock: Deadlock, stuck: list[Activity]) -> None:
    """Blocked threads cannot be unwound, so each activity that can be left behind is."""
    members = deadlocks.members(deadlock)
    incident = chains.describe(deadlock, members, members[0])
    # One that runs in place, such as a subgraph's only node, is left behind with its caller.
    nearest = [next((c for c in a.lineage() if _can_be_left(c, members)), None) for a in stuck]
    victims = sorted({a for a in nearest if a is not None}, key=lambda a: a.timer.first_started)
    _explain(incident, members, victims, None in nearest)
    concerned = [*victims, *stuck, *(member.activity for member in members)]
    if any(a is not None and a.observes for a in concerned):
        reporting.observe(incident, *concerned)
        return
    reporting.record(incident, *concerned)
    for victim in victims:
        stopping.stop(victim, DeadlockError(incident))
    unwinding.release_callers(victims)
    if not victims:
        reporting.publish(incident)


def _can_be_left(activity: Activity, members: list[Wait]) -> bool:
    if not activity.is_async or isinstance(activity.caller, int):
        return activity.moved or unwinding.can_release_caller(activity)
    blocked = [
        m.runs_on.get_loop() for m in members if not (m.is_async or isinstance(m.runs_on, int))
    ]
    return activity.caller.get_loop() not in blocked


def _explain(
    incident: Incident, members: list[Wait], victims: list[Activity], some_stay: bool
) -> None:
    if victims:
        incident.victim = victims[0].name
        others = ", ".join(victim.name for victim in victims[1:6])
        incident.reason = "blocked threads cannot be freed" + (others and f"; so also {others}")
    if some_stay:
        incident.fix += " Code on the caller's own thread cannot be left behind: give it a timeout."
    if len(members) == 1 and len(incident.parties) > 1 and victims:
        incident.fix += f" If it is an RLock, in_place=True keeps {victims[0].name} on its thread."
