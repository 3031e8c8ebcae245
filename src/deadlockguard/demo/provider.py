"""A model provider on the loopback interface, for real clients and scripted answers.

    with Provider([HANG, "Four."]) as provider:
        ChatOpenAI(model="m", base_url=provider.url, api_key="x")
        ChatAnthropic(model="m", base_url=provider.root, api_key="x")

It speaks OpenAI's chat completions and Responses, Anthropic's messages, Bedrock's Converse and
Gemini's generateContent, whole or streamed.
It uses only the standard library, so that it runs wherever the package does.
"""

import contextlib
import itertools
import json
import re
import socket
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal

from typing_extensions import Self

from deadlockguard.demo._formats import Answer, Format, asks_for_stream, format_for

__all__ = ["HANG", "RATE_LIMITED", "Provider", "Reply", "Request"]


@dataclass(frozen=True)
class Request:
    """A request that the provider got. `number` counts from 1."""

    number: int
    path: str
    headers: Mapping[str, str]
    content: bytes
    body: Mapping[str, Any]

    @property
    def messages(self) -> list[Any]:
        messages: Any = next(
            (self.body[k] for k in ("messages", "input", "contents") if k in self.body), []
        )
        return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages

    @property
    def tools(self) -> list[str]:
        """The names of the tools that the model may call. `tool_choice` can forbid them all."""
        if self.body.get("tool_choice") in ("none", {"type": "none"}):
            return []
        offered = self.body.get("tools") or self.body.get("toolConfig", {}).get("tools") or []
        each = [one for tool in offered for one in tool.get("functionDeclarations", [tool])]
        return [(tool.get("function") or tool.get("toolSpec") or tool).get("name") for tool in each]

    @property
    def text(self) -> str:
        """The whole body, for a script that looks for a phrase."""
        return json.dumps(self.body, ensure_ascii=False)


@dataclass(frozen=True)
class Reply:
    """What the model answers, and how the answer arrives."""

    text: str = ""
    calls: Sequence[tuple[str, Mapping[str, Any] | str]] = ()
    """Tool calls, as names and arguments. Arguments in a string are sent as they are."""
    finish: str | None = None
    """The finish reason, as OpenAI names it: "length" or "content_filter", for example."""
    usage: tuple[int, int] | Literal["counted"] | None = "counted"
    """Input and output tokens. With None, the reply reports no usage."""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    gzip: bool = False
    delay: float = 0
    """Seconds before the first byte."""
    pace: float | Callable[[], object] = 0
    """Seconds between the words of a stream, or a function that waits there."""
    hang: bool = False
    """Whether nothing at all is sent, until the client closes the connection."""
    stall_after: int | None = None
    """The number of words after which the answer never goes on."""
    filler: Literal["keepalive", "empty", "repeat"] | None = None
    """What a stalled answer sends for ever, at `pace`. "repeat" sends the text again and again."""
    chunks: Iterable[bytes] | None = None
    """A body to send in place of a model's answer, for any other protocol."""


HANG = Reply(hang=True)
RATE_LIMITED = Reply(status=429, headers={"Retry-After-Ms": "10", "Retry-After": "1"})

Script = Callable[[Request], Reply | str] | Sequence[Reply | str] | Reply | str


class Provider:
    """Serves on a free port until it is closed.

    The script is a function of the request, or one reply, or a list of replies of which the last
    is repeated. A function runs on the connection's thread, so it may wait.
    """

    def __init__(self, script: Script = "The answer is four.", port: int = 0) -> None:
        self.script = script
        self.requests: list[Request] = []
        self._answering: set[int] = set()
        self._connections: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._server = _Server(self, port)
        self.root = f"http://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.root}/v1"
        threading.Thread(
            target=self._server.serve_forever, args=(0.02,), name="provider", daemon=True
        ).start()

    @property
    def open_connections(self) -> int:
        """This includes idle connections that a client keeps for reuse."""
        return len(self._connections)

    @property
    def open_requests(self) -> int:
        """The requests that are neither answered in full nor dropped by their client."""
        return len(self._answering)

    def close(self) -> None:
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in self._connections.copy():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _record(self, path: str, headers: Mapping[str, str], content: bytes) -> Request:
        is_json = "json" in headers.get("content-type", "")
        body = json.loads(content) if content and is_json else {}
        with self._lock:
            request = Request(len(self.requests) + 1, path, headers, content, body)
            self._answering.add(request.number)
            self.requests.append(request)
        return request

    def _reply_to(self, request: Request) -> Reply:
        reply = self.script
        if callable(reply):
            reply = reply(request)
        elif not isinstance(reply, Reply | str):
            reply = reply[min(request.number, len(reply)) - 1]
        return Reply(reply) if isinstance(reply, str) else reply


