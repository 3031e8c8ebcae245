"""A fallback fits its place, and LangGraph's own recovery keeps its meaning."""

import asyncio
from typing import Literal

import pytest
from langchain_core.tools import StructuredTool, tool
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END
from langgraph.prebuilt import ToolNode
from langgraph.types import CachePolicy, Command, RetryPolicy, interrupt

import deadlockguard as dg
from tests.langgraph.kit import SOON, THREAD, Model, blocks, build, graph, hangs, says, since
from tests.support import spawn

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False, retry_on=Exception)


def test_a_fallback_gets_what_it_asks_for(go, never):
    def fallback(state, config, incident):
        return {"log": [state["n"], config["metadata"]["langgraph_node"], incident.kind]}

    app = dg.guard(graph("S>a", {"a": blocks(never)}), timeout=SOON, fallback=fallback)
    assert go(app, {"n": 7})["log"] == [7, "a", "timeout"]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("setting", [{"fallback": dg.SKIP}, {"degrade": True}])
def test_a_graph_wide_fallback_never_decides_a_route(go, flaky, nested, setting):
    check = graph("S>inner", {"inner": flaky()}) if nested else flaky()
    builder = build("S>check", {"check": check, "act": None})
    builder.add_conditional_edges("check", lambda state: "act" if state["n"] else END, ["act", END])
    with pytest.raises(dg.StallError):
        go(dg.guard(builder.compile(), timeout=60, **setting), {"n": 1})


def commanding(never):
    def boss(state) -> Command[Literal["b"]]:
        never.wait()
        return Command(goto="b")

    return graph("S>boss", {"boss": boss, "b": None})


def test_a_command_node_is_not_covered_by_the_graphs_fallback(go, never):
    with pytest.raises(dg.StallError):
        go(dg.guard(commanding(never), timeout=SOON, fallback=dg.SKIP), {})


@pytest.mark.parametrize("fallback", [dg.SKIP, says("spare")])
def test_a_command_node_never_dead_ends_in_silence(go, never, fallback):
    app = dg.guard(commanding(never), per={"boss": dg.Policy(timeout=SOON, fallback=fallback)})
    with pytest.raises(dg.GuardError, match="must return one"):
        go(app, {})


def test_a_command_nodes_fallback_routes(go, never):
    policy = dg.Policy(timeout=SOON, fallback=lambda: Command(goto="b"))
    assert go(dg.guard(commanding(never), per={"boss": policy}), {})["log"] == ["b"]


@since(1, 2)
def test_the_users_errors_are_retried_and_handled_as_before(go, run):
    calls = []

    def fails(state):
        calls.append(1)
        raise TimeoutError("the user's own")

    options = {"a": {"retry_policy": AT_ONCE, "error_handler": says("handled")}}
    app = dg.guard(graph("S>a", {"a": fails}, options), timeout=60, fallback=dg.SKIP, retries=2)
    assert go(app, {})["log"] == ["handled"]
    assert (len(calls), run.incidents) == (3, [])


def test_an_incident_never_triggers_langgraphs_retries(go, flaky):
    node = flaky()
    sub = graph("S>a", {"a": node}, {"a": {"retry_policy": AT_ONCE}})
    with pytest.raises(dg.StallError):
        go(dg.guard(graph("S>s", {"s": sub}, {"s": {"retry_policy": AT_ONCE}}), timeout=60), {})
    assert node.calls == 1


def test_nor_those_of_a_task_or_an_entrypoint(go, flaky):
    node = flaky()
    stuck = task(retry_policy=AT_ONCE)(node)
    flow = entrypoint(retry_policy=AT_ONCE)(lambda input: stuck(input).result())
    with pytest.raises(dg.StallError):
        go(dg.guard(flow, timeout=60), 1)
    assert node.calls == 1


@since(1, 2)
def test_a_hung_error_handler_has_a_deadline(go, never):
    app = graph("S>a", {"a": lambda state: 1 / 0}, {"a": {"error_handler": blocks(never)}})
    with pytest.raises(dg.StallError):
        go(dg.guard(app, timeout=0.3), {})


@pytest.mark.parametrize("where", ["node", "subgraph", "hidden", "task", "tool"])
def test_retries_are_made_once_at_the_leaf(go, never, where):
    def node(state):
        calls.append(1)
        never.wait()

    calls = []
    sub = graph("S>x", {"x": node})
    tools = ToolNode([tool("search", description="Hangs.")(lambda: node(0))], messages_key="log")
    bodies = {
        "node": node,
        "subgraph": sub,
        "hidden": lambda state: sub.invoke({}),
        "task": lambda state: task(node)(0).result(),
        "tool": tools,
    }
    app = dg.guard(graph("S>a", {"a": bodies[where]}), timeout=0.4, retries=1)
    with pytest.raises(dg.StallError):
        go(app, {"log": [Model(tools=["search"]).invoke("hello")]})
    assert len(calls) == 2


def test_a_retried_node_still_has_the_persons_answer(go, never):
    answers = []

    def node(state):
        answers.append(interrupt("ok?"))
        return {"log": answers} if len(answers) > 1 else never.wait()

    app = graph("S>a", {"a": node}, checkpointer=InMemorySaver())
    app = dg.guard(app, per={"a": dg.Policy(timeout=0.3, retries=1)})
    go(app, {}, THREAD)
    assert go(app, Command(resume="yes"), THREAD)["log"] == ["yes", "yes"]


