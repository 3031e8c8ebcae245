"""Three applications that never mention deadlockguard, taken through the steps of deployment.md.

Each is observed while its provider answers and then hangs, is found in `top`, is given the limits
that `report --suggest` prints, and then recovers under them.
"""

import json
import os
import shutil
import signal
import site
import socket
import subprocess
import sys
import time
import urllib.request
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from deadlockguard.demo.provider import HANG, Provider, Reply
from tests.support import spawn

pytestmark = pytest.mark.timeout(400)

ANSWER = "Demand is up by four percent."

GRAPH = """
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph

    model = ChatOpenAI(model="gpt-4.1-mini")

    async def research(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node(research).add_edge(START, "research")
    graph = builder.compile(name="analyst")
"""
AGENT = """
    from langchain.agents import create_agent

    def search(topic: str) -> str:
        "Search the web."
        return "Sales rose."

    agent = create_agent("openai:gpt-4.1-mini", [search])
"""
SERVICE = """
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    from analyst import graph

    async def ask(request):
        state = await graph.ainvoke(await request.json(), {"configurable": {"thread_id": "t-17"}})
        return JSONResponse(state["messages"][-1].text)

    app = Starlette(routes=[Route("/ask", ask, methods=["POST"])])
"""
QUESTION = {"messages": [{"role": "user", "content": "How is demand?"}]}


def needs(*programs):
    paths = [Path(sys.executable).with_name(program) for program in programs]
    if missing := [path.name for path in paths if not path.exists()]:
        pytest.skip(f"{missing[0]} is not installed")
    return paths[0]


def eventually(condition):
    """Like `until`, with the patience that a server needs to start on a busy machine."""
    end = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.1)
    return value


@pytest.fixture
def provider(monkeypatch):
    with Provider(ANSWER) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        yield provider


@pytest.fixture
def launch(project):
    """Keeps a command running under `deadlockguard run`, with its output in a file."""

    @contextmanager
    def launch(*words):
        with open(project.path / "output.log", "a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = project.start_guarded("--store", "runs.db", *words, **streams)
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print((project.path / "output.log").read_text()[-5000:])  # A failed test shows this.

    return launch


@pytest.fixture
def serve(launch):
    """Keeps a server running on a free port. Yields a function that posts JSON to it."""

    @contextmanager
    def serve(*words):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]

        def listens():
            assert server.poll() is None, "the server has ended"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        def post(path, body):
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}{path}",
                json.dumps(body).encode(),
                {"Content-Type": "application/json"},
            )
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request
            ) as reply:
                return json.load(reply)

        with launch(*words, "--port", str(port)) as server:
            eventually(listens)
            yield post

    return serve


@pytest.fixture
def hung(top):
    """Waits until `top` shows an activity that waits for the model, and returns it."""

    def hung(model):
        return eventually(lambda: [a for a in top() if model in (a["waiting_for"] or "")])[0]

    return hung


@pytest.fixture
def adopt_suggestions(command):
    def adopt():
        def suggested():
            status, table, _ = command("report", "runs.db", "--suggest")
            return status == 0 and "model_timeout" in table and table

        with open("pyproject.toml", "a") as file:
            file.write("\n" + eventually(suggested))

    return adopt


@pytest.fixture
def timeouts(command):
    """Waits for the store to have a timeout, and returns the report."""

    def report():
        text = command("report", "runs.db")[1]
        return "timeout" in text.lower() and text

    return lambda: eventually(report)


def test_a_uvicorn_service_with_two_workers(
    project, provider, serve, hung, adopt_suggestions, timeouts
):
    pytest.importorskip("langchain_openai")
    pytest.importorskip("starlette")
    uvicorn = [
        needs("uvicorn"),
        "service:app",
        "--workers",
        "2",
        "--timeout-worker-healthcheck=300",
    ]
    project.write("analyst.py", GRAPH)
    project.write("service.py", SERVICE)

    with serve("--mode", "observe", "--", *uvicorn) as post:
        assert post("/ask", QUESTION) == ANSWER
        provider.script = HANG
        spawn(post, "/ask", QUESTION)
        activity = hung("gpt-4.1-mini")
        assert activity["labels"]["thread_id"] == "t-17" and "analyst.py:8" in activity["site"]
        assert activity["pid"] != project.started[-1].pid
        adopt_suggestions()

    provider.requests.clear()
    provider.script = [HANG, ANSWER]
    with serve("--", *uvicorn) as post:
        assert post("/ask", QUESTION) == ANSWER
        assert len(provider.requests) == 2 and "research" in timeouts()


