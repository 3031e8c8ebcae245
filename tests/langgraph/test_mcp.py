"""MCP servers, over stdio and HTTP, with the client of langchain-mcp-adapters."""

import asyncio
import json
from contextlib import closing

import pytest
from langchain.agents import create_agent

import deadlockguard as dg
from tests.langgraph.kit import HELLO, WAYS, Model, graph, seen, tool_results
from tests.mcp_server import SECRET, Server
from tests.support import auntil

adapters = pytest.importorskip("langchain_mcp_adapters.client")


@pytest.fixture(params=["stdio", "http"])
def server(request, tmp_path):
    with closing(Server(request.param, tmp_path)) as server:
        yield server


def client_of(server, hangs):
    connection = {"transport": server.transport, **server.settings(hangs)}
    return adapters.MultiServerMCPClient({"words": connection})


def once_heard(clock, server, method, app, input):
    async def run():
        earlier, running = server.heard(method), asyncio.ensure_future(app.ainvoke(input))
        await auntil(lambda: server.heard(method) > earlier or running.done())
        # Time that passed within this coroutine would count as blocking the event loop.
        asyncio.get_running_loop().call_soon(clock.advance, 61)
        state = await running
        await auntil(server.was_closed)
        return state

    return asyncio.run(run())


def assert_is_named(incident):
    assert "waiting for an MCP server" in str(incident)
    assert SECRET not in json.dumps(incident.to_dict())


@pytest.mark.parametrize("limit", ["timeout", "idle_timeout"])
def test_a_server_that_never_starts_is_named_and_closed(clock, run, server, limit):
    async def load(state):
        await client_of(server, "start").get_tools()

    settings = {limit: 60, "fallback": lambda: {"log": ["no tools"]}}
    app = dg.guard(graph("S>load", {"load": load}), **settings)
    assert once_heard(clock, server, "initialize", app, {})["log"] == ["no tools"]
    [incident] = run.incidents
    assert_is_named(incident)
    assert "test_mcp.py" in incident.parties[-1].site
    assert server.heard("initialize") == 1


@pytest.mark.parametrize(("hangs", "method"), [("start", "initialize"), ("call", "tools/call")])
def test_tool_timeout_bounds_a_call_with_the_session_that_it_opens(
    clock, run, server, hangs, method
):
    client = client_of(server, "nowhere")
    tools = asyncio.run(client.get_tools())
    client.connections["words"].update(server.settings(hangs))
    agent = dg.guard(create_agent(Model(tools=[("lookup", {"q": "cat"})]), tools), tool_timeout=60)
    assert tool_results(once_heard(clock, server, method, agent, HELLO))["lookup"].status == "error"
    assert seen(run) == [("timeout", "lookup", "skipped")]
    assert_is_named(run.incidents[0])


def test_a_healthy_call_gives_the_model_its_result(run, server):
    async def ask(state):
        tools = await client_of(server, "nowhere").get_tools()
        agent = create_agent(Model(tools=[("lookup", {"q": "cat"})]), tools)
        return {"log": [tool_results(await agent.ainvoke(HELLO))["lookup"].text]}

    app = dg.guard(graph("S>ask", {"ask": ask}), timeout=50, tool_timeout=40)
    assert (WAYS["ainvoke"](app, {})["log"], run.incidents) == (["a small cat"], [])
