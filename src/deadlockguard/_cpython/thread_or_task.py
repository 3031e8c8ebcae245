"""A strand is a thread or an asyncio task: the thing that runs code, and that blocks."""

import asyncio
import threading
from asyncio import _get_running_loop, current_task
from threading import get_ident
from typing import Any, TypeAlias

ThreadOrTask: TypeAlias = "int | asyncio.Task[Any]"


def current_thread_or_task() -> ThreadOrTask:
    loop = _get_running_loop()
    return get_ident() if loop is None else current_task(loop) or get_ident()


def settle(future: asyncio.Future[Any], result: object = None) -> None:
    """On its own loop: give a future its result, unless its waiter has gone."""
    if not future.done():
        future.set_result(result)


def settle_soon(future: asyncio.Future[Any], result: object = None) -> bool:
    """The same from any thread. False if the loop has closed."""
    try:
        future.get_loop().call_soon_threadsafe(settle, future, result)
    except RuntimeError:
        return False
    return True


def name_of(strand: ThreadOrTask) -> str:
    """What to call code that runs outside any activity."""
    if not isinstance(strand, int):
        return strand.get_name()
    if strand == get_ident():
        return threading.current_thread().name
    return next((t.name for t in threading.enumerate() if t.ident == strand), f"thread {strand}")
