"""Follows one lap of a graph to learn which branches exclude each other and which run together.

Every node gets a `_Branch`: the last split that all paths to it go through, and which ways out of
that split lead to it. Two arrivals at a node are then compared at their nearest common split. If
they came different ways out of a decision, they exclude each other; out of a fork, they both come.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

from deadlockguard._model.graphs import forward_order
from deadlockguard._model.topology import START, Join, Route, Topology, downstream

# Two branches are compared at most this many splits back, which keeps the work linear.
_MOST_SPLITS = 64


@dataclass(slots=True, eq=False)
class _Split:
    node: str
    route: Route | None  # A fork has none.
    all_ways: int
    parent: _Branch
    depth: int


_Branch = tuple[_Split, int] | None  # The number is a bit mask of the ways out.
#: A time counts the deferred nodes passed, and the steps since the last of them.
_Time = tuple[int, int]
_Arrival = tuple[str, _Branch, _Time]


class Exclusion(NamedTuple):
    """Sources of `join` that lie behind different options of one route."""

    join: Join
    sources: list[str]
    decider: str
    route: Route
    entries: list[str]
    """These are the first nodes of those options."""


@dataclass
class Branching:
    exclusions: list[Exclusion] = field(default_factory=list)
    uneven: dict[str, list[str]] = field(default_factory=dict)
    """Nodes that parallel branches reach at different steps, each with an early and a late one."""


def follow_lap(topology: Topology) -> Branching:
    """Walk the graph once from its start, without going round any loop."""
    lap = Branching()
    fed = topology.joins_fed()
    if not fed and not any(forks(topology)):
        return lap
    arrivals: dict[str, list[_Arrival]] = {START: [(START, None, (0, 0))]}
    waiting: list[list[_Arrival]] = [[] for _ in topology.joins]
    links = topology.successors()
    entered: dict[str, _Branch] = {}
    for node in forward_order(links, START):
        if node not in arrivals:
            continue
        branch, time = _enter(node, arrivals.pop(node), node in topology.deferred, lap)
        entered[node] = branch
        edges, routes = topology.edges.get(node, ()), topology.routes.get(node, ())
        joined = fed.get(node, ())
        ways = _ways_out(node, None, len(edges) + len(routes) + len(joined), branch)
        for target in edges:
            arrivals.setdefault(target, []).append((node, next(ways), time))
        for route in routes:
            for target, way in _decide(node, route, next(ways)):
                arrivals.setdefault(target, []).append((node, way, time))
        for index in joined:
            join = topology.joins[index]
            waiting[index].append((node, next(ways), time))
            if len(waiting[index]) == len(join.sources):
                arrivals.setdefault(join.target, []).append(_fire(join, waiting[index], lap))
    if lap.exclusions:
        # The arrivals that are left came round a loop. If one came from another branch, a single
        # lap has not shown every way to the join.
        crossed = (
            node
            for node, late in arrivals.items()
            if node not in entered
            or any(_merge(entered[node], branch)[0] != entered[node] for _, branch, _ in late)
        )
        unsure = downstream(links, crossed)
        lap.exclusions = [found for found in lap.exclusions if unsure.isdisjoint(found.sources)]
    return lap


def forks(topology: Topology) -> Iterator[str]:
    """Yield the nodes that may start more than one node at once, joins aside."""
    yield from (node for node, targets in topology.edges.items() if len(targets) > 1)
    for node, routes in topology.routes.items():
        deciding = [route for route in routes if any(route.options + route.unused)]
        if len(deciding) + len(topology.edges.get(node, ())) > 1 or any(
            len(option) > 1 for route in deciding for option in route.options
        ):
            yield node


def _ways_out(node: str, route: Route | None, count: int, branch: _Branch) -> Iterator[_Branch]:
    if count <= 1:
        return iter((branch,))
    split = _Split(node, route, (1 << count) - 1, branch, branch[0].depth + 1 if branch else 0)
    return ((split, 1 << way) for way in range(count))


def _decide(node: str, route: Route, branch: _Branch) -> Iterator[tuple[str, _Branch]]:
    options = route.options + route.unused
    for option, way in zip(options, _ways_out(node, route, len(options), branch), strict=False):
        # Targets that could not be read may start together, but are not known to.
        ways = _ways_out(node, None, len(option), way) if route.read else repeat(way)
        yield from zip(option, ways, strict=False)


def _merge(first: _Branch, second: _Branch) -> tuple[_Branch, bool]:
    """Return the branch that holds both, and whether they left a fork by different ways."""
    for _ in range(_MOST_SPLITS):
        if first is None or second is None:
            break
        split = first[0]
        if split is second[0]:
            ways = first[1] | second[1]
            parallel = split.route is None and not first[1] & second[1]
            return split.parent if ways == split.all_ways else (split, ways), parallel
        if split.depth > second[0].depth:
            first = split.parent
        else:
            second = second[0].parent
    return None, False


def _enter(
    node: str, arrivals: list[_Arrival], deferred: bool, lap: Branching
) -> tuple[_Branch, _Time]:
    first, branch, time = arrivals[0]
    for source, other, other_time in arrivals[1:]:
        branch, parallel = _merge(branch, other)
        # A deferred node sits out every branch, except one that is itself deferred.
        if parallel and (other_time[0] != time[0] if deferred else other_time != time):
            lap.uneven.setdefault(node, [first, source] if time < other_time else [source, first])
        if other_time > time:
            first, time = source, other_time
    return branch, (time[0] + 1, 0) if deferred else (time[0], time[1] + 1)


def _fire(join: Join, arrivals: list[_Arrival], lap: Branching) -> _Arrival:
    last, branch, time = arrivals[0]
    for source, other, other_time in arrivals[1:]:
        branch, _ = _merge(branch, other)
        if other_time > time:
            last, time = source, other_time
    if exclusion := _exclusion(join, arrivals, branch[0].depth if branch else 0):
        lap.exclusions.append(exclusion)
    return last, branch, time


def _exclusion(join: Join, arrivals: list[_Arrival], least_depth: int) -> Exclusion | None:
    needs: dict[_Split, tuple[str, int]] = {}
    for source, branch, _ in arrivals:
        for _ in range(_MOST_SPLITS):
            if branch is None or branch[0].depth < least_depth:
                break
            split, ways = branch
            if split.route:
                rival, rival_ways = needs.setdefault(split, (source, ways))
                if not ways & rival_ways:
                    options = enumerate(split.route.options + split.route.unused)
                    taken = ways | rival_ways
                    entries = [n for way, option in options if taken >> way & 1 for n in option]
                    return Exclusion(
                        join, sorted([rival, source]), split.node, split.route, entries
                    )
            branch = split.parent
    return None
