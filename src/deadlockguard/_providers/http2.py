"""Lets a sync request on HTTP/2 be given up, with no harm to the others on its connection.

The usual ways would end them all: shutting the socket down, and a shorter timeout, which httpcore
takes for a failure of the connection. So each wait runs on a worker that its caller can leave.

The threads of a connection take turns to read for all, and one that nobody waits for must not stay
among them. httpcore looks the request's timeout up before each read, and we raise there.
"""

from __future__ import annotations

import queue
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any

from deadlockguard._core.runtime import runtime
from deadlockguard._providers.model_exchanges import ModelExchange


def is_enabled(client: Any, url: Any) -> bool:
    # Looking the transport up is the slow part, and most programs never load this package.
    if "h2" not in sys.modules:
        return False
    pool = getattr(client._transport_for_url(url), "_pool", None)
    return getattr(pool, "_http2", False) is True


class SharedRequest(dict[str, Any]):
    """This is the request's `timeout` extension, and it runs that request's waits."""

    def __init__(self, model: ModelExchange, own: dict[str, Any], capped: dict[str, Any]) -> None:
        """The `capped` timeouts are for connecting, and for a server that chooses HTTP/1."""
        super().__init__(capped)
        self._model, self._own = model, own
        self._is_http2 = False
        self._wakings: queue.SimpleQueue[object] = queue.SimpleQueue()

    def among(self, extensions: dict[str, Any]) -> dict[str, Any]:
        theirs = extensions.get("trace")

        def trace(event: str, info: Any) -> None:
            self._is_http2 |= event.startswith("http2.")
            if theirs is not None:
                theirs(event, info)

        return {**extensions, "timeout": self, "trace": trace}

    def get(self, phase: str, default: Any = None) -> Any:
        if not self._is_http2:
            return super().get(phase, default)
        if phase == "read":
            self._model.check()
        return self._own.get(phase, default)

    def wake(self) -> None:
        self._wakings.put(None)

    def wait(self, step: Callable[[], Any]) -> Any:
        if self._model.limit is None:
            return step()
        future: Future[Any] = Future()
        future.add_done_callback(self._wakings.put)
        runtime.workers.start(partial(copy_context().run, _settle, future, step))
        try:
            self._wakings.get()
            self._model.check()
        except BaseException:
            future.add_done_callback(_close_if_response)
            raise
        return future.result()


def _settle(future: Future[Any], step: Callable[[], Any]) -> None:
    try:
        future.set_result(step())
    except BaseException as error:
        future.set_exception(error)


def _close_if_response(future: Future[Any]) -> None:
    if future.exception() is None and hasattr(future.result(), "close"):
        future.result().close()
