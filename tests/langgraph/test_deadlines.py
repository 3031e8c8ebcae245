"""Deadlines hold on every path, at every depth."""

import asyncio
import sqlite3
import threading
import time

import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.runnables import RunnableLambda
from langgraph.func import entrypoint, task
from langgraph.graph import END, START
from langgraph.types import Send

import deadlockguard as dg
from deadlockguard.langgraph import GuardedStateGraph
from deadlockguard.langgraph._deadlines import deadlines
from tests.langgraph.kit import (
    SOON,
    THREAD,
    WAYS,
    State,
    blocks,
    build,
    graph,
    hangs,
    needs_async_config,
    says,
    seen,
    since,
)
from tests.support import run_script


def limited(fallback=None, **fields):
    return dg.Policy(timeout=SOON, fallback=fallback, **fields)


def test_a_blocked_sync_node_raises_on_every_path(any_way, never):
    app = dg.guard(graph("S>a", {"a": blocks(never)}), timeout=SOON)
    with pytest.raises(dg.StallError) as raised:
        any_way(app, {})
    assert raised.value.incident.victim == "a"
    assert "kit.py" in str(raised.value)


def test_edges_and_joins_go_on_after_a_fallback_on_every_path(any_way, never):
    app = graph("S>a S>b a+b>c", {"a": blocks(never)})
    app = dg.guard(app, per={"a": limited(says("spare"))})
    assert any_way(app, {})["log"] == ["spare", "b", "c"]


@pytest.mark.parametrize("way", ["ainvoke", "astream", "events", "abatch"])
@pytest.mark.parametrize("wrap", [lambda f: f, RunnableLambda, lambda f: RunnableLambda(dict) | f])
def test_a_hung_async_node_is_skipped(way, wrap):
    app = dg.guard(graph("S>a a>b", {"a": wrap(hangs)}), per={"a": limited(dg.SKIP)})
    assert WAYS[way](app, {})["log"] == ["b"]


@pytest.mark.parametrize("source", [START, "a"])
@pytest.mark.parametrize("wrap", [lambda f: f, RunnableLambda])
def test_a_router_has_its_nodes_limit_and_no_fallback(go, never, source, wrap):
    def router(state):
        return never.wait() and END

    builder = build("S>a").add_conditional_edges(source, wrap(router), [END])
    app = dg.guard(builder.compile(), timeout=0.3, fallback=dg.SKIP)
    with pytest.raises(dg.StallError) as raised:
        go(app, {})
    assert raised.value.incident.victim == source


def test_a_router_still_runs_after_its_nodes_own_fallback(go, never):
    builder = build("S>a", {"a": blocks(never), "b": None})
    builder.add_conditional_edges("a", lambda state: state["log"][-1], ["b"])
    app = dg.guard(builder.compile(), per={"a": dg.Policy(timeout=0.3, fallback=says("b"))})
    assert go(app, {})["log"] == ["b", "b"]


def test_leaves_of_nested_and_parallel_subgraphs(any_way, never):
    inner = graph("S>x S>y", {"y": blocks(never)})
    outer = graph("S>left S>right", {"left": graph("S>mid", {"mid": inner}), "right": inner})
    per = {"y": limited(says("spare")), "left/mid/y": dg.Policy(fallback=says("left"))}
    assert any_way(dg.guard(outer, per=per), {})["log"] == ["x", "left", "x", "spare"]


def hidden_ways(sub):
    found = {"sub": sub}

    async def awaited(state):
        return await found["sub"].ainvoke({})

    return {
        "looked up": ("invoke", lambda state: found["sub"].invoke({})),
        "awaited": ("ainvoke", awaited),
        "own thread_id": ("invoke", lambda state: sub.invoke({}, THREAD)),
        "streamed": ("invoke", lambda state: [*sub.stream({}, stream_mode="values")][-1]),
        "with_retry": ("ainvoke", sub.with_retry()),
    }


@pytest.mark.parametrize("how", hidden_ways(graph("S>a")))
def test_a_graph_wide_timeout_binds_the_leaves_of_a_hidden_graph(how, clock, never):
    def slow(state):
        clock.advance(40)
        return {"log": ["slow"]}

    def stuck(state):
        clock.advance(61)
        never.wait()

    sub = graph("S>x x>y y>z", {"x": slow, "y": slow, "z": stuck})
    way, node = hidden_ways(sub)[how]
    app = dg.guard(graph("S>outer", {"outer": node}), timeout=60, fallback=says("spare"))
    with dg.run() as run:
        assert WAYS[way](app, {})["log"] == ["slow", "slow", "spare"]
    assert seen(run) == [("timeout", "z", "fallback")]
    assert not any(run.members.values())


