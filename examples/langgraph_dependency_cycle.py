"""The reviewer wants sources before it agrees a scope, and the researcher a scope to find them."""

from typing import TypedDict

from langgraph.graph import START, StateGraph

import deadlockguard as dg


class State(TypedDict, total=False):
    verdict: str


def researcher(state):
    # The default is the way out: if waiting is in vain, go ahead on a declared guess.
    scope = dg.wait_for("scope", by="reviewer", default="a guessed scope")
    dg.provide("sources", f"three sources for {scope}")


def reviewer(state):
    sources = dg.wait_for("sources", by="researcher")
    dg.provide("scope", "the agreed scope")
    return {"verdict": f"approved {sources}"}


graph = StateGraph(State).add_node(researcher).add_node(reviewer)
graph.add_edge(START, "researcher").add_edge(START, "reviewer")

app = dg.guard(graph.compile())
print(app.invoke({})["verdict"])
