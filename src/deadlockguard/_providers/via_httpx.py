"""Sends any request of httpx or httpx2. `real` is the library's own `send`, with its options."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any

from deadlockguard._core.activity import Activity
from deadlockguard._cpython.thread_or_task import running_loop
from deadlockguard._providers import http2, httpx_pools, sending
from deadlockguard._providers.exchanges import Exchange
from deadlockguard._providers.model_exchanges import ModelExchange
from deadlockguard._providers.sending import AsyncTransfer, SyncTransfer, Transfer
from deadlockguard.errors import Abandoned

_PHASES = ("connect", "read", "write", "pool")


def send(library: Any, activity: Activity, request: Any, real: Any) -> Any:
    if sending.sending_for.get() is activity:
        return real(request)
    make = functools.partial(_Sync, library, real)
    return sending.send(activity, request, sending.prompt_of(request), make)


def asend(library: Any, activity: Activity, request: Any, real: Any) -> Any:
    if sending.sending_for.get() is activity:
        return real(request)
    make = functools.partial(_Async, library, real)
    return sending.asend(activity, request, sending.prompt_of(request), make)


class _Httpx(Transfer):
    """What the sync and the async form share. It also stands in for the response's stream."""

    def __init__(self, library: Any, real: Any, exchange: Exchange, request: Any) -> None:
        super().__init__(exchange, request)
        self._library, self._real = library, real
        self.stream: Any = None
        if self._model is not None:
            self._model.is_passed_on = bool(real.keywords.get("stream"))
            self._model.timeout_error = functools.partial(library.ReadTimeout, request=request)

    def _advised(self, model: ModelExchange) -> Any:
        request = self._request
        if (content := self._advised_body(model.call)) is None:
            return request
        headers = request.headers.copy()
        headers.pop("content-length", None)
        return self._library.Request(
            request.method,
            request.url,
            headers=headers,
            content=content,
            extensions=request.extensions,
        )

    def _stand_in(self, response: Any, base: type) -> bool:
        exchange, status, headers = self._exchange, response.status_code, response.headers
        if not response.is_closed:
            exchange.opened(status, headers, self._decoder(headers.get("content-encoding")))
            self.stream, response.stream = response.stream, _stream_class(base)(self)
            return True
        exchange.opened(status, headers, None)
        if self._model is not None:  # An event hook or a mock transport has read it already.
            self._model.received(response.content)
            self._model.completed()
        exchange.ended()
        return False

    def _decoder(self, encoding: str | None) -> Callable[[bytes], bytes] | None:
        if encoding is None:
            return None
        # Neither library has a public decoder, so one is taken from a response of our own.
        spare = self._library.Response(200, headers={"content-encoding": encoding}, stream=())

        def decode(chunk: bytes) -> bytes:
            data = spare._get_content_decoder().decode(chunk)
            return data if isinstance(data, bytes) else b"".join(data)

        return decode


class _Sync(_Httpx, SyncTransfer):
    #: These are the phases whose timeout is `model_timeout`, because the client's own is longer.
    _capped: tuple[str, ...] = ()
    #: The request is sent with these in place of its own.
    _extensions: dict[str, Any] | None = None
    _shared: http2.SharedRequest | None = None

    def _open(self) -> Any:
        if self._model is None:
            return self._call(self._request)
        request = self._advised(self._model)
        if self._extensions is None:
            return self._call(request, stream=True)
        theirs, request.extensions = request.extensions, self._extensions
        try:
            send = functools.partial(self._call, request, stream=True)
            return send() if self._shared is None else self._shared.wait(send)
        finally:
            request.extensions = theirs

    def _call(self, request: Any, **options: Any) -> Any:
        try:
            return self._real(request, **options)
        except BaseException as error:
            httpx_pools.reclaim(error)
            raise

    def _send(self, model: ModelExchange) -> Any:
        """The socket is not known before the headers come, so the client's timeouts are capped."""
        (client,), request, limit = self._real.args, self._request, model.limit
        may_be_shared = http2.is_enabled(client, request.url)
        if limit is not None or may_be_shared:
            own = request.extensions.get("timeout") or client.timeout.as_dict()
            if limit is not None:
                self._capped = tuple(p for p in _PHASES if own.get(p) is None or own[p] >= limit)
            capped = own | dict.fromkeys(self._capped, limit)
            self._extensions = {**request.extensions, "timeout": capped}
            if may_be_shared:
                self._shared = http2.SharedRequest(model, own, capped)
                self._extensions, self._wake = (
                    self._shared.among(request.extensions),
                    self._shared.wake,
                )
        return super()._send(model)

    def _is_capped(self, error: BaseException) -> bool:
        return type(error).__name__.removesuffix("Timeout").lower() in self._capped

    def _watch(self, response: Any) -> bool:
        if not self._stand_in(response, self._library.SyncByteStream):
            return False
        self._read = functools.partial(next, iter(self.stream), None)
        if response.extensions.get("http_version", b"").startswith(b"HTTP/1"):
            self._wake = functools.partial(_shut_down, response.extensions)
        elif self._shared is not None:
            self._read = functools.partial(self._shared.wait, self._read)
        return True

    def _read_start(self, model: ModelExchange, response: Any) -> None:
        if model.is_passed_on:
            super()._read_start(model, response)
        else:
            model.check()
            response.read()

    def _close_body(self) -> None:
        self.stream.close()


class _Async(_Httpx, AsyncTransfer):
    def _open(self) -> Awaitable[Any]:
        if self._model is None:
            return _reclaiming(self._real(self._request))
        return _reclaiming(self._real(self._advised(self._model), stream=True))

    def _watch(self, response: Any) -> bool:
        if not self._stand_in(response, self._library.AsyncByteStream):
            return False
        self._chunks = aiter(self.stream)
        self._read = lambda: _reclaiming(anext(self._chunks, None))
        return True

    async def _read_start(self, model: ModelExchange, response: Any) -> None:
        if model.is_passed_on:
            await super()._read_start(model, response)
        else:
            model.check()
            await response.aread()

    async def _close(self, response: Any, error: BaseException) -> None:
        await _closed(response.aclose(), error)

    @staticmethod
    def _close_on(loop: asyncio.AbstractEventLoop, response: Any) -> None:
        if not loop.is_closed():
            Context().run(asyncio.run_coroutine_threadsafe, response.aclose(), loop)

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
        await _reclaiming(self.stream.aclose())
        if inspect.isasyncgen(self._chunks) and not self._chunks.ag_running:
            await self._chunks.aclose()


async def _reclaiming(step: Awaitable[Any]) -> Any:
    try:
        return await step
    except BaseException as error:
        httpx_pools.reclaim(error)
        raise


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
            return getattr(self._transfer.stream, name)  # httpx2 keeps `elapsed` there.

        def __iter__(self) -> Any:
            return self._transfer.chunks()

        __aiter__ = __iter__

        def close(self) -> None:
            self._transfer.close()

        async def aclose(self) -> None:
            await self._transfer.aclose()

    return WatchedStream


def _shut_down(extensions: dict[str, Any]) -> None:
    if (stream := extensions.get("network_stream")) is not None:
        sending.shut_down(stream.get_extra_info("socket"))
