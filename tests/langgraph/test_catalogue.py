"""The known ways for a graph to drop work, spin or hang. Waits are in test_waits.py."""

import asyncio
import sqlite3
import threading

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import END, START
from langgraph.types import Command, Send, interrupt
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm

import deadlockguard as dg
from deadlockguard.langgraph import GuardedStateGraph
from tests.langgraph.kit import (
    HELLO,
    THREAD,
    WAYS,
    Model,
    State,
    blocks,
    build,
    graph,
    says,
    seen,
)
from tests.support import spawn

pytestmark = pytest.mark.filterwarnings("ignore:create_react_agent")

ROOTS = "market>analysis business>analysis analysis>decision"


def routed(edges, source, router, targets=None, nodes=(), options=()):
    builder = build(edges, nodes, options, GuardedStateGraph(State))
    return builder.add_conditional_edges(source, router, targets)


def plain(edges, nodes=(), options=()):
    return build(edges, nodes, options, GuardedStateGraph(State))


def either(state):
    return "b" if state.get("n") else "a"


def to_end(state):
    return END


def to_b(state):
    return "b"


def misspelt(state):
    return "bb"


def ends(state):
    return Command(goto=END)


def jumps_to_a(state):
    return Command(goto="a")


def jumps_to_b(state):
    return Command(goto="b")


