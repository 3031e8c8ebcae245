"""Sends a model's request for aiohttp, which Google's and Amazon's async clients use.

The response gets a second `StreamReader`, which takes a chunk from the first whenever it is empty.
So every way of reading stays the library's own.
"""

from __future__ import annotations

import asyncio
import functools
from collections import deque
from contextvars import Context
from typing import Any

from deadlockguard._core.activity import Activity
from deadlockguard._providers import sending
from deadlockguard._providers.model_exchanges import ModelExchange
from deadlockguard._providers.sending import AsyncTransfer, Request


def asend(library: Any, activity: Activity, real: Any, options: dict[str, Any]) -> Any:
    """`real` has the session, the method and the URL bound."""
    (session, _, target), body = real.args, options.get("data")
    if sending.sending_for.get() is activity:
        return real(**options)
    if body is None and options.get("json") is not None:
        body = session._json_serialize(options["json"])
    if not isinstance(body, bytes | str):
        return real(**options)
    request = Request.of(session._build_url(target), options.get("headers"), body)
    if (prompt := sending.prompt_of(request)) is None:
        return real(**options)
    make = functools.partial(_Aiohttp, library, real, options)
    return sending.asend(activity, request, prompt, make)


class _Aiohttp(AsyncTransfer):
    _model: ModelExchange

    def __init__(
        self, library: Any, real: Any, options: dict[str, Any], model: ModelExchange, request: Any
    ) -> None:
        super().__init__(model, request)
        self._library, self._real, self._options = library, real, options
        self._read_ahead = deque(maxlen=0)  # The caller's reader keeps what has been read.
        model.timeout_error = library.ServerTimeoutError

    async def _open(self) -> Any:
        options = self._options
        if (body := self._advised_body(self._model.call)) is not None:
            payload = self._library.BytesPayload(body, content_type="application/json")
            headers = sending.without_length(options.get("headers"))
            options = options | {"json": None, "data": payload, "headers": headers}
        try:
            return await self._real(**options)
        except self._library.ClientResponseError as error:
            if error.headers is not None:  # It comes of `raise_for_status`.
                self._model.opened(error.status, error.headers, None)
            raise

    def _watch(self, response: Any) -> bool:
        model, source = self._model, response.content
        model.is_passed_on = self._is_stream(model, response.headers)
        model.opened(response.status, response.headers, None)  # It decompresses for itself.
        if not hasattr(source, "_low_water"):  # The response has no body.
            model.completed()
            return False
        reader = response.content = _reader_class(self._library.StreamReader)(source, self)
        self._read, self._connection = reader.take_chunk, response.connection
        return True

    async def fill(self, reader: Any) -> None:
        try:
            if await self._next_chunk() is None and not reader.is_eof():  # It was left open.
                reader.feed_eof()
                if self._connection is not None:
                    self._connection.close()
        except asyncio.CancelledError:
            raise  # Its caller may have given up only this one read.
        except BaseException as error:
            self.ended(error)
            raise

    def ended(self, error: BaseException | None) -> None:
        self._model.failed(error)
        if error is not None and self._model.release is not None:
            self._model.release()

    def _discard(self, response: Any) -> None:
        response.release()

    async def _close(self, response: Any, error: BaseException) -> None:
        response.close()

    @staticmethod
    def _close_on(loop: asyncio.AbstractEventLoop, response: Any) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(response.close, context=Context())


class _NoFlowControl:
    """The second reader holds only what was asked for. The first one holds the server back."""

    _reading_paused = False

    def pause_reading(self, **options: object) -> None:
        pass

    resume_reading = pause_reading


@functools.cache
def _reader_class(base: type) -> type:
    class WatchedReader(base):  # type: ignore[misc]
        def __init__(self, source: Any, transfer: _Aiohttp) -> None:
            super().__init__(_NoFlowControl(), source._low_water, loop=source._loop)
            self._source, self._transfer = source, transfer
            self.begin_http_chunk_receiving()

        async def take_chunk(self) -> bytes | None:
            data, ends_frame = await self._source.readchunk()
            if not (data or ends_frame):
                self.feed_eof()
                return None
            self.feed_data(data)
            if ends_frame:
                self.end_http_chunk_receiving()
            return data  # type: ignore[no-any-return]

        async def _wait(self, func_name: str) -> None:
            await self._transfer.fill(self)

        async def wait_eof(self) -> None:
            while not self.is_eof():
                await self._transfer.fill(self)

        def set_exception(self, *error: Any) -> None:
            """The response calls this when it is closed or released."""
            super().set_exception(*error)
            self._source.set_exception(*error)
            self._transfer.ended(None)

    return WatchedReader
