"""Sends a request inside an activity, and shows its response to an `Exchange` on the way.

This is the part that all HTTP libraries share. Each has a subclass of a `Transfer` that does its
I/O, in `via_httpx.py`, `via_urllib3.py` or `via_aiohttp.py`.

A model's response is always opened as a stream and read here, because only then can keep-alives be
told from content. Under `model_timeout`, a stream is read as far as its first content before its
caller gets it, since the SDKs retry only what the sending raises.
"""

from __future__ import annotations

import asyncio
import functools
import socket
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import Context, ContextVar
from typing import Any, NamedTuple

from deadlockguard._core.activity import Activity
from deadlockguard._core.runtime import runtime
from deadlockguard._cpython.thread_or_task import current_thread_or_task, running_loop
from deadlockguard._providers.calls import Lookup, ModelCall
from deadlockguard._providers.exchanges import Exchange, earlier_attempt
from deadlockguard._providers.model_exchanges import LeftOpen, ModelExchange, Overdue
from deadlockguard._providers.pool_blocks import requester
from deadlockguard._providers.prompts import Prompt, amended, api_of, is_lookup, read_prompt
from deadlockguard.errors import Abandoned

#: A transport may pass a model's request on through a client of its own. That is the same call.
sending_for: ContextVar[Activity | None] = ContextVar("deadlockguard_sending", default=None)


class Request(NamedTuple):
    """What we read of httpx's request, for a library that has no such object."""

    method: str
    #: This has `scheme`, `host`, `port` and `path`.
    url: Any
    #: The names are in lower case.
    headers: Mapping[str, str]
    content: bytes

    @classmethod
    def of(cls, url: Any, headers: Any, body: bytes | str) -> Request:
        pairs = dict(headers or ()).items()
        named = {_text(name).lower(): _text(value) for name, value in pairs}
        return cls("POST", url, named, body.encode() if isinstance(body, str) else body)


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def without_length(headers: Any) -> dict[Any, Any]:
    """Return the headers for a body that has been amended."""
    return {k: v for k, v in dict(headers or ()).items() if _text(k).lower() != "content-length"}


def prompt_of(request: Any) -> Prompt | None:
    """Return None unless the request is for a model."""
    if request.method != "POST":
        return None
    path = request.url.path
    api = api_of(path)
    if api is None and not is_lookup(path):
        return None
    try:
        return read_prompt(api, path, request.content)
    except RuntimeError:  # The body is a stream, which only the transport may read.
        return None


def send(
    activity: Activity, request: Any, prompt: Prompt | None, make: Callable[..., SyncTransfer]
) -> Any:
    """`make` returns the transfer for an exchange and its request."""
    exchange: Exchange | None = _begin(activity, request, prompt)
    while exchange is not None:
        transfer = make(exchange, request)
        response = transfer.run()
        exchange = transfer.next_exchange(response)
    return response


async def asend(
    activity: Activity, request: Any, prompt: Prompt | None, make: Callable[..., AsyncTransfer]
) -> Any:
    exchange: Exchange | None = _begin(activity, request, prompt)
    while exchange is not None:
        transfer = make(exchange, request)
        response = await transfer.run()
        exchange = transfer.next_exchange(response)
    return response


def _begin(activity: Activity, request: Any, prompt: Prompt | None) -> Exchange:
    if activity.fenced and requester() is activity:
        raise Abandoned
    earlier = earlier_attempt(activity, request)
    if prompt is None:
        return Exchange(activity, request, earlier)
    url = request.url
    address = f"{url.scheme}://{url.host}{url.path}"
    if prompt.api is None:
        call: ModelCall | None = Lookup(activity, prompt, url=address)
    else:
        call = ModelCall.claim(activity, prompt, address)
    if call is None and isinstance(earlier, ModelExchange) and not earlier.call.is_announced:
        call = None if _is_first_attempt(request) else earlier.call
    if call is None:
        call = ModelCall(activity, prompt, url=address)
        call.begin(can_advise=not _is_signed(request))
    elif earlier is not None:
        call.admit(0)
    return ModelExchange(call, activity, request, earlier)


