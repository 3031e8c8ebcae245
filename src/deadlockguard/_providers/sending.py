"""Sends a request inside an activity, and shows its response to an `Exchange` on the way.

A model's response is always opened as a stream and read here, just as `send` itself would read it,
because only then can keep-alives be told from content. Under `model_timeout`, `send` also reads as
far as a stream's first content before it returns, since the SDKs retry only what `send` raises.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import socket
import ssl
import weakref
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextvars import Context, ContextVar
from typing import Any

from deadlockguard._core.activity import Activity
from deadlockguard._core.runtime import runtime
from deadlockguard._cpython.thread_or_task import running_loop
from deadlockguard._providers.calls import Lookup, ModelCall
from deadlockguard._providers.exchanges import Exchange, ModelExchange, earlier_attempt
from deadlockguard._providers.prompts import Prompt, amended, api_of, is_lookup, read_prompt
from deadlockguard.errors import Abandoned

_PHASES = ("connect", "read", "write", "pool")

#: A transport may pass a model's request on through a client of its own. That is the same call.
_sending_for: ContextVar[Activity | None] = ContextVar("deadlockguard_sending", default=None)


def send(library: Any, activity: Activity, client: Any, request: Any, real: Any) -> Any:
    """`real` is the library's own `send`, with the client and the caller's options bound."""
    if _sending_for.get() is activity:
        return real(request)
    exchange: Exchange | None = _begin(activity, request, real)
    while exchange is not None:
        response = _SyncTransfer(library, exchange, request).run(client, real)
        exchange = _next_exchange(exchange, request)
    return response


async def asend(library: Any, activity: Activity, request: Any, real: Any) -> Any:
    if _sending_for.get() is activity:
        return await real(request)
    exchange: Exchange | None = _begin(activity, request, real)
    while exchange is not None:
        response = await _AsyncTransfer(library, exchange, request).run(real)
        exchange = _next_exchange(exchange, request)
    return response


def _begin(activity: Activity, request: Any, real: Any) -> Exchange:
    earlier = earlier_attempt(activity, request)
    url = request.url
    path = url.path
    prompt = _prompt_of(request, path)
    if prompt is None:
        return Exchange(activity, request, earlier)
    address = f"{url.scheme}://{url.host}{path}"
    if prompt.api is None:
        call: ModelCall | None = Lookup(activity, prompt, url=address)
    else:
        call = ModelCall.claim(activity, prompt, address)
    if call is None and isinstance(earlier, ModelExchange) and not earlier.call.is_announced:
        # OpenAI's and Anthropic's SDKs say when it is their caller that tries again.
        call = None if request.headers.get("x-stainless-retry-count") == "0" else earlier.call
    if call is None:
        call = ModelCall(activity, prompt, url=address)
        call.begin(can_advise=not _is_signed(request))
    elif earlier is not None:
        call.admit(0)
    is_passed_on = bool(real.keywords.get("stream"))
    return ModelExchange(call, activity, request, earlier, is_passed_on=is_passed_on)


def _prompt_of(request: Any, path: str) -> Prompt | None:
    if request.method != "POST":
        return None
    api = api_of(path)
    if api is None and not is_lookup(path):
        return None
    try:
        return read_prompt(api, path, request.content)
    except RuntimeError:  # The body is a stream, which only the transport may read.
        return None


def _is_signed(request: Any) -> bool:
    """Amazon's signature covers the body, which can therefore not be changed."""
    return bool(request.headers.get("authorization", "").startswith("AWS4"))


def _next_exchange(exchange: Exchange, request: Any) -> Exchange | None:
    """A whole reply that is a silent end can be asked for again before the caller sees it."""
    if not isinstance(exchange, ModelExchange) or not exchange.is_whole_answer:
        return None
    call = exchange.call
    if call.asks_again():
        return ModelExchange(call, exchange.activity, request, None, is_passed_on=False)
    if not call.is_announced:
        call.finish()
    return None


