"""A secret is planted wherever users' data enters, and must come out nowhere."""

import asyncio
import queue
import re
import subprocess
import sys
import threading
from concurrent.futures import wait
from contextlib import suppress
from typing import TypedDict

import httpx
import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.flow import Flow, and_, listen, router, start
from crewai.mcp import MCPServerHTTP, MCPServerStdio
from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt
from opentelemetry import trace

import deadlockguard as dg
from deadlockguard.demo.provider import HANG, Provider, Reply
from tests.crewai import kit
from tests.incidents.outputs import captured
from tests.redis.servers import RedisServer
from tests.support import spawn, until

# It is one lower-case word, so that it survives any cleaning of names.
SECRET = "swordfish"
LIMIT = 100


class Leak(AssertionError):
    """Its argument has, for each output that holds the secret, the text around it."""


@pytest.fixture(scope="module")
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def check(path, server, clock, monkeypatch):
    """Runs a program that must have an incident, and searches all that the guard sent out.

    Once `is_blocked` holds, time passes in steps, so that there are notices before the limit.
    """
    monkeypatch.delenv("OTEL_SDK_DISABLED")
    monkeypatch.chdir(path.parent)

    def run(program, is_blocked=None):
        errors = []

        def guarded():
            with trace.use_span(outputs.span), dg.run() as block:
                try:
                    program()
                except dg.IncidentError as error:
                    errors.append(str(error))
            return block.incidents

        running = spawn(guarded)
        if is_blocked:
            until(lambda: is_blocked() or running.done())
            outputs.look_at_live_work()
            for _ in range(40):
                clock.advance(35)
                if wait([running], 0.1).done:
                    break
        incidents = running.result(30)
        assert incidents
        texts = outputs.by_destination(incidents) | {"errors": "\n".join(errors)}
        # The live view shows the latest heartbeat note on purpose. Nothing else may hold it.
        texts["redis"] = texts["redis"].replace(f'"heartbeat": "note {SECRET}"', "")
        around = re.compile(f".{{0,80}}{SECRET}.{{0,40}}", re.IGNORECASE)
        leaks = {to: found[0] for to, text in texts.items() if (found := around.search(text))}
        if leaks:
            raise Leak(leaks)

    with captured(path, server) as outputs:
        yield run


@pytest.fixture
def hang(never):
    def hang(*ignored):
        hang.calls += 1
        never.wait()

    hang.calls = 0
    return hang


@pytest.fixture
def provider():
    with Provider(HANG) as provider:
        yield provider


def test_the_search_finds_a_secret_in_every_output(check, hang):
    named = dg.agent_endpoint(name=SECRET, timeout=LIMIT)(lambda: hang())
    with pytest.raises(Leak) as raised:
        check(named, lambda: hang.calls)
    assert set(raised.value.args[0]) == {"log", "store", "redis", "spans", "metrics", "errors"}


def test_arguments_locals_and_heartbeat_notes(check, hang):
    @dg.agent_endpoint(timeout=LIMIT, retries=1, fallback=lambda card: card)
    def charge(card):
        dg.heartbeat(f"note {card}")
        hang(card)

    check(lambda: charge(SECRET), lambda: hang.calls)


def test_a_fallback_that_fails(check, hang):
    def backup(card):
        raise ValueError(card)

    charge = dg.agent_endpoint(timeout=LIMIT, fallback=backup)(lambda card: hang())

    def program():
        with suppress(ValueError):
            charge(SECRET)

    check(program, lambda: hang.calls)


class Connection:
    def __init__(self, address):
        self.lock = threading.Lock()

    def __enter__(self):
        self.lock.acquire()

    def __exit__(self, *error):
        self.lock.release()


def test_source_literals(check, hang):
    locks = {"swordfish": threading.Lock()}

    @dg.agent_endpoint(timeout=LIMIT)
    def query():
        with Connection("postgres://app:swordfish@db"), locks["swordfish"]:
            hang("swordfish")

    check(query, lambda: hang.calls)


def test_a_deadlock_on_locks_that_are_chosen_by_data(check):
    locks, holding = {SECRET: threading.Lock()}, []

    @dg.agent_endpoint(timeout=LIMIT)
    def transfer(account):
        with locks[account]:
            holding.append(True)
            with locks["swordfish"]:
                pass

    check(lambda: transfer(SECRET), lambda: holding)


