"""One HTTP/2 connection carries many requests, so a timeout or a stop must never harm it."""

import asyncio
import contextlib
import json
import socket
import threading

import pytest

import deadlockguard as dg
from deadlockguard._core import unwinding
from deadlockguard.demo.provider import HANG
from tests.providers.clients import ASK, guarded, sync_and_async
from tests.support import spawn, until

pytest.importorskip("h2")
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import StreamEnded

BODY = {"model": "m", "messages": ASK, "stream": True}


class Server:
    """Accepts one connection, and sends only what the test tells it to."""

    def __init__(self, listener):
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        self.streams, self._lock = [], threading.Lock()
        self._protocol = H2Connection(H2Configuration(client_side=False))
        spawn(self._serve, listener)

    def _serve(self, listener):
        self.connection, _ = listener.accept()
        with self.connection:
            with self._sending():
                self._protocol.initiate_connection()
            while data := self.connection.recv(65536):
                with self._sending():
                    events = self._protocol.receive_data(data)
                self.streams += [e.stream_id for e in events if isinstance(e, StreamEnded)]

    @contextlib.contextmanager
    def _sending(self):
        with self._lock:
            yield
            self.connection.sendall(self._protocol.data_to_send())

    def say(self, number, text, ends=True):
        """Answer the request with this number, which counts from 1."""
        until(lambda: len(self.streams) >= number)
        choice = {"index": 0, "delta": {"content": text}, "finish_reason": "stop" if ends else None}
        headers = [(":status", "200"), ("content-type", "text/event-stream")]
        event, stream = json.dumps({"choices": [choice]}), self.streams[number - 1]
        with self._sending():
            self._protocol.send_headers(stream, headers)
            self._protocol.send_data(stream, f"data: {event}\n\n".encode(), end_stream=ends)

    def ping(self):
        with self._sending():
            self._protocol.ping(b"12345678")


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(listener)
        yield server
        with contextlib.suppress(OSError):
            server.connection.shutdown(socket.SHUT_RDWR)


@pytest.fixture(params=["httpx", "httpx2"])
def start(request, server, is_async):
    """Starts a guarded call on a shared client, and gives its future."""
    library = pytest.importorskip(request.param)
    client = (library.AsyncClient if is_async else library.Client)(http1=False, http2=True)
    options = {"url": f"{server.url}/chat/completions", "json": BODY, "timeout": None}

    def ask():
        with client.stream("POST", **options) as response:
            return text_in(response.read())

    async def aask():
        async with client.stream("POST", **options) as response:
            return text_in(await response.aread())

    def start(**settings):
        call = dg.agent_endpoint(name="agent", **settings)(aask if is_async else ask)
        return asyncio.run_coroutine_threadsafe(call(), loop) if is_async else spawn(call)

    loop = asyncio.new_event_loop()
    running = spawn(loop.run_forever)
    yield start
    loop.call_soon_threadsafe(loop.stop)
    running.result()
    loop.close()


def text_in(body):
    return json.loads(body.removeprefix(b"data: "))["choices"][0]["delta"]["content"]


@sync_and_async
@pytest.mark.parametrize("limit", ["model_timeout", "timeout"])
@pytest.mark.parametrize("is_in_mid_stream", [False, True])
@pytest.mark.parametrize("hung", [1, 2], ids=["hung first", "hung second"])
def test_the_other_requests_on_the_connection_go_on(server, start, hung, is_in_mid_stream, limit):
    # The clock is real, so that a socket's own timeout would have passed too.
    settings, calls = {limit: 0.3}, {}
    first = start()  # This makes the connection.
    server.say(1, "Ready.")
    assert first.result() == "Ready."
    server.streams.clear()
    for number in (1, 2):
        calls[number] = start(**settings if number == hung else {})
        until(lambda number=number: len(server.streams) == number)
        if number == hung and is_in_mid_stream:
            server.say(hung, "It is", ends=False)
    with pytest.raises(dg.StallError, match=limit):
        calls[hung].result(10)
    server.say(3 - hung, "Four.")
    assert calls[3 - hung].result(10) == "Four."
    later = start(model_timeout=60)
    server.say(3, "Five.")
    assert later.result(10) == "Five."


@pytest.mark.parametrize("library", ["httpx", "httpx2"])
@pytest.mark.parametrize("model_timeout", [None, 600])
def test_a_stopped_request_reads_no_more_before_the_watchdog_has_closed_it(
    server, clock, monkeypatch, library, model_timeout
):
    # If it read on, it would keep the connection's other requests from what it had read for them.
    monkeypatch.setattr(unwinding, "_close_requests", lambda stopped: None)
    client, events = pytest.importorskip(library).Client(http1=False, http2=True), []
    extensions = {"trace": lambda event, info: events.append(event)}

    @dg.agent_endpoint(timeout=60, model_timeout=model_timeout)
    def ask():
        url = f"{server.url}/chat/completions"
        client.post(url, json=BODY, timeout=None, extensions=extensions)

    call = spawn(ask)
    until(lambda: server.streams and "http2.receive_response_headers.started" in events)
    clock.advance(61)
    with pytest.raises(dg.StallError):
        call.result(10)
    server.ping()
    until(lambda: "http2.response_closed.complete" in events)


def test_a_server_that_chooses_http_1_has_its_connection_closed(provider):
    provider.script, client = HANG, pytest.importorskip("httpx").Client(http2=True, timeout=None)
    url = f"{provider.url}/chat/completions"
    with pytest.raises(dg.StallError, match="model_timeout"):
        guarded(lambda: client.post(url, json=BODY), model_timeout=0.1)()
    until(lambda: provider.open_connections == 0)
