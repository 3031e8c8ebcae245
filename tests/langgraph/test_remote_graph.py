"""A `RemoteGraph` node, against a loopback server that speaks LangGraph Server's stream."""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from langgraph.pregel.remote import RemoteGraph

import deadlockguard as dg
from tests.langgraph.kit import graph, says
from tests.support import spawn, until


@pytest.fixture
def server():
    """It streams the states that are put in `.events` until None, and lists `.paths` asked for."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *args):
            pass

        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.paths.append(self.path.partition("?")[0])
            is_stream = self.path.endswith("/stream")
            self.send_response(200 if is_stream else 204)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Content-Location", "/threads/t/runs/r")
            self.end_headers()
            for state in iter(server.events.get, None) if is_stream else ():
                self.wfile.write(f"event: values\ndata: {json.dumps(state)}\n\n".encode())

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.events, server.paths = queue.SimpleQueue(), []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    remote = RemoteGraph("agent", url=f"http://127.0.0.1:{server.server_port}", api_key="none")
    server.graph = graph("S>remote", {"remote": remote})
    yield server
    server.events.put(None)
    server.shutdown()
    server.server_close()


def send(server, state):
    """Send an event, and wait until the node has heard it."""
    idle = lambda: [a.silent_for for a in dg.snapshot() if a.name == "remote"]  # noqa: E731
    server.events.put(state)
    until(lambda: idle() == [0])


def test_its_events_are_progress(go, clock, server):
    outcome = spawn(go, dg.guard(server.graph, idle_timeout=10), {})
    until(lambda: server.paths)
    for number in range(4):
        clock.advance(6)
        send(server, {"n": number})
    server.events.put(None)
    assert (outcome.result()["n"], server.paths) == (3, ["/runs/stream"])


def test_a_stopped_node_cancels_the_remote_run(go, clock, server):
    outcome = spawn(go, dg.guard(server.graph, timeout=60, fallback=says("spare")), {})
    until(lambda: server.paths)
    clock.advance(1)
    send(server, {"n": 1})
    clock.advance(61)
    assert outcome.result()["log"] == ["spare"]
    assert until(lambda: server.paths[1:]) == ["/threads/t/runs/r/cancel"]
