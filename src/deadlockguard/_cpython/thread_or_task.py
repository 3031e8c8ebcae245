"""Code runs, and blocks, either on a thread or in an asyncio task. This names either one."""

import asyncio
import threading
from asyncio import _get_running_loop, current_task
from typing import Any, TypeAlias

#: A thread is given by its ident.
ThreadOrTask: TypeAlias = "int | asyncio.Task[Any]"

running_loop = _get_running_loop


def current_thread_or_task() -> ThreadOrTask:
    # `get_ident` is looked up each time, because gevent may replace it after we are imported.
    loop = _get_running_loop()
    return threading.get_ident() if loop is None else current_task(loop) or threading.get_ident()


def settle(future: asyncio.Future[Any], result: object = None) -> None:
    """Give a future its result, unless its waiter has gone. Call this on the future's loop."""
    if not future.done():
        future.set_result(result)


def settle_soon(future: asyncio.Future[Any], result: object = None) -> bool:
    """Do the same from any thread. Return False if the loop has closed."""
    try:
        future.get_loop().call_soon_threadsafe(settle, future, result)
    except RuntimeError:
        return False
    return True


def name_of(runs_on: ThreadOrTask) -> str:
    """Return what reports call code that runs outside any activity."""
    if not isinstance(runs_on, int):
        return runs_on.get_name()
    if runs_on == threading.get_ident():
        return threading.current_thread().name
    return next((t.name for t in threading.enumerate() if t.ident == runs_on), f"thread {runs_on}")
