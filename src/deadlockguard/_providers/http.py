"""Wraps the public `send` of httpx and httpx2, through which the providers' SDKs call models.

Guarantees:
- Each library is wrapped once, whenever it is imported. A program that uses neither loads neither.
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
from deadlockguard._cpython.import_hook import ImportWatcher

_LIBRARIES = ("httpx", "httpx2")


class _Libraries:
    def __init__(self) -> None:
        self.watcher: ImportWatcher | None = None
        self._pending = list(_LIBRARIES)
        self._clients: set[type] = set()

    def wrap_those_imported(self) -> None:
        for name in _LIBRARIES:
            if name in self._pending and (library := sys.modules.get(name)) is not None:
                self._wrap(name, library)

    def _wrap(self, name: str, library: ModuleType) -> None:
        sync, async_ = getattr(library, "Client", None), getattr(library, "AsyncClient", None)
        if not (isinstance(sync, type) and isinstance(async_, type)):
            return  # Another thread is still importing it.
        with mutex:
            self._pending = [each for each in self._pending if each != name]
            if sync not in self._clients:  # One library can be made an alias of the other.
                self._clients.add(sync)
                sync.send = _sync_send(library, sync.send)  # type: ignore[attr-defined]
                async_.send = _async_send(library, async_.send)  # type: ignore[attr-defined]


def watch() -> None:
    """Wrap both libraries, now or when they are imported. It is quick after the first call."""
    libraries = runtime.part(_Libraries)
    if libraries.watcher is None:
        with mutex:
            if libraries.watcher is None:
                # The price list imports httpx2 in mid-run, and OpenAI's SDK on another thread
                # takes it from `sys.modules` without waiting for that to end.
                callback = libraries.wrap_those_imported
                libraries.watcher = ImportWatcher(_LIBRARIES, callback, others_wait=True)
    libraries.wrap_those_imported()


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
