"""The soak's scenarios for LangGraph. As in a server, all runs share each guarded graph."""

import operator
from contextlib import aclosing
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt
from soak_kit import (
    API,
    DB,
    SHORT,
    TRIAL,
    ahang,
    cancel_when_hanging,
    cross,
    fail,
    guard,
    hang,
    on_thread,
    scenario,
    stuck_listener,
)

import deadlockguard as dg


def config():
    """Every other run has a callback handler."""
    number = TRIAL.get().number
    return {"callbacks": [BaseCallbackHandler()] * (number % 2), "thread_id": str(number)}


async def invoke(app, given):
    return await on_thread(app.invoke, given, config())


async def stream(app, given):
    return await on_thread(lambda: [*app.stream(given, config(), stream_mode="values")][-1])


async def ainvoke(app, given):
    return await app.ainvoke(given, config())


async def astream(app, given):
    return [state async for state in app.astream(given, config(), stream_mode="values")][-1]


SYNC, ASYNC = [invoke, stream], [ainvoke, astream]
ALL = SYNC + ASYNC


class State(TypedDict):
    log: Annotated[list, operator.add]


def log(*words):
    return {"log": [*words]}


def graph(edges, routers=(), checkpointer=None, **nodes):
    """From edges like "S>a a+b>c". A node that is not given logs its name."""
    builder, pairs = StateGraph(State), [edge.split(">") for edge in edges.split()]
    for name in sorted({target for _, target in pairs} | set(nodes)):
        builder.add_node(name, nodes.get(name) or (lambda state, name=name: log(name)))
    for source, target in pairs:
        sources = source.split("+") if "+" in source else source.replace("S", START)
        builder.add_edge(sources, target)
    for source, router in dict(routers).items():
        builder.add_conditional_edges(source, router)
    return builder.compile(checkpointer)


def serve(name, weight, app, result, *incidents, ways=ALL, given=None):
    """Register a scenario that runs `app` once."""

    async def play(go):
        state = await go(app, given or log())
        if given:
            return [message.content for message in state["messages"] if message.type != "human"][-1]
        return state["log"] if isinstance(state, dict) else state

    play.__name__ = name
    scenario(weight, result, *incidents, ways=ways)(play)


