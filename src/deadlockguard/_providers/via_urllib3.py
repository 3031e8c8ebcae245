"""Sends a model's request for urllib3, on which boto3, requests and Azure's SDK are built.

We wrap the pool's `_make_request`, which is one attempt on one connection. The public `urlopen`
has urllib3's own retries and back-offs inside it, and we would take those for silence.

Its callers read a response in many ways, and all of them end at one file of `http.client`'s. So
that file is what we stand in for, and everything above it stays the library's own.
"""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Iterator
from http.client import HTTPException, HTTPResponse, IncompleteRead
from typing import Any

from deadlockguard._core.activity import Activity
from deadlockguard._providers import sending
from deadlockguard._providers.model_exchanges import ModelExchange
from deadlockguard._providers.sending import Request, SyncTransfer


def send(library: Any, activity: Activity, real: Any, options: dict[str, Any]) -> Any:
    """`real` has the pool, the connection, the method and the URL bound."""
    pool, _, _, target = real.args
    url, body = library.util.parse_url(target), options.get("body")
    if sending.sending_for.get() is activity or not isinstance(body, bytes | str):
        return real(**options)
    if url.host is None:  # Only a request to a proxy has the whole URL.
        url = url._replace(scheme=pool.scheme, host=pool.host, port=pool.port)
    request = Request.of(url, options.get("headers"), body)
    if (prompt := sending.prompt_of(request)) is None:
        return real(**options)
    make = functools.partial(_Urllib3, library, real, options)
    response = sending.send(activity, request, prompt, make)
    if options.get("preload_content", True):
        response.read(cache_content=True)
    return response


class _Urllib3(SyncTransfer):
    _model: ModelExchange

    def __init__(
        self, library: Any, real: Any, options: dict[str, Any], model: ModelExchange, request: Any
    ) -> None:
        super().__init__(model, request)
        self._library, self._real, self._options = library, real, options
        pool, connection, _, _ = real.args
        self._wake = lambda: sending.shut_down(connection.sock)
        self._capped: list[str] = []
        # The error is given no URL, because it may hold a key.
        model.timeout_error = functools.partial(library.exceptions.ReadTimeoutError, pool, "")

    def _open(self) -> Any:
        options = self._options | {"preload_content": False}
        if (body := self._advised_body(self._model.call)) is not None:
            options.update(body=body, headers=sending.without_length(options.get("headers")))
        if self._model.limit is not None:
            options["timeout"] = self._shortened(options["timeout"], self._model.limit)
        return self._real(**options)

    def _shortened(self, timeout: Any, limit: float) -> Any:
        """There is no socket to shut down until the connection has been made."""
        timeout = timeout.clone()
        timeout.start_connect()
        own = {"connect": timeout.connect_timeout, "read": timeout.read_timeout}
        own = {phase: timeout.resolve_default_timeout(seconds) for phase, seconds in own.items()}
        self._capped = [phase for phase in own if own[phase] is None or own[phase] >= limit]
        return type(timeout)(total=timeout.total, **own | dict.fromkeys(self._capped, limit))

    def _is_capped(self, error: BaseException) -> bool:
        errors = self._library.exceptions
        if type(error) is errors.ConnectTimeoutError:  # A refused connection is a subclass of it.
            return "connect" in self._capped
        return "read" in self._capped and isinstance(error, errors.ReadTimeoutError | TimeoutError)

    def _watch(self, response: Any) -> bool:
        model, headers, theirs = self._model, response.headers, getattr(response, "_fp", None)
        model.is_passed_on = self._is_stream(model, headers)
        model.opened(response.status, headers, self._decoder(headers.get("content-encoding")))
        if not isinstance(theirs, HTTPResponse):  # Its experimental HTTP/2 has read it already.
            model.received(response.data)
            model.completed()
            return False
        # A twin reads the socket, and takes the body out of its frames for us.
        self._body = HTTPResponse.__new__(HTTPResponse)
        vars(self._body).update(vars(theirs))
        self._read = self._read_chunk
        connection = getattr(getattr(theirs.fp, "raw", None), "_sock", None)
        self._wake = functools.partial(sending.shut_down, connection)
        # Only `urlopen` can open another connection, since that may need a proxy's tunnel.
        self._can_repeat = not theirs.will_close
        chunks = _framed(self.chunks()) if theirs.chunked else self.chunks()
        theirs.fp = io.BufferedReader(_File(chunks, self.close, theirs.fp.fileno))
        return True

    def _decoder(self, encoding: str | None) -> Callable[[bytes], bytes] | None:
        if encoding in (None, "identity"):
            return None
        return self._library.response._get_decoder(encoding).decompress  # type: ignore[no-any-return]

    def _read_chunk(self) -> bytes | None:
        """Return one whole frame where there are frames, since a caller may parse each alone."""
        body = self._body
        parts = [body.read1()]
        while body.chunked and body.chunk_left:
            parts.append(body.read1())
        if not parts[0] and body.length:
            raise IncompleteRead(b"", body.length)
        return b"".join(parts) or None

    def _read_start(self, model: ModelExchange, response: Any) -> None:
        try:
            super()._read_start(model, response)
        except (OSError, HTTPException) as error:
            # The caller meets it when it reads, and urllib3 makes its usual error of it there.
            model.failed(error)
            self._read = functools.partial(_raise, error)

    def _discard(self, response: Any) -> None:
        response._connection = None  # The next attempt needs it.
        response.close()

    def _close_body(self) -> None:
        self._body.close()


def _raise(error: Exception) -> None:
    raise error


def _framed(chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        yield b"%x\r\n%s\r\n" % (len(chunk), chunk)
    yield b"0\r\n\r\n"


class _File(io.RawIOBase):
    def __init__(
        self, chunks: Iterator[bytes], on_close: Callable[[], None], fileno: Callable[[], int]
    ) -> None:
        self._chunks, self._on_close, self._fileno = chunks, on_close, fileno
        self._rest = io.BytesIO()

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fileno()

    def readinto(self, buffer: Any) -> int:
        if count := self._rest.readinto(buffer):
            return count
        self._rest = io.BytesIO(next(self._chunks, b""))
        return self._rest.readinto(buffer)

    def close(self) -> None:
        super().close()
        self._on_close()
