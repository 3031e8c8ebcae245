"""Writes down who waits for whom in a deadlock."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from deadlockguard.incidents.record import Incident, Party
from deadlockguard.runtime import clock
from deadlockguard.runtime.activity import Activity
from deadlockguard.runtime.rules import cycle_through
from deadlockguard.runtime.waits import Gate, Vertex, Wait

#: A wait younger than this is the one that has just closed the cycle.
_JUST_NOW = 0.001
_UNNAMED = ("run", "block")

_Link = Party | Wait | Gate


def describe(deadlock: Mapping[Vertex, Sequence[Vertex]], through: Wait) -> Incident:
    """An incident, without a victim yet, whose chain is the shortest cycle through one wait."""
    now = clock.now()
    cycle = _from_senior(_with_producers(cycle_through(through, deadlock)))
    links = _links(cycle, now)
    chain = [link.name if isinstance(link, Party) else link.label for link in links]
    parties = [link for link in links if isinstance(link, Party)]
    for index, link in enumerate(links):
        following = links[(index + 1) % len(links)]
        if isinstance(link, Party):
            link.waits_for = chain[(index + 1) % len(links)]
        elif isinstance(link, Wait) and link.is_lock and isinstance(following, Party):
            following.holds.append(link.label)
    if len(deadlock) > len(cycle) or any(isinstance(v, Wait) and v.by for v in cycle):
        parties += _others(deadlock, set(cycle), now)
    things = [link for link in links if not isinstance(link, Party)]
    last = max(vertex.began for vertex in deadlock if isinstance(vertex, Wait))
    return Incident(
        "deadlock",
        [*chain, chain[0]],
        parties=parties,
        resources=list(dict.fromkeys([thing.label for thing in things])),
        fix=_fix(things),
        time_to_detect=now - last,
    )


def party(wait: Wait, now: float) -> Party:
    waited = now - wait.began
    shown = waited if waited > _JUST_NOW else None
    return Party(wait.name, [], wait.label, shown, wait.site, worker=wait.worker)


def _with_producers(cycle: list[Vertex]) -> list[Vertex]:
    """The graph goes from a value straight to whatever its producer has called. Put that back."""
    whole: list[Vertex] = []
    for vertex, following in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
        whole.append(vertex)
        if isinstance(vertex, Wait) and vertex.by and isinstance(following, tuple) and following[1]:
            named = [caller for caller in following[1].lineage() if caller.name == vertex.by]
            whole += [(a.strand, a) for a in named[:1] if a is not following[1]]
    return whole


def _from_senior(cycle: list[Vertex]) -> list[Vertex]:
    """Start with the highest priority, then the oldest, so that a manager heads the chain."""
    starts = {
        index: (-vertex[1].priority, vertex[1].born) if vertex[1] else (0, clock.NEVER)
        for index, vertex in enumerate(cycle)
        if isinstance(vertex, tuple)
    }
    first = min(starts, key=starts.__getitem__, default=0)
    return cycle[first:] + cycle[:first]


def _links(cycle: list[Vertex], now: float) -> list[_Link]:
    """The parties and the things between them, with the callers that the graph passes over."""
    links: list[_Link] = []
    above: Activity | None = None  # an owner that is not written down yet
    for vertex in cycle:
        if isinstance(vertex, tuple):
            if above is not None:
                links += _callers(above, vertex[1])
            above = vertex[1]
            continue
        below = vertex.activity if isinstance(vertex, Wait) else None
        if above is not None and above is not below:
            links += _callers(above, below)
        if isinstance(vertex, Wait):
            links.append(party(vertex, now))
        if vertex.label:
            links.append(vertex)
        above = None
    return links if above is None else links + _callers(above, None)


def _callers(outer: Activity, inner: Activity | None) -> list[_Link]:
    """From `outer` down to the caller of `inner`."""
    line = list(inner.lineage()) if inner else []
    between = line[line.index(outer) : 0 : -1] if outer in line else [outer]
    return [a.party() for a in between if a.work.kind not in _UNNAMED]


def _others(
    deadlock: Mapping[Vertex, Sequence[Vertex]], shown: set[Vertex], now: float
) -> list[Party]:
    """The members that the chain leaves out, such as a semaphore's other holders."""
    others = {v: party(v, now) for v in deadlock if isinstance(v, Wait) and v not in shown}
    for vertex, holders in deadlock.items():
        if isinstance(vertex, Wait) and vertex.is_lock:
            for wait in (blocker for holder in holders for blocker in deadlock[holder]):
                if wait in others and vertex.label not in others[wait].holds:
                    others[wait].holds.append(vertex.label)
    return list(others.values())


def _fix(things: list[Wait | Gate]) -> str:
    gates = [thing.fix for thing in things if isinstance(thing, Gate) and thing.fix]
    advice = gates or [thing.fix for thing in things if thing.fix]
    if advice:
        return advice[0]
    locks = list(dict.fromkeys([t.label for t in things if isinstance(t, Wait) and t.is_lock]))
    if not locks:
        return "let one of them go ahead without the others."
    if len(locks) == 1:
        return f"release {locks[0]} before taking it again or waiting for work that needs it."
    listed = f"{', '.join(locks[:-1])} and {locks[-1]}" if len(locks) < 6 else "these locks"
    return f"take {listed} in the same order everywhere."
