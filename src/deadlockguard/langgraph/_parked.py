"""Finds the threads whose latest checkpoint has an interrupt.

A checkpointer's only public way to do this is `list`, which loads every checkpoint with its state.
The PostgreSQL and SQLite savers do that under the lock that live runs need, so their tables are
asked directly, a page of ids at a time. Any other saver is listed, with care for a cap on `list`.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from deadlockguard.langgraph import _compat
from deadlockguard.langgraph._saver_io import SaverIO, SyncIO

log = logging.getLogger("deadlockguard")

PAGE = 200

_QUERY = """
SELECT thread_id, EXISTS (
    SELECT 1 FROM {writes} w
    WHERE w.thread_id = page.thread_id AND w.checkpoint_ns = '' AND w.channel = {mark}
      AND w.checkpoint_id = (
        SELECT max(c.checkpoint_id) FROM checkpoints c
        WHERE c.thread_id = page.thread_id AND c.checkpoint_ns = '')
) AS parked
FROM (
    SELECT DISTINCT thread_id FROM checkpoints
    WHERE thread_id >= {mark} ORDER BY thread_id LIMIT {mark}
) page
ORDER BY thread_id
"""
_POSTGRES_QUERY = _QUERY.format(writes="checkpoint_writes", mark="%s")
_SQLITE_QUERY = _QUERY.format(writes="writes", mark="?")

_Rows = Iterable[tuple[str, bool]]
_PageReader = Callable[[Any, tuple[Any, ...]], Awaitable[_Rows]]


async def parked_threads(io: SaverIO) -> list[str]:
    saver = io.saver
    read_page = _page_reader(saver)
    if read_page is None:
        return await _Listing(io).parked()
    if isinstance(io, SyncIO) and read_page in (_async_postgres_page, _async_sqlite_page):
        # An async saver serves sync callers through its loop. On that loop it refuses them, and
        # this read raises its error for that.
        saver.get_tuple({"configurable": {"thread_id": ""}})
        return asyncio.run_coroutine_threadsafe(_from_tables(saver, read_page), saver.loop).result()
    return await _from_tables(saver, read_page)


def _page_reader(saver: Any) -> _PageReader | None:
    """The savers are recognised by name, because their packages are optional."""
    readers = {
        "postgres.PostgresSaver": (_postgres_page, "_cursor"),
        "postgres.aio.AsyncPostgresSaver": (_async_postgres_page, "_cursor"),
        "sqlite.SqliteSaver": (_sqlite_page, "cursor"),
        "sqlite.aio.AsyncSqliteSaver": (_async_sqlite_page, "conn"),
    }
    for base in type(saver).__mro__:
        name = f"{base.__module__}.{base.__name__}".removeprefix("langgraph.checkpoint.")
        if name in readers and hasattr(saver, readers[name][1]):
            return readers[name][0]
    return None


async def _from_tables(saver: Any, read_page: _PageReader) -> list[str]:
    parked: dict[str, None] = {}
    start = ""
    while True:
        rows = list(await read_page(saver, (_compat.INTERRUPT, start, PAGE)))
        parked.update((thread_id, None) for thread_id, asks in rows if asks)
        if len(rows) < PAGE:
            return list(parked)
        start = rows[-1][0]


async def _postgres_page(saver: Any, values: tuple[Any, ...]) -> _Rows:
    with saver._cursor() as cursor:
        cursor.execute(_POSTGRES_QUERY, values)
        return [(row["thread_id"], row["parked"]) for row in cursor.fetchall()]


async def _async_postgres_page(saver: Any, values: tuple[Any, ...]) -> _Rows:
    async with saver._cursor() as cursor:
        await cursor.execute(_POSTGRES_QUERY, values)
        return [(row["thread_id"], row["parked"]) for row in await cursor.fetchall()]


async def _sqlite_page(saver: Any, values: tuple[Any, ...]) -> _Rows:
    with saver.cursor(transaction=False) as cursor:
        return list(cursor.execute(_SQLITE_QUERY, values))


async def _async_sqlite_page(saver: Any, values: tuple[Any, ...]) -> _Rows:
    await saver.setup()
    async with saver.lock:
        return list(await saver.conn.execute_fetchall(_SQLITE_QUERY, values))


class _Listing:
    """A search through `list`, which may give only the newest checkpoints, as Redis's does."""

    def __init__(self, io: SaverIO) -> None:
        self._io = io
        self._latest: dict[str, tuple[str, bool]] = {}
        self._oldest: Any = None

    async def parked(self) -> list[str]:
        count = await self._read()
        while count:
            before = self._oldest
            probe = [each async for each in self._io.checkpoints(before=before, limit=1)]
            if not probe:
                break
            if _id(probe[0].config) >= _id(before):
                await self._read_with_higher_limits(count)
                break
            count = await self._read(before=before)
        return [thread_id for thread_id, (_, asks) in self._latest.items() if asks]

    async def _read_with_higher_limits(self, count: int) -> None:
        """This saver ignores `before`, so only a higher limit can show what lies past its cap."""
        limit = count
        try:
            while count >= limit:
                limit *= 4
                count = await self._read(limit=limit)
        except Exception as error:  # The threads that were found still get their defaults.
            log.warning(
                "%s refused to list more than %d checkpoints (%s), so older threads may be "
                "overdue unseen. Raise its cap, or give resume_overdue each thread_id.",
                type(self._io.saver).__name__,
                count,
                type(error).__name__,
            )

    async def _read(self, **options: Any) -> int:
        count = 0
        async for saved in self._io.checkpoints(**options):
            count += 1
            at = saved.config["configurable"]
            if self._oldest is None or at["checkpoint_id"] < _id(self._oldest):
                self._oldest = saved.config
            latest = self._latest.get(at["thread_id"], ("", False))[0]
            if not at.get("checkpoint_ns") and at["checkpoint_id"] > latest:
                asks = any(write[1] == _compat.INTERRUPT for write in saved.pending_writes or ())
                self._latest[at["thread_id"]] = at["checkpoint_id"], asks
        return count


def _id(config: Any) -> str:
    return str(config["configurable"]["checkpoint_id"])