class _Server(ThreadingHTTPServer):
    block_on_close = False
    request_queue_size = 1024

    def __init__(self, provider: Provider, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Connection)
        self.provider = provider

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A client that hangs up is an ordinary event here.
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(request, client_address)


class _Connection(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        """The provider keeps its requests in a list, and prints nothing."""

    def handle(self) -> None:
        self.provider = self.server.provider
        self.provider._connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.provider._connections.discard(self.connection)

    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        length = int(headers.get("content-length", 0))
        content = self.rfile.read(length)
        if len(content) < length:
            raise ConnectionAbortedError
        if "/count_tokens" in self.path:  # Some clients ask this before each call.
            self._send_json(Reply(), {"input_tokens": len(content) // 4})
            return
        request = self.provider._record(self.path, headers, content)
        try:
            self._answer(request, self.provider._reply_to(request))
        finally:
            self.provider._answering.discard(request.number)

    do_GET = do_DELETE = do_POST

    def _answer(self, request: Request, reply: Reply) -> None:
        if reply.delay:
            self._pause(reply.delay)
        if reply.hang:
            self._wait_for_hang_up()
        elif reply.chunks is not None:
            self._send_chunks(reply, "text/event-stream", reply.chunks)
        elif reply.status != 200:
            kind = "rate_limit_error" if reply.status == 429 else "api_error"
            error = {"type": kind, "message": f"The script answered {reply.status}."}
            self._send_json(reply, {"type": "error", "error": error})
        else:
            self._send_answer(request, reply, format_for(request.path, _answer(request, reply)))

    def _send_answer(self, request: Request, reply: Reply, api: Format) -> None:
        if request.body.get("stream") or asks_for_stream(request.path):
            self._send_chunks(reply, api.stream_type, self._events(reply, api))
        elif reply.stall_after is not None:
            # Some gateways keep an unstreamed request alive with white space.
            filler = [b"\n"] if reply.filler else []
            self._send_chunks(reply, "application/json", self._stall(reply, filler))
        else:
            self._send_json(reply, api.whole())

    def _events(self, reply: Reply, api: Format) -> Iterator[bytes]:
        words = re.findall(r"\S+\s*|\s+", reply.text)
        yield from api.opening()
        for word in words[: reply.stall_after]:
            yield api.word(word)
            self._pause(reply.pace)
        if reply.stall_after is not None:
            fillers = {
                None: [],
                "keepalive": [api.keepalive()],
                "empty": [api.word("")],
                "repeat": [api.word(word) for word in words],
            }
            yield from self._stall(reply, fillers[reply.filler])
        yield from api.closing()

    def _stall(self, reply: Reply, filler: Sequence[bytes]) -> Iterator[bytes]:
        for chunk in itertools.cycle(filler):
            yield chunk
            self._pause(reply.pace or 0.01)
        self._wait_for_hang_up()

    def _pause(self, pace: float | Callable[[], object]) -> None:
        if callable(pace):
            pace()
        elif self.provider._closed.wait(pace):
            raise ConnectionAbortedError

    def _wait_for_hang_up(self) -> None:
        while self.connection.recv(1024):
            pass
        raise ConnectionAbortedError

    def _send_head(self, reply: Reply, headers: Mapping[str, str]) -> None:
        self.send_response(reply.status)
        if reply.gzip:
            self.send_header("Content-Encoding", "gzip")
        for name, value in {**headers, **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_json(self, reply: Reply, payload: Mapping[str, Any]) -> None:
        data = json.dumps(payload).encode()
        if reply.gzip:
            data = b"".join(_compressed([data]))
        self._send_head(
            reply, {"Content-Type": "application/json", "Content-Length": str(len(data))}
        )
        self.wfile.write(data)

    def _send_chunks(self, reply: Reply, kind: str, chunks: Iterable[bytes]) -> None:
        self._send_head(reply, {"Content-Type": kind, "Transfer-Encoding": "chunked"})
        for chunk in filter(None, _compressed(chunks) if reply.gzip else chunks):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")


def _compressed(chunks: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(wbits=zlib.MAX_WBITS | 16)
    for chunk in chunks:
        yield compressor.compress(chunk) + compressor.flush(zlib.Z_SYNC_FLUSH)
    yield compressor.flush()


def _answer(request: Request, reply: Reply) -> Answer:
    calls = [
        (f"call_{request.number}_{n}", name, args if isinstance(args, str) else json.dumps(args))
        for n, (name, args) in enumerate(reply.calls)
    ]
    output = len(reply.text) + sum(len(name) + len(args) for _, name, args in calls)
    counted = (len(request.content) // 4, output // 4 + 1)
    return Answer(
        id=f"reply_{request.number}",
        model=request.body.get("model", ""),
        text=reply.text,
        calls=calls,
        finish=reply.finish or ("tool_calls" if calls else "stop"),
        usage=counted if reply.usage == "counted" else reply.usage,
    )
