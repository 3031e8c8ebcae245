import asyncio
import time
import uuid
from datetime import datetime
from functools import partial

import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Send
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm

import deadlockguard as dg
from tests.loops.graphs import HI, State, calling, ring, scripted
from tests.loops.talk import outcomes, prose


@pytest.fixture(autouse=True)
def still_clock(clock):
    """No step seems to sleep, however busy the machine is."""


@pytest.fixture(params=["invoke", "ainvoke", "stream"])
def invoke(request):
    return {
        "invoke": lambda app, given: app.invoke(given),
        "ainvoke": lambda app, given: asyncio.run(app.ainvoke(given)),
        "stream": lambda app, given: list(app.stream(given)),
    }[request.param]


@tool
def ping(host: str = "a"):
    """Ping."""
    return {"error": "down", "request_id": str(uuid.uuid4()), "at": datetime.now().isoformat()}


@tool
def echo(host: str):
    """Echo."""
    return host


def stopped(app, given=HI, invoke=lambda app, given: app.invoke(given), **settings):
    with dg.run() as run, pytest.raises(dg.LivelockError) as raised:
        invoke(dg.guard(app, **settings), given)
    assert outcomes(run)[-1] == ("livelock", "raised")
    assert outcomes(run)[:-1] in ([], [("livelock", "corrected")])
    return raised.value.incident


def test_the_same_tool_call_and_result(invoke):
    model = scripted(lambda n: calling("ping"))
    incident = stopped(create_agent(model, [ping]), HI, invoke)
    cause = "model called ping 25 times and got the same error"
    assert incident.headline == f"Livelock: model → tools → model, 25 laps: {cause}"
    assert "max_repeats" in str(incident)
    assert model.calls == 25


@pytest.mark.parametrize("nudge", [("user", "Call a tool."), "Call a tool."])
def test_the_same_reply_to_a_nudge_that_is_no_message_object(nudge):
    model = scripted()
    builder = StateGraph(MessagesState).add_edge(START, "agent")
    builder.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"]), nudge]})
    builder.add_conditional_edges("agent", lambda state: "agent", ["agent", END])
    stopped(builder.compile().with_config(recursion_limit=60))
    assert model.calls < 30


@pytest.mark.parametrize("period", [2, 3, 7])
def test_alternating_calls(period):
    model = scripted(lambda n: calling("echo", {"host": "abcdefg"[n % period]}))
    stopped(create_agent(model, [echo]), max_repeats=5)
    assert model.calls == period + 4


def test_parallel_calls():
    model = scripted(lambda n: calling("ping", *({"host": host} for host in "abcd")))
    stopped(create_agent(model, [ping]), max_repeats=5)
    assert model.calls == 5


def test_a_loop_that_begins_after_progress():
    model = scripted(lambda n: calling("echo", {"host": f"host{min(n, 40)}"}))
    stopped(create_agent(model, [echo]), max_repeats=5)
    assert model.calls == 45


def test_a_loop_that_begins_when_its_queue_has_run_dry():
    model, queue = scripted(), [prose(n) for n in range(40)]
    app = ring(sort=lambda s: {"text": model.invoke(queue.pop() if queue else "None.").content})
    stopped(app, max_repeats=10)
    assert 48 <= model.calls <= 50


def test_handoffs_across_subgraphs(invoke):
    models = {to: scripted(lambda n, to=to: calling(f"transfer_to_{to}")) for to in ("a", "b")}
    agents = [
        create_agent(models[to], [create_handoff_tool(agent_name=to)], name=name)
        for name, to in ("ab", "ba")
    ]
    swarm = create_swarm(agents, default_active_agent="a").compile()
    assert stopped(swarm, HI, invoke).headline.startswith("Livelock: a → b → a, 25 laps: a and b")
    assert models["a"].calls in (25, 26)


@pytest.mark.filterwarnings("ignore:create_react_agent")
@pytest.mark.parametrize("output_mode", ["last_message", "full_history"])
def test_a_supervisor_that_delegates_the_same_work(output_mode):
    model = scripted(lambda n: calling("transfer_to_w"))
    worker = create_agent(scripted(), [], name="w")
    team = create_supervisor([worker], model=model, output_mode=output_mode).compile()
    assert stopped(team).chain == ["supervisor", "w", "supervisor"]
    assert model.calls in (25, 26)


def test_handoffs_that_give_a_new_reason_each_time():
    def member(name, other):
        @tool(f"transfer_to_{other}", description="Hand off.")
        def hand_off(reason: str, runtime: ToolRuntime):
            answer = ToolMessage(f"Handed off: {reason}", tool_call_id=runtime.tool_call_id)
            update = {"messages": [*runtime.state["messages"], answer]}
            return Command(goto=other, graph=Command.PARENT, update=update)

        model = scripted(lambda n: calling(hand_off.name, {"reason": prose(n)}))
        return create_agent(model, [hand_off], name=name)

    builder = StateGraph(State).add_node("a", member("a", "b")).add_node("b", member("b", "a"))
    assert stopped(builder.add_edge(START, "a").compile(), max_repeats=6).chain == ["a", "b", "a"]


