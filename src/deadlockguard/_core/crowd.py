"""Paces the sync calls of an async run, which no longer queue for the event loop's pool.

A wide fan-out must not start a thread for each branch. But a hard limit would be one more thing
to deadlock on, so past it, one more call is let in every so often.
"""

from __future__ import annotations

import asyncio
from collections import deque

from deadlockguard._cpython import concurrency

_THREADS = 32
_PACE = 0.05


class Crowd:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._room = max(_THREADS, concurrency.default_pool_size(self._loop) or 0)
        self._queue: deque[asyncio.Future[None]] = deque()
        self._is_pacing = False

    async def __aenter__(self) -> None:
        if self._room > 0:
            self._room -= 1
            return
        self._queue.append(turn := self._loop.create_future())
        if not self._is_pacing:
            self._is_pacing = True
            self._loop.call_later(_PACE, self._pace)
        await turn

    async def __aexit__(self, *exception: object) -> None:
        self._room += 1
        if self._room > 0:
            self._admit()

    def _admit(self) -> None:
        while self._queue:
            if not (turn := self._queue.popleft()).cancelled():
                self._room -= 1
                turn.set_result(None)
                return

    def _pace(self) -> None:
        self._admit()
        self._is_pacing = bool(self._queue)
        if self._is_pacing:
            self._loop.call_later(_PACE, self._pace)