class _Transfer:
    """What the sync and the async form share. It also stands in for the response's stream."""

    def __init__(self, library: Any, exchange: Exchange, request: Any) -> None:
        self._library, self._exchange, self._request = library, exchange, request
        self._model = exchange if isinstance(exchange, ModelExchange) else None
        self._stream: Any = None
        self._read_ahead: deque[bytes] = deque()
        if self._model is not None:
            self._model.timeout_error = functools.partial(library.ReadTimeout, request=request)

    def _advised(self, call: ModelCall) -> Any:
        request, advice = self._request, call.advice
        text = None if advice is None or call.advice_is_taken else advice.text
        if advice is None or not (text or advice.last) or _is_signed(request):
            return request
        headers = request.headers.copy()
        headers.pop("content-length", None)
        content = amended(call.prompt, text, without_tools=advice.last)
        return self._library.Request(
            request.method,
            request.url,
            headers=headers,
            content=content,
            extensions=request.extensions,
        )

    def _watch(self, response: Any, base: type) -> bool:
        """Put this object before the response's stream. Return False if that is not needed."""
        exchange = self._exchange
        if not response.is_closed:
            exchange.opened(response, self._decoder(response))
            self._stream, response.stream = response.stream, _stream_class(base)(self)
            return True
        exchange.opened(response, None)
        if self._model is not None:  # An event hook or a mock transport has read it already.
            self._model.received(response.content)
            self._model.completed()
        exchange.ended()
        return False

    def _decoder(self, response: Any) -> Callable[[bytes], bytes] | None:
        encoding = response.headers.get("content-encoding")
        if encoding is None:
            return None
        # Neither library has a public decoder, so one is taken from a response of our own.
        spare = self._library.Response(200, headers={"content-encoding": encoding}, stream=())

        def decode(chunk: bytes) -> bytes:
            data = spare._get_content_decoder().decode(chunk)
            return data if isinstance(data, bytes) else b"".join(data)

        return decode

    def _take(self, chunk: bytes | None) -> bytes | None:
        """None is the end of the body."""
        if chunk is None:
            self._exchange.check()
            self._exchange.completed()
        else:
            self._exchange.received(chunk)
        return chunk


class _SyncTransfer(_Transfer):
    _wake: Callable[[], object] | None = None
    #: These are the phases whose timeout is `model_timeout`, because the client's own is longer.
    _capped: tuple[str, ...] = ()

    def run(self, client: Any, real: Any) -> Any:
        model, response = self._model, None
        try:
            response = real(self._request) if model is None else self._send(model, client, real)
            if self._watch(response, self._library.SyncByteStream):
                self._read = functools.partial(next, iter(self._stream), None)
                if model is not None:
                    self._read_start(model, response)
        except BaseException as error:
            self._exchange.failed(error)
            if response is not None:
                response.close()
            raise
        return response

    def _send(self, model: ModelExchange, client: Any, real: Any) -> Any:
        """The socket is not known before the headers come, so the client's timeouts are capped."""
        request, limit = self._advised(model.call), model.limit
        extensions = request.extensions
        if limit is not None:
            own = extensions.get("timeout") or client.timeout.as_dict()
            self._capped = tuple(p for p in _PHASES if own.get(p) is None or own[p] >= limit)
            capped = {**own, **dict.fromkeys(self._capped, limit)}
            request.extensions = {**extensions, "timeout": capped}
        token = _sending_for.set(model.activity)
        try:
            return self._wait(functools.partial(real, request, stream=True))
        finally:
            _sending_for.reset(token)
            if limit is not None:
                request.extensions = extensions

    def _read_start(self, model: ModelExchange, response: Any) -> None:
        self._wake = functools.partial(_shut_down, response.extensions)
        if not model.is_passed_on:
            model.check()
            response.read()
            return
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
        except Exception as error:
            if self._model and type(error).__name__.removesuffix("Timeout").lower() in self._capped:
                self._model.time_out()
            exchange.check()
            raise

    def _next_chunk(self) -> bytes | None:
        return self._take(self._wait(self._read))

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
            self._stream.close()


