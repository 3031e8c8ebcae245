"""A router has its node's limits, and is the same whether or not it is traced."""

import asyncio
import contextvars
import gc
import threading
from contextlib import nullcontext
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config, get_stream_writer
from langgraph.graph import END, StateGraph
from langgraph.types import Command, RetryPolicy, interrupt
from pydantic import AfterValidator, BaseModel

import deadlockguard as dg
from deadlockguard.langgraph._task_context import TaskContext
from tests.langgraph.kit import (
    HELLO,
    THREAD,
    WAYS,
    Model,
    build,
    graph,
    needs_async_config,
    says,
    seen,
)
from tests.support import spawn


class Handler(BaseCallbackHandler):
    run_inline = True


@pytest.fixture(params=["untraced", "traced"])
def route(request, go):
    """Runs a graph sync and async, with and without a callback handler."""
    traced = {"callbacks": [Handler()]} if request.param == "traced" else {}
    return lambda app, input=None, config=(): go(app, input or {}, traced | dict(config))


def routed(node, router, *, options=(), **compiling):
    builder = build("S>a", {"a": node, "b": None}, {"a": dict(options)})
    return builder.add_conditional_edges("a", router, ["b", END]).compile(**compiling)


def taking(clock, seconds, function):
    return lambda state: clock.advance(seconds) or function(state)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: RunnableLambda(f, name="router")])
def test_it_has_the_time_that_its_node_left(route, clock, run, wrap):
    router = wrap(taking(clock, 30, lambda state: "b"))
    app = dg.guard(routed(taking(clock, 20, says("a")), router), timeout=60)
    assert route(app)["log"] == ["a", "b"]

    own = dg.Policy(timeout=60, fallback=says("spare"), retries=1)
    app = dg.guard(routed(taking(clock, 40, says("a")), router), per={"a": own})
    with pytest.raises(dg.StallError):
        route(app)
    assert seen(run) == [("timeout", "a", "raised")]


def test_a_result_at_the_last_moment_is_still_routed(route, clock):
    router = taking(clock, 0.05, lambda state: "b")
    app = dg.guard(routed(taking(clock, 59.999, says("a")), router), timeout=60)
    assert route(app)["log"] == ["a", "b"]


def test_after_a_fallback_it_has_the_whole_time(route, clock, flaky):
    app = routed(flaky(), taking(clock, 50, lambda state: "b"))
    own = dg.Policy(timeout=60, fallback=says("spare"))
    assert route(dg.guard(app, per={"a": own}))["log"] == ["spare", "b"]


def test_after_a_retry_the_result_is_written_and_routed_once(route, clock, flaky):
    calls = []
    app = routed(flaky(), lambda state: calls.append(state["log"]) or "b")
    outcome = spawn(route, dg.guard(app, timeout=60, retries=1))
    clock.run_until(outcome.done)  # past the back-off
    assert outcome.result()["log"] == ["real", "b"]
    assert calls == [["real"]]


def test_its_decorator_gives_it_a_time_and_a_fallback_of_its_own(route, clock, never, run):
    @dg.agent_endpoint(timeout=60, fallback=lambda: "b")
    def router(state):
        clock.advance(50)
        assert not run.incidents
        clock.advance(11)
        never.wait()

    app = dg.guard(routed(taking(clock, 50, says("a")), router), timeout=60)
    assert route(app)["log"] == ["a", "b"]


def test_time_in_a_subgraph_is_not_taken_from_it(route, clock):
    inner = graph("S>x x>y", dict.fromkeys("xy", taking(clock, 50, says("slow"))))
    app = routed(lambda state: inner.invoke({}), taking(clock, 50, lambda state: "b"))
    assert route(dg.guard(app, timeout=60))["log"] == ["slow", "slow", "b"]


def test_the_incident_names_the_routers_line(route, clock, never):
    def hung_router(state):
        started.set()
        never.wait()

    started = threading.Event()
    outcome = spawn(route, dg.guard(routed(says("a"), hung_router), timeout=60))
    started.wait()
    clock.advance(61)
    with pytest.raises(dg.StallError, match="in hung_router"):
        outcome.result()


