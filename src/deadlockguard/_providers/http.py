"""Wraps the HTTP libraries through which the providers' SDKs call models.

Every request of httpx and httpx2 is watched, at their public `send`. Of the requests of urllib3
and aiohttp, only those for a model are. MCP's client is wrapped too, to hear of a tool's progress.

Guarantees:
- Each library is wrapped once, whenever it is imported. A program that uses none loads none.
- Outside an activity, and in mode "off", a call goes straight through.
- Requests and responses keep their bytes, but for a correction or a wrap-up in a request's body.
- A stopped call sends no further request that is watched.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any

from deadlockguard._core import clock
from deadlockguard._core.activity import Activity, current
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._cpython.import_hook import ImportWatcher
from deadlockguard._providers.pool_blocks import requester
from deadlockguard.errors import Abandoned


class _Libraries:
    def __init__(self) -> None:
        self.watcher: ImportWatcher | None = None
        self._pending = tuple(_WRAPPERS)
        self._classes: set[type] = set()

    def wrap_those_imported(self) -> None:
        for name in self._pending:
            if (library := sys.modules.get(name)) is not None:
                self._wrap(name, library)

    def _wrap(self, name: str, library: ModuleType) -> None:
        found: list[Any] = [(getattr(library, cls, None), *rest) for cls, *rest in _WRAPPERS[name]]
        if not all(isinstance(owner, type) for owner, *_ in found):
            return  # Another thread is still importing it.
        with mutex:
            self._pending = tuple(each for each in self._pending if each != name)
            for owner, method, wrap in found:
                # One library can be made an alias of the other.
                if owner not in self._classes and hasattr(owner, method):
                    self._classes.add(owner)
                    setattr(owner, method, wrap(library, getattr(owner, method)))


def watch() -> None:
    """Wrap the libraries, now or when they are imported. It is quick after the first call."""
    libraries = runtime.part(_Libraries)
    if libraries.watcher is None:
        with mutex:
            if libraries.watcher is None:
                callback = libraries.wrap_those_imported
                ImportWatcher(("urllib3", "aiohttp", "mcp"), callback)
                # The price list imports httpx2 in mid-run, and OpenAI's SDK on another thread
                # takes it from `sys.modules` without waiting for that to end.
                libraries.watcher = ImportWatcher(("httpx", "httpx2"), callback, others_wait=True)
    libraries.wrap_those_imported()


def _watched(request: Any) -> Activity | None:
    activity = requester()
    if activity is None or activity.mode == "off":
        return None
    if activity.fenced:
        if request.method == "DELETE" and "mcp-session-id" in request.headers:
            return None  # This ends an MCP session, so it is part of the stop.
        if requester() is activity:  # It may have been stopped only just now.
            raise Abandoned
    # An MCP session listens for as long as it is open, and nobody waits for that request.
    return None if request.method == "GET" and "mcp-session-id" in request.headers else activity


def _sync_send(library: ModuleType, real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def send(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        activity = _watched(request)
        if activity is None or args:
            return real(self, request, *args, **kwargs)
        bound = functools.partial(real, self, **kwargs)
        return _driver("httpx").send(library, activity, request, bound)

    return send


def _async_send(library: ModuleType, real: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
    @functools.wraps(real)
    async def send(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        activity = _watched(request)
        if activity is None or args:
            return await real(self, request, *args, **kwargs)
        bound = functools.partial(real, self, **kwargs)
        return await _driver("httpx").asend(library, activity, request, bound)

    return send


def _asking_model(method: object, url: object) -> Activity | None:
    """Return the activity that makes this request, if that has the method and path of a model's."""
    activity = requester()
    if activity is None or activity.mode == "off" or str(method).upper() != "POST":
        return None
    from deadlockguard._providers.prompts import may_ask_model

    return activity if may_ask_model(str(url).partition("?")[0]) else None


def _make_request(library: ModuleType, real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def make_request(self: Any, conn: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
        activity = _asking_model(method, url)
        # Version 1 has no `response_conn`. A fork of the same name has connections of its own.
        if activity is None or args or "response_conn" not in kwargs or not _is_plain(conn):
            return real(self, conn, method, url, *args, **kwargs)
        bound = functools.partial(real, self, conn, method, url)
        return _driver("urllib3").send(library, activity, bound, kwargs)

    return make_request


def _is_plain(connection: object) -> bool:
    """Tell whether a connection is the standard library's, and no test library's stand-in."""
    from http.client import HTTPConnection

    return isinstance(connection, HTTPConnection)


def _request(library: ModuleType, real: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
    @functools.wraps(real)
    async def request(self: Any, method: str, str_or_url: Any, **kwargs: Any) -> Any:
        if (activity := _asking_model(method, str_or_url)) is None:
            return await real(self, method, str_or_url, **kwargs)
        bound = functools.partial(real, self, method, str_or_url)
        return await _driver("aiohttp").asend(library, activity, bound, kwargs)

    return request


def _call_tool(library: ModuleType, real: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
    """A session's own task takes the notifications, and that may belong to no activity."""

    @functools.wraps(real)
    async def call_tool(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (theirs := kwargs.get("progress_callback")) and (activity := current()):

            async def on_progress(*args: Any, **kwargs: Any) -> Any:
                activity.timer.touch(clock.now())
                return await theirs(*args, **kwargs)

            kwargs["progress_callback"] = on_progress
        return await real(self, *args, **kwargs)

    return call_tool


_HTTPX = (("Client", "send", _sync_send), ("AsyncClient", "send", _async_send))
#: For each library, these are the classes and methods that are wrapped, and what wraps them.
_WRAPPERS: dict[str, tuple[tuple[str, str, Callable[..., Any]], ...]] = {
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "urllib3": (("HTTPConnectionPool", "_make_request", _make_request),),
    "aiohttp": (("ClientSession", "_request", _request),),
    "mcp": (("ClientSession", "call_tool", _call_tool),),
}


@functools.cache
def _driver(library: str) -> Any:
    # A program that sends no request never loads the rest of this package.
    return importlib.import_module(f"deadlockguard._providers.via_{library}")
