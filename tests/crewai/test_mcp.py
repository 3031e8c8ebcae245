"""MCP servers, over stdio and HTTP, with CrewAI's own client."""

import json
import logging
import re
import sys
from contextlib import closing

import pytest
from crewai.mcp import MCPServerHTTP, MCPServerStdio

import deadlockguard as dg
from deadlockguard.crewai import _compat, is_partial
from tests.crewai.kit import act, agent, crew, final, last_task, outcomes, prompts, task
from tests.mcp_server import SECRET, Server
from tests.support import spawn, until


@pytest.fixture(params=["stdio", "http"])
def server(request, tmp_path):
    if request.param == "http" and _compat.RELEASE < (1, 14):
        pytest.skip("unguarded too, this release cannot list the tools of an HTTP server")
    with closing(Server(request.param, tmp_path)) as server:
        yield server


def researcher(server, hangs):
    def script(number):
        name = re.search(r"Tool Name: (.*)", prompts(who)[-1])
        return final("done") if number else act(name[1], q="cat")

    config = MCPServerStdio if server.transport == "stdio" else MCPServerHTTP
    who = agent("researcher", script, mcps=[config(**server.settings(hangs))])
    return who


def once_heard(clock, server, method, kickoff):
    result = spawn(kickoff)
    until(lambda: server.heard(method) or result.done())
    clock.advance(100)
    return result.result(20)


@pytest.mark.parametrize(
    "settings",
    [{"per": {"lookup": dg.Policy(timeout=60, fallback=dg.SKIP)}}, {"tool_timeout": 60}],
    ids=["per", "tool_timeout"],
)
def test_a_hung_tool_is_stopped_by_its_own_name_and_not_called_again(
    clock, server, all_unwound, settings, caplog
):
    who = researcher(server, "call")
    with dg.run() as run:
        app = dg.guard(crew(task("t", who)), **settings)
        assert once_heard(clock, server, "tools/call", app.kickoff).raw == "done"
    assert "lookup was stopped" in prompts(who)[1]
    assert [(i.victim, i.action) for i in run.incidents] == [("lookup", "skipped")]
    assert SECRET not in json.dumps(run.incidents[0].to_dict()) + str(run.incidents[0])
    assert "matches no" not in caplog.text
    clock.run_until(lambda: server.was_closed() and all_unwound())
    assert server.heard("tools/call") == 1


def test_a_server_that_never_starts_is_named_and_its_task_takes_its_fallback(
    clock, server, all_unwound
):
    who = researcher(server, "start")
    app = dg.guard(crew(task("t", who), last_task()), timeout=60, fallback=lambda: "stand-in")
    with dg.run() as run:
        first, last = once_heard(clock, server, "initialize", app.kickoff).tasks_output
    assert (first.raw, is_partial(first), last.raw, prompts(who)) == ("stand-in", True, "ok", [])
    assert outcomes(run) == [("timeout", "fallback")]
    assert run.incidents[0].chain == ["t's tools", "MCP start-up"]
    assert SECRET not in json.dumps(run.incidents[0].to_dict())
    clock.run_until(all_unwound)


@pytest.mark.parametrize("settings", [{}, {"timeout": 50, "tool_timeout": 40}])
def test_a_healthy_call_gives_the_model_its_result(server, settings):
    if server.transport == "http" and sys.version_info < (3, 12):
        # CrewAI opens the transport under `asyncio.wait_for`, which there runs in another task.
        pytest.skip("unguarded too, CrewAI fails to close an HTTP session before Python 3.12")
    who = researcher(server, "nowhere")
    with dg.run() as run:
        assert dg.guard(crew(task("t", who)), **settings).kickoff().raw == "done"
    assert "a small cat" in prompts(who)[1]
    assert (server.heard("tools/call"), run.incidents) == (1, [])


def test_a_key_that_matches_nothing_is_reported_once_the_tools_are_known(server, caplog):
    who = researcher(server, "nowhere")
    per = {key: dg.Policy(timeout=50) for key in ("lokup", "t/lookup", "researcher")}
    with caplog.at_level(logging.WARNING, "deadlockguard"):
        assert dg.guard(crew(task("t", who)), per=per).kickoff().raw == "done"
    assert re.findall(r"per has the key '(.*)', which", caplog.text) == ["lokup"]
    assert server.heard("tools/call") >= 1