def _is_first_attempt(request: Any) -> bool:
    """The SDKs of OpenAI, Anthropic and Amazon say when it is their caller that tries again."""
    is_amazons = "attempt=1" in request.headers.get("amz-sdk-request", "").split("; ")
    return is_amazons or request.headers.get("x-stainless-retry-count") == "0"


def _is_signed(request: Any) -> bool:
    """Amazon's signature covers the body, which can therefore not be changed."""
    return bool(request.headers.get("authorization", "").startswith("AWS4"))


class Transfer(ABC):
    """One attempt at a request, from its sending until its response is closed."""

    #: This is false where the request could not be sent once more.
    _can_repeat = True

    def __init__(self, exchange: Exchange, request: Any) -> None:
        self._exchange, self._request = exchange, request
        self._model = exchange if isinstance(exchange, ModelExchange) else None
        self._read_ahead: deque[bytes] = deque()

    @abstractmethod
    def _watch(self, response: Any) -> bool:
        """Open the exchange, and put this object before the response's body if that is unread."""

    def _discard(self, response: Any) -> None:  # noqa: B027
        """Let go of a response that has been read in full, and that its caller will not get."""

    def next_exchange(self, response: Any) -> Exchange | None:
        """A whole reply that is a silent end can be asked for again before the caller sees it."""
        model = self._model
        if model is None or not model.is_whole_answer:
            return None
        call = model.call
        if self._can_repeat and call.asks_again():
            self._discard(response)
            return ModelExchange(call, model.activity, self._request, None)
        if not call.is_announced:
            call.finish()
        return None

    def _is_stream(self, model: ModelExchange, headers: Mapping[str, str]) -> bool:
        """Tell this for a library whose caller does not say how it will read a response."""
        prompt, operation = model.call.prompt, self._request.url.path.rpartition("/")[2]
        is_asked = (prompt.body or {}).get("stream", prompt.api == "ollama")
        is_json = headers.get("content-type", "").partition(";")[0] == "application/json"
        return bool(is_asked or "stream" in operation or not is_json)

    def _advised_body(self, call: ModelCall) -> bytes | None:
        """Return the body with a correction or a wrap-up, or None if it is to stay as it is."""
        advice = call.advice
        text = None if advice is None or call.advice_is_taken else advice.text
        if advice is None or not (text or advice.last) or _is_signed(self._request):
            return None
        return amended(call.prompt, text, without_tools=advice.last)

    def _take(self, chunk: bytes | None) -> bytes | None:
        """None is the end of the body."""
        if chunk is None:
            self._exchange.check()
            self._exchange.completed()
        else:
            self._exchange.received(chunk)
        return chunk


