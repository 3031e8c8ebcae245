"""Work that LangGraph drops without an error. Each case is reported, and nothing is stopped."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from langgraph.constants import END
from langgraph.types import Command, Send

from deadlockguard._core import reporting
from deadlockguard._core.activity import Activity
from deadlockguard._model.incident import Incident
from deadlockguard.langgraph import _compat
from deadlockguard.langgraph._graph_run import GraphRun


def check_commands(graph_run: GraphRun, node: str, result: Any) -> None:
    """Report the targets of a node's result that are no nodes."""
    for part in _several(result):
        if isinstance(part, Send):
            check_targets(graph_run, node, [part])
        elif isinstance(part, Command) and part.graph is None:
            check_targets(graph_run, node, _several(part.goto))


def check_route(graph_run: GraphRun, node: str, result: Any, *, mapped: bool) -> None:
    """Do the same for a router's result. LangGraph itself raises on a label that its map lacks."""
    targets = (target for target in _several(result) if isinstance(target, Send) or not mapped)
    check_targets(graph_run, node, targets)


def check_targets(graph_run: GraphRun, node: str, targets: Iterable[Any]) -> None:
    for target in targets:
        name = target.node if isinstance(target, Send) else target
        if isinstance(name, str) and name != END and name not in graph_run.prepared.nodes:
            # A model may have written the name, so it is shown only if the code has it too.
            is_in_code = name in graph_run.prepared.topology.routed_to(node)
            nearest = get_close_matches(name[:80], graph_run.prepared.topology.nodes, n=1)
            detail = "which is not a node" + (f", but resembles {nearest[0]}" if nearest else "")
            fix = "route to a node of this graph, or to END."
            _report(graph_run.root, [node, name if is_in_code else "its route"], detail, fix)


def check_joins(graph_run: GraphRun) -> None:
    if graph_run.runner is None:  # No node has run.
        return
    for target, came, missing in _compat.half_filled_joins(graph_run.runner):
        lacking = " and ".join(missing)
        detail = f"the run ended with {' and '.join(came)} in the join, and without {lacking}"
        fix = f"if {lacking} need not run, use plain edges and give {target} defer=True."
        _report(graph_run.root, [target, *missing], detail, fix)


def swallowed_interrupt(activity: Activity) -> None:
    detail = "its interrupt() was caught, so nobody was asked"
    fix = "let GraphInterrupt through, with `except GraphBubbleUp: raise` before other handlers."
    _report(activity, [activity.name, activity.work.policy.person.name], detail, fix)


def lost_interrupt(activity: Activity) -> None:
    detail = "its interrupt() can never be resumed"
    fix = "compile the graph with a checkpointer."
    _report(activity, [activity.name, activity.work.policy.person.name], detail, fix)


def _several(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else (value,)


def _report(activity: Activity, chain: list[str], detail: str, fix: str) -> None:
    reporting.report(Incident("dropped_work", chain, detail=detail, fix=fix), activity)