class Model(BaseChatModel):
    """Calls the tool `work` until that has answered with anything but "again"."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        last, call = messages[-1], {"name": "work", "args": {}, "id": f"call{len(messages)}"}
        is_done = last.type == "tool" and last.content != "again"
        reply = AIMessage(last.content) if is_done else AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def agent(function):
    return create_agent(Model(), [tool("work", description="Does the work.")(lambda: function())])


def produce(state):
    with API, DB:
        dg.provide("number", TRIAL.get().number)
    return log("produced")


async def aproduce(state):
    async with API, DB:
        dg.provide("number", TRIAL.get().number)
    return log("produced")


def consume(state):
    return log("mine" if dg.wait_for("number", by="b") == TRIAL.get().number else "another's")


async def aconsume(state):
    number = await dg.await_for("number", by="b")
    return log("mine" if number == TRIAL.get().number else "another's")


def until_three(state):
    return "a" if len(state["log"]) < 3 else END


def fan_out(state):
    return [Send("b", log(n)) for n in range(3)]


def fall_back():
    return log("fallback")


ASKED = {"messages": "Hello"}
JOIN = "S>a S>b a+b>c"
SOON = dg.Policy(timeout=SHORT, fallback=fall_back)

serve("healthy_chain", 12, guard(graph("S>a a>b b>c")), ["a", "b", "c"])
serve("healthy_chain_without_limits", 6, dg.guard(graph("S>a a>b")), ["a", "b"])
serve("healthy_loop", 8, guard(graph("S>a", {"a": until_three})), ["a", "a", "a"])
serve("healthy_send", 5, guard(graph("S>a", {"a": fan_out}, b=lambda sent: sent)), ["a", 0, 1, 2])
serve("healthy_subgraph", 5, guard(graph("S>a a>b", a=graph("S>x x>y"))), ["x", "y", "b"])
serve("healthy_agent", 4, guard(agent(lambda: "found")), "found", given=ASKED)
JOINED = ["mine", "produced", "c"]
serve("healthy_branches", 8, guard(graph(JOIN, a=consume, b=produce)), JOINED)
serve("healthy_async_branches", 8, guard(graph(JOIN, a=aconsume, b=aproduce)), JOINED, ways=ASYNC)

APPROVAL = guard(graph("S>a a>b", (), InMemorySaver(), b=lambda state: log(interrupt("Go?"))))


@scenario(3, ["a", "yes"], ways=ALL)
async def healthy_interrupt(go):
    await go(APPROVAL, log())
    state = await go(APPROVAL, Command(resume="yes"))
    APPROVAL.checkpointer.delete_thread(config()["thread_id"])
    return state["log"]


CHAIN = guard(graph("S>a a>b b>c"))


@scenario(2, {"a": log("a")})
def healthy_stream_left_early():
    return next(CHAIN.stream(log(), config()))


@scenario(2, {"a": log("a")})
async def healthy_astream_left_early():
    async with aclosing(CHAIN.astream(log(), config())) as updates:
        return await anext(updates)


HUNG = graph("S>a a>b", a=hang)
serve("hung", 3, guard(HUNG, a=SOON), ["fallback", "b"], "timeout: a")
app = guard(graph("S>a a>b", a=ahang), a=SOON)
serve("hung_async", 3, app, ["fallback", "b"], "timeout: a", ways=ASYNC)
app = guard(graph(JOIN, a=hang), a=dg.Policy(idle_timeout=SHORT))
serve("hung_branch", 2, app, dg.StallError, "stall: a")
app = guard(graph("S>a a>b", a=graph("S>x x>y", x=hang)), x=SOON)
serve("hung_subgraph", 2, app, ["fallback", "y", "b"], "timeout: x")
app = guard(graph("S>a", {"a": hang}), a=dg.Policy(timeout=SHORT))
serve("hung_router", 2, app, dg.StallError, "timeout: a")
app = guard(agent(hang), work=dg.Policy(timeout=SHORT, fallback=lambda: "fallback"))
serve("hung_tool", 2, app, "fallback", "timeout: work", given=ASKED)
app = guard(HUNG, a=dg.Policy(timeout=SHORT, retries=1, fallback=dg.SKIP))
serve("hung_twice", 1, app, ["b"], "timeout: a", "timeout: a")
app = guard(HUNG, a=dg.Policy(timeout=SHORT, fallback=lambda: 1 / 0))
serve("raising_fallback", 1, app, ZeroDivisionError, "timeout: a")

CROSSED = graph(JOIN, a=lambda state: log(cross(0)), b=lambda state: log(cross(1)))
app = guard(CROSSED, a=dg.Policy(fallback=fall_back))
serve("deadlock", 3, app, ["fallback", "done", "c"], "deadlock: a")
app = guard(CROSSED, a=dg.Policy(retries=1))
serve("deadlock_retried", 2, app, ["done", "done", "c"], "deadlock: a")
app = guard(graph("S>a a>b", a=consume, b=produce))
serve("wait_for_a_later_step", 2, app, dg.DeadlockError, "deadlock: a")
app = dg.guard(agent(lambda: "again"), max_repeats=3)  # It is corrected, and then stopped.
serve("livelock", 0.5, app, dg.LivelockError, "livelock: None", "livelock: model", given=ASKED)

app = guard(graph(JOIN, a=lambda state: fail(KeyError())), a=dg.Policy(fallback=fall_back))
serve("exception", 2, app, KeyError)
app = guard(graph("S>a", a=lambda state: fail(KeyboardInterrupt())), a=dg.Policy(retries=1))
serve("interrupt", 2, app, KeyboardInterrupt, ways=SYNC)

BLOCKED = [guard(graph(JOIN, a=node), a=dg.Policy(fallback=fall_back)) for node in (hang, ahang)]


@scenario(4, True, ways=ASYNC)
async def cancellation(go):
    return await cancel_when_hanging(go(BLOCKED[TRIAL.get().number // 2 % 2], log()))


@scenario(0.5, log("fallback", "b"), "timeout: a", ways=ALL)
async def stuck_callback(go):
    return await go(dg.guard(HUNG, on_incident=stuck_listener(), per={"a": SOON}), log())
