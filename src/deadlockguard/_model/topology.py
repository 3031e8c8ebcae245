"""The shape of a graph, crew or Flow, in terms that belong to no framework."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from deadlockguard._model.findings import Finding, Level
from deadlockguard._model.graphs import reach

START = "__start__"

Option = tuple[str, ...]
"""The nodes that one decision starts together. An empty one starts nothing."""


class Place(NamedTuple):
    file: str
    line: int | None


class Join(NamedTuple):
    """Starts `target` once every one of `sources` has run."""

    sources: tuple[str, ...]
    target: str


class Route(NamedTuple):
    """A decision made after a node has run: it takes exactly one of its options."""

    options: tuple[Option, ...]
    read: bool = True
    """The options are all that the code can do. Otherwise they are only what it declares."""
    open: bool = False
    """It is expected to start nodes that no option names."""
    repeats: bool = False
    """It may start one node several times over."""
    unused: tuple[Option, ...] = ()
    """These options are declared, though the code never takes them."""
    closed: bool = False
    """Its code was not read, but it takes one option at most, and there is no other to take."""


class Habits(NamedTuple):
    """What a node's code may do besides returning."""

    pauses: bool = False
    """It waits for a person."""
    leaves: bool = False
    """It hands control to an enclosing graph, or takes it from an enclosed one."""
    raises: bool = False


@dataclass
class Topology:
    """Nodes, and the three ways in which one starts another: edges, routes and joins.

    A run begins at `START`. There is no node for the end, since reaching it cancels nothing.
    """

    kind: Literal["graph", "flow", "dependencies"]
    nodes: list[str]
    edges: dict[str, list[str]] = field(default_factory=dict)
    routes: dict[str, list[Route]] = field(default_factory=dict)
    joins: list[Join] = field(default_factory=list)
    handlers: dict[str, str] = field(default_factory=dict)
    """The node that runs if a node fails, in place of its edges and routes."""
    deferred: set[str] = field(default_factory=set)
    signals: set[str] = field(default_factory=set)
    """Nodes that do no work and only pass a signal on, such as a Flow's labels."""
    owners: dict[str, str] = field(default_factory=dict)
    """For a signal that is part of a node's condition, that node."""
    routed: set[str] = field(default_factory=set)
    """Nodes whose result a router reads."""
    commanding: set[str] = field(default_factory=set)
    """Nodes that name their own successors."""
    racing: set[str] = field(default_factory=set)
    """Nodes that are cancelled, with all that they have started, once a rival has finished."""
    children: dict[str, list[Topology]] = field(default_factory=dict)
    resumable: bool = False
    """A run can be paused and resumed, perhaps by code that we cannot see."""
    drops_triggers: bool = False
    """The framework's release loses some triggers inside loops, in ways that are not modelled."""
    allowed: tuple[str, ...] = ()
    """The rules that its own guard lets pass, here and in its children."""
    findings: list[Finding] = field(default_factory=list)
    """These faults were found while the graph was being read."""
    # These are functions, because they are slow and only a graph with a likely fault needs them.
    habits: Callable[[str], Habits] = lambda node: Habits()
    place: Callable[[str], Place | None] = lambda node: None

    def routed_to(self, node: str) -> Iterator[str]:
        for route in self.routes.get(node, ()):
            for option in route.options + route.unused:
                yield from option

    def started_by(self, node: str) -> list[str]:
        """Return the nodes that `node` is known to be able to start by itself."""
        targets = [*self.edges.get(node, ())]
        if node in self.routes:
            targets += self.routed_to(node)
        if node in self.handlers:
            targets.append(self.handlers[node])
        return targets

    def successors(self, joins: Iterable[Join] | None = None) -> dict[str, list[str]]:
        """Return every known link, with a join as a link from each of its sources."""
        links = {node: self.started_by(node) for node in (START, *self.nodes)}
        for join in self.joins if joins is None else joins:
            for source in join.sources:
                links[source].append(join.target)
        return links

    def joins_fed(self) -> dict[str, list[int]]:
        """Return, for each source of a join, the positions of its joins."""
        fed: dict[str, list[int]] = {}
        for index, join in enumerate(self.joins):
            for source in join.sources:
                fed.setdefault(source, []).append(index)
        return fed

    def is_read(self, node: str) -> bool:
        """Tell whether `node` is certain to start none but its known successors."""
        return all(r.read for r in self.routes.get(node, ())) and not self.habits(node).leaves

    def is_closed(self, node: str) -> bool:
        """Tell the same as `is_read`, but believe a declaration that covers every target."""
        routes = self.routes.get(node, ())
        return all(r.read or r.closed for r in routes) and not self.habits(node).leaves

    def may_run_after(self, nodes: Iterable[str]) -> set[str]:
        """Return every node that may start once `nodes` have finished."""
        links = self.successors()
        current = set(nodes)
        if current <= links.keys():
            later = downstream(links, (target for node in current for target in links[node]))
            if all(map(self.is_read, current | later)):
                return later - self.signals
        return set(self.nodes) - self.signals

    def finding(
        self,
        rule: str,
        level: Level,
        nodes: list[str],
        message: str,
        fix: str,
        cycle: Sequence[str] = (),
    ) -> Finding:
        """Make a finding, placed at the first of `nodes` whose place is known."""
        owned = dict.fromkeys(self.owners.get(node, node) for node in nodes)
        named = [node for node in owned if node not in self.signals]
        file, line = next(filter(None, map(self.place, named)), (None, None))
        return Finding(rule, level, named, message, fix, file, line, [*cycle, *cycle[:1]])


def downstream(links: dict[str, list[str]], roots: Iterable[str]) -> set[str]:
    """Return `roots` and all that they lead to."""
    return set(reach(roots, links.get))


def of_dependencies(needs: dict[str, list[str]]) -> Topology:
    """Return the topology in which each key waits for all of its values."""
    nodes = list(dict.fromkeys([*needs, *(node for needed in needs.values() for node in needed)]))
    return Topology(
        "dependencies",
        nodes,
        edges={START: [node for node in nodes if not needs.get(node)]},
        joins=[Join(tuple(dict.fromkeys(needs[node])), node) for node in needs if needs[node]],
    )
