"""Work that never starts: the rules `wait-cycle`, `dead-join` and `unreachable`."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from deadlockguard._model.findings import Finding, Level, listed, ring
from deadlockguard._model.graphs import cycle_through, loops, reverse, strike_out
from deadlockguard._model.topology import START, Join, Topology, downstream
from deadlockguard._static.branches import Exclusion, forks

_UNLESS = ", unless code that cannot be read routes there"
_BREAK_WAIT = {
    "graph": "Take one of these nodes out of the join that waits for it. To come back round, use "
    "a plain or conditional edge.",
    "flow": "Take one of these methods out of the condition that waits for it. To come back "
    "round, listen with or_() to a router's label.",
    "dependencies": "Remove one of these dependencies, so that one of them can go first.",
}
_WAIT_FOR_EITHER = {
    "graph": "Give {target} a plain edge from each branch instead, with defer=True if it must "
    "also wait for parallel work.",
    "flow": "Use or_() for the branches that exclude each other.",
}
_CONNECT = {
    "graph": "Add an edge from START or from a node that runs, declare the route with "
    "destinations=, or remove the node.",
    "flow": "Check the spelling. Only a method's name, or a label that a @router returns, "
    "triggers a listener, and a Flow needs a @start.",
}


def live_nodes(topology: Topology, without: Collection[Join] = ()) -> set[str]:
    """Return the nodes that some known routes lead to, if the joins `without` never fire."""
    # A join stands in the search as its position, and waits for all of its sources.
    missing: dict[str | int, int] = {START: 0, **dict.fromkeys(topology.nodes, 1)}
    for index, join in enumerate(topology.joins):
        missing[index] = len(join.sources) + bool(without and join in without)
    fed = topology.joins_fed()

    def waiters(vertex: str | int) -> Sequence[str | int]:
        if isinstance(vertex, int):
            return [topology.joins[vertex].target]
        return [*topology.started_by(vertex), *fed.get(vertex, ())]

    return {vertex for vertex in strike_out(missing, waiters) if isinstance(vertex, str)}


def never_started(topology: Topology, live: set[str]) -> Iterator[Finding]:
    """Explain the nodes that are not `live` by their first causes, not by what follows."""
    if len(live) > len(topology.nodes):
        return
    links = {node: after for node, after in topology.successors().items() if node not in live}
    level: Level = "error" if all(map(topology.is_closed, live)) else "warning"
    hedge = "" if level == "error" else _UNLESS
    cycles = list(_wait_cycles(topology, links))
    for cycle in cycles:
        message = f"{ring(cycle)}: each waits for the next, so none can start{hedge}."
        fix = _BREAK_WAIT[topology.kind]
        yield topology.finding("wait-cycle", level, cycle, message, fix, cycle)
    if level == "warning" and any(_goes_anywhere(topology, node) for node in live):
        return
    explained = downstream(links, (cycle[0] for cycle in cycles))
    half_fed = [
        join
        for join in topology.joins
        if not live.isdisjoint(join.sources) and not explained >= set(join.sources) - live
    ]
    blocked = downstream(links, (join.target for join in half_fed if join.target not in live))
    for join in half_fed:
        if absent := [n for n in join.sources if n not in live and n not in blocked]:
            message = f"{join.target} waits for {listed(absent)}, which nothing starts{hedge}."
            nodes = [join.target, *absent]
            graded = "warning" if _runs_anyway(topology, join, live) else level
            yield topology.finding("dead-join", graded, nodes, message, _CONNECT[topology.kind])
    accounted = explained | blocked | topology.signals | set(topology.handlers.values())
    if idle := [node for node in links if node not in accounted]:
        unsent = [n for n in links if n in topology.signals and not set(links[n]) <= accounted]
        cause = f" Nothing sends {listed(unsent)}." if unsent else ""
        message = f"Nothing starts {listed(idle)}{hedge}.{cause}"
        yield topology.finding("unreachable", "warning", idle, message, _CONNECT[topology.kind])


def _runs_anyway(topology: Topology, join: Join, live: set[str]) -> bool:
    """A dead join stops no work if its target has another way in."""
    return topology.owners.get(join.target, join.target) in live


def _goes_anywhere(topology: Topology, node: str) -> bool:
    return any(r.open for r in topology.routes.get(node, ())) or topology.habits(node).leaves


def _wait_cycles(topology: Topology, links: dict[str, list[str]]) -> Iterator[list[str]]:
    waits = reverse(links)
    joined: dict[str, list[str]] = {}
    for join in topology.joins:
        joined.setdefault(join.target, []).extend(join.sources)
    for loop in loops(waits):
        members = set(loop)
        first = next((node for node in loop if not members.isdisjoint(joined.get(node, ()))), None)
        # Without a join it is a loop that nothing enters, unless listeners wait for each other.
        if first is None and topology.kind == "flow" and members.isdisjoint(topology.routed):
            first = loop[0]
        if first is not None:
            yield cycle_through(first, waits, members)


def exclusive_joins(topology: Topology, suspects: list[Exclusion]) -> Iterator[Finding]:
    """Report the joins over exclusive branches that no further lap can complete."""
    if not suspects:
        return
    # A loop that only these joins close gives no further lap. But once one of them turns out
    # to be able to fire, the others must be judged again with its links in place.
    dead = _never_completed(topology, suspects)
    if len(dead) < len(suspects) and len(_never_completed(topology, dead)) < len(dead):
        dead = _never_completed(topology, dead, assume_dead=False)
    joins = {suspect.join for suspect in dead}
    live = live_nodes(topology, joins)
    repeated = _may_repeat(topology, joins)
    handlers_jump = any(any(topology.routed_to(node)) for node in topology.handlers.values())
    sure = not handlers_jump and all(map(topology.is_closed, live))
    for join, (first, second), decider, _, _ in dead:
        if decider not in live:
            continue
        certain = sure and decider not in repeated
        message = (
            f"{join.target} waits for both {first} and {second}, but the route after {decider} "
            f"{'leads' if certain else 'seems to lead'} to only one of them."
        )
        fix = _WAIT_FOR_EITHER[topology.kind].format(target=join.target)
        nodes = [join.target, first, second]
        level: Level = "error" if certain and not _runs_anyway(topology, join, live) else "warning"
        yield topology.finding("dead-join", level, nodes, message, fix)


def _links_without(topology: Topology, joins: set[Join]) -> dict[str, list[str]]:
    return topology.successors(join for join in topology.joins if join not in joins)


def _never_completed(
    topology: Topology, suspects: list[Exclusion], assume_dead: bool = True
) -> list[Exclusion]:
    links = _links_without(topology, {s.join for s in suspects} if assume_dead else set())
    loop_of = {node: loop[0] for loop in loops(links) for node in loop}
    return [
        suspect
        for suspect in suspects
        if suspect.decider not in loop_of
        or loop_of[suspect.decider] not in map(loop_of.get, suspect.entries)
    ]


def _may_repeat(topology: Topology, dead: set[Join]) -> set[str]:
    """Return the nodes that more than one branch of a run may pass through."""
    links = _links_without(topology, dead)
    joins = [join for join in topology.joins if join not in dead]
    forked = downstream(
        links, [*forks(topology), *(node for join in joins for node in join.sources)]
    )
    ways_in = Counter(target for node in links for target in topology.started_by(node))
    ways_in.update(join.target for join in joins)
    sent = (
        target
        for node, routes in topology.routes.items()
        if any(route.repeats for route in routes)
        for target in topology.routed_to(node)
    )
    return downstream(links, [*sent, *(node for node in forked if ways_in[node] > 1)])
