"""Names a graph in reports, and wherever the durations of its nodes are learned."""

from __future__ import annotations

import inspect
import os
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from langgraph.constants import START

from deadlockguard._core.durations import identity_of
from deadlockguard.langgraph import _compat
from deadlockguard.langgraph._tools import tool_node_in
from deadlockguard.langgraph._topology_code import is_graph

#: LangGraph calls a graph this if its author gave it no name.
UNNAMED = "LangGraph"
#: Every agent has nodes with these names, so they do not show which one it is.
_USUAL = (START, "agent", "model", "tools")


def identity_of_unnamed(graph: Any) -> str:
    """Tell graphs apart by their nodes, tools and edges, and by the function in each node."""
    names, details = list(graph.nodes), list(getattr(getattr(graph, "builder", None), "edges", ()))
    for name, node in graph.nodes.items():
        if holder := tool_node_in(node.bound):
            names += holder.tools_by_name
        elif is_graph(node.bound):
            details.append((name, sorted(node.bound.nodes)))
        else:
            details.append((name, _origin(_compat.function_of(node.bound))))
    telling = [name for name in names if name not in _USUAL]
    shown = telling or [name for name in names if name != START]
    return identity_of(None, shown, [*names, *details])


def _origin(function: Any) -> tuple[str, ...]:
    """A module's name and its folder depend on how the program was started, so neither is used."""
    while isinstance(function, partial):
        function = function.func
    if type(function) in (FunctionType, MethodType):
        function = inspect.unwrap(function)
    if type(function) is MethodType:
        function = function.__func__
    if type(function) is not FunctionType:
        return (type(function).__qualname__,)
    package = function.__globals__.get("__package__") or ""
    return package, os.path.basename(function.__code__.co_filename), function.__qualname__
