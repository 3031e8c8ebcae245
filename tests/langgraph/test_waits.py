"""Deadlocks in a running graph: on locks, on values and on LangGraph's own hidden waits."""

import asyncio
import os
import threading

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.types import RetryPolicy, interrupt

import deadlockguard as dg
from tests.langgraph.kit import HELLO, THREAD, VERSION, WAYS, Model, graph, says, seen
from tests.support import is_waiting, since_3_11, until

#: Before LangGraph 1.3, an entrypoint's stream takes one thread of the pool.
POOL = min(32, os.cpu_count() + 4) - (VERSION < (1, 3))
ONE_SLOT = {"max_concurrency": 1}


def needs(by, **options):
    return lambda state: {"log": [dg.wait_for("value", by=by, **options)]}


def gives(state):
    dg.provide("value", "given")


def deadlock(function, *args):
    with pytest.raises(dg.DeadlockError) as raised:
        function(*args)
    return raised.value.incident


def opposite_orders(make_lock):
    database, search, both_hold = make_lock(), make_lock(), threading.Barrier(2)

    def writer(state=None):
        """Writes."""
        with database:
            both_hold.wait()
            with search:
                return {"log": ["writer"]}

    def reader(state=None):
        """Reads."""
        with search:
            both_hold.wait()
            with database:
                return {"log": ["reader"]}

    return writer, reader


@pytest.mark.parametrize("make_lock", [threading.Lock, threading.RLock])
def test_plain_locks_between_nodes_under_a_bare_guard(go, run, make_lock):
    writer, reader = opposite_orders(make_lock)
    incident = deadlock(go, dg.guard(graph("S>w S>r", {"w": writer, "r": reader})), {})
    assert set(incident.chain) == {"w", "r", "database", "search"}
    assert run.incidents == [incident]


def test_plain_locks_between_nodes_of_parallel_subgraphs(go):
    locks = [threading.Lock(), threading.Lock()]
    writer, reader = opposite_orders(iter(locks).__next__)
    nodes = {"a": graph("S>w", {"w": writer}), "b": graph("S>r", {"r": reader})}
    assert {"w", "r"} < set(deadlock(go, dg.guard(graph("S>a S>b", nodes)), {}).chain)
    locks[0].release()  # lets the abandoned subgraphs end
    until(lambda: not any(state.name in ("w", "r") for state in dg.snapshot()))


def test_plain_locks_between_tools(go):
    tools = [tool(function) for function in opposite_orders(threading.Lock)]
    agent = dg.guard(create_agent(Model(tools=["writer", "reader"]), tools))
    assert set(deadlock(go, agent, HELLO).chain) == {"writer", "reader", "database", "search"}


@since_3_11
def test_of_two_async_nodes_one_is_cancelled_and_the_other_finishes(run):
    def taking(first, second):
        async def node(state):
            async with first:
                await both_hold.wait()
                async with second:
                    return {"log": ["finished"]}

        return node

    one, other, both_hold = asyncio.Lock(), asyncio.Lock(), asyncio.Barrier(2)
    app = graph("S>a S>b", {"a": taking(one, other), "b": taking(other, one)})
    app = dg.guard(app, fallback=says("spare"), per={"a": dg.Policy(priority=1)})
    assert asyncio.run(app.ainvoke({}))["log"] == ["finished", "spare"]
    assert seen(run) == [("deadlock", "b", "fallback")]


def test_a_victim_is_not_swallowed_by_a_tool_nodes_error_handling(go):
    tools = [tool(function) for function in opposite_orders(lambda: dg.Lock("lock"))]
    model, retry = Model(tools=["writer", "reader"]), ToolRetryMiddleware(initial_delay=0)
    deadlock(go, dg.guard(create_agent(model, tools, middleware=[retry])), HELLO)


