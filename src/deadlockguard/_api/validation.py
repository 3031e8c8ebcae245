"""Checks a graph, crew or Flow before it runs."""

import logging
import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, cast

from deadlockguard._api.exports import adapter
from deadlockguard._model.findings import Report
from deadlockguard._model.frameworks import framework_of
from deadlockguard._model.policy import Mode
from deadlockguard._model.text import kind_of
from deadlockguard._model.topology import START, Topology, of_dependencies
from deadlockguard._static.rules import allowed_rules, find_faults
from deadlockguard.errors import InvalidGraphError

__all__ = ["allowed_rules", "enforce", "read_topology", "report_on", "validate"]

_log = logging.getLogger("deadlockguard")


def validate(app: object, *, acyclic: bool = False, allow: Iterable[str] = ()) -> Report:
    """Report what in `app` can never finish, without running any of it.

    `app` is a LangGraph builder or compiled graph, a `Crew`, a `Flow` class or instance, a
    `networkx.DiGraph`, or `{"edges": [(a, b), ...]}`. In the last two, `a` depends on `b`.
    `acyclic` makes any cycle an error, and `allow` names rules to let pass.
    """
    return report_on(read_topology(app), acyclic=acyclic, allow=allow)


def report_on(topology: Topology, *, acyclic: bool = False, allow: Iterable[str] = ()) -> Report:
    allowed = allowed_rules(allow)
    return Report([f for f in find_faults(topology, acyclic=acyclic) if f.rule not in allowed])


def enforce(
    app: object, *, acyclic: bool = False, allow: Iterable[str] = (), mode: Mode = "enforce"
) -> None:
    """Raise `InvalidGraphError` if `app` does not pass, and otherwise log its warnings.

    In observe mode its errors are only logged too.
    """
    report = validate(app, acyclic=acyclic, allow=allow)
    if not report.passed and mode == "enforce":
        raise InvalidGraphError(report)
    for error in report.errors:
        _log_once(f"This would be rejected, but the mode is observe. {error}")
    for warning in report.warnings:
        _log_once(str(warning))


@lru_cache(maxsize=1024)
def _log_once(text: str) -> None:
    _log.warning("%s", text)


def read_topology(app: Any) -> Topology:
    if isinstance(app, Topology):  # An adapter that needs it too has read it already.
        return app
    framework = framework_of(app)
    networkx = sys.modules.get("networkx")
    if framework == "langgraph":
        reader = adapter(framework, "_topology")
        if reader.is_readable(app):
            return cast(Topology, reader.read_graph(app))
    elif framework == "crewai":
        if topology := adapter(framework, "_topology").read(app):
            return cast(Topology, topology)
    elif networkx and isinstance(app, networkx.DiGraph):
        return _of_edges(app.edges(), app.nodes)
    elif isinstance(app, Mapping) and "edges" in app:
        return _of_edges(app["edges"])
    raise TypeError(
        f"Cannot validate {kind_of(app)}. Pass a LangGraph builder or compiled graph, a Crew, a "
        'Flow class or instance, a networkx.DiGraph, or {"edges": [(a, b), ...]}.'
    )


def _of_edges(edges: Any, nodes: Iterable[object] = ()) -> Topology:
    if isinstance(edges, str | dict) or not isinstance(edges, Iterable):
        raise ValueError(f'"edges" must be a list of pairs, not a {type(edges).__name__}.')
    names: dict[object, str] = {}
    needs: dict[str, list[str]] = {}

    def name_of(node: object) -> str:
        if node not in names:
            name = str(node)
            while name in needs or name == START:  # 1 and "1" are different nodes.
                name += "'"
            names[node], needs[name] = name, []
        return names[node]

    for node in nodes:
        name_of(node)
    for number, edge in enumerate(edges, 1):
        if not isinstance(edge, list | tuple) or len(edge) != 2 or any(map(_is_no_name, edge)):
            raise ValueError(
                f'Edge {number} must be a pair of names such as ["a", "b"]: {edge!r:.80}'
            )
        waiter = name_of(edge[0])
        needs[waiter].append(name_of(edge[1]))
    return of_dependencies(needs)


def _is_no_name(node: object) -> bool:
    return node is None or type(node).__hash__ is None
