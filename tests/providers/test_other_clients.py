"""LiteLLM, and MCP over HTTP."""

import asyncio
import socket
import threading

import pytest

import deadlockguard as dg
from deadlockguard.demo.provider import HANG, Reply
from tests.providers.clients import ASK, guarded, outcomes, sync_and_async, whole_and_streamed
from tests.support import auntil, until


@sync_and_async
@whole_and_streamed
@pytest.mark.parametrize("model", ["openai/m", "anthropic/m"])
def test_litellm(litellm, provider, model, is_async, stream):
    url = provider.root if model.startswith("anthropic") else provider.url
    options = {"model": model, "messages": ASK, "api_base": url, "api_key": "x", "max_retries": 0}

    def sync():
        reply = litellm.completion(**options, stream=stream)
        return list(reply) if stream else reply

    async def coroutine():
        reply = await litellm.acompletion(**options, stream=stream)
        return [chunk async for chunk in reply] if stream else reply

    provider.script, ask = Reply("Four.", usage=(7, 3)), coroutine if is_async else sync
    with dg.run() as run:
        guarded(ask)()
        assert (run.usage.calls, run.usage.tokens) == (1, 10)
        provider.script = HANG
        assert guarded(ask, model_timeout=0.1, fallback=lambda: "cached")() == "cached"
    assert outcomes(run) == [("timeout", "fallback")]


@pytest.fixture
def mcp_server():
    """Gives its address, and the calls that its tools have got."""
    fastmcp, uvicorn = pytest.importorskip("mcp.server.fastmcp"), pytest.importorskip("uvicorn")
    app, calls = fastmcp.FastMCP(log_level="CRITICAL"), []

    @app.tool()
    async def work(hangs: bool) -> str:
        calls.append(hangs)
        if hangs:
            await asyncio.Event().wait()
        return "done"

    @app.tool()
    async def count(context: fastmcp.Context) -> str:
        for number in range(5):
            await context.report_progress(number)
            await auntil(lambda number=number: len(calls) > number)
        return "counted"

    config = uvicorn.Config(app.streamable_http_app(), log_config=None, timeout_graceful_shutdown=0)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        until(lambda: server.started)
        yield f"127.0.0.1:{listener.getsockname()[1]}", calls
        server.should_exit = True
        thread.join(20)


async def in_session(address, use):
    from mcp import ClientSession
    from mcp.client.streamable_http import streamable_http_client

    async with (
        streamable_http_client(f"http://{address}/mcp") as (read, write, _),
        ClientSession(read, write) as session,
    ):
        await session.initialize()
        return await use(session)


async def stopped_when_called(clock, calls, call):
    task = asyncio.ensure_future(call)
    await auntil(lambda: calls)
    # Time that passed within this coroutine would count as blocking the event loop.
    asyncio.get_running_loop().call_soon(clock.advance, 61)
    with pytest.raises(dg.StallError) as caught:
        await task
    return str(caught.value)


def test_a_hung_mcp_server_is_named(mcp_server, clock):
    address, calls = mcp_server

    @dg.agent_endpoint(timeout=60)
    async def tool():
        await in_session(address, lambda session: session.call_tool("work", {"hangs": True}))

    report = asyncio.run(stopped_when_called(clock, calls, tool()))
    assert f"the MCP server at {address}" in report
    assert calls == [True]


def test_a_tools_progress_is_progress_on_a_session_that_was_opened_earlier(mcp_server, clock):
    address, heard = mcp_server

    async def hear(progress, total, message):
        clock.advance(40)
        heard.append(progress)

    @dg.agent_endpoint(idle_timeout=60)
    async def tool(session):
        return (await session.call_tool("count", progress_callback=hear)).content[0].text

    assert asyncio.run(in_session(address, tool)) == "counted"
    assert heard == [0, 1, 2, 3, 4]


def test_a_shared_mcp_session_outlives_a_stopped_call(mcp_server, clock):
    address, calls = mcp_server

    @dg.agent_endpoint(timeout=60)
    async def tool(session, hangs):
        return (await session.call_tool("work", {"hangs": hangs})).content[0].text

    async def use(session):
        await stopped_when_called(clock, calls, tool(session, True))
        return await tool(session, False)

    assert asyncio.run(dg.agent_endpoint(in_session)(address, use)) == "done"