DEFER = {"defer": True}
REFUSED = {
    "exclusive join": ("dead-join", lambda: routed("a+b>c c>d", START, either, ["a", "b"])),
    "deferred one": (
        "dead-join",
        lambda: routed("a+b>c", START, either, ["a", "b"], (), {"c": DEFER}),
    ),
    "join on its descendant": ("wait-cycle", lambda: plain("S>a a+d>c c>d")),
    "joins on each other": ("wait-cycle", lambda: plain("S>m m+y>x m+x>y")),
    "cycle": ("endless-loop", lambda: plain("S>a a>b b>a")),
    "edge to END": ("endless-loop", lambda: plain("S>a a>b b>a b>E")),
    "router to END": ("endless-loop", lambda: routed("S>a a>b b>a", "b", to_end, [END])),
    "Command to END": ("endless-loop", lambda: plain("S>a a>b b>a", {"b": ends})),
    "router without exit": ("endless-loop", lambda: routed("S>a b>a", "a", to_b, ["a", "b"])),
    "starved deferred node": ("endless-loop", lambda: plain("S>a a>a S>d", (), {"d": DEFER})),
    "ping-pong": ("endless-loop", lambda: plain("S>a", {"a": jumps_to_b, "b": jumps_to_a})),
}
WARNED = {
    "root not started": ("unreachable", lambda: plain(f"S>market {ROOTS}")),
    "island": ("unreachable", lambda: plain("S>a x>y")),
    "uneven fan-in": ("double-run", lambda: plain(f"S>market S>pre pre>business {ROOTS}")),
    "deferred chain": (
        "double-run",
        lambda: plain("S>a a>d1 a>d2 d1>d2", (), {"d1": DEFER, "d2": DEFER}),
    ),
    "misspelt route": ("unknown-target", lambda: routed("S>a b>E", "a", misspelt)),
}
HEALTHY = {
    "two even roots": lambda: plain(f"S>market S>business {ROOTS}"),
    "deferred fan-in": lambda: routed("a>c b>c", START, either, ["a", "b"], (), {"c": DEFER}),
    "empty fan-out": lambda: routed("S>a w>reduce", "a", lambda state: [], ["w"]),
    "empty route out of a loop": lambda: routed("S>a b>a", "a", lambda state: [], ["a", "b"]),
    "exclusive join in a loop": lambda: routed(
        "S>r a>r a+b>c", "r", lambda state: "b" if "a" in state["log"] else "a", ["a", "b"]
    ),
    "loop with an exit": lambda: routed(
        "S>a",
        "a",
        lambda state: END if state["n"] > 99 else "a",
        ["a", END],
        {"a": lambda state: {"n": state.get("n", 0) + 1}},
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused_at_compile(case):
    rule, make = REFUSED[case]
    with pytest.raises(dg.InvalidGraphError) as raised:
        make().compile()
    assert rule in {finding.rule for finding in raised.value.report.errors}


@pytest.mark.parametrize("case", WARNED)
def test_warned_of_at_compile(case):
    rule, make = WARNED[case]
    assert rule in {finding.rule for finding in dg.validate(make().compile()).warnings}


def test_a_graph_with_no_entry_is_refused_as_before():
    with pytest.raises(ValueError, match="entrypoint"):
        plain(ROOTS).compile()


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy(case, go, run):
    go(HEALTHY[case]().compile(), {})
    assert not run.incidents


def dropped(run):
    assert {(i.kind, i.action) for i in run.incidents} <= {("dropped_work", "reported")}
    return [incident.chain for incident in run.incidents]


def unreadable(result):
    return lambda state: [result].pop()


@pytest.mark.parametrize("options", [{}, {"c": DEFER}])
def test_a_half_filled_join_is_reported(any_way, run, options):
    app = routed("a+b>c", START, unreadable("a"), ["a", "b"], (), options).compile()
    assert any_way(app, {})["log"] == ["a"]
    assert dropped(run)[0] == ["c", "b"]


def test_a_half_filled_join_in_a_subgraph(go, run):
    sub = build("a+b>c").add_conditional_edges(START, unreadable("a"), ["a", "b"]).compile()
    go(dg.guard(graph("S>sub", {"sub": sub})), {})
    assert dropped(run) == [["c", "b"]]


def test_a_join_that_would_leak_into_the_next_turn(run):
    app = routed("a+b>c", START, either, ["a", "b"]).compile(InMemorySaver(), allow="dead-join")
    app.invoke({"n": 0}, THREAD)
    assert dropped(run) == [["c", "b"]]


def test_a_join_that_is_parked_at_an_interrupt_is_healthy(go, run):
    app = plain("S>a S>x x>b a+b>c", {"b": lambda s: says(interrupt("ok?"))(s)})
    app = app.compile(InMemorySaver())
    go(app, {}, THREAD)
    assert go(app, Command(resume="yes"), THREAD)["log"] == ["a", "x", "yes", "c"]
    assert not run.incidents


LOST = {
    "label": lambda: routed("S>a", "a", unreadable("bb")),
    "router's Send": lambda: routed("S>a b>E", "a", unreadable([Send("bb", {})]), ["b"]),
    "goto": lambda: plain("S>a", {"a": unreadable(Command(goto="bb"))}),
    "Send": lambda: plain("S>a", {"a": unreadable([Command(goto=[Send("bb", {})])])}),
    "parent": lambda: plain(
        "S>a", {"a": graph("S>x", {"x": unreadable(Command(graph=Command.PARENT, goto="bb"))})}
    ),
}


@pytest.mark.parametrize("case", LOST)
def test_a_route_to_no_node_is_reported(case, go, run):
    go(LOST[case]().compile(), {})
    assert dropped(run) == [["a", "its route"]]
    assert "bb" not in str(run.incidents[0].to_dict() | {"id": None})  # A model may have said it.


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.usefixtures("with_config")
def test_a_swallowed_interrupt_is_reported(go, run, nested):
    sub = graph("S>x", {"x": interrupt})

    def careless(state):
        try:
            sub.invoke({}) if nested else interrupt("ok?")
        except Exception:
            return {"log": ["went ahead"]}

    go(plain("S>a", {"a": careless}).compile(InMemorySaver()), {}, THREAD)
    assert dropped(run) == [["a", "person"]]


def test_an_interrupt_on_a_thread_of_its_own_is_not_swallowed(go, run):
    sub = graph("S>x", {"x": interrupt}, checkpointer=InMemorySaver())
    go(plain("S>a", {"a": lambda state: {"n": len(sub.invoke({}, THREAD))}}).compile(), {})
    assert not run.incidents


def test_an_interrupt_without_a_checkpointer_is_reported(go, run):
    assert "__interrupt__" in go(plain("S>a", {"a": lambda state: interrupt("ok?")}).compile(), {})
    assert dropped(run) == [["a", "person"]]


def test_a_counter_that_the_schema_drops_is_reported(run):
    nodes = {"a": lambda state: {"tries": state.get("tries", 0) + 1}}
    app = routed("S>a", "a", lambda s: END if s.get("tries", 0) > 3 else "a", ["a", END], nodes)
    with pytest.raises(GraphRecursionError):
        app.compile().invoke({}, {"recursion_limit": 50})
    assert seen(run) == [("livelock", None, "reported")]


def test_send_doubling_and_nested_limits_stop_at_max_steps():
    doubles = unreadable(Command(goto=[Send("a", {}), Send("a", {})]))
    inner = build("S>x").add_conditional_edges("x", lambda s: "x" if len(s["log"]) % 20 else END)
    nested = routed("S>a", "a", unreadable("a"), None, {"a": inner.compile()})
    for builder in plain("S>a", {"a": doubles}), nested:
        with pytest.raises(dg.LivelockError, match="max_steps"):
            builder.compile(max_steps=100).invoke({}, {"recursion_limit": 25})


@tool
def ping():
    """Ping."""
    return "same"


def swarm(*middleware):
    def agent(name, other):
        model = Model(tools=[f"transfer_to_{other}"], stubborn=True)
        return create_agent(
            model, [create_handoff_tool(agent_name=other)], name=name, middleware=middleware
        )

    return create_swarm([agent("a", "b"), agent("b", "a")], default_active_agent="a").compile()


def recursive():
    @tool
    def ask():
        """Ask the agent."""
        return agent.invoke(HELLO)["messages"][-1].content

    agent = create_agent(Model(tools=["ask"], stubborn=True), [ask])
    return agent


SPINNING = {
    "one tool": lambda: create_agent(Model(tools=["ping"], stubborn=True), [ping]),
    "swarm": swarm,
    "swarm with a call limit": lambda: swarm(ModelCallLimitMiddleware(run_limit=3)),
    "supervisor": lambda: create_supervisor(
        [create_agent(Model(), [], name="w")], model=Model(tools=["transfer_to_w"], stubborn=True)
    ).compile(),
    "agent as its own tool": recursive,
}


@pytest.mark.parametrize("case", SPINNING)
def test_agents_that_spin_are_stopped(case, go):
    with pytest.raises(dg.LivelockError):
        go(dg.guard(SPINNING[case](), max_repeats=4), HELLO)


def test_a_deadline_lets_a_siblings_error_through(never):
    app = graph("S>a S>b", {"a": blocks(never), "b": lambda state: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        dg.guard(app, per={"a": dg.Policy(timeout=0.5)}).invoke({})


def test_under_a_timeout_stuck_sync_nodes_do_not_starve_other_async_runs(never):
    stuck = dg.guard(graph("S>a", {"a": blocks(never)}), timeout=0.05)

    async def main():
        await asyncio.gather(*(stuck.ainvoke({}) for _ in range(40)), return_exceptions=True)
        return await graph("S>ok").ainvoke({})

    assert asyncio.run(main())["log"] == ["ok"]


@pytest.mark.parametrize(
    ("edges", "config"), [("S>a", {}), ("S>a S>b b>c", {}), ("S>a S>c", {"max_concurrency": 1})]
)
def test_a_wait_on_a_plain_event_is_named(clock, edges, config):
    event, started = threading.Event(), threading.Event()
    nodes = {
        "a": lambda state: started.set() or (event.wait() and None),
        "c": lambda s: event.set(),
    }
    app = dg.guard(graph(edges, nodes))
    with dg.run() as run:
        call = spawn(app.invoke, {}, config)
        started.wait()
        clock.run_until(lambda: any(i.chain == ["a"] for i in run.incidents), step=100)
        event.set()
        call.result(20)
    assert ("stall", None, "reported") in seen(run)


def test_a_node_that_blocks_the_event_loop_is_named(clock, never):
    started = threading.Event()

    async def rude(state):
        started.set()
        never.wait()

    app = dg.guard(graph("S>a", {"a": rude}), timeout=60, on_incident=lambda i: never.set())
    outcome = spawn(WAYS["ainvoke"], app, {})
    started.wait()
    clock.advance(61)
    clock.run_until(outcome.done)
    with pytest.raises(dg.StallError, match="blocks the event loop"):
        outcome.result()


def test_a_run_inside_the_sqlite_savers_listing():
    saver = SqliteSaver(sqlite3.connect(":memory:", check_same_thread=False))
    graph("S>a", checkpointer=saver).invoke({}, THREAD)
    app = dg.guard(graph("S>a", checkpointer=saver), run_timeout=0.3)
    listing = saver.list(THREAD)
    next(listing)
    with pytest.raises(dg.StallError, match="in cursor"):
        app.invoke({}, THREAD)
    listing.close()


def test_a_run_inside_the_async_sqlite_savers_listing():
    async def main():
        async with AsyncSqliteSaver.from_conn_string(":memory:") as saver:
            await graph("S>a", checkpointer=saver).ainvoke({}, THREAD)
            listing = saver.alist(THREAD)
            await anext(listing)
            with pytest.raises(dg.StallError, match="checkpointer read"):
                await dg.guard(graph("S>a", checkpointer=saver), run_timeout=0.3).ainvoke(
                    {}, THREAD
                )
            await listing.aclose()

    asyncio.run(main())


def test_sync_calls_on_the_async_sqlite_savers_own_loop():
    at = {"configurable": {"thread_id": "1", "checkpoint_ns": "", "checkpoint_id": "1"}}

    async def main():
        async with AsyncSqliteSaver.from_conn_string(":memory:") as saver:
            await saver.setup()
            with pytest.raises(asyncio.InvalidStateError):
                dg.guard(graph("S>a", checkpointer=saver)).invoke({}, THREAD)
            writes = graph("S>a", {"a": lambda state: saver.put_writes(at, [("c", 1)], "t")})
            with pytest.raises(dg.StallError, match="waiting for the checkpointer"):
                dg.guard(writes, timeout=0.3).invoke({})
            await asyncio.sleep(0.1)  # the abandoned write gets its turn before the saver closes

    asyncio.run(main())
