"""The rule `endless-loop`: a loop that every choice keeps running."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from deadlockguard._model.findings import Finding, Level, listed, ring
from deadlockguard._model.graphs import cycle_through, loops, reverse, strike_out
from deadlockguard._model.topology import Option, Topology, downstream

_Choices = dict[str, list[tuple[Option, ...]]]
"""Each node has the decisions that follow it. An edge is a decision with one option."""

_WAY_OUT = {
    "graph": "Make the edge that closes the loop conditional, with a route to END. An edge to END "
    "beside it cancels nothing.",
    "flow": "Have a router in the loop return a label that leads out of it.",
}
_DELIBERATE = 'If it is a service loop that is meant to run for ever, pass allow=["endless-loop"].'


def endless_loops(topology: Topology, live: set[str]) -> Iterator[Finding]:
    choices = _choices(topology, live)
    trapped = _trapped(choices)
    if not trapped:
        return
    links = topology.successors()
    habits = {node: topology.habits(node) for node in live}
    before = reverse(links)
    may_leave = downstream(
        before, (n for n, habit in habits.items() if habit.pauses or habit.leaves)
    )
    failing = downstream(before, (n for n in live if habits[n].raises or n in topology.handlers))
    unread = downstream(before, (node for node in live if not topology.is_read(node)))
    raced = downstream(links, topology.racing)
    handed_over = any(habit.leaves for habit in habits.values())
    for loop in loops({node: links[node] for node in links if node in trapped}):
        # A loop whose way out merely leads into an endless one is not itself at fault.
        core = _trapped({node: choices[node] for node in loop if node in choices})
        if not core or loop[0] in may_leave:
            continue
        doubt = ""
        if loop[0] in unread or handed_over:
            doubt = "code that cannot be read leaves it"
        elif any(trapped.isdisjoint(option) for option in _unused(topology, loop)):
            doubt = "a router comes to return a target that it only declares"
        elif loop[0] in raced:
            doubt = "it loses the race to an or_() listener, and is cancelled"
        elif loop[0] in failing:
            doubt = "an exception ends it"
        elif topology.resumable:
            doubt = "it pauses somewhere that cannot be seen"
        elif topology.drops_triggers:
            doubt = "this release of CrewAI drops one of its triggers"
        yield _finding(topology, {node: links[node] for node in loop}, doubt)


def _unused(topology: Topology, loop: list[str]) -> list[Option]:
    return [o for node in loop for route in topology.routes.get(node, ()) for o in route.unused]


def _finding(topology: Topology, loop: dict[str, list[str]], doubt: str) -> Finding:
    cycle = cycle_through(next(iter(loop)), loop)
    on_cycle = set(cycle)
    others = [node for node in loop if node not in on_cycle and node not in topology.signals]
    message = (
        f"{ring(cycle)}{f' (with {listed(others)})' if others else ''} never ends: every choice "
        f"keeps it running{f', unless {doubt}' if doubt else ''}. {_DELIBERATE}"
    )
    level: Level = "warning" if doubt else "error"
    fix = _WAY_OUT[topology.kind]
    return topology.finding("endless-loop", level, cycle + others, message, fix, cycle)


def _choices(topology: Topology, live: set[str]) -> _Choices:
    choices: _Choices = {node: [] for node in live}
    for node, targets in topology.edges.items():
        if node in live and targets:
            choices[node].append((tuple(targets),))
    for node, routes in topology.routes.items():
        if node in live:
            choices[node] += [r.options for r in routes if not r.open and all(r.options)]
    for origin, source, target in _certain_joins(topology):
        if origin in live:
            choices[source].append(((target,),))
    return choices


def _certain_joins(topology: Topology) -> Iterator[tuple[str, str, str]]:
    """Yield the joins whose sources all follow, without fail, from one node and from no other."""
    if not topology.joins:
        return
    ways_in = Counter(target for targets in topology.edges.values() for target in targets)
    ways_in.update(target for node in topology.routes for target in topology.routed_to(node))
    ways_in.update(join.target for join in topology.joins)
    fed = topology.joins_fed()
    followers = {n for targets in topology.edges.values() for n in targets}
    followers.update(join.target for join in topology.joins)
    for origin in topology.nodes:
        if ways_in[origin] == 1 and origin in followers:
            continue
        arrived: dict[int, int] = {}
        queue = [origin]
        for node in queue:
            targets = [*topology.edges.get(node, ())]
            for index in fed.get(node, ()):
                arrived[index] = arrived.get(index, 0) + 1
                sources, target = topology.joins[index]
                if arrived[index] == len(sources):
                    targets.append(target)
                    yield origin, node, target
            queue += (target for target in targets if ways_in[target] == 1 and target != origin)


def _trapped(choices: _Choices) -> set[str]:
    """Return the largest set of nodes of which each is bound to start another of the set.

    The others are struck out. A node goes once all of its decisions have gone, a decision goes
    with any one of its options, and an option goes once all of its nodes have gone.
    """
    missing: dict[str | int, int] = {node: len(decisions) for node, decisions in choices.items()}
    waiters: defaultdict[str | int, list[str | int]] = defaultdict(list)

    def add(count: int, waiter: str | int) -> int:
        number = len(missing)
        missing[number], waiters[number] = count, [waiter]
        return number

    for node, decisions in choices.items():
        for options in decisions:
            decision = add(1, node)
            for option in options:
                waiter = decision if len(option) == 1 else add(len(option), decision)
                for target in option:
                    missing.setdefault(target, 0)
                    waiters[target].append(waiter)
    return choices.keys() - strike_out(missing, waiters.get)
