"""Writes down who waits for whom in a deadlock."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from deadlockguard._core import clock
from deadlockguard._core.activity import Activity
from deadlockguard._core.deadlock_rules import is_one_cycle
from deadlockguard._core.wait_graph import Gate, Vertex, Wait
from deadlockguard._model.durations import NEVER
from deadlockguard._model.graphs import cycle_through
from deadlockguard._model.incident import Incident, Party

#: A wait younger than this is the one that has just closed the cycle.
_JUST_NOW = 0.001
_UNNAMED = ("run", "block")

_Link = Party | Wait | Gate


def describe(
    deadlock: Mapping[Vertex, Sequence[Vertex]], waits: list[Wait], through: Wait
) -> Incident:
    """Make an incident, with no victim yet, whose chain is the shortest cycle through one wait."""
    now = clock.now()
    cycle = _shortest_cycle(deadlock, through)
    if any(wait.by for wait in waits):
        cycle = _with_producers(cycle)
    links = _links(_from_senior(cycle), now)
    chain: list[str] = []
    parties: list[Party] = []
    things: list[Wait | Gate] = []
    before = links[-1]
    for link in links:
        if isinstance(link, Party):
            name = link.name
            parties.append(link)
            if isinstance(before, Wait) and before.is_lock:
                link.holds.append(before.label)
        else:
            name = link.label
            things.append(link)
        if isinstance(before, Party):
            before.waits_for = name
        chain.append(name)
        before = link
    if not is_one_cycle(deadlock):
        parties += _others(deadlock, set(cycle), now)
    return Incident(
        "deadlock",
        [*chain, chain[0]],
        parties=parties,
        resources=list(dict.fromkeys([thing.label for thing in things])),
        fix=_fix(things),
        time_to_detect=now - max([wait.began for wait in waits]),
    )


def _shortest_cycle(deadlock: Mapping[Vertex, Sequence[Vertex]], through: Wait) -> list[Vertex]:
    if not is_one_cycle(deadlock):
        return cycle_through(through, deadlock)
    vertex: Vertex = through  # Most deadlocks are a plain ring, which needs no search.
    return [through, *[vertex := deadlock[vertex][0] for _ in range(len(deadlock) - 1)]]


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
            whole += [(a.runs_on, a) for a in named[:1] if a is not following[1]]
    return whole


def _from_senior(cycle: list[Vertex]) -> list[Vertex]:
    """Start with the highest priority, then the oldest, so that a manager heads the chain."""
    starts = [
        (-vertex[1].priority, vertex[1].timer.first_started, index)
        if vertex[1]
        else (0, NEVER, index)
        for index, vertex in enumerate(cycle)
        if isinstance(vertex, tuple)
    ]
    first = min(starts)[-1] if starts else 0
    return cycle[first:] + cycle[:first]


def _links(cycle: list[Vertex], now: float) -> list[_Link]:
    """Return the parties and the things between them, with the callers that the graph skips."""
    links: list[_Link] = []
    above: Activity | None = None  # This owner is not written down yet.
    joining: Activity | None = None  # One line serves for it and for the task that it awaits.
    for vertex in cycle:
        if isinstance(vertex, tuple):
            if above is not None:
                links += _callers(above, vertex[1])
            above = vertex[1]
            continue
        below = vertex.activity if isinstance(vertex, Wait) else None
        while below is not None and below.work.kind == "block" and below.parent is not None:
            below = below.parent  # The wait has that one's name.
        if above is not None and above is not below:
            links += _callers(above, below)
        if isinstance(vertex, Wait):
            line = party(vertex, now)
            if below is not None and below is joining and isinstance(same := links.pop(), Party):
                line.site = line.site or same.site
            links.append(line)
        joining = None if vertex.label else below
        if vertex.label:
            links.append(vertex)
        above = None
    return links if above is None else links + _callers(above, None)


def _callers(outer: Activity, inner: Activity | None) -> list[_Link]:
    """Return the parties from `outer` down to the caller of `inner`."""
    line = list(inner.lineage()) if inner else []
    between = line[line.index(outer) : 0 : -1] if outer in line else [outer]
    return [a.party() for a in between if a.work.kind not in _UNNAMED]


def _others(
    deadlock: Mapping[Vertex, Sequence[Vertex]], shown: set[Vertex], now: float
) -> list[Party]:
    """Return the members that the chain leaves out, such as a semaphore's other holders."""
    others = {v: party(v, now) for v in deadlock if isinstance(v, Wait) and v not in shown}
    for vertex, holders in deadlock.items():
        if isinstance(vertex, Wait) and vertex.is_lock:
            for wait in (blocker for holder in holders for blocker in deadlock[holder]):
                if wait in others and vertex.label not in others[wait].holds:
                    others[wait].holds.append(vertex.label)
    return list(others.values())


def _fix(things: list[Wait | Gate]) -> str:
    if advisers := [thing for thing in things if thing.fix]:
        return max(advisers, key=lambda thing: isinstance(thing, Gate)).fix
    locks = list(dict.fromkeys([t.label for t in things if isinstance(t, Wait) and t.is_lock]))
    if not locks:
        return "let one of them go ahead without the others."
    if len(locks) == 1:
        return f"release {locks[0]} before taking it again or waiting for work that needs it."
    listed = f"{', '.join(locks[:-1])} and {locks[-1]}" if len(locks) < 6 else "these locks"
    return f"take {listed} in the same order everywhere."
