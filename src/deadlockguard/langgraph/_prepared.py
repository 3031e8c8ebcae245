"""The guarded nodes of one graph at one place. Its subgraphs get theirs when they start."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from deadlockguard._core.activity import Activity
from deadlockguard._core.orchestrator import RoundRobin
from deadlockguard._model.graphs import loops
from deadlockguard._model.topology import Habits
from deadlockguard.langgraph import _compat, _outline
from deadlockguard.langgraph._graph_run import GraphRun, Nodes
from deadlockguard.langgraph._location import Location
from deadlockguard.langgraph._nodes import GuardedNode
from deadlockguard.langgraph._routers import guard_router
from deadlockguard.langgraph._tasks import sparing
from deadlockguard.langgraph._tools import guard_tools, tool_node_in
from deadlockguard.langgraph._topology import read_graph
from deadlockguard.langgraph._topology_code import is_graph
from deadlockguard.langgraph._work import NodeWork, SubgraphWork

#: A node may compile a new graph at each call, so only this many prepared are remembered.
_MOST_LEVELS = 256


def prepare(graph: Any, location: Location) -> PreparedGraph:
    key = location, *graph.nodes.values()
    prepared: PreparedGraph | None = location.prepared.get(key)
    if prepared is None:
        if len(location.prepared) >= _MOST_LEVELS:
            location.prepared.clear()
        prepared = location.prepared[key] = PreparedGraph(graph, location)
    return prepared


class PreparedGraph:
    def __init__(self, graph: Any, location: Location) -> None:
        self.graph, self.location, self.topology = graph, location, read_graph(graph)
        # The graph_run reads routes under the mutex, where there is no time to analyse more code.
        self.topology.habits = lambda node: Habits()
        self.semantic = any(guard.semantic for guard in location.guards)
        self.handlers = set(graph.node_error_handler_map.values())
        self.subgraphs = {name for name, node in graph.nodes.items() if is_graph(node.bound)}
        self.tool_nodes = {name for name, node in graph.nodes.items() if tool_node_in(node.bound)}
        found = loops(self.topology.successors())
        # Separate loops count their own laps, so that one that spins is not hidden by another.
        separate = found if len(found) > 1 else []
        self.branches = {name: n for n, loop in enumerate(separate) for name in loop}
        names = self.topology.nodes
        self.is_acyclic = bool(names) and not found and all(map(self.topology.is_read, names))
        self.nodes = {name: self._guard(name, node) for name, node in graph.nodes.items()}

    def open(self, graph: Any, root: Activity, kind: type | None = None) -> tuple[Any, GraphRun]:
        """A copy of `graph` to run once, as the activity `root`, and the graph_run of that run."""
        once: Any = object.__new__(kind or type(graph))
        vars(once).update(vars(graph))
        once.retry_policy = sparing(graph.retry_policy)
        once.nodes = Nodes(self.nodes)
        graph_run = once.nodes.graph_run = GraphRun(self, root)
        return once, graph_run

    @cached_property
    def holders(self) -> dict[str, set[str]]:
        """By the name of each node and tool at any depth, the nodes here that may run it."""
        holders: dict[str, set[str]] = {}
        for place in _outline.entries(self.graph, self.location):
            if place.work.kind != "task":
                holders.setdefault(place.path[-1], set()).add(place.path[0])
        return holders

    @cached_property
    def times_people(self) -> bool:
        """Whether any question in this graph can be overdue."""
        return any(p.work.policy.human_timeout for p in _outline.entries(self.graph, self.location))

    def _guard(self, name: str, node: Any) -> Any:
        work = self._work(name, node.bound)
        writers = [guard_router(writer, work) for writer in node.writers]
        changes: dict[str, Any] = {"writers": writers, "retry_policy": sparing(node.retry_policy)}
        if not _compat.has_code(node):
            return node.copy(changes)
        bound = node.bound if work.tools is None else guard_tools(node.bound, work.location)
        guarded = GuardedNode(work, bound)
        _compat.name_like(guarded, node.bound)
        changes["bound"] = _compat.padded(guarded, len(_compat.steps_of(node.bound)))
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
        if isinstance(work.own.fallback, RoundRobin):
            self._check_round_robin(name, work.own.fallback, routed)
        return work

    def _has_edges(self, name: str) -> bool:
        return name in self.topology.edges or any(name in j.sources for j in self.topology.joins)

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