def test_agents_that_undo_each_others_revisions():
    model, draft = scripted(), prose(1, 2000)

    def revise(word):
        return lambda state: model.invoke("Revise.") and {"text": f"{draft} {word} {draft}"}

    assert stopped(ring(us=revise("color"), uk=revise("colour"))).chain == ["us", "uk", "us"]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_node_that_returns_the_whole_state(in_place):
    model = scripted()

    def agent(state):
        reply = model.invoke("\n".join(message.content for message in state["messages"]))
        if in_place:
            state["messages"].append(reply)
            return state
        return {**state, "messages": [*state["messages"], reply]}

    stopped(ring(agent=agent), {**HI, "items": list(range(10_000))})
    assert 25 <= model.calls <= 27


def test_an_agent_that_calls_itself_with_the_same_input():
    @tool
    def ask():
        """Ask the other agent."""
        return app.invoke(HI)["messages"][-1].content

    model = scripted(lambda n: calling("ask"))
    app = dg.guard(create_agent(model, [ask]))
    with pytest.raises(dg.LivelockError, match="nested in itself 25 times"):
        app.invoke(HI, {"recursion_limit": 10})
    assert model.calls == 26


def test_the_step_with_the_fallback_is_the_victim():
    model = scripted()
    app = ring(
        lambda state: state["text"] == "final",
        critic=lambda state: model.invoke("Judge.") and {"n": 0},
        writer=lambda state: {"text": "draft"},
    )
    own = dg.Policy(fallback=lambda: {"text": "final"})
    with dg.run() as run:
        assert dg.guard(app, per={"writer": own}, retries=2).invoke({})["text"] == "final"
    assert outcomes(run) == [("livelock", "corrected"), ("livelock", "fallback")]
    assert run.incidents[1].victim == "writer"


def test_a_fallback_that_does_not_end_the_loop_is_not_run_again():
    model = scripted()
    app = ring(work=lambda state: {"text": model.invoke("Go.").content}, check=lambda state: {})
    with dg.run() as run, pytest.raises(dg.LivelockError, match="after its fallback"):
        dg.guard(app, fallback=dg.SKIP).invoke({})
    assert outcomes(run)[1:] == [("livelock", "skipped"), ("livelock", "raised")]
    assert model.calls <= 28


def test_a_loop_in_a_subgraph_takes_its_parents_fallback():
    agent = create_agent(scripted(lambda n: calling("ping")), [ping])
    own = dg.Policy(fallback=lambda: {"messages": [AIMessage("gave up")]})
    app = dg.guard(ring(lambda state: True, agent=agent), per={"agent": own})
    assert app.invoke(HI)["messages"][-1].content == "gave up"


def test_a_steps_own_limit_binds_its_loop():
    model = scripted(lambda n: calling("ping"))
    stopped(create_agent(model, [ping]), per={"ping": dg.Policy(max_repeats=3)})
    assert model.calls == 3


def test_a_nodes_own_limit_binds_the_loops_in_its_subgraph():
    model = scripted(lambda n: calling("ping"))
    app = ring(lambda state: True, agent=create_agent(model, [ping]))
    stopped(app, max_repeats=10, per={"agent": dg.Policy(max_repeats=3)})
    assert model.calls == 3


def test_a_spinning_subgraph_is_not_hidden_by_a_sibling_that_progresses():
    model = scripted(lambda n: calling("ping"))
    counting = ring(lambda state: state["n"] == 60, count=lambda s: {"n": s.get("n", 0) + 1})
    builder = StateGraph(State).add_node("spin", create_agent(model, [ping]))
    builder.add_node("count", lambda state: {"n": counting.invoke({})["n"]})
    stopped(builder.add_edge(START, "spin").add_edge(START, "count").compile())
    assert model.calls == 25


def test_a_spinning_branch_is_not_hidden_by_one_that_progresses():
    model = scripted()
    builder = StateGraph(State).add_node("spin", lambda s: {"text": model.invoke("Go.").content})
    builder.add_node("count", lambda state: {"n": state.get("n", 0) + 1})
    builder.add_conditional_edges("spin", lambda s: "spin" if s["text"] else END, ["spin", END])
    builder.add_conditional_edges(
        "count", lambda s: "count" if s["n"] < 99 else END, ["count", END]
    )
    stopped(builder.add_edge(START, "spin").add_edge(START, "count").compile())
    assert model.calls == 25


def test_polling_is_bounded_by_idle_timeout(clock):
    @tool
    def status():
        """Wait, then look."""
        clock.advance(2)
        return "pending"

    model = scripted(lambda n: calling("status"))
    with pytest.raises(dg.StallError, match=r"polled for 100\.0 s .*idle_timeout"):
        dg.guard(create_agent(model, [status]), idle_timeout=99).invoke(HI)
    assert model.calls == 51