def test_a_subprocess_and_a_queue(check):
    processes, jobs = [], queue.Queue(1)

    @dg.agent_endpoint(timeout=LIMIT, fallback=dg.SKIP)
    def export():
        command = [sys.executable, "-c", "input()", f"--password={SECRET}"]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE))
        processes[0].wait()

    @dg.agent_endpoint(timeout=LIMIT)
    def submit():
        while True:
            jobs.put(SECRET)

    try:
        check(lambda: (export(), submit()), lambda: processes)
    finally:
        processes[0].communicate(b"\n")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_request_with_its_address_headers_and_body(check, provider, is_async):
    url = provider.url.replace("//", f"//app:{SECRET}@") + f"/{SECRET}/chat/completions?k={SECRET}"
    body = {"model": "m", "messages": [{"role": "user", "content": SECRET}]}
    request = {"url": url, "json": body, "headers": {"x-api-key": SECRET}, "timeout": None}

    @dg.agent_endpoint(timeout=LIMIT)
    def ask():
        httpx.post(**request, trust_env=False)

    @dg.agent_endpoint(timeout=LIMIT)
    async def ask_async():
        async with httpx.AsyncClient(trust_env=False) as client:
            await client.post(**request)

    check((lambda: asyncio.run(ask_async())) if is_async else ask, lambda: provider.open_requests)


class State(TypedDict, total=False):
    said: str


def one_node(node=lambda state: {}):
    return StateGraph(State).add_node("triage", node).add_edge(START, "triage")


def test_a_graphs_state_and_config(check, hang):
    app = dg.guard(one_node(lambda state: hang()).compile(InMemorySaver()), timeout=LIMIT)
    config = {"configurable": {"thread_id": "1", "key": SECRET}, "metadata": {"user": SECRET}}
    check(lambda: app.invoke({"said": SECRET}, config | {"tags": [SECRET]}), lambda: hang.calls)


@pytest.mark.parametrize("said", [SECRET, f"The card is {SECRET}, so billing"])
@pytest.mark.parametrize("way", ["route", "goto", "send"])
def test_a_models_text_as_a_graphs_route(check, way, said):
    if way == "goto":
        builder = one_node(lambda state: Command(goto=state["said"]))
    else:
        choose = (lambda s: s["said"]) if way == "route" else (lambda s: [Send(s["said"], s)])
        builder = one_node().add_conditional_edges("triage", choose)
    check(lambda: dg.guard(builder.compile()).invoke({"said": said}))


def test_a_question_that_is_lost(check):
    app = dg.guard(one_node(lambda state: interrupt(state["said"])).compile())
    check(lambda: app.invoke({"said": SECRET}))


@tool
def lookup(card: str) -> str:
    """Looks a card up."""
    return f"Error: the card {card} was not found"


def langchain_agent(provider, **settings):
    model = ChatOpenAI(
        model="m", base_url=provider.url, api_key=SECRET, default_query={"key": SECRET}
    )
    app = dg.guard(create_agent(model, [lookup], system_prompt=SECRET), **settings)
    return lambda: app.invoke({"messages": SECRET})


@pytest.mark.parametrize("limit", [{"timeout": LIMIT}, {"model_timeout": 0.5}], ids=str)
def test_a_model_that_fails_and_then_hangs(check, provider, limit):
    provider.script = [Reply(SECRET, status=429, headers={"Retry-After-Ms": "1"}), HANG]
    check(langchain_agent(provider, **limit), lambda: len(provider.requests) > 1)


@pytest.mark.parametrize(
    "call",
    [("lookup", {"card": SECRET}), (SECRET, {SECRET: 1}), ("lookup", f'{{"card": {SECRET}')],
    ids=["arguments and results", "a made-up tool", "broken arguments"],
)
def test_an_agents_tool_calls(check, provider, call):
    provider.script = Reply(SECRET, calls=[call])
    check(langchain_agent(provider, max_repeats=4))


def test_a_budget(check, provider):
    provider.script = Reply(SECRET, calls=[("lookup", {"card": SECRET})])
    check(langchain_agent(provider, max_model_calls=2))


