"""Finds the deadlock behind a wait, and breaks it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from deadlockguard._core import chains, reporting
from deadlockguard._core.activity import Activity
from deadlockguard._core.deadlock_rules import choose_victim, find_deadlock, is_one_cycle
from deadlockguard._core.wait_graph import Vertex, View, Wait
from deadlockguard._model.incident import Incident, Step
from deadlockguard.errors import DeadlockError

Deadlock = Mapping[Vertex, Sequence[Vertex]]

_QUICK, _THOROUGH = View(), View(thorough=True)


def check(wait: Wait) -> None:
    """Break every deadlock that `wait` is in or behind. Call this under the mutex."""
    start: Vertex = wait
    while not wait.done and (deadlock := find_deadlock(start, _QUICK.needs)):
        if not all(member.is_lock for member in members(deadlock)):
            deadlock = find_deadlock(start, _THOROUGH.needs)
        if not break_by_victim(deadlock) or (wait in deadlock and is_one_cycle(deadlock)):
            return


def members(deadlock: Deadlock) -> list[Wait]:
    return [vertex for vertex in deadlock if isinstance(vertex, Wait)]


def break_by_victim(deadlock: Deadlock) -> bool:
    """Fail the one wait that the rule picks. False if none of them can be made to raise."""
    verdict = judge(deadlock)
    if verdict is None:
        return False
    victim, incident = verdict
    if victim.observes:
        observe(incident, victim.activity, members(deadlock))
        return False
    announce(incident, victim.activity, members(deadlock))
    victim.fail(DeadlockError(incident))
    return True


def judge(deadlock: Deadlock) -> tuple[Wait, Incident] | None:
    """Return the victim, and the incident that names it."""
    waits = members(deadlock)
    # A wait with a default is a way out that the user wrote, and taking it fails nobody.
    candidates = [w for w in waits if w.has_default] or [w for w in waits if w.unwinds]
    if not candidates:
        return None
    victim, reason = choose_victim({wait: wait.standing for wait in candidates})
    incident = chains.describe(deadlock, waits, victim)
    incident.victim = victim.name
    incident.reason = "its wait has a default" if victim.has_default else reason
    incident.steps.append(Step("default" if victim.has_default else "stopped"))
    return victim, incident


def observe(incident: Incident, victim: Activity | None, waits: list[Wait]) -> None:
    """Report a deadlock that is left as it is, once."""
    if not all(wait.is_observed for wait in waits):
        reporting.observe(incident, victim, *[wait.activity for wait in waits])
    for wait in waits:
        wait.is_observed = True


def announce(incident: Incident, victim: Activity | None, waits: list[Wait]) -> None:
    reporting.record(incident, victim, *[wait.activity for wait in waits])
