"""`tool_timeout` gives the model an error as the tool's result, however the tool is called."""

import asyncio
import sys

import pytest
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import deadlockguard as dg
from deadlockguard.langgraph import GuardMiddleware
from tests.langgraph.kit import HELLO, SOON, WAYS, Model, build, graph, seen, tool_results


@pytest.fixture
def search(never):
    return tool("search", description="Never answers.")(lambda: never.wait())


def agent_with(node):
    model = Model(tools=["search"])
    nodes = {"model": lambda state: {"messages": [model.invoke(state["messages"])]}, "tools": node}
    builder = build("S>model tools>model", nodes, builder=StateGraph(MessagesState))
    return builder.add_conditional_edges("model", tools_condition).compile()


def calling(search, invoke):
    def node(state, config):
        [call] = state["messages"][-1].tool_calls
        return {"messages": [invoke(search, call, config)]}

    return agent_with(node)


def with_arguments(search, call, config):
    return ToolMessage(search.invoke(call["args"]), name="search", tool_call_id=call["id"])


AGENTS = {
    "create_agent": lambda search: create_agent(Model(tools=["search"]), [search]),
    "ToolNode": lambda search: agent_with(ToolNode([search])),
    "subgraph": lambda search: graph_around(agent_with(ToolNode([search]))),
    "called with the call": lambda search: calling(search, lambda t, call, config: t.invoke(call)),
    "called with arguments": lambda search: calling(search, with_arguments),
    "ToolNode in code": lambda search: calling(
        search, lambda t, call, config: ToolNode([t]).invoke([call], config)["messages"][0]
    ),
}


def graph_around(inner):
    return build("S>inner", {"inner": inner}, builder=StateGraph(MessagesState)).compile()


@pytest.mark.parametrize("how", AGENTS)
def test_the_model_is_told_and_the_run_goes_on(go, run, search, how):
    state = go(dg.guard(AGENTS[how](search), tool_timeout=SOON), HELLO)
    assert "search was stopped by a timeout" in tool_results(state)["search"].content
    assert state["messages"][-1].content == "done"
    assert seen(run) == [("timeout", "search", "skipped")]
    assert "tool_timeout" in run.incidents[0].headline


def test_an_async_tool_that_a_node_awaits():
    @tool
    async def search():
        """Never answers."""
        await asyncio.Event().wait()

    async def node(state):
        return {"messages": [await search.ainvoke(state["messages"][-1].tool_calls[0])]}

    state = WAYS["ainvoke"](dg.guard(agent_with(node), tool_timeout=SOON), HELLO)
    assert tool_results(state)["search"].status == "error"


@pytest.mark.parametrize("how", ["create_agent", "called with the call"])
def test_a_tools_own_policy_wins(go, clock, run, search, how):
    slow = tool("search", description="Is slow.")(lambda: clock.advance(100) or "found")
    app = dg.guard(AGENTS[how](slow), tool_timeout=10, per={"search": dg.Policy(timeout=200)})
    assert (tool_results(go(app, HELLO))["search"].content, run.incidents) == ("found", [])


def test_a_tools_own_fallback_answers(go, search):
    own = dg.Policy(fallback=lambda: "spare")
    app = dg.guard(AGENTS["create_agent"](search), tool_timeout=SOON, per={"search": own})
    assert tool_results(go(app, HELLO))["search"].content == "spare"


@pytest.mark.parametrize("hangs", [False, True])
def test_an_agent_that_keeps_calling_the_tool_is_still_stopped(go, search, hangs):
    quick = tool("search", description="Finds nothing.")(lambda: "nothing")
    agent = create_agent(Model(tools=["search"], stubborn=True), [search if hangs else quick])
    with pytest.raises(dg.LivelockError):
        app = dg.guard(agent, tool_timeout=SOON if hangs else 60, max_repeats=4)
        go(app, HELLO, {"recursion_limit": 30})


def test_as_middleware(go, search):
    middleware = [GuardMiddleware(tool_timeout=SOON)]
    agent = create_agent(Model(tools=["search"]), [search], middleware=middleware)
    assert tool_results(go(agent, HELLO))["search"].status == "error"


SERVER = """
import anyio
from mcp.server.fastmcp import FastMCP

server = FastMCP("shop", log_level="ERROR")

@server.tool()
async def lookup() -> str:
    await anyio.sleep_forever()

server.run()
"""


def test_an_mcp_tool_that_a_node_loads_takes_its_own_name(caplog):
    adapters = pytest.importorskip("langchain_mcp_adapters.client")
    connection = {"transport": "stdio", "command": sys.executable, "args": ["-c", SERVER]}
    client = adapters.MultiServerMCPClient({"shop": connection}, tool_name_prefix=True)

    async def node(state):
        agent = create_agent(Model(tools=["shop_lookup"]), await client.get_tools())
        return {"log": [tool_results(await agent.ainvoke(HELLO))["shop_lookup"].content]}

    own = dg.Policy(timeout=SOON, fallback=lambda: "spare")
    app = dg.guard(graph("S>a", {"a": node}), per={"lookup": own, "lokup": own})
    assert WAYS["ainvoke"](app, {})["log"] == ["spare"]
    assert [r.args for r in caplog.records if "matched no" in r.msg] == [("lokup",)]