def test_a_hidden_graph_is_not_changed(never):
    threads = []
    sub = graph("S>x", {"x": lambda state: threads.append(threading.get_ident())})
    before = dict(vars(sub)), dict(sub.nodes)
    dg.guard(graph("S>a", {"a": lambda state: sub.invoke({})}), timeout=60).invoke({})
    sub.invoke({})
    assert (vars(sub), sub.nodes) == before
    assert threads[0] != threads[1] == threading.get_ident()


def test_code_between_the_chunks_of_a_hidden_graph_keeps_its_deadline(never):
    sub = graph("S>x x>y")

    def node(state):
        for _ in sub.stream({}):
            never.wait()

    with pytest.raises(dg.StallError) as raised:
        dg.guard(graph("S>a", {"a": node}), timeout=0.3).invoke({})
    assert raised.value.incident.victim == "a"


def test_a_subgraphs_own_timeout_caps_the_whole_of_it(go, never):
    app = graph("S>sub sub>b", {"sub": graph("S>x", {"x": blocks(never)})})
    assert go(dg.guard(app, per={"sub": limited(dg.SKIP)}), {})["log"] == ["b"]


def test_per_reaches_into_a_subgraph_with_a_guard_of_its_own(go, never):
    sub = build("S>x", {"x": blocks(never)}, builder=GuardedStateGraph(State, timeout=SOON))
    app = dg.guard(graph("S>a", {"a": sub.compile()}), per={"a/x": dg.Policy(fallback=says("ok"))})
    assert go(app, {})["log"] == ["ok"]


def test_tasks_of_an_entrypoint(go, never, run):
    @task
    def stuck(number):
        never.wait()

    @task
    def fine(number):
        return number

    @entrypoint()
    def flow(number):
        futures = stuck(number), fine(number)
        return [future.result() for future in futures]

    assert go(dg.guard(flow, per={"stuck": limited(lambda number: -number)}), 2) == [-2, 2]
    assert seen(run) == [("timeout", "stuck", "fallback")]


def test_async_tasks_under_a_graph_wide_timeout(run):
    @entrypoint()
    async def flow(number):
        return await asyncio.gather(task(hangs)(number))

    app = dg.guard(flow, timeout=0.3, fallback=lambda number: "spare")
    assert asyncio.run(app.ainvoke(1)) == ["spare"]
    assert seen(run) == [("timeout", "hangs", "fallback")]


def test_a_step_does_not_wait_for_the_task_of_a_stopped_node(go, never):
    stuck = task(never.wait)
    app = graph("S>a a>b", {"a": lambda state: stuck().result()})
    app = dg.guard(app, per={"a": dg.Policy(timeout=0.2, fallback=dg.SKIP)})
    assert go(app, {})["log"] == ["b"]


@needs_async_config
def test_nor_for_the_async_task_of_a_stopped_async_node():
    async def node(state):
        await task(hangs)(1)

    app = dg.guard(
        graph("S>a a>b", {"a": node}), per={"a": dg.Policy(timeout=0.2, fallback=dg.SKIP)}
    )
    assert WAYS["ainvoke"](app, {})["log"] == ["b"]


# A failed `abatch` leaves its other runs to `asyncio.run`, which cancels them before they time out.
@pytest.mark.parametrize("way", [way for way in WAYS if way != "abatch"])
def test_run_timeout(way, never):
    app = graph("S>a S>b", {"a": blocks(never), "b": blocks(never)})
    with pytest.raises(dg.StallError, match="run_timeout"):
        WAYS[way](dg.guard(app, run_timeout=0.1, fallback=dg.SKIP), {})


def test_a_slow_consumer_uses_up_no_deadline(clock, run):
    for _ in dg.guard(graph("S>a a>b"), run_timeout=10, timeout=10).stream({}):
        clock.advance(1000)
    assert not run.incidents


@pytest.mark.parametrize("sign", ["token", "writer", pytest.param("heartbeat", marks=since(1, 2))])
def test_progress_postpones_idle_timeout(go, clock, run, sign):
    def node(state, writer, runtime):
        tokens = GenericFakeChatModel(messages=iter(["a b c d e"])).stream("hello")
        signs = {
            "token": tokens.__next__,
            "writer": lambda: writer(1),
            "heartbeat": lambda: runtime.heartbeat(),
        }
        for _ in range(5):
            clock.advance(6)
            signs[sign]()

    go(dg.guard(graph("S>a", {"a": node}), idle_timeout=10), {})
    assert not run.incidents