class SyncTransfer(Transfer):
    #: This returns the next chunk of the body, or None at its end.
    _read: Callable[[], bytes | None]
    _wake: Callable[[], object] | None = None

    @abstractmethod
    def _open(self) -> Any:
        """Send the request. A wait that cannot be woken gets a shorter timeout."""

    @abstractmethod
    def _is_capped(self, error: BaseException) -> bool:
        """Tell whether an error is from one of those shorter timeouts."""

    @abstractmethod
    def _close_body(self) -> None: ...

    def run(self) -> Any:
        model, response = self._model, None
        try:
            response = self._open() if model is None else self._send(model)
            if self._watch(response) and model is not None:
                self._read_start(model, response)
        except BaseException as error:
            self._exchange.failed(error)
            if response is not None:
                response.close()
            raise
        return response

    def _send(self, model: ModelExchange) -> Any:
        token = sending_for.set(model.activity)
        try:
            return self._wait(self._open)
        finally:
            sending_for.reset(token)

    def _read_start(self, model: ModelExchange, response: Any) -> None:
        if model.is_passed_on:
            model.release = _releaser(response, lambda open: runtime.workers.start(open.close))
        while model.must_read_ahead and (chunk := self._next_chunk()) is not None:
            self._read_ahead.append(chunk)

    def _wait(self, step: Callable[[], Any]) -> Any:
        exchange = self._exchange
        exchange.begin_wait(self._wake)
        try:
            try:
                return step()
            finally:
                exchange.end_wait()
        except (Exception, Overdue) as error:
            if self._model and self._is_capped(error):
                self._model.time_out()
            exchange.check()
            raise

    def _next_chunk(self) -> bytes | None:
        try:
            return self._take(self._wait(self._read))
        except LeftOpen:
            return None

    def chunks(self) -> Iterator[bytes]:
        try:
            while self._read_ahead:
                yield self._read_ahead.popleft()
            while (chunk := self._next_chunk()) is not None:
                yield chunk
        except BaseException as error:
            self.close(error)
            raise

    def close(self, error: BaseException | None = None) -> None:
        try:
            self._exchange.failed(error)
        finally:
            self._close_body()


class AsyncTransfer(Transfer):
    _read: Callable[[], Awaitable[bytes | None]]

    @abstractmethod
    def _open(self) -> Awaitable[Any]:
        """Send the request."""

    @abstractmethod
    async def _close(self, response: Any, error: BaseException) -> None: ...

    @staticmethod
    @abstractmethod
    def _close_on(loop: asyncio.AbstractEventLoop, response: Any) -> None:
        """Close a response from any thread."""

    async def run(self) -> Any:
        model, response = self._model, None
        try:
            response = await (self._open() if model is None else self._send(model))
            if self._watch(response) and model is not None:
                await self._read_start(model, response)
        except BaseException as error:
            self._exchange.failed(error)
            if response is not None:
                await self._close(response, error)
            raise
        return response

    async def _send(self, model: ModelExchange) -> Any:
        token = sending_for.set(model.activity)
        try:
            return await self._wait(self._open)
        finally:
            sending_for.reset(token)

    async def _read_start(self, model: ModelExchange, response: Any) -> None:
        if model.is_passed_on and (loop := running_loop()) is not None:
            model.release = _releaser(response, functools.partial(self._close_on, loop))
        while model.must_read_ahead and (chunk := await self._next_chunk()) is not None:
            self._read_ahead.append(chunk)

    def _must_be_woken(self) -> bool:
        """A stop cancels the activity's task, but `asyncio.wait` passes that on to no other."""
        model = self._model
        if model is None or model.activity.observes:
            return False
        return model.limit is not None or current_thread_or_task() is not model.activity.runs_on

    async def _wait(self, step: Callable[[], Awaitable[Any]]) -> Any:
        exchange = self._exchange
        if not self._must_be_woken() or (loop := running_loop()) is None:
            exchange.begin_wait(None)
            try:
                return await step()
            finally:
                exchange.end_wait()
        import anyio  # It cancels one wait, and leaves any other cancellation of the task as it is.

        with anyio.CancelScope() as scope:
            exchange.begin_wait(lambda: loop.call_soon_threadsafe(scope.cancel, context=Context()))
            try:
                return await step()
            finally:
                exchange.end_wait()
        exchange.check()  # Only a timeout or a stop cancels the scope, so this raises.

    async def _next_chunk(self) -> bytes | None:
        try:
            return self._take(await self._wait(self._read))
        except LeftOpen:
            return None


def shut_down(connection: object) -> None:
    """Wake a socket's reader. A TLS socket's own `shutdown` would take its state away."""
    if isinstance(connection, socket.socket):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


def _releaser(response: Any, close: Callable[[Any], object]) -> Callable[[], object]:
    """The reference is weak, so that a stream that its caller drops is still collected."""
    reference = weakref.ref(response)
    return lambda: (open := reference()) is not None and close(open)