def test_time_in_the_model_is_not_polling(clock):
    model = scripted(lambda n: clock.advance(2) or calling("ping"))
    stopped(create_agent(model, [ping]))


def ping_pong(state):
    return Command(goto="a")


@pytest.mark.parametrize(
    "app",
    [
        ring(a=lambda state: None, b=lambda state: None),
        ring(a=lambda state: {"not_in_the_schema": state.get("not_in_the_schema", 0) + 1}),
        StateGraph(State).add_node("a", ping_pong).add_edge(START, "a").compile(),
    ],
    ids=["cycle", "lost counter", "goto"],
)
def test_a_loop_with_no_model_is_named_and_runs_into_the_frameworks_limit(app):
    with dg.run() as run, pytest.raises(RecursionError):
        dg.guard(app, allow=["endless-loop"]).invoke({}, {"recursion_limit": 120})
    assert outcomes(run) == [("livelock", "reported")]
    assert run.incidents[0].detail == "25 laps with no model call"


@pytest.mark.parametrize("healthy_laps", [3, 4, 50, 300])
def test_a_quick_loop_that_gets_stuck_is_named(healthy_laps):
    app = ring(count=lambda state: {"n": min(state["n"] + 1, healthy_laps)}, rest=lambda _: {})
    with dg.run() as run, pytest.raises(RecursionError):
        dg.guard(app).invoke({"n": 0}, {"recursion_limit": 2 * (healthy_laps + 60)})
    assert [incident.detail for incident in run.incidents] == ["25 laps with no model call"]


@pytest.mark.parametrize("healthy_laps", range(40, 50))
def test_a_quick_loop_that_begins_to_call_a_model_hides_one_call_at_most(clock, healthy_laps):
    model = scripted(lambda n: clock.advance(0.05) or "same")

    def work(state):
        if state["n"] < healthy_laps:
            return {"n": state["n"] + 1}
        return {"text": model.invoke("Is it done?").content}

    stopped(ring(work=work), {"n": 0})
    assert model.calls in (25, 26)


def test_send_growth_is_reported_and_stopped_past_max_steps(invoke):
    calls = []

    def split(state):
        calls.append(time.monotonic())
        return Command(goto=[Send("split", {}), Send("split", {})])

    app = StateGraph(State).add_node(split).add_edge(START, "split").compile()
    with dg.run() as run, pytest.raises(dg.LivelockError, match="max_steps=300"):
        invoke(dg.guard(app, max_steps=300, fallback=dg.SKIP, allow=["endless-loop"]), {})
    assert outcomes(run) == [("livelock", "reported"), ("livelock", "raised")]
    assert 255 <= len(calls) <= 300


def test_max_steps_counts_nested_graphs():
    steps = []
    inner = ring(lambda s: s["n"] % 20 == 0, x=lambda s: steps.append(1) or {"n": len(steps)})
    with pytest.raises(dg.LivelockError, match="max_steps=100"):
        dg.guard(ring(a=inner), max_steps=100).invoke({}, {"recursion_limit": 25})
    assert len(steps) == 95


def test_runaway_nesting_is_reported_and_stopped_past_max_steps():
    app = dg.guard(
        ring(lambda state: True, deeper=lambda state: app.invoke({"n": state["n"] + 1})),
        max_steps=35,
    )
    with dg.run() as run, pytest.raises(dg.LivelockError, match="max_steps=35"):
        app.invoke({"n": 0})
    assert outcomes(run) == [("livelock", "reported"), ("livelock", "raised")]


def test_a_loop_that_the_graph_does_not_show(invoke):
    def desk(state):
        return replies[model.invoke("Who refunds an order?").content]()

    model, replies = scripted(), {"same": partial(Command, goto="desk")}
    app = StateGraph(State).add_node(desk).add_edge(START, "desk").compile()
    assert stopped(app, HI, invoke).chain == ["desk", "desk"]
    assert model.calls in (25, 26)


def test_a_loop_around_a_graph_that_has_none():
    model = scripted()
    ask = StateGraph(State).add_node("ask", lambda state: {"text": model.invoke("hi").content})
    stopped(ring(step=ask.add_edge(START, "ask").compile()))
    assert model.calls == 25


def test_a_loop_in_an_unnamed_subgraph_is_laid_to_the_node_that_calls_the_model():
    model = scripted(lambda n: calling("ping"))
    inner = StateGraph(MessagesState).add_node("tools", ToolNode([ping]))
    inner.add_node("researcher", lambda state: {"messages": model.invoke(state["messages"])})
    inner.add_edge(START, "researcher").add_edge("tools", "researcher")
    researcher = inner.add_conditional_edges("researcher", tools_condition).compile()
    outer = StateGraph(MessagesState).add_node("supervisor", lambda s: researcher.invoke(s))
    incident = stopped(outer.add_edge(START, "supervisor").compile())
    assert "researcher called ping 25 times" in incident.headline
