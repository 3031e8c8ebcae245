"""Two nodes take ordinary threading locks in opposite orders. Unguarded, this hangs for ever."""

import operator
import threading
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph

import deadlockguard as dg

db_write, search_api = threading.Lock(), threading.Lock()
unlucky_timing = threading.Barrier(2)


class State(TypedDict):
    notes: Annotated[list[str], operator.add]


def analyst(state):
    with search_api:
        unlucky_timing.wait()
        with db_write:
            return {"notes": ["fresh analysis"]}


def executor(state):
    with db_write:
        unlucky_timing.wait()
        with search_api:
            return {"notes": ["fresh orders"]}


graph = StateGraph(State).add_node(analyst).add_node(executor)
graph.add_edge(START, "analyst").add_edge(START, "executor")

app = dg.guard(graph.compile(), fallback=lambda state: {"notes": ["cached"]})
print(app.invoke({"notes": []})["notes"])
