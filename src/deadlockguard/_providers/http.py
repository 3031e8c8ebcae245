"""Wraps the public `send` of httpx and httpx2, through which the providers' SDKs call models.

Guarantees:
- Neither library is imported here. Each is wrapped once, whenever the program imports it.
- Outside an activity, and in mode "off", a call goes straight through.
- Requests and responses keep their bytes, but for a correction or a wrap-up in a request's body.
- A stopped call sends no further request.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any

from deadlockguard._core.activity import Activity, check_fence, current
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._providers.imports import ImportWatcher

_LIBRARIES = ("httpx", "httpx2")


class _Wrapped:
    def __init__(self) -> None:
        self.pending = set(_LIBRARIES)
        self.clients: set[type] = set()
        self.watcher: ImportWatcher | None = None


def watch() -> None:
    """Wrap both libraries, now or when they are imported. It is quick after the first call."""
    wrapped = runtime.part(_Wrapped)
    if wrapped.watcher is None:
        with mutex:
            if wrapped.watcher is None:
                wrapped.watcher = ImportWatcher(wrapped.pending, _wrap)
                sys.meta_path.insert(0, wrapped.watcher)
    for name in _LIBRARIES:
        # Another thread may have been in the middle of the import when the watcher was put in.
        if name in wrapped.pending and (library := sys.modules.get(name)) is not None:
            _wrap(library, name)


def _wrap(library: ModuleType, name: str | None = None) -> None:
    wrapped = runtime.part(_Wrapped)
    client, async_client = getattr(library, "Client", None), getattr(library, "AsyncClient", None)
    if not (isinstance(client, type) and isinstance(async_client, type)):
        return
    with mutex:
        wrapped.pending.discard(name or library.__name__)
        if client not in wrapped.clients:  # One library can be made an alias of the other.
            wrapped.clients.add(client)
            client.send = _sync_send(library, client.send)  # type: ignore[attr-defined]
            async_client.send = _async_send(library, async_client.send)  # type: ignore[attr-defined]


def _watched(request: Any) -> Activity | None:
    activity = current()
    if activity is None or activity.mode == "off":
        return None
    if activity.fenced:
        if request.method == "DELETE" and "mcp-session-id" in request.headers:
            return None  # This ends an MCP session, so it is part of the stop.
        check_fence()
    # An MCP session listens for as long as it is open, and nobody waits for that request.
    return None if request.method == "GET" and "mcp-session-id" in request.headers else activity


def _sync_send(library: ModuleType, real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def send(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        activity = _watched(request)
        if activity is None or args:
            return real(self, request, *args, **kwargs)
        bound = functools.partial(real, self, **kwargs)
        return _sending().send(library, activity, self, request, bound)

    return send


def _async_send(library: ModuleType, real: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
    @functools.wraps(real)
    async def send(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        activity = _watched(request)
        if activity is None or args:
            return await real(self, request, *args, **kwargs)
        bound = functools.partial(real, self, **kwargs)
        return await _sending().asend(library, activity, request, bound)

    return send


@functools.cache
def _sending() -> Any:
    # A program that sends no request never loads the rest of this package.
    from deadlockguard._providers import sending

    return sending