def test_it_stays_on_its_thread_without_a_deadline():
    def router(state):
        threads.append(threading.current_thread())
        return END

    threads = []
    dg.guard(routed(says("a"), router), per={"a": dg.Policy(fallback=dg.SKIP)}).invoke({})
    assert threads == [threading.current_thread()]


@pytest.mark.parametrize("limits", [{}, {"timeout": 60}])
def test_context_variables_go_neither_in_from_its_node_nor_out(route, limits):
    variable, found = contextvars.ContextVar("variable"), []
    variable.set("outer")

    def noting(name, result):
        def function(state):
            found.append(variable.get())
            variable.set(name)
            return result

        return function

    builder = build("S>a", {"a": noting("node", None), "b": noting("next", None)})
    builder.add_conditional_edges("a", noting("router", "b"), ["b"])
    route(dg.guard(builder.compile(), **limits))
    assert [*found, variable.get()] == ["outer"] * 4


@needs_async_config
def test_an_async_router_has_a_task_of_its_own():
    async def router(state):
        tasks.append(asyncio.current_task())
        return END

    async def main():
        await dg.guard(routed(says("a"), router), timeout=60).ainvoke({})
        return asyncio.current_task()

    tasks = []
    assert asyncio.run(main()) not in tasks
    assert len(tasks) == 1


@pytest.mark.parametrize("metadata", [{"user": "u"}, {"lc_versions": {"ours": "1"}}])
def test_nodes_and_routers_pass_on_the_same_tags_and_metadata(route, metadata):
    def observed(guard):
        def look(state):
            callbacks = get_config()["callbacks"]
            names = {key: value for key, value in callbacks.metadata.items() if "_ns" not in key}
            same = callbacks.metadata == callbacks.inheritable_metadata
            found.append((type(callbacks), callbacks.tags, callbacks.inheritable_tags, names, same))
            assert callbacks.parent_run_id

        found = []
        options = {"metadata": {"lc_versions": {"node": "2"}} if "user" not in metadata else {}}
        app = routed(look, lambda state: look(state) or END, options=options)
        route(guard(app), {}, {"tags": ["mine"], "metadata": metadata})
        return found

    assert observed(lambda app: dg.guard(app, timeout=60)) == observed(lambda app: app)


def test_it_can_stream_and_its_model_is_progress(route, clock):
    def router(state, config):
        for own in (None, config, None):
            clock.advance(40)
            Model().invoke("which way?", own)
        clock.advance(40)
        get_stream_writer()("routing")
        clock.advance(40)
        return "b"

    assert route(dg.guard(routed(says("a"), router), idle_timeout=60))["log"] == ["a", "b"]


def test_its_own_error_gets_langgraphs_retry_and_no_fallback(route):
    errors = [ValueError("once")]

    def router(state):
        if errors:
            raise errors.pop()
        return "b"

    retry = {"retry_policy": RetryPolicy(initial_interval=0, jitter=False, retry_on=ValueError)}
    own = dg.Policy(timeout=60, fallback=says("spare"))
    app = dg.guard(routed(says("a"), router, options=retry), per={"a": own})
    assert route(app)["log"] == ["a", "b"]


def test_it_can_ask_a_person(route, run):
    app = routed(says("a"), lambda state: interrupt("where?"), checkpointer=InMemorySaver())
    app = dg.guard(app, timeout=60)
    assert route(app, {}, THREAD)["__interrupt__"][0].value == "where?"
    assert route(app, Command(resume="b"), THREAD)["log"] == ["a", "b"]
    assert not run.incidents


