"""The guarded nodes of one graph at one location. A subgraph gets its own when it starts."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from langgraph.constants import START

from deadlockguard._api.validation import enforce
from deadlockguard._core.orchestrator import RoundRobin
from deadlockguard._model.graphs import loops
from deadlockguard._model.topology import Habits
from deadlockguard.langgraph import _compat, _outline
from deadlockguard.langgraph._identity import identity_of_unnamed
from deadlockguard.langgraph._location import Location
from deadlockguard.langgraph._nodes import guard_code
from deadlockguard.langgraph._open_calls import TurnStart
from deadlockguard.langgraph._routers import guard_router
from deadlockguard.langgraph._tasks import without_incidents
from deadlockguard.langgraph._tools import tool_node_in
from deadlockguard.langgraph._topology import read_graph
from deadlockguard.langgraph._topology_code import is_graph
from deadlockguard.langgraph._work import NodeWork, SubgraphWork

#: A node or a server may compile a new graph at each call, so only this many are remembered.
_MOST_GRAPHS = 256
_MESSAGE_FIELDS = ("content", "tool_calls", "invalid_tool_calls", "type", "name")


def prepare(graph: Any, location: Location, *, validate: bool = False) -> PreparedGraph:
    """Guard the nodes of `graph`, or find them guarded. Copies of a graph share their nodes."""
    key = location.guards, location.path, location.routes, *graph.nodes.values()
    prepared: PreparedGraph | None = location.prepared.get(key)
    if prepared is None:
        prepared = PreparedGraph(graph, location, validate)
        if len(location.prepared) >= _MOST_GRAPHS:
            location.prepared.clear()
        location.prepared[key] = prepared
    return prepared


class PreparedGraph:
    def __init__(self, graph: Any, location: Location, validate: bool) -> None:
        self.guards_tasks = _compat.has(_compat.Capability.TASKS)
        self.graph, self.location, self.topology = graph, location, read_graph(graph)
        if validate:
            given = location.settings
            enforce(self.topology, acyclic=given.acyclic, allow=given.allow, mode=given.mode)
        # A run reads routes under the mutex, where there is no time to analyse more code.
        self.topology.habits = lambda node: Habits()
        self.handlers = set(getattr(graph, "node_error_handler_map", {}).values())
        self.subgraphs = {name for name, node in graph.nodes.items() if is_graph(node.bound)}
        self.tool_nodes = {name for name, node in graph.nodes.items() if tool_node_in(node.bound)}
        self._successors = self.topology.successors()
        found = loops(self._successors)
        # Separate loops count their own laps, so that one that spins is not hidden by another.
        separate = found if len(found) > 1 else []
        self.branches = {name: n for n, loop in enumerate(separate) for name in loop}
        names = self.topology.nodes
        self.is_acyclic = bool(names) and not found and all(map(self.topology.is_read, names))
        self._fields = {*graph.channels, *_MESSAGE_FIELDS}
        self.nodes = {name: self._guard(name, node) for name, node in graph.nodes.items()}

    @cached_property
    def identity(self) -> str:
        """Return the name under which the durations of a graph with no name are learned."""
        return identity_of_unnamed(self.graph)

    @cached_property
    def holders(self) -> dict[str, set[str]]:
        """Map the name of each node and tool, at any depth, to the nodes here that may run it."""
        holders: dict[str, set[str]] = {}
        for entry in _outline.entries(self.graph, self.location):
            if entry.work.kind != "task":
                holders.setdefault(entry.path[-1], set()).add(entry.path[0])
        return holders

    @cached_property
    def times_people(self) -> bool:
        """Tell whether any question in this graph can be overdue."""
        return any(e.work.policy.human_timeout for e in _outline.entries(self.graph, self.location))

    def _guard(self, name: str, node: Any) -> Any:
        work = self._work(name, node.bound)
        writers = [guard_router(writer, work, self._fields) for writer in node.flat_writers]
        changes: dict[str, Any] = {
            "writers": writers,
            "retry_policy": without_incidents(node.retry_policy),
        }
        if _compat.has_code(node):
            changes["bound"] = guard_code(work, node.bound)
        elif name == START and writers:
            writers[0] = TurnStart(writers[0])
        return node.copy(changes)

    def _work(self, name: str, bound: Any) -> NodeWork:
        topology = self.topology
        routed, commands = name in topology.routed, name in topology.commanding
        location = self.location.inside(name, routes=self.location.routes or routed or commands)
        kind = SubgraphWork if name in self.subgraphs else NodeWork
        work = kind("node", location, _compat.function_of(bound))
        work.tools = tool_node_in(bound)
        work.joins = work.tools is not None
        work.must_command = commands and not routed and not self._has_edges(name)
        work.reports_back = not routed and self._leads_back(name)
        if isinstance(work.own.fallback, RoundRobin):
            self._check_round_robin(name, work.own.fallback, routed)
        return work

    def _has_edges(self, name: str) -> bool:
        return name in self.topology.edges or any(name in j.sources for j in self.topology.joins)

    def _leads_back(self, name: str) -> bool:
        following = self.topology.edges.get(name, ())
        return bool(following) and all(name in self._successors.get(f, ()) for f in following)

    def _check_round_robin(self, name: str, fallback: RoundRobin, routed: bool) -> None:
        if fallback.route is not None:
            return
        if routed:
            raise ValueError(
                f"A router reads the result of {name}, so its RoundRobin needs `route`: a function "
                "from a worker's name, or None at the end, to that result."
            )
        for worker in fallback.workers:
            if worker not in self.graph.nodes:
                valid = ", ".join(map(repr, self.topology.nodes))
                raise ValueError(f"RoundRobin names the unknown node {worker!r}. Valid: {valid}.")
