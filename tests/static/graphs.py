"""Builds small LangGraph graphs from a line of text."""

import operator
from typing import Annotated, Any, TypedDict

from langgraph.graph import END, START, StateGraph

from deadlockguard._api.validation import validate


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


def found(app, **options):
    """Return the findings as text, like "error dead-join: c a b"."""
    findings = validate(app, **options).findings
    assert all(finding.message and finding.fix for finding in findings)
    return [f"{f.level} {f.rule}: {' '.join(f.nodes)}" for f in findings]