@pytest.mark.parametrize("where", ["node", "subgraph", "function"])
def test_a_fallbacks_result_is_not_cached(go, flaky, where):
    node = flaky()
    inner = dg.agent_endpoint(timeout=30, fallback=says("spare"))(node)
    bodies = {"node": node, "subgraph": graph("S>x", {"x": node}), "function": lambda s: inner(s)}
    options = {"a": {"cache_policy": CachePolicy()}}
    app = graph("S>a", {"a": bodies[where]}, options, cache=InMemoryCache())
    app = dg.guard(app, timeout=600 if where == "function" else 60, fallback=says("spare"))
    assert [go(app, {})["log"] for _ in range(3)] == [["spare"], ["real"], ["real"]]
    assert node.calls == 2


def test_a_tasks_fallback_is_not_cached(go, flaky):
    node = flaky(then=lambda input: "real")
    cached = task(cache_policy=CachePolicy())(node)
    flow = entrypoint(cache=InMemoryCache())(lambda input: cached(input).result())
    app = dg.guard(flow, timeout=60, fallback=lambda: "spare")
    assert [go(app, 1) for _ in range(3)] == ["spare", "real", "real"]
    assert node.calls == 2


def test_later_nodes_can_ask_whether_their_input_came_from_a_fallback(go, flaky):
    ask = lambda state: {"log": [(dg.used_fallback("a"), dg.used_fallback("b"))]}  # noqa: E731
    builder = build("S>a a>b", {"a": flaky(), "b": ask})
    builder.add_conditional_edges("b", lambda s: END if "real" in s["log"] else "a", ["a", END])
    app = dg.guard(builder.compile(), timeout=60, fallback=dg.SKIP)
    assert go(app, {})["log"] == [(True, False), "real", (False, False)]


def test_degrade_skips_and_then_hands_over(go, flaky):
    ladder = dg.Degrade(escalate_after=1)
    app = dg.guard(graph("S>a a>b", {"a": flaky(3)}), timeout=60, degrade=ladder)
    assert [(go(app, {})["log"], ladder.level) for _ in range(2)] == [(["b"], 1), (["b"], 2)]
    for _ in range(2):
        with pytest.raises(dg.StallError):
            go(app, {})
    ladder.confirm()
    assert go(app, {})["log"] == ["real", "b"]


def test_one_at_a_time_does_not_deadlock_nested_or_dependent_work(go, never):
    def waits(state):
        return {"log": [dg.wait_for("value", by="gives")]}

    sub = graph("S>asks S>gives", {"asks": waits, "gives": lambda state: dg.provide("value", 1)})
    app = graph("S>a a>b b>sub", {"a": blocks(never), "b": blocks(never), "sub": sub})
    ladder, soon = dg.Degrade(escalate_after=1), dg.Policy(timeout=SOON)
    assert go(dg.guard(app, degrade=ladder, per={"a": soon, "b": soon}), {})["log"] == [1]
    assert ladder.level == 2


def team(boss):
    return build(
        "S>boss a>boss b>boss", {"boss": boss}, {"boss": {"destinations": ("a", "b", END)}}
    )


def test_round_robin_stands_in_for_a_stuck_supervisor(go, flaky):
    policy = dg.Policy(timeout=60, fallback=dg.RoundRobin(["a", "b"]))
    app = dg.guard(team(flaky(99)).compile(), per={"boss": policy})
    assert go(app, {})["log"] == ["a", "b"]


def test_a_supervisor_that_answers_again_is_restored(go, flaky):
    boss = flaky(then=lambda state: Command(update={"log": ["back"]}, goto=END))
    policy = dg.Policy(timeout=60, fallback=dg.RoundRobin(["a", "b"]))
    assert go(dg.guard(team(boss).compile(), per={"boss": policy}), {})["log"] == ["a", "back"]


def test_round_robin_through_a_router(go, flaky):
    builder = build("S>boss a>boss b>boss", {"boss": flaky(99)})
    builder.add_conditional_edges(
        "boss", lambda state: [END, "a", "b"][state["n"]], ["a", "b", END]
    )
    route = lambda worker: {"n": [None, "a", "b"].index(worker)}  # noqa: E731
    policy = dg.Policy(timeout=60, fallback=dg.RoundRobin(["a", "b"], route=route))
    assert go(dg.guard(builder.compile(), per={"boss": policy}), {})["log"] == ["a", "b"]
    with pytest.raises(ValueError, match="needs `route`"):
        dg.guard(builder.compile(), per={"boss": dg.Policy(fallback=dg.RoundRobin(["a"]))})


def test_round_robin_names_real_nodes():
    with pytest.raises(ValueError, match="unknown node 'c'"):
        dg.guard(team(says("x")).compile(), per={"boss": dg.Policy(fallback=dg.RoundRobin(["c"]))})


@pytest.mark.parametrize("is_async", [False, True])
def test_a_skipped_tool_tells_the_model_even_where_only_the_tool_is_guarded(never, is_async):
    guard = dg.agent_endpoint(name="search", timeout=SOON, fallback=dg.SKIP)
    if is_async:
        search = StructuredTool.from_function(None, guard(hangs), "search", "Searches.")
        result = asyncio.run(search.ainvoke({"state": ""}))
    else:
        search = StructuredTool.from_function(guard(blocks(never)), None, "search", "Searches.")
        result = search.invoke({"state": ""})
    assert "search was stopped by a timeout" in result


def test_retries_are_not_made_again_when_the_fallback_hangs_too(go, clock, flaky):
    node, spare = flaky(times=9), flaky(times=9)
    app = graph("S>sub", {"sub": graph("S>x", {"x": node})})
    outcome = spawn(
        go, dg.guard(app, timeout=60, retries=1, per={"x": dg.Policy(fallback=spare)}), {}
    )
    clock.run_until(outcome.done)
    assert isinstance(outcome.exception(), dg.StallError)
    assert (node.calls, spare.calls) == (2, 1)
