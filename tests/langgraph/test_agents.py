"""Tools, prebuilt agents and the middleware."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, tool
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm

import deadlockguard as dg
from deadlockguard.langgraph import GuardMiddleware
from tests.langgraph.kit import HELLO, SOON, WAYS, Model, build, seen, tool_results

pytestmark = pytest.mark.filterwarnings("ignore:create_react_agent")

SEARCH = ("search", {"query": "cats"})


@tool
def quick():
    """Answers at once."""
    return "quick"


@pytest.fixture
def search(never):
    @tool
    def search(query: str, limit: int = 3):
        """Never answers."""
        never.wait()

    return search


def soon(fallback=None):
    return dg.Policy(timeout=SOON, fallback=fallback)


def tool_graph(node):
    return build("S>tools", {"tools": node}, builder=StateGraph(MessagesState)).compile()


ASKED = {"messages": [Model(tools=[SEARCH, "quick"]).invoke("hello")]}


def test_each_tool_has_its_own_deadline_on_every_path(any_way, search):
    agent = create_agent(Model(tools=[SEARCH, "quick"]), [search, quick])
    state = any_way(dg.guard(agent, per={"search": soon(dg.SKIP)}), HELLO)
    results = tool_results(state)
    assert (results["search"].status, results["quick"].content) == ("error", "quick")
    assert "search was stopped by a timeout" in results["search"].content
    assert state["messages"][-1].content == "done"


def test_an_async_tool_under_a_graph_wide_policy(run):
    @tool
    async def hang():
        """Never answers."""
        await asyncio.Event().wait()

    agent = dg.guard(create_agent(Model(tools=["hang"]), [hang]), timeout=0.4, fallback=dg.SKIP)
    assert WAYS["ainvoke"](agent, HELLO)["messages"][-1].content == "done"
    assert seen(run) == [("timeout", "hang", "skipped")]


@pytest.mark.parametrize(
    ("fallback", "content"),
    [
        (lambda: "spare", "spare"),
        (lambda query, limit=5: f"{query} {limit}", "cats 5"),
        (lambda arguments, incident: [arguments, incident.kind], '[{"query": "cats"}, "timeout"]'),
        (lambda: ToolMessage("spare", tool_call_id="wrong"), "spare"),
        (lambda: {"messages": [AIMessage("spare")]}, "spare"),
    ],
)
def test_a_tools_fallback_becomes_its_message(go, search, fallback, content):
    app = dg.guard(tool_graph(ToolNode([search, quick])), per={"tools/search": soon(fallback)})
    message = tool_results(go(app, ASKED))["search"]
    assert (message.content, message.tool_call_id) == (
        content,
        ASKED["messages"][0].tool_calls[0]["id"],
    )


def test_the_graphs_fallback_is_given_the_state_for_a_tool_too(go, search):
    app = tool_graph(ToolNode([search, quick]))
    app = dg.guard(
        app, fallback=lambda state: len(state["messages"]), per={"search": dg.Policy(timeout=SOON)}
    )
    assert tool_results(go(app, ASKED))["search"].content == "1"


def test_a_decorated_tool_is_one_activity(go, never, run):
    @tool
    @dg.agent_endpoint(timeout=SOON, fallback=lambda text: text.upper())
    def search(query: str):
        """Never answers."""
        never.wait()

    state = go(dg.guard(tool_graph(ToolNode([search, quick])), timeout=60), ASKED)
    assert tool_results(state)["search"].content == "CATS"
    assert seen(run) == [("timeout", "search", "fallback")]


@pytest.mark.parametrize("fallback", [dg.SKIP, dict])
def test_skipping_a_tool_node_answers_every_call(go, search, fallback):
    agent = create_agent(Model(tools=[SEARCH]), [search])
    state = go(dg.guard(agent, per={"tools": soon(fallback)}), HELLO)
    assert (tool_results(state)["search"].status, len(state["messages"])) == ("error", 4)


def test_a_tool_nodes_own_timeout_replaces_the_graphs(go, clock, run):
    @tool
    def search(query: str):
        """Is slow."""
        clock.advance(100)

    app = tool_graph(ToolNode([search, quick]))
    go(dg.guard(app, timeout=60, per={"tools": dg.Policy(timeout=300)}), ASKED)
    assert not run.incidents


def test_an_incident_is_no_tool_error_but_the_users_errors_still_are(go, search):
    @tool("search")
    def fails(query: str):
        """Raises."""
        raise ValueError("the user's own")

    def guarded(search):
        node = ToolNode([search, quick], handle_tool_errors=True)
        return dg.guard(tool_graph(node), per={"search": dg.Policy(timeout=0.3)})

    assert "the user's own" in tool_results(go(guarded(fails), ASKED))["search"].content
    with pytest.raises(dg.StallError):
        go(guarded(search), ASKED)


def test_tools_under_with_fallbacks_and_a_tool_class(go, never):
    class Search(BaseTool):
        name: str = "search"
        description: str = "Never answers."

        def _run(self, query: str):
            never.wait()

    node = (
        ToolNode([Search(), quick]).with_config(tags=["x"]).with_fallbacks([RunnableLambda(dict)])
    )
    state = go(dg.guard(tool_graph(node), per={"search": soon(lambda: "spare")}), ASKED)
    assert tool_results(state)["search"].content == "spare"


def test_a_hung_model_raises_since_it_decides_the_route(go, never):
    agent = dg.guard(
        create_agent(Model(before=never.wait), [quick]), timeout=SOON, fallback=dg.SKIP
    )
    with pytest.raises(dg.StallError) as raised:
        go(agent, HELLO)
    assert raised.value.incident.victim == "model"


def test_swarm(go, search):
    first = create_agent(
        Model(tools=["transfer_to_b"]), [create_handoff_tool(agent_name="b")], name="a"
    )
    model = Model(tools=[SEARCH], stubborn=True)
    model.before = lambda: setattr(model, "tools", [] if run.incidents else [SEARCH])
    swarm = create_swarm([first, create_agent(model, [search], name="b")], default_active_agent="a")
    with dg.run() as run:
        state = go(dg.guard(swarm.compile(), per={"b/tools/search": soon(dg.SKIP)}), HELLO)
    assert (state["active_agent"], state["messages"][-1].content) == ("b", "done")


def supervised(worker, boss):
    return create_supervisor([worker], model=boss, output_mode="full_history").compile()


def test_a_supervisors_workers_are_guarded_down_to_their_tools(go, search):
    model = Model(tools=[SEARCH], stubborn=True)
    model.before = lambda: setattr(model, "tools", [] if run.incidents else [SEARCH])
    app = supervised(create_agent(model, [search], name="w"), Model(tools=["transfer_to_w"]))
    with dg.run() as run:
        state = go(dg.guard(app, per={"w/tools/search": soon(lambda: "spare")}), HELLO)
    assert tool_results(state)["search"].content == "spare"
    assert seen(run) == [("timeout", "search", "fallback")]


def test_round_robin_for_a_prebuilt_supervisor(go, never):
    app = supervised(create_agent(Model(), [], name="w"), Model(before=never.wait))
    state = go(dg.guard(app, per={"supervisor": soon(dg.RoundRobin(["w"]))}), HELLO)
    assert "done" in [message.content for message in state["messages"]]


def test_middleware_bounds_each_tool(any_way, search):
    incidents = []
    middleware = GuardMiddleware(
        per={"search": soon(lambda query: query)}, on_incident=incidents.append
    )
    agent = create_agent(Model(tools=[SEARCH, "quick"]), [search, quick], middleware=[middleware])
    assert tool_results(any_way(agent, HELLO))["search"].content == "cats"
    assert incidents[0].victim == "search"


@pytest.mark.parametrize("fallback", [lambda: "sorry", lambda request: AIMessage("sorry")])
def test_middleware_bounds_each_model_call(go, never, fallback):
    middleware = GuardMiddleware(timeout=SOON, fallback=fallback)
    agent = create_agent(Model(before=never.wait), [quick], middleware=[middleware])
    assert go(agent, HELLO)["messages"][-1].content == "sorry"


def test_middleware_retries_a_model_call_and_never_skips_one(go, never):
    calls = []
    model = Model(before=lambda: calls.append(1) or never.wait())
    middleware = GuardMiddleware(timeout=0.25, retries=1, fallback=dg.SKIP)
    with pytest.raises(dg.StallError):
        go(create_agent(model, [quick], middleware=[middleware]), HELLO)
    assert len(calls) == 2


@pytest.mark.parametrize("stricter", ["guard", "middleware"])
def test_middleware_and_guard_together(go, search, run, stricter):
    limits = {"guard": 60, "middleware": 60, stricter: SOON}
    middleware = GuardMiddleware(
        per={"search": dg.Policy(timeout=limits["middleware"], fallback=dg.SKIP)}
    )
    agent = create_agent(Model(tools=[SEARCH]), [search], middleware=[middleware])
    state = go(dg.guard(agent, per={"search": dg.Policy(timeout=limits["guard"])}), HELLO)
    assert state["messages"][-1].content == "done"
    assert seen(run) == [("timeout", "search", "skipped")]


@pytest.mark.usefixtures("with_config")
def test_middleware_adds_no_node_and_refuses_what_it_cannot_do(go):
    middleware = GuardMiddleware(per={"serach": soon()})
    agent = create_agent(Model(), [quick], middleware=[middleware])
    assert list(agent.nodes) == list(create_agent(Model(), [quick]).nodes)
    with pytest.raises(ValueError, match="'model', 'quick'"):
        go(agent, HELLO)
    with pytest.raises(TypeError, match=r"guard\(agent, run_timeout"):
        GuardMiddleware(run_timeout=1)