class _AsyncTransfer(_Transfer):
    async def run(self, real: Any) -> Any:
        model, response = self._model, None
        try:
            response = await (real(self._request) if model is None else self._send(model, real))
            if self._watch(response, self._library.AsyncByteStream):
                self._chunks = aiter(self._stream)
                if model is not None:
                    await self._read_start(model, response)
        except BaseException as error:
            self._exchange.failed(error)
            if response is not None:
                await _closed(response.aclose(), error)
            raise
        return response

    async def _send(self, model: ModelExchange, real: Any) -> Any:
        request = self._advised(model.call)
        token = _sending_for.set(model.activity)
        try:
            return await self._wait(functools.partial(real, request, stream=True))
        finally:
            _sending_for.reset(token)

    async def _read_start(self, model: ModelExchange, response: Any) -> None:
        if not model.is_passed_on:
            model.check()
            await response.aread()
            return
        if (loop := running_loop()) is not None:
            model.release = _releaser(response, functools.partial(_close_on, loop))
        while model.must_read_ahead and (chunk := await self._next_chunk()) is not None:
            self._read_ahead.append(chunk)

    async def _wait(self, step: Callable[[], Awaitable[Any]]) -> Any:
        exchange = self._exchange
        if exchange.limit is None or (loop := running_loop()) is None:
            exchange.begin_wait(None)
            try:
                return await step()
            finally:
                exchange.end_wait()
        import anyio  # Both libraries need it, and clean up after a scope's cancellation.

        with anyio.CancelScope() as scope:
            exchange.begin_wait(lambda: loop.call_soon_threadsafe(scope.cancel, context=Context()))
            try:
                return await step()
            finally:
                exchange.end_wait()
        exchange.check()  # Only a timeout or a stop cancels the scope, so this raises.

    async def _next_chunk(self) -> bytes | None:
        return self._take(await self._wait(functools.partial(anext, self._chunks, None)))

    async def chunks(self) -> AsyncIterator[bytes]:
        try:
            while self._read_ahead:
                yield self._read_ahead.popleft()
            while (chunk := await self._next_chunk()) is not None:
                yield chunk
        except BaseException as error:
            await self.aclose(error)
            raise

    async def aclose(self, error: BaseException | None = None) -> None:
        try:
            self._exchange.failed(error)
        finally:
            await _closed(self._close_stream(), error)

    async def _close_stream(self) -> None:
        await self._stream.aclose()
        if inspect.isasyncgen(self._chunks) and not self._chunks.ag_running:
            await self._chunks.aclose()


async def _closed(closing: Coroutine[Any, Any, None], error: BaseException | None) -> None:
    """A stop also cancels this task. If that cut the closing short, the connection would leak."""
    if not isinstance(error, Abandoned) or running_loop() is None:
        return await closing
    task = asyncio.ensure_future(closing)
    try:
        await asyncio.shield(task)
    finally:
        await task


@functools.cache
def _stream_class(base: type) -> type:
    """Each library insists on its own base classes."""

    class WatchedStream(base):  # type: ignore[misc]
        def __init__(self, transfer: Any) -> None:
            self._transfer = transfer

        def __getattr__(self, name: str) -> Any:
            return getattr(self._transfer._stream, name)  # httpx2 keeps `elapsed` there.

        def __iter__(self) -> Any:
            return self._transfer.chunks()

        __aiter__ = __iter__

        def close(self) -> None:
            self._transfer.close()

        async def aclose(self) -> None:
            await self._transfer.aclose()

    return WatchedStream


def _shut_down(extensions: dict[str, Any]) -> None:
    """End the connection of an open response. An HTTP/2 connection is shared, so it is left be."""
    stream = extensions.get("network_stream")
    if stream is None or not extensions.get("http_version", b"").startswith(b"HTTP/1"):
        return
    connection = stream.get_extra_info("socket")
    if isinstance(connection, ssl.SSLSocket):
        # Its own `shutdown` would take the TLS state away from under the reader.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
    elif connection is not None:
        connection.shutdown(socket.SHUT_RDWR)


def _releaser(response: Any, close: Callable[[Any], object]) -> Callable[[], object]:
    """The reference is weak, so that a stream that its caller drops is still collected."""
    reference = weakref.ref(response)
    return lambda: (open := reference()) is not None and close(open)


def _close_on(loop: asyncio.AbstractEventLoop, response: Any) -> None:
    if not loop.is_closed():
        Context().run(asyncio.run_coroutine_threadsafe, response.aclose(), loop)