def test_per_wins_over_a_decorator_and_that_over_the_graph(go, never, run):
    @dg.agent_endpoint(timeout=SOON, fallback=says("decorator"))
    def node(state):
        never.wait()

    app = graph("S>a a>b", {"a": node, "b": node})
    app = dg.guard(app, timeout=60, fallback=dg.SKIP, per={"b": dg.Policy(fallback=says("per"))})
    assert go(app, {})["log"] == ["decorator", "per"]
    assert [incident.victim for incident in run.incidents] == ["a", "b"]


def test_a_moved_node_points_to_in_place():
    connection = sqlite3.connect(":memory:")
    sub = graph("S>a", {"a": lambda state: {"n": connection.execute("select 1").fetchone()[0]}})
    app = graph("S>sub", {"sub": sub})
    with pytest.raises(sqlite3.ProgrammingError, match="in_place"):
        dg.guard(app, timeout=60).invoke({})
    assert dg.guard(app).invoke({})["n"] == 1
    assert dg.guard(app, timeout=60, per={"a": dg.Policy(in_place=True)}).invoke({})["n"] == 1


def test_a_wide_async_fan_out_of_sync_nodes_does_not_take_a_thread_each():
    threads = set()
    builder = build("", {"w": lambda state: threads.add(threading.get_ident())})
    builder.add_conditional_edges(START, lambda state: [Send("w", n) for n in range(300)])
    asyncio.run(dg.guard(builder.compile()).ainvoke({}))
    assert len(threads) < 150


def test_max_concurrency_holds_for_sync_nodes_of_an_async_run():
    lock = threading.Lock()

    def alone(state):
        assert lock.acquire(blocking=False)
        time.sleep(0.01)
        lock.release()

    app = dg.guard(graph("S>a S>b S>c", dict.fromkeys("abc", alone)), timeout=60)
    asyncio.run(app.ainvoke({}, {"max_concurrency": 1}))


def test_the_process_exits_with_work_stuck_everywhere(tmp_path):
    script = """
        import asyncio, threading
        from langchain_core.messages import AIMessage
        from langchain_core.runnables import RunnableLambda
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode
        import deadlockguard as dg

        def stuck(state=None):
            "Never returns."
            threading.Event().wait()

        def parallel(**nodes):
            builder = StateGraph(MessagesState)
            for name, node in nodes.items():
                builder.add_node(name, node).add_edge(START, name)
            return builder.compile()

        sub, tools = parallel(x=stuck, y=stuck), ToolNode([stuck])
        hidden = lambda state, config: tools.invoke(state, config)
        app = parallel(a=sub, b=tools, c=RunnableLambda(stuck), d=hidden)
        calls = [{"name": "stuck", "args": {}, "id": "1"}]
        state = {"messages": [AIMessage("", tool_calls=calls)]}
        guarded = dg.guard(app, timeout=0.5, fallback=dg.SKIP)
        print(len(guarded.invoke(state)), len(asyncio.run(guarded.ainvoke(state))))
        try:
            dg.guard(app, run_timeout=0.5).invoke(state)
        except dg.StallError:
            print("stopped")
    """
    assert run_script(tmp_path, script).split() == ["1", "1", "stopped"]


@since(1, 2)
def test_deadlines_lists_every_leaf():
    sub = graph("S>x x>y", {"y": hangs}, {"y": {"timeout": 5}})
    builder = build("S>a a>sub sub>hidden", {"sub": sub, "hidden": lambda state: sub.invoke({})})
    bare = {"a": None, "sub/x": None, "sub/y": 5, "hidden": None, "hidden/x": None, "hidden/y": 5}
    assert deadlines(builder) == deadlines(builder.compile()) == bare
    app = dg.guard(builder.compile(), per={"sub": dg.Policy(timeout=9)}, run_timeout=99)
    assert deadlines(app) == dict.fromkeys(bare, 99) | {"sub/x": 9, "sub/y": 9}
    assert set(deadlines(dg.guard(builder.compile(), idle_timeout=7)).values()) == {7}


@since(1, 2)
def test_deadlines_leaves_a_builder_as_it_is():
    builder = build("a>b", builder=GuardedStateGraph(State, per={"a": dg.Policy(timeout=3)}))
    builder.set_node_defaults(timeout=5, error_handler=hangs)
    assert deadlines(builder) == {"a": 3, "b": 5}
    assert list(builder.nodes) == ["a", "b"]


def test_per_finds_graphs_behind_objects_and_tables(go, never):
    class Team:
        def __init__(self):
            self.members = {"research": graph("S>x", {"x": blocks(never)})}

        def node(self, state):
            return self.members["research"].invoke({})

    app = dg.guard(graph("S>a", {"a": Team().node}), per={"a/x": limited(says("spare"))})
    assert go(app, {})["log"] == ["spare"]