def test_a_ring_of_nodes_that_wait_for_each_other(go, run):
    def member(name, other):
        def node(state):
            dg.wait_for(other, by=other)
            dg.provide(name)
            return {"log": [name]}

        return node

    nodes = {"a": member("a", "b"), "b": member("b", "c"), "c": member("c", "a")}
    policy = dg.Policy(priority=-1, fallback=lambda: dg.provide("b"))
    assert go(dg.guard(graph("S>a S>b S>c", nodes), per={"b": policy}), {})["log"] == ["a", "c"]
    assert seen(run) == [("deadlock", "b", "fallback")]


def test_a_value_from_a_sibling_or_an_earlier_step(any_way, run):
    app = graph("S>a S>b b>c", {"a": needs("b"), "b": gives, "c": needs("b")})
    assert any_way(dg.guard(app), {})["log"] == ["given", "given"]
    assert not run.incidents


@pytest.mark.parametrize("later", ["node", "deferred", "nested"])
def test_a_value_from_a_later_step_is_behind_the_barrier(go, later):
    by = "inner" if later == "nested" else "c"
    nodes = {
        "a": needs(by),
        "c": graph("S>inner", {"inner": gives}) if later == "nested" else gives,
    }
    edges = "S>b b>a S>c" if later == "deferred" else "S>a S>b b>c"
    app = dg.guard(graph(edges, nodes, {"c": {"defer": later == "deferred"}}))
    assert deadlock(go, app, {}).chain == ["a", "value", by, "step barrier", "a"]


def test_a_subgraph_is_behind_its_parents_barrier(go):
    app = graph("S>sub sub>c", {"sub": graph("S>a", {"a": needs("c")}), "c": gives})
    assert "step barrier" in deadlock(go, dg.guard(app), {}).chain


def test_a_later_step_of_a_parallel_subgraph_is_not(go, run):
    first = lambda state: until(lambda: is_waiting("a")) and None  # noqa: E731
    app = graph("S>a S>sub", {"a": needs("y"), "sub": graph("S>x x>y", {"x": first, "y": gives})})
    assert go(dg.guard(app), {})["log"] == ["given"]
    assert not run.incidents


def test_a_producer_that_will_not_run_again(go):
    app = dg.guard(graph("S>b b>a", {"a": needs("b")}))
    with pytest.raises(dg.StallError, match="will not run again"):
        go(app, {})
    assert go(dg.guard(graph("S>a S>b", {"a": needs("b", default=0)})), {})["log"] == [0, "b"]


def test_a_producer_between_langgraphs_retries_is_waited_for(go, run):
    calls = []

    def shaky(state):
        calls.append(until(lambda: is_waiting("a")))
        return gives(state) if len(calls) > 1 else 1 / 0

    retry = RetryPolicy(initial_interval=0.1, jitter=False, retry_on=Exception)
    app = graph("S>a S>b", {"a": needs("b"), "b": shaky}, {"b": {"retry_policy": retry}})
    assert go(dg.guard(app), {})["log"] == ["given"]


def test_a_producer_that_is_parked_at_an_interrupt(go):
    nodes = {"a": needs("b"), "b": lambda state: gives(interrupt("ok?"))}
    app = dg.guard(graph("S>a S>b", nodes, checkpointer=InMemorySaver()))
    assert "step barrier" in deadlock(go, app, {}, THREAD).chain


def test_siblings_that_share_one_slot(go):
    app = dg.guard(graph("S>a S>b", {"a": needs("b"), "b": gives}))
    assert deadlock(go, app, {}, ONE_SLOT).chain == ["a", "value", "b", "max_concurrency", "a"]
    assert go(app, {}, {"max_concurrency": 2})["log"] == ["given"]


@task
def leaf(number):
    return number


def nested_tasks(parents):
    all_started = threading.Barrier(parents)

    @task
    def parent(number):
        all_started.wait()
        return leaf(number).result()

    @entrypoint()
    def flow(input):
        return [future.result() for future in [parent(n) for n in range(parents)]]

    return flow


def test_nested_tasks_below_the_size_of_the_pool(run):
    assert dg.guard(nested_tasks(POOL - 2)).invoke(0) == list(range(POOL - 2))
    assert not run.incidents


def test_nested_tasks_that_fill_the_default_pool_under_a_bare_guard():
    incident = deadlock(dg.guard(nested_tasks(POOL - 1)).invoke, 0)
    assert incident.chain == ["parent", "leaf", "pool slot", "parent"]