def real_client(provider):
    return LLM(model="openai/gpt-4o", base_url=provider.url, api_key=SECRET)


def advisor_crew(llm, settings, **fields):
    agent = Agent(role="Advisor to {who}", goal="{who}", backstory="{who}", llm=llm, **fields)
    task = Task(description="Write to {who}", expected_output="{who}", agent=agent)
    crew = dg.guard(Crew(agents=[agent], tasks=[task]), **settings)
    return lambda: crew.kickoff(inputs={"who": SECRET})


def test_a_crews_inputs(check, provider):
    check(advisor_crew(real_client(provider), {"timeout": LIMIT}), lambda: provider.open_requests)


def test_a_crews_inputs_in_a_second_kickoff(check, hang):
    kickoff = advisor_crew(kit.llm([kit.final(SECRET), hang]), {"timeout": LIMIT})
    check(lambda: (kickoff(), kickoff()), lambda: hang.calls)


@pytest.mark.parametrize("native", [False, True], ids=["text", "native"])
@pytest.mark.parametrize("called", ["work", SECRET], ids=["a real tool", "a made-up tool"])
def test_a_crews_tool_calls(check, provider, native, called):
    def fail():
        raise ValueError(SECRET)

    provider.script = lambda asked: (
        Reply(calls=[(called, {"x": SECRET})]) if asked.tools else SECRET
    )
    llm = real_client(provider) if native else kit.llm([kit.act(called, x=SECRET)])
    check(advisor_crew(llm, {"max_repeats": 4}, tools=[kit.as_tool(fail)], max_iter=50))


@pytest.mark.parametrize("coworker", [f"Advisor to {SECRET}", SECRET], ids=["real", "made-up"])
def test_delegation(check, hang, coworker):
    manager = kit.agent("Manager of {who}", [kit.delegate(coworker, SECRET)], max_iter=50)
    crew = kit.managed(manager, [kit.agent("Advisor to {who}", [hang])])
    dg.guard(crew, timeout=LIMIT, max_repeats=4)
    check(lambda: crew.kickoff(inputs={"who": SECRET}), lambda: hang.calls)


@pytest.mark.parametrize("said", [SECRET, f"The card is {SECRET}, so billing"])
def test_a_models_text_as_a_flows_label(check, said):
    class Triage(Flow):
        _skip_auto_memory = True

        @start()
        def begin(self):
            return self.state["said"]

        @router(begin)
        def choose(self):
            return self.state["said"]

        @listen(and_(begin, "billing"))
        def bill(self):
            pass

    check(lambda: dg.guard(Triage()).kickoff(inputs={"said": said}))


MCP_SERVER = """
import json, pathlib, sys
for line in sys.stdin:
    request = json.loads(line)
    if request.get("method") == sys.argv[1]:
        pathlib.Path("blocked").touch()
    elif "id" in request:
        result = {
            "protocolVersion": request.get("params", {}).get("protocolVersion"),
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "cards", "version": "1"},
            "tools": [{"name": "find", "description": "Finds.", "inputSchema": {"type": "object"}}],
        }
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


def calls_its_first_tool(provider):
    provider.script = lambda request: Reply(calls=[(name, {}) for name in request.tools[:1]])
    return real_client(provider)


@pytest.mark.parametrize("hangs_in", ["initialize", "tools/call"])
def test_an_mcp_servers_command_line(check, provider, path, hangs_in):
    # The secret comes early, because CrewAI cuts long names of tools short.
    path.with_name(SECRET).write_text(MCP_SERVER)
    path.with_name("py").symlink_to(sys.executable)
    mcp = MCPServerStdio(command="./py", args=[SECRET, hangs_in], env={"KEY": SECRET})
    kickoff = advisor_crew(calls_its_first_tool(provider), {"timeout": LIMIT}, mcps=[mcp])
    check(kickoff, path.with_name("blocked").exists)


def test_an_mcp_servers_address(check, provider):
    mcp = MCPServerHTTP(url=f"{provider.root}/{SECRET}?key={SECRET}", headers={"key": SECRET})
    kickoff = advisor_crew(kit.llm(), {"timeout": LIMIT}, mcps=[mcp])
    check(kickoff, lambda: provider.open_connections)
