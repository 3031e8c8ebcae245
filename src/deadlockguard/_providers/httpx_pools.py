"""Gives httpx's pool back the connection of a request that was cut short.

httpcore 1.0 loses a connection for good if its request ends just after the pool has assigned it,
just after it has connected, or while its response is being closed. Timeouts come together in an
outage, so a shared client would soon have none left for healthy calls. It also leaves the socket
of a cancelled TLS handshake open. httpcore2 has no such gaps.
"""

from __future__ import annotations

import inspect
import traceback
from asyncio import AbstractEventLoop, CancelledError
from collections.abc import Iterator
from contextvars import Context
from types import FrameType
from typing import Any

from deadlockguard._cpython import stacks
from deadlockguard._cpython.thread_or_task import running_loop

_POOLS = ("httpcore._async.connection_pool", "httpcore._sync.connection_pool")
_HANDSHAKE = "httpcore._backends.anyio", "start_tls"


def reclaim(error: BaseException) -> None:
    """Close the connection that `error` has stranded, if any. Call this where it was raised."""
    for pool, request in _cut_short(error):
        if not inspect.iscoroutinefunction(pool._close_connections):
            pool._close_connections(_take_out(pool, request))
        elif (loop := running_loop()) is not None and (stranded := _take_out(pool, request)):
            # This task is being cancelled, so it could not see the closing through.
            Context().run(loop.create_task, pool._close_connections(stranded))
    if isinstance(error, CancelledError) and (loop := running_loop()) is not None:
        _close_handshake(error, loop)


def _close_handshake(error: BaseException, loop: AbstractEventLoop) -> None:
    for frame in _frames_of(error):
        if (stacks.module_of(frame), frame.f_code.co_name) == _HANDSHAKE:
            Context().run(loop.create_task, frame.f_locals["self"].aclose())


def _frames_of(error: BaseException) -> Iterator[FrameType]:
    for each in filter(None, (error, error.__cause__)):  # httpx raises its own from httpcore's.
        yield from (frame for frame, _ in traceback.walk_tb(each.__traceback__))


def _cut_short(error: BaseException) -> Iterator[tuple[Any, Any]]:
    """Only the traceback names the pool and its entry, whatever transports stand before them."""
    for frame in _frames_of(error):
        if stacks.module_of(frame) not in _POOLS:
            continue
        name, variables = frame.f_code.co_name, frame.f_locals
        if name.startswith("handle_") and "pool_request" in variables:
            yield variables["self"], variables["pool_request"]
        elif name == "aclose" and hasattr(variables.get("self"), "_pool_request"):
            yield variables["self"]._pool, variables["self"]._pool_request


def _take_out(pool: Any, request: Any) -> list[Any]:
    """Remove a request that has ended, and return the connections that are now to be closed."""
    connection, stranded = request.connection, []
    with pool._optional_thread_lock:
        if request in pool._requests:
            pool._requests.remove(request)
        if connection not in pool._connections:
            return []
        is_in_use = any(other.connection is connection for other in pool._requests)
        if not is_in_use and not connection.is_available():
            pool._connections.remove(connection)
            stranded.append(connection)
        return [*stranded, *pool._assign_requests_to_connections()]
