"""Builds small LangGraph graphs from a line of text."""

import operator
from typing import Annotated, Any, TypedDict

from langgraph.graph import END, START, StateGraph


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    n: int
    choice: Any


def logging_node(name):
    return lambda state: {"log": [name]}


def unreadable(state):
    return state["choice"]


def build(edges, nodes=None, routers=None, **options):
    """`edges` is like "S>a a+b>c c>E". A router is a function, or a function and its map."""
    builder = StateGraph(State)
    nodes = nodes or {}
    pairs = [edge.split(">") for edge in edges.split()]
    names = [name for sources, target in pairs for name in (*sources.split("+"), target)]
    for name in dict.fromkeys([*names, *nodes]):
        if name not in ("S", "E"):
            builder.add_node(name, nodes.get(name) or logging_node(name), **options.get(name, {}))
    for source, target in pairs:
        sources = source.split("+") if "+" in source else START if source == "S" else source
        builder.add_edge(sources, END if target == "E" else target)
    for source, router in (routers or {}).items():
        arguments = router if isinstance(router, tuple) else (router,)
        builder.add_conditional_edges(START if source == "S" else source, *arguments)
    return builder
