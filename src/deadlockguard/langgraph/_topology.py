"""Reads a LangGraph builder or compiled graph into a topology.

It reads the builder, because `get_graph()` draws a join like plain edges, drops unreachable nodes
and draws a router without a map as going to END.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from langgraph.constants import END
from langgraph.graph import StateGraph

from deadlockguard._model.findings import Finding, listed
from deadlockguard._model.topology import START, Habits, Join, Place, Route, Topology
from deadlockguard._static.code import place_of
from deadlockguard._static.returns import Value
from deadlockguard.langgraph._topology_code import (
    functions_of,
    graphs_named_by,
    habits_of,
    is_graph,
    is_plain,
    is_prebuilt,
    mentions_command,
    result_maker,
)
from deadlockguard.langgraph._topology_routes import Decision, possible_returns
from deadlockguard.langgraph._wrapping import GUARD

# Nearest-name hints compare with every node, so a graph full of mistakes gets only the first few.
_MOST_HINTS = 20


def is_readable(app: object) -> bool:
    return isinstance(app, StateGraph) or is_graph(app)


def read_graph(app: Any) -> Topology:
    """Return the topology of `app`, with those of its subgraphs as children."""
    return _GraphReader(app, {}).topology


def _key(app: object) -> int:
    return id(getattr(app, "builder", app))


def _handler_of(spec: object) -> Any:
    """Nodes have error handlers from LangGraph 1.2."""
    return getattr(spec, "error_handler_node", None)


def _allowed_by_guard(app: object) -> tuple[str, ...]:
    scope = getattr(app, GUARD, None)
    settings = scope.settings if scope else getattr(app, "_guard_settings", None)
    return settings.allow if settings else ()


class _GraphReader:
    """Reads one graph. `readers` holds those met so far, since subgraphs are shared and recur."""

    def __init__(self, app: Any, readers: dict[int, _GraphReader]) -> None:
        readers[_key(app)] = self
        self._readers = readers
        self._compiled = None if isinstance(app, StateGraph) else app
        self._builder: Any = getattr(app, "builder", None) if self._compiled else app
        self._specs = self._nodes_in_use(self._builder.nodes if self._builder else {})
        # These are kept by function, since many nodes may share one.
        self._returns: dict[tuple[int, ...], list[Value]] = {}
        self._habits: dict[tuple[int, ...], Habits] = {}
        self._commands: dict[tuple[int, ...], bool] = {}
        self.hands_over: list[Value] = []
        self.topology = Topology(
            "graph",
            list(self._specs),
            resumable=bool(getattr(app, "checkpointer", None)),
            allowed=_allowed_by_guard(app),
            habits=self._habits_of,
            place=self._place_of,
        )
        if self._builder:
            self._read_edges()
            for name, spec in self._specs.items():
                self._read_node(name, spec)
            self._read_routers()

    def _nodes_in_use(self, specs: dict[str, Any]) -> dict[str, Any]:
        if not self._compiled:
            return specs
        # The builder may have grown since, and a default error handler may have no node to serve.
        handlers = {_handler_of(spec) for spec in specs.values()}
        return {
            name: spec
            for name, spec in specs.items()
            if name in self._compiled.nodes
            and (name in handlers or not getattr(spec, "is_error_handler", False))
        }

    def _read_edges(self) -> None:
        specs, edges = self._specs, self.topology.edges
        for source, target in sorted(self._builder.edges):
            if target in specs and (source in specs or source == START):
                edges.setdefault(source, []).append(target)
            else:
                self._check_declared(source, [source, target])
        self.topology.joins = [
            Join(tuple(dict.fromkeys(sources)), target)
            for sources, target in sorted(self._builder.waiting_edges)
            if target in specs and sources and all(source in specs for source in sources)
        ]

    def _read_node(self, name: str, spec: Any) -> None:
        topology = self.topology
        if getattr(spec, "defer", False):
            topology.deferred.add(name)
        if (handler := _handler_of(spec)) in self._specs:
            topology.handlers[name] = handler
        maker = result_maker(spec.runnable)
        direct = is_graph(maker)
        functions = [] if direct else functions_of(maker)
        graphs = [maker] if direct else graphs_named_by(functions)
        if self._compiled and (found := self._compiled.nodes[name].subgraphs) and not graphs:
            graphs = [graph for graph in found if is_graph(graph)]
        plain = direct or (bool(functions) and all(map(is_plain, functions)))
        if plain and not graphs and not spec.ends:
            return
        decision = Decision(self._specs)
        if plain:
            decision.options[()] = None
        else:
            decision.read_node(self._returns_of(functions))
        self.hands_over += decision.hands_over
        if graphs:
            self._read_subgraphs(name, graphs, decision)
        declared = [*(spec.ends or ())]
        self._check_declared(name, declared)
        self._report_unknown(name, f"{name} sends the run to", decision, functions)
        suspect = not decision.read and self._mentions_command(name)
        if declared or decision.jumps or suspect:
            topology.commanding.add(name)
        # An unreadable node that nothing follows may well be routing by a Command.
        last = name not in topology.edges and name not in self._builder.branches
        self._add(name, decision.route(declared, open_if_unread=suspect or decision.jumps or last))

    def _read_subgraphs(self, name: str, graphs: list[Any], decision: Decision) -> None:
        readers = [
            self._readers.get(_key(graph)) or _GraphReader(graph, self._readers) for graph in graphs
        ]
        self.topology.children[name] = [reader.topology for reader in readers]
        for goto in (goto for reader in readers for goto in reader.hands_over):
            decision.add(goto)
        if self._code_habits(name).leaves:
            decision.read = False
            decision.jumps = True

    def _routers(self) -> Iterator[tuple[str, Any, list[object]]]:
        for source, branches in self._builder.branches.items():
            for branch in branches.values():
                yield source, branch, functions_of(result_maker(branch.path))

    @cached_property
    def _mapped(self) -> set[tuple[int, object]]:
        """Pair each router function with each label that any of its maps has."""
        return {
            (id(f), key) for _, b, code in self._routers() for f in code for key in b.ends or ()
        }

    def _read_routers(self) -> None:
        for source, branch, functions in self._routers():
            declared = [*(branch.ends or {}).values()]
            self._check_declared(source, [source, *declared])
            if source not in self._specs and source != START:
                continue
            decision = Decision(self._specs, branch.ends, is_router=True)
            for value in self._returns_of(functions):
                decision.add(value)
            if decision.unknown:
                subject = f"The router after {source} returns"
                self._report_unknown(source, subject, decision, functions)
            self.topology.routed.add(source)
            self._add(source, decision.route(declared, open_if_unread=True))

    def _add(self, node: str, route: Route) -> None:
        if not route.read or any(route.options) or any(route.unused):
            self.topology.routes.setdefault(node, []).append(route)

    def _check_declared(self, node: str, names: list[str]) -> None:
        for name in () if self._compiled else names:  # LangGraph has checked a compiled graph.
            if name not in self._specs and name not in (START, END):
                message = f"A link from {node} names {name!r}, which is not a node."
                fix = self._hint(name, self._specs)
                finding = self.topology.finding("unknown-target", "error", [node], message, fix)
                self.topology.findings.append(finding)

    def _report_unknown(
        self, node: str, subject: str, decision: Decision, functions: list[object]
    ) -> None:
        function = functions[0] if functions else None
        for label, (raises, certain) in decision.unknown.items():
            # A router that several nodes share may return this label only after another one.
            is_error = raises and certain and (id(function), label) not in self._mapped
            if not is_error and is_prebuilt(function):  # It serves more graphs than this one.
                continue
            outcome = "raises on it" if raises else "ignores it, and the branch ends there"
            finding = Finding(
                "unknown-target",
                "error" if is_error else "warning",
                [node],
                f"{subject} {label!r}, which leads nowhere. LangGraph {outcome}.",
                self._hint(label, decision.path_map or self._specs),
            )
            file, line = place_of(function) or (None, None)
            self.topology.findings.append(replace(finding, file=file, line=line))

    def _hint(self, label: object, valid: Iterable[Any]) -> str:
        if str(label).upper() == "END" and valid is self._specs:
            return "To end the run, use the constant END from langgraph.graph, not a string."
        if len(self.topology.findings) >= _MOST_HINTS:
            return "Correct the name, or add what it names."
        names = [repr(name) for name in valid]
        close = get_close_matches(repr(label), names, n=1, cutoff=0.75)
        guess = f"Did you mean {close[0]}? " if close else ""
        return f"{guess}Use one of {listed(names)}, or add {label!r} to them."

    def _returns_of(self, functions: list[object]) -> list[Value]:
        key = tuple(map(id, functions))
        if key not in self._returns:
            self._returns[key] = possible_returns(functions)
        return self._returns[key]

    def _code_of(self, node: str) -> list[object]:
        runnable = self._specs[node].runnable
        return functions_of(runnable) or [runnable]

    def _mentions_command(self, node: str) -> bool:
        code = self._code_of(node)
        key = tuple(map(id, code))
        if key not in self._commands:
            self._commands[key] = mentions_command(code)
        return self._commands[key]

    def _code_habits(self, node: str) -> Habits:
        """A node's routers count as its code here, since they too may pause or raise."""
        routers = [branch.path for branch in self._builder.branches.get(node, {}).values()]
        code = [part for router in routers for part in functions_of(router) or [router]]
        code += self._code_of(node) if node in self._specs else []
        key = tuple(map(id, code))
        if key not in self._habits:
            self._habits[key] = habits_of(code)
        return self._habits[key]

    def _habits_of(self, node: str) -> Habits:
        if not self._builder:
            return Habits()
        habits = self._code_habits(node)
        if graph := self._compiled:
            stops = graph.interrupt_before_nodes, graph.interrupt_after_nodes
            if any(names == "*" or node in names for names in stops):
                return habits._replace(pauses=True)
        return habits

    def _place_of(self, node: str) -> Place | None:
        functions = functions_of(self._specs[node].runnable) if node in self._specs else []
        return place_of(functions[0]) if functions else None