def test_one_victim_frees_the_pool_for_the_rest(run):
    app = dg.guard(
        nested_tasks(POOL - 1), per={"parent": dg.Policy(fallback=lambda number: number)}
    )
    assert app.invoke(0) == list(range(POOL - 1))
    assert seen(run) == [("deadlock", "parent", "fallback")]


@pytest.mark.parametrize("wait", [lambda future: future, asyncio.gather])
def test_nested_async_tasks_with_one_slot(wait):
    @entrypoint()
    async def flow(number):
        return await wait(leaf(number))

    incident = deadlock(WAYS["ainvoke"], dg.guard(flow), 1, ONE_SLOT)
    assert incident.chain == ["flow", "leaf", "max_concurrency", "flow"]


def test_one_task_with_one_slot_hangs_only_when_streamed(run):
    app = dg.guard(graph("S>a", {"a": lambda state: {"n": leaf(1).result()}}))
    assert app.invoke({}, ONE_SLOT)["n"] == 1
    assert not run.incidents
    incident = deadlock(list, app.stream({}, ONE_SLOT, stream_mode="custom"))
    first = ["LangGraph", "max_concurrency", "its stream", "LangGraph"]  # It hangs before a node.
    assert incident.chain == (first if VERSION < (1, 3) else ["a", "leaf", "max_concurrency", "a"])


def test_a_stream_beside_enough_slots_is_no_deadlock(run):
    def node(state, writer):
        for number in range(50):
            writer(number)
            leaf(number).result()

    app = dg.guard(graph("S>a", {"a": node}))
    config = {"max_concurrency": 2 + (VERSION < (1, 3))}
    assert (list(app.stream({}, config, stream_mode="custom")), run.incidents) == ([*range(50)], [])


@pytest.mark.skipif(VERSION >= (1, 3), reason="its stream no longer takes a slot")
def test_a_task_whose_slot_is_taken_by_the_stream():
    app = dg.guard(graph("S>a", {"a": lambda state: {"n": leaf(1).result()}}))
    incident = deadlock(list, app.stream({}, {"max_concurrency": 2}, stream_mode="custom"))
    assert incident.chain == ["a", "leaf", "max_concurrency", "a"]


def test_nested_subgraphs_with_one_slot_are_healthy(go, run):
    sub = graph("S>x S>y")
    assert len(go(dg.guard(graph("S>a S>b", {"a": sub, "b": sub})), {}, ONE_SLOT)["log"]) == 4
    assert not run.incidents


@pytest.mark.parametrize("child", ["task", "subgraph"])
def test_a_lock_held_while_waiting_for_a_child_that_needs_it(go, child):
    lock = dg.Lock("lock")

    def inner(state):
        with lock:
            pass

    sub = graph("S>inner S>other", {"inner": inner})

    def outer(state):
        with lock:
            return task(inner)(1).result() if child == "task" else sub.invoke({})

    chain = deadlock(go, dg.guard(graph("S>outer", {"outer": outer})), {}).chain
    assert chain == ["outer", "inner", "lock", "outer"]


def test_gather_over_one_lock_in_one_node_is_healthy(run):
    lock = dg.Lock("lock")

    async def part(number):
        async with lock:
            await asyncio.sleep(0)
            return number

    async def node(state):
        return {"log": await asyncio.gather(*map(part, range(20)))}

    assert asyncio.run(dg.guard(graph("S>a", {"a": node})).ainvoke({}))["log"] == [*range(20)]
    assert not run.incidents


def test_many_concurrent_runs_keep_their_values_apart(run):
    nodes = {"a": needs("b"), "b": lambda state: dg.provide("value", state["n"])}
    app, inputs = dg.guard(graph("S>a S>b", nodes), timeout=60), [{"n": n} for n in range(40)]
    for results in app.batch(inputs), asyncio.run(app.abatch(inputs)):
        assert [result["log"] for result in results] == [[n] for n in range(40)]
    assert not run.incidents