def test_a_langgraph_dev_project(
    project, provider, serve, hung, adopt_suggestions, timeouts, command, monkeypatch
):
    pytest.importorskip("langchain_openai")
    pytest.importorskip("langchain")
    dev = [needs("langgraph"), "dev", "--no-browser"]
    monkeypatch.setenv("LANGGRAPH_CLI_NO_ANALYTICS", "1")
    monkeypatch.setenv("LANGGRAPH_NO_VERSION_CHECK", "1")
    project.write("analyst.py", GRAPH)
    project.write("clerk.py", AGENT)
    graphs = {"analyst": "./analyst.py:graph", "clerk": "./clerk.py:agent"}
    project.write("langgraph.json", json.dumps({"dependencies": ["."], "graphs": graphs}))
    run = {"assistant_id": "analyst", "input": QUESTION}

    with serve("--mode", "observe", "--", *dev) as post:
        assert post("/runs/wait", run)["messages"][-1]["content"] == ANSWER
        provider.script = HANG
        thread = post("/threads", {})["thread_id"]
        spawn(post, f"/threads/{thread}/runs/wait", run)
        activity = hung("gpt-4.1-mini")
        assert activity["labels"]["thread_id"] == thread and "analyst.py:8" in activity["site"]
        adopt_suggestions()

    shutil.rmtree(".langgraph_api", ignore_errors=True)  # The server would resume the hung run.
    provider.requests.clear()
    provider.script = [HANG, ANSWER, HANG]
    with serve("--", *dev) as post:
        assert post("/runs/wait", run)["messages"][-1]["content"] == ANSWER
        assert len(provider.requests) == 2 and "research" in timeouts()

        reply = spawn(post, "/runs/wait", run)
        assert command("stop", hung("gpt-4.1-mini")["parent_id"])[0] == 0
        headline = "Timeout: analyst → research → model, stopped by `deadlockguard stop`"
        assert reply.result()["__error__"] == {"error": "StallError", "message": headline}

        provider.requests.clear()
        provider.script = [Reply(calls=[("search", {"topic": "sales"})]), ANSWER]
        messages = post("/runs/wait", run | {"assistant_id": "clerk"})["messages"]
        assert [message["content"] for message in messages[-2:]] == ["Sales rose.", ANSWER]


def test_a_fresh_crewai_project(
    project, provider, launch, hung, adopt_suggestions, timeouts, monkeypatch
):
    crewai = needs("crewai")
    if not shutil.which("uv"):
        pytest.skip("`crewai run` needs uv")
    monkeypatch.setenv("CREWAI_DMN", "1")  # With this, `crewai create` asks no questions.
    monkeypatch.setenv("UV_OFFLINE", "1")
    subprocess.run([crewai, "create", "crew", "shop"], stdin=subprocess.DEVNULL, check=False)
    if not Path("shop/crew.jsonc").exists():
        pytest.skip("this CrewAI makes its projects only by asking questions")
    monkeypatch.chdir("shop")
    # This stands for `uv add deadlockguard`: the project's environment sees the packages of ours.
    venv.create(".venv", symlinks=True)
    links = "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    next(Path().glob(".venv/lib/*/site-packages")).joinpath("ours.pth").write_text(links)
    Path("uv.lock").touch()

    def hang_once():
        replies = iter([HANG])
        return lambda request: next(replies, ANSWER) if "Researcher" in request.text else ANSWER

    with launch("--mode", "observe", "--", crewai, "run") as process:
        assert process.wait() == 0
    provider.script = hang_once()
    with launch("--mode", "observe", "--", crewai, "run") as process:
        assert hung("gpt")["pid"] != process.pid
        adopt_suggestions()

    provider.script = hang_once()
    project.write("output.log", "")
    with launch("--", crewai, "run") as process:
        assert process.wait() == 0
    assert ANSWER in (project.path / "output.log").read_text() and "research_task" in timeouts()