def test_it_reads_whether_its_node_fell_back(route, flaky):
    def router(state):
        return "a" if dg.used_fallback("a") else END

    app = build("S>a", {"a": flaky()}).add_conditional_edges("a", router).compile()
    own = dg.Policy(timeout=60, fallback=says("spare"))
    assert route(dg.guard(app, per={"a": own}))["log"] == ["spare", "real"]


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
def test_a_step_leaves_nothing_for_the_collector(way):
    app = dg.guard(routed(says("a"), lambda state: "b"), timeout=60)
    gc.collect()
    before = sum(type(thing) is TaskContext for thing in gc.get_objects())
    gc.disable()
    try:
        WAYS[way](app, {})
        after = sum(type(thing) is TaskContext for thing in gc.get_objects())
    finally:
        gc.enable()
    assert after <= before + 1  # a worker may not yet have let go of the last


@pytest.mark.parametrize("limits", [{}, {"timeout": 60}])
def test_those_of_a_prebuilt_agent_have_no_run_of_their_own(route, limits):
    agent = create_agent(Model(tools=["work"]), [tool("work", description="Work.")(lambda: "x")])
    assert route(dg.guard(agent, **limits), HELLO)["messages"][-1].content == "done"


def test_it_has_the_whole_graphs_retries(route, clock, flaky):
    app = routed(says("a"), flaky(then=lambda state: "b"))
    outcome = spawn(route, dg.guard(app, timeout=60, retries=1))
    clock.run_until(outcome.done)
    assert outcome.result()["log"] == ["a", "b"]


def test_a_stand_ins_limit_does_not_outlast_it(route, clock, flaky):
    def router(state):
        clock.advance(0 if state["n"] else 30)
        return "worker" if state["n"] else END

    builder = build("S>boss worker>boss", {"boss": flaky(then=lambda state: {"n": 0})})
    app = builder.add_conditional_edges("boss", router, ["worker", END]).compile()
    rota = dg.RoundRobin(["worker"], timeout=10, route=lambda worker: {"n": 1})
    own = dg.Policy(idle_timeout=60, fallback=rota)
    assert route(dg.guard(app, per={"boss": own}))["log"] == ["worker"]


@pytest.mark.parametrize("reader", ["reducer", "validator"])
def test_what_makes_its_input_stays_on_the_callers_thread(reader):
    def noted(value):
        threads.add(threading.current_thread())
        return value

    class Reduced(TypedDict):
        log: Annotated[list, lambda old, new: noted(old + new)]

    class Validated(BaseModel):
        log: Annotated[list, AfterValidator(noted)]

    threads, schema = set(), Reduced if reader == "reducer" else Validated
    builder = build("S>a", builder=StateGraph(schema)).add_conditional_edges("a", lambda s: END)
    dg.guard(builder.compile(), timeout=60).invoke({"log": []})
    assert threads == {threading.current_thread()}


def test_its_config_has_its_own_steps_number(route):
    def router(state, config):
        tags.append(config["callbacks"].tags)
        return END

    tags, app = [], routed(says("a"), router)
    route(app), route(dg.guard(app, timeout=60))
    assert tags == [["seq:step:3"]] * 2


@pytest.mark.parametrize("drains", [False, True])
def test_its_model_calls_count_in_a_loop(route, clock, drains):
    def router(state):
        calls.append(Model().invoke(f"Is {'abc' * len(calls) if drains else 'it'} done?"))
        return END if len(calls) == 40 else "a"

    calls = []
    app = build("S>a", {"a": lambda state: None}).add_conditional_edges("a", router).compile()
    with nullcontext() if drains else pytest.raises(dg.LivelockError):
        route(dg.guard(app))
    assert len(calls) == 40 if drains else len(calls) in (25, 26)


def test_one_that_only_reads_the_state_stays_on_its_thread_and_is_still_checked(route):
    class Noting(dict):
        def __getitem__(self, key):
            threads.append(threading.current_thread().name)
            return "nowhere"

    def router(state):
        return state["choice"]["next"]

    class State(TypedDict):
        choice: dict

    threads, incidents = [], []
    builder = StateGraph(State).add_node("a", lambda state: {"choice": Noting()})
    builder.set_entry_point("a").add_conditional_edges("a", router)
    route(dg.guard(builder.compile(), timeout=60, on_incident=incidents.append), {"choice": {}})
    assert threads and "deadlockguard-worker" not in threads
    assert [incident.kind for incident in incidents] == ["dropped_work"]
