"""Watches the runs that guarded work streams from a LangGraph Server, as a `RemoteGraph` does.

Each event of such a run is progress. If the work is stopped, the remote run is cancelled, since a
server by default goes on with a run whose client has gone.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from contextvars import Context
from typing import Any

from langgraph_sdk.client import RunsClient, SyncRunsClient

from deadlockguard._core.activity import Activity, current, heartbeat
from deadlockguard._core.runtime import runtime
from deadlockguard.langgraph._wrapping import wrap_method


def wrap_clients() -> None:
    wrap_method(SyncRunsClient, "stream", lambda method: _around(method, _events))
    wrap_method(RunsClient, "stream", lambda method: _around(method, _aevents))


def _around(original: Any, watch: Any) -> Any:
    def stream(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (activity := current()) is None:
            return original(self, *args, **kwargs)
        remote = _RemoteRun(self, activity, kwargs.get("on_run_created"))
        return watch(original(self, *args, **kwargs | {"on_run_created": remote.created}), remote)

    return stream


class _RemoteRun:
    def __init__(self, client: Any, activity: Activity, callback: Any) -> None:
        self._client, self._activity, self._callback = client, activity, callback
        self._ids: tuple[str, str] | None = None

    def created(self, metadata: Any) -> None:
        if metadata.get("thread_id"):
            self._ids = metadata["thread_id"], metadata["run_id"]
        if self._callback is not None:
            self._callback(metadata)

    @property
    def must_cancel(self) -> bool:
        return self._ids is not None and self._activity.fenced

    def cancel(self) -> None:
        try:
            self._client.cancel(*self._ids or ())
        except Exception as error:
            _log_failure(error)

    async def acancel(self) -> None:
        try:
            await self._client.cancel(*self._ids or ())
        except Exception as error:
            _log_failure(error)


def _log_failure(error: Exception) -> None:
    logging.getLogger("deadlockguard").warning(
        "The remote run of a stopped node could not be cancelled (%s).", type(error).__name__
    )


def _events(events: Any, remote: _RemoteRun) -> Iterator[Any]:
    try:
        with closing(events):
            for event in events:
                heartbeat()
                yield event
    except BaseException:
        if remote.must_cancel:  # Stopped work may send nothing more, so this is not part of it.
            threading.Thread(target=Context().run, args=(remote.cancel,), daemon=True).start()
        raise


class _Cancellations(set["asyncio.Task[None]"]):
    """The requests in flight, which the event loop itself holds only weakly."""


async def _aevents(events: Any, remote: _RemoteRun) -> AsyncIterator[Any]:
    try:
        async with aclosing(events):
            async for event in events:
                heartbeat()
                yield event
    except BaseException:
        if remote.must_cancel:
            request = Context().run(asyncio.create_task, remote.acancel())
            runtime.part(_Cancellations).add(request)
            request.add_done_callback(runtime.part(_Cancellations).discard)
            await asyncio.wait([request])
        raise
