"""An urgent node needs a lock whose lowly holder is queuing for an API behind routine work.

The holder inherits the urgent node's priority and goes first. The long wait is also reported.
"""

import asyncio
from typing import TypedDict

from langgraph.graph import START, StateGraph

import deadlockguard as dg

db, api = dg.Lock("db"), dg.Lock("api")
served = []


class State(TypedDict, total=False):
    topic: str


async def crawler(state):
    async with api:
        await asyncio.sleep(6.5)


async def routine(state):
    await asyncio.sleep(0.2)
    async with api:
        served.append("routine")


async def archiver(state):
    async with db:
        await asyncio.sleep(0.4)
        async with api:
            served.append("archiver")


async def urgent(state):
    await asyncio.sleep(0.6)
    async with db:
        pass


graph = StateGraph(State)
for node in crawler, routine, archiver, urgent:
    graph.add_node(node).add_edge(START, node.__name__)

ranks = {"urgent": 9, "routine": 5, "crawler": 5}
app = dg.guard(graph.compile(), per={n: dg.Policy(priority=p) for n, p in ranks.items()})
asyncio.run(app.ainvoke({}))
print("The API served:", served)
