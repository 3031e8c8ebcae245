"""Sync and async access to a checkpointer behind one interface, so that its users are written once.

They are coroutines. With `SyncIO` nothing in them ever suspends, so `finish` runs them with no
event loop.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from langgraph.checkpoint.base import CheckpointTuple

T = TypeVar("T")


@dataclass
class SyncIO:
    saver: Any

    async def call(self, target: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(target, method)(*args, **kwargs)

    async def checkpoints(self, **options: Any) -> AsyncIterator[CheckpointTuple]:
        for checkpoint in self.saver.list(None, **options):
            yield checkpoint

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


@dataclass
class AsyncIO:
    saver: Any

    async def call(self, target: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return await getattr(target, f"a{method}")(*args, **kwargs)

    async def checkpoints(self, **options: Any) -> AsyncIterator[CheckpointTuple]:
        async for checkpoint in self.saver.alist(None, **options):
            yield checkpoint

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


SaverIO = SyncIO | AsyncIO


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that uses only `SyncIO`, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("A coroutine that uses only SyncIO does not suspend.")
