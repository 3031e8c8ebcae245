"""After any stop, both resuming and a new turn send the model a valid history."""

import operator
import threading
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

import deadlockguard as dg
from tests.langgraph.kit import HELLO, SOON, THREAD, Model, build, tool_results
from tests.support import until


class Provider(Model):
    """Rejects a history in which a tool call is not followed by exactly one result."""

    def _generate(self, messages, *args, **options):
        waiting = set()
        for message in messages:
            if isinstance(message, ToolMessage):
                waiting.remove(message.tool_call_id)
            else:
                assert not waiting, "a tool call has no result"
                waiting = {call["id"] for call in getattr(message, "tool_calls", ())}
        assert not waiting, "a tool call has no result"
        return super()._generate(messages, *args, **options)


def prebuilt(model, tools):
    return create_agent(model, tools, checkpointer=InMemorySaver())


def by_hand(model, tools, node=None):
    nodes = {
        "model": lambda state: {"messages": [model.invoke(state["messages"])]},
        "tools": node or ToolNode(tools),
    }
    builder = build("S>model tools>model", nodes, builder=StateGraph(MessagesState))
    return builder.add_conditional_edges("model", tools_condition).compile(InMemorySaver())


@pytest.mark.parametrize("next_input", [None, HELLO], ids=["resume", "new turn"])
@pytest.mark.parametrize("make", [prebuilt, by_hand])
@pytest.mark.parametrize("stop", ["timeout", "run_timeout", "livelock", "budget"])
def test_after_each_kind_of_stop(go, clock, never, stop, make, next_input):
    stopped = threading.Event()

    @tool
    def search():
        """Searches."""
        if stop == "budget" and not stopped.is_set():
            Model().invoke("a second call")
        elif stop.endswith("timeout") and not stopped.is_set():
            clock.advance(61)
            never.wait()
        return "nothing"

    limits = {"timeout": {"per": {"search": dg.Policy(timeout=60)}}, "run_timeout": {stop: 60}}
    limits |= {"livelock": {"max_repeats": 3}, "budget": {"max_model_calls": 1}}
    model = Provider(tools=["search"], stubborn=True)
    agent = make(model, [search])
    with pytest.raises(dg.IncidentError):
        go(dg.guard(agent, **limits[stop]), HELLO, THREAD)
    stopped.set()
    model.tools = []
    until(lambda: agent.get_state(THREAD).next)
    assert go(dg.guard(agent), next_input, THREAD)["messages"][-1].content == "done"
    assert go(agent, HELLO, THREAD)["messages"][-1].content == "done"  # The repair was stored.


@pytest.fixture
def stopped_agent(never):
    """An agent whose `send` has finished, and whose `search` was stopped."""

    @tool
    def search():
        """Hangs."""
        never.wait()

    @tool
    def send():
        """Sends."""
        return "sent"

    agent = prebuilt(Provider(tools=["send", "search"]), [search, send])
    agent = dg.guard(agent, per={"search": dg.Policy(timeout=SOON)})
    with pytest.raises(dg.StallError):
        agent.invoke(HELLO, THREAD | {"max_concurrency": 1})
    return agent


def test_a_call_that_had_finished_keeps_its_real_result(stopped_agent):
    results = tool_results(stopped_agent.invoke(HELLO, THREAD))
    assert (results["send"].content, results["search"].status) == ("sent", "error")


def test_a_result_that_the_new_turn_brings_is_used(stopped_agent):
    call = stopped_agent.get_state(THREAD).values["messages"][1].tool_calls[1]
    own = ToolMessage("mine", name="search", tool_call_id=call["id"])
    state = stopped_agent.invoke({"messages": [own, HumanMessage("go on")]}, THREAD)
    assert tool_results(state)["search"].content == "mine"


ASKS = AIMessage("", tool_calls=[{"name": "search", "args": {}, "id": "1"}])


@pytest.mark.parametrize("ending", [lambda state: None, lambda state: interrupt("ok?")])
def test_a_call_that_a_healthy_turn_left_open_is_left_alone(ending):
    nodes = {"ask": lambda state: {"messages": [ASKS.model_copy()]}, "end": ending}
    app = build("S>ask ask>end", nodes, builder=StateGraph(MessagesState)).compile(InMemorySaver())
    dg.guard(app).invoke(HELLO, THREAD)
    assert not tool_results(dg.guard(app).invoke(HELLO, THREAD))


@pytest.mark.parametrize(
    ("reducer", "roles"),
    [(operator.add, ["assistant", "tool"]), (lambda old, new: new, ["assistant"])],
)
def test_plain_dicts_are_answered_but_never_replaced(never, reducer, roles):
    class Chat(TypedDict):
        chat: Annotated[list, reducer]
        hangs: bool

    asks = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "search"}}]}
    nodes = {"tools": lambda state: (state["hangs"] and never.wait() and None) or None}
    app = build("S>tools", nodes, builder=StateGraph(Chat)).compile(InMemorySaver())
    with pytest.raises(dg.StallError):
        dg.guard(app, per={"tools": dg.Policy(timeout=SOON)}).invoke(
            {"chat": [asks], "hangs": True}, THREAD
        )
    assert [m["role"] for m in dg.guard(app).invoke({"hangs": False}, THREAD)["chat"]] == roles


def test_skipping_a_hand_written_tool_node_answers_its_calls(go, never):
    app = by_hand(Provider(tools=["search"]), [], lambda state: never.wait() and END)
    state = go(
        dg.guard(app, per={"tools": dg.Policy(timeout=SOON, fallback=dg.SKIP)}), HELLO, THREAD
    )
    assert (tool_results(state)["search"].status, state["messages"][-1].content) == (
        "error",
        "done",
    )


@pytest.mark.usefixtures("with_config")
@pytest.mark.parametrize("pause", ["later", "same step", "static"])
def test_used_fallback_holds_across_a_resume_and_ends_with_the_turn(go, never, pause):
    nodes = {
        "a": lambda state: None if state.get("n") else never.wait(),
        "ask": lambda state: (
            None if pause == "static" or state.get("n") else interrupt("ok?") and None
        ),
        "z": lambda state: {"log": [dg.used_fallback("a")]},
    }
    builder = build("S>a S>ask a+ask>z" if pause == "same step" else "S>a a>ask ask>z", nodes)
    app = builder.compile(InMemorySaver(), interrupt_before=["ask"] * (pause == "static"))
    go(dg.guard(app, per={"a": dg.Policy(timeout=SOON, fallback=dg.SKIP)}), {}, THREAD)
    resume = None if pause == "static" else Command(resume="yes")
    assert go(dg.guard(app), resume, THREAD)["log"] == [True]
    assert go(dg.guard(builder.compile(app.checkpointer)), {"n": 1}, THREAD)["log"] == [True, False]
