"""CPU that the guard adds to a LangGraph node, beside what the alternatives add.

Each variant runs the same chain or loop. The figure is the median difference in CPU time from the
bare graph in the same round, so that changes in the machine's speed cancel out.

    python benchmarks/nodes.py [--rounds N] [--only nodes|other|guard]
"""

import argparse
import asyncio
import contextvars
import gc
import operator
import queue
import statistics
import threading
import time
from contextlib import closing
from functools import partial
from itertools import product, repeat
from typing import Literal, TypedDict

from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

import deadlockguard as dg

NODES, TOOLS, TOKENS = 50, 20, 200
#: The guard should add at most this share of what the alternative adds, and never more than it.
TARGET = 0.5
STATES = {
    "small": {"n": 0, "notes": []},
    "1 MB": {"n": 0, "notes": [f"{i:04d}" * 250 for i in range(1000)]},
}


class State(TypedDict):
    n: int
    notes: list[str]


class Tracer(BaseCallbackHandler):
    """Like LangSmith's, and the one behind `stream_mode="messages"`, it runs inline."""

    run_inline = True


class Silent(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def step(state):
    return {"n": state["n"] + 1}


async def astep(state):
    return {"n": state["n"] + 1}


def route(state):
    return "lap" if state["n"] < NODES else END


async def aroute(state):
    return "lap" if state["n"] < NODES else END


def route_by_helper(state):
    """The guard cannot see that this one is quick, so it gives it a deadline."""
    return route(state)


async def aroute_by_helper(state):
    return route(state)


async def acommand(state) -> Command[Literal["lap", "__end__"]]:
    update = step(state)
    return Command(update=update, goto=route(update))


def on_a_thread(function):
    """The usual way to put a timeout on sync code."""

    def call(state):
        results = []
        run = contextvars.copy_context().run
        thread = threading.Thread(target=run, args=(lambda: results.append(function(state)),))
        thread.daemon = True
        thread.start()
        thread.join(60)
        return results[0]

    return call


def on_a_reused_thread():
    """A handover and nothing else: the least that any timeout on sync code can cost."""
    jobs, results = queue.SimpleQueue(), queue.SimpleQueue()

    def serve():
        while True:
            results.put(step(jobs.get()))

    threading.Thread(target=serve, daemon=True).start()
    return lambda state: jobs.put(state) or results.get()


def chain(node, **options):
    builder = StateGraph(State)
    for number in range(NODES):
        builder.add_node(f"n{number}", node, **options)
        builder.add_edge(f"n{number - 1}" if number else START, f"n{number}")
    return builder.compile()


def loop(node, router=None, **options):
    builder = StateGraph(State).add_node("lap", node, **options).add_edge(START, "lap")
    if router:
        builder.add_conditional_edges("lap", router, ["lap", END])
    return builder.compile()


def one_node(node):
    return StateGraph(MessagesState).add_node("only", node).add_edge(START, "only").compile()


def guarded(graph):
    return dg.guard(graph, timeout=60)


def measure(run, graphs, units, rounds):
    """For each graph, microseconds a unit: the first in all, and the others on top of that."""
    times = [[] for _ in graphs]
    for _ in range(rounds + 1):
        for graph, spent in zip(graphs, times, strict=True):
            gc.collect()
            began = time.process_time()
            run(graph)
            spent.append((time.process_time() - began) * 1e6 / units)
    bare, *others = (spent[1:] for spent in times)  # the first round warms up
    added = (statistics.median(map(operator.sub, other, bare)) for other in others)
    return statistics.median(bare), *added


def async_rows():
    """For each shape of graph: bare, with LangGraph's own timeout, and guarded."""
    shapes = {
        "chain": partial(chain, astep),
        "loop, router": partial(loop, astep, route),
        "loop, async router": partial(loop, astep, aroute),
        "loop, router that calls": partial(loop, astep, route_by_helper),
        "loop, async router that calls": partial(loop, astep, aroute_by_helper),
        "loop, Command": partial(loop, acommand),
    }
    return {name: [make(), make(timeout=60), guarded(make())] for name, make in shapes.items()}


def sync_rows():
    """The same, with a thread for each call as the alternative."""
    threaded = on_a_thread(step)
    chains = [chain(step), chain(threaded)]
    return {
        "chain": [*chains, guarded(chain(step))],
        "chain, no timeout": [*chains, dg.guard(chain(step))],
        "loop, router": [loop(step, route), loop(threaded, route), guarded(loop(step, route))],
        "loop, router that calls": [
            loop(step, route_by_helper),
            loop(threaded, on_a_thread(route_by_helper)),
            guarded(loop(step, route_by_helper)),
        ],
        "(a handover alone)": [*chains, chain(on_a_reused_thread())],
    }


def against_alternatives(wait, rounds):
    ways = {
        "async": (lambda state, graph: wait(graph.ainvoke(state)), async_rows()),
        "traced": (
            lambda state, g: wait(g.ainvoke(state, {"callbacks": [Tracer()]})),
            async_rows(),
        ),
        "sync": (lambda state, graph: graph.invoke(state), sync_rows()),
        "sync traced": (lambda state, g: g.invoke(state, {"callbacks": [Tracer()]}), sync_rows()),
    }
    print(f"{'µs a node':50}{'bare':>7}{'other':>8}{'guard':>8}{'ratio':>7}  target {TARGET}")
    for way, (run, rows) in ways.items():
        for (name, graphs), (size, state) in product(rows.items(), STATES.items()):
            bare, other, ours = measure(partial(run, state), graphs, NODES, rounds)
            verdict = "met" if ours <= other * TARGET else "missed" if ours <= other else "OVER"
            figures = f"{bare:7.0f}{other:+8.0f}{ours:+8.0f}{ours / other:7.2f}"
            print(f"{f'{way} {name}, {size}':50}{figures}  {verdict}", flush=True)


def other_work(wait, rounds):
    @tool
    def echo(text: str) -> str:
        """Say it back."""
        return text

    def talk(state):
        model = GenericFakeChatModel(messages=iter([" ".join(["word"] * (TOKENS // 2))]))
        return {"messages": [model.invoke(state["messages"])]}

    async def drain(chunks):
        async for _ in chunks:
            pass

    state = STATES["small"]
    calls = [{"name": "echo", "args": {"text": str(n)}, "id": str(n)} for n in range(TOOLS)]
    asked = {"messages": [AIMessage("", tool_calls=calls)]}
    nested = StateGraph(State).add_node("sub", chain(astep)).add_edge(START, "sub").compile()
    rows = {
        "node, stream": (lambda g: list(g.stream(state)), chain(step), NODES),
        "node, astream": (lambda g: wait(drain(g.astream(state))), chain(astep), NODES),
        "node, astream_events": (
            lambda g: wait(drain(g.astream_events(state, {"recursion_limit": NODES + 1}))),
            chain(astep),
            NODES,
        ),
        "sync node, ainvoke": (lambda g: wait(g.ainvoke(state)), chain(step), NODES),
        "node of a subgraph": (lambda g: wait(g.ainvoke(state)), nested, NODES),
        "tool, invoke": (lambda g: g.invoke(asked), one_node(ToolNode([echo])), TOOLS),
        "tool, ainvoke": (lambda g: wait(g.ainvoke(asked)), one_node(ToolNode([echo])), TOOLS),
        "token": (lambda g: list(g.stream(asked, stream_mode="messages")), one_node(talk), TOKENS),
        "run of one node": (lambda g: g.invoke(asked), one_node(lambda state: None), 1),
    }
    print(f"\n{'µs each':28}{'bare':>7}{'guard':>8}")
    for name, (run, graph, units) in rows.items():
        bare, ours = measure(run, [graph, guarded(graph)], units, rounds // 3)
        print(f"{name:28}{bare:7.0f}{ours:+8.0f}")


def per_request(rounds):
    """A graph factory builds and guards an agent for each request, and then runs it once."""
    tools = [tool(f"tool{n}", description="Says it back.")(lambda text: text) for n in range(5)]

    def build():
        return create_agent(Silent(messages=repeat("done")), tools)

    def took(function, *args):
        began = time.process_time()
        return function(*args), (time.process_time() - began) * 1e6

    samples = []
    for _ in range(rounds + 1):
        (plain, building), hello = took(build), {"messages": "hello"}
        agent, guarding = took(guarded, build())
        samples.append(
            (building, guarding, took(agent.invoke, hello)[1] - took(plain.invoke, hello)[1])
        )
    building, guarding, first_run = map(statistics.median, zip(*samples[1:], strict=True))
    print(
        f"\ncreate_agent {building:.0f} µs; guard {guarding:.0f} µs ({guarding / building:.2f}×,",
        end=" ",
    )
    print(f"target {TARGET}); added to its first run {first_run:+.0f} µs")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=90)
    parser.add_argument("--only", choices=["nodes", "other", "guard"])
    options = parser.parse_args()
    rounds = max(options.rounds, 6)
    gc.freeze()  # the frameworks' modules would make each collection slow
    with closing(asyncio.new_event_loop()) as events:
        if options.only in (None, "nodes"):
            against_alternatives(events.run_until_complete, rounds)
        if options.only in (None, "other"):
            other_work(events.run_until_complete, rounds)
    if options.only in (None, "guard"):
        per_request(rounds)


if __name__ == "__main__":
    main()
