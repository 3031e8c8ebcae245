"""A supervisor's model hangs twice. The workers take turns until it answers again."""

import operator
import threading
from typing import Annotated, Literal, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

import deadlockguard as dg


class State(TypedDict):
    done: Annotated[list[str], operator.add]


def supervisor(state) -> Command[Literal["researcher", "writer", "__end__"]]:
    if len(state["done"]) < 2:
        threading.Event().wait()  # an outage
    return Command(goto=END, update={"done": ["signed off"]})


graph = StateGraph(State).add_node(supervisor).add_edge(START, "supervisor")
graph.add_node("researcher", lambda state: {"done": ["research"]})
graph.add_node("writer", lambda state: {"done": ["draft"]})
graph.add_edge("researcher", "supervisor").add_edge("writer", "supervisor")

stand_in = dg.RoundRobin(["researcher", "writer"], timeout=30)
app = dg.guard(graph.compile(), per={"supervisor": dg.Policy(timeout=1, fallback=stand_in)})
print(app.invoke({"done": []})["done"])
