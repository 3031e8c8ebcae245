"""The team as a graph: three nodes that run side by side."""

from typing import Any, TypedDict

from langchain_core.language_models import FakeListChatModel
from langgraph.graph import START, StateGraph

import deadlockguard as dg
from deadlockguard.demo import ANALYSIS, CACHED_FIGURES, DECISION
from deadlockguard.langgraph import GuardedStateGraph


class TeamState(TypedDict, total=False):
    result: str


def ask_model(reply: str) -> str:
    return str(FakeListChatModel(responses=[reply]).invoke("Do your part.").content)


def manager(state: TeamState) -> TeamState:
    analysis = dg.wait_for("analysis", by="analyst")
    dg.provide("approval")
    return {"result": ask_model(DECISION.format(analysis))}


def analyst(state: TeamState) -> None:
    figures = dg.wait_for("figures", by="executor")
    dg.provide("analysis", ask_model(ANALYSIS.format(figures)))


def executor(state: TeamState) -> None:
    dg.wait_for("approval", by="manager")
    dg.provide("figures", ask_model("this week's figures"))


def cached_figures(state: TeamState) -> None:
    dg.provide("figures", CACHED_FIGURES)


def broken() -> Any:
    graph = GuardedStateGraph(TeamState)
    for name in "brief", "manager", "analyst", "executor":
        graph.add_node(name, lambda state: {})
    graph.add_edge(START, "brief")
    graph.add_edge(["brief", "analyst"], "manager")
    graph.add_edge(["brief", "executor"], "analyst")
    graph.add_edge(["brief", "manager"], "executor")
    return graph.compile()


def deadlocked() -> str:
    graph = StateGraph(TeamState)
    for node in manager, analyst, executor:
        graph.add_node(node).add_edge(START, node.__name__)
    per = {"manager": dg.Policy(priority=1), "executor": dg.Policy(fallback=cached_figures)}
    return str(dg.guard(graph.compile(), per=per).invoke(TeamState())["result"])
