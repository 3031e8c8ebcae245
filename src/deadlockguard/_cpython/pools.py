"""Reads what the threads of standard and anyio's pools run, and lets a pool go on without one.

Guarantees:
- A thread that is stuck in abandoned work holds up neither `asyncio.run` nor the exit.
- A pool that gives up such a thread gets its slot back. It never exceeds its size because of that,
  since the thread ends if its call ever returns.
- A thread that is not given up is waited for at exit again, once its call returns.

`concurrent.futures` offers none of this. Each private name that we rely on has a test in
`tests/core/test_cpython.py`.
"""

from __future__ import annotations

import asyncio
import contextlib
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import thread as standard
from contextvars import Context
from functools import partial
from itertools import pairwise
from types import BuiltinMethodType, FrameType
from typing import Any

from deadlockguard._cpython import readings, stacks
from deadlockguard._cpython.frames import locals_of, set_local

_RUNS_WORK_ITEM = standard._WorkItem.run.__code__
_RUNS_POOL = standard._worker.__code__
_ANYIO = "anyio._backends._asyncio"


class PoolJob:
    """The call that one thread of a pool is running."""

    def __init__(self, thread: Any, item: Any, frame: FrameType, pool_frame: FrameType) -> None:
        self._thread, self._item, self._pool_frame = thread, item, pool_frame
        #: The thread has this frame for as long as it runs this call.
        self.frame = frame
        self.future: Future[Any] = item.future
        self.context = context_of(item.task[0] if sys.version_info >= (3, 14) else item.fn)

    def serves_a_loop(self) -> bool:
        """Tell whether an event loop awaits this call through `run_in_executor`."""
        return bool(self._loop_callbacks())

    def _loop_callbacks(self) -> list[Any]:
        callbacks = list(self.future._done_callbacks)  # type: ignore[attr-defined]
        return [c for c in callbacks if getattr(c, "__module__", "") == "asyncio.futures"]

    def waiters(self) -> int:
        """Return how many threads and event loops are waiting for its result."""
        future: Any = self.future
        return len(future._condition._waiters) + len(future._waiters) + len(self._loop_callbacks())

    def is_given_up(self) -> bool:
        """Tell whether the one task that awaited it has been cancelled."""
        held = [cell.cell_contents for c in self._loop_callbacks() for cell in c.__closure__]
        return self.waiters() == 1 and any(asyncio.isfuture(f) and f.cancelled() for f in held)

    def is_in_a_closing_pool(self) -> bool:
        return bool(getattr(self._pool(), "_shutdown", False))

    def is_awaited_only_by_closing(self) -> bool:
        """Tell whether its pool is closing, and no other caller is waiting for its result."""
        return self.is_in_a_closing_pool() and not self.waiters()

    def shares_a_pool_with(self, others: list[PoolJob]) -> bool:
        return self.runs_in([other._pool() for other in others])

    def runs_in(self, pools: list[Any]) -> bool:
        return any(pool is not None and pool is self._pool() for pool in pools)

    def _pool(self) -> Any:
        return locals_of(self._pool_frame).get("executor_reference", lambda: None)()

    def detach(self, *, replace: bool) -> None:
        """Stop waiting for this thread at exit. With `replace`, its pool also takes another."""
        thread, pool = self._thread, self._pool()
        if self._item.future.done():
            return
        # A pool may have been collected, and the exit would still wait for its thread.
        replace = replace and pool is not None and thread in pool._threads
        if not replace and thread not in standard._threads_queues:
            return  # It has been done.
        _set_joined_at_exit(thread, None)
        if replace:
            # This is atomic, and leaves alone the set over which a shutdown may be iterating.
            pool._threads = pool._threads - {thread}
        self._item.future.add_done_callback(self._returned)
        if replace:
            _make_up_for(thread, pool)

    def fail(self, error: BaseException) -> None:
        """Give whoever waits for this call `error`, since it may never return."""
        stand_in: Future[Any] = Future()
        stand_in.set_running_or_notify_cancel()
        self._item.future = stand_in
        if self.future.done():
            self._item.future = self.future
            return
        self.detach(replace=True)
        self.future.set_exception(error)

    def _returned(self, future: object) -> None:
        thread, pool = self._thread, self._pool()
        if future is not self._item.future:  # That one was failed, and the call goes on.
            self._item.future.add_done_callback(self._returned)
        elif pool is None:
            return  # The thread is about to end.
        elif thread not in pool._threads and threading.current_thread() is thread:
            # The pool's loop takes these to mean that its pool has gone, and ends the thread.
            closed: queue.SimpleQueue[None] = queue.SimpleQueue()
            closed.put(None)
            set_local(self._pool_frame, "work_queue", closed)
            set_local(self._pool_frame, "executor_reference", lambda: None)
        else:
            _set_joined_at_exit(thread, pool._work_queue)
            pool._threads = pool._threads | {thread}


class AnyioJob(PoolJob):
    """A call of `anyio.to_thread`. One task awaits it."""

    def __init__(self, future: Any, context: Context, frame: FrameType) -> None:
        self.future, self.context, self.frame = future, context, frame

    def serves_a_loop(self) -> bool:
        return True

    def waiters(self) -> int:
        return 1

    def is_given_up(self) -> bool:
        return self.future.cancelled()

    def _pool(self) -> Any:
        return None

    def detach(self, *, replace: bool) -> None:
        """The thread is a daemon, and anyio decides for itself when its slot is free."""


def _make_up_for(thread: threading.Thread, pool: Any) -> None:
    # Before Python 3.12 a pool overcounts its idle threads, and would leave later calls to them.
    while pool._idle_semaphore.acquire(blocking=False):
        pass
    if not pool._work_queue.empty():
        # A thread that the watchdog started would be a daemon, and so would those that it starts.
        with contextlib.suppress(RuntimeError):  # The process is exiting.
            threading.Thread(target=_start_thread, args=(pool,), daemon=thread.daemon).start()


def _start_thread(pool: Any) -> None:
    with pool._shutdown_lock, contextlib.suppress(RuntimeError):  # The process is exiting.
        pool._adjust_thread_count()
    if pool._shutdown:
        pool._work_queue.put(None)


def _set_joined_at_exit(thread: Any, work_queue: Any) -> None:
    """With no queue the exit does not wait for the thread, and with its queue it does."""
    known: Any = standard._threads_queues
    if work_queue is None:
        known.pop(thread, None)
    else:
        known[thread] = work_queue
    if sys.version_info >= (3, 13):
        # The list of threads to join is in C, and has no way off it.
        thread.is_abandoned = work_queue is None
        threading._thread_shutdown = _join_all_but_abandoned
    elif work_queue is None:
        threading._shutdown_locks.discard(thread._tstate_lock)  # type: ignore[attr-defined]


def _join_all_but_abandoned() -> None:
    def is_awaited(thread: Any) -> bool:
        is_left = thread._daemonic or getattr(thread, "is_abandoned", False)
        return not is_left and thread.is_alive() and thread is not threading.current_thread()

    while others := list(filter(is_awaited, threading.enumerate())):
        others[0].join()


class Marked:
    """A job that counts as having a context, though it runs in its thread's own."""

    def __init__(self, job: Callable[..., Any], context: Context) -> None:
        self._job, self.context = job, context

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._job(*args, **kwargs)


def context_of(function: object) -> Context | None:
    """Return the context of a function that is a `Context.run`, or is `Marked`."""
    # Exact types are compared, since `isinstance` and `getattr` can run the code of a callable.
    while type(function) is partial:
        function = function.func
    if type(function) is Marked:
        return function.context
    context = function.__self__ if type(function) is BuiltinMethodType else None
    return context if type(context) is Context else None


def thread_contexts() -> dict[int, Context]:
    """Return the context of each thread that runs a function in a copied one."""
    found = {t.ident: context_of(getattr(t, "_target", None)) for t in threading.enumerate()}
    found |= {ident: job.context for ident, job in jobs().items()}
    return {ident: context for ident, context in found.items() if ident and context is not None}


def jobs() -> dict[int, PoolJob]:
    """Return what each busy thread of a standard pool, or of anyio, is running."""
    return readings.read(_read_jobs)


def _read_jobs() -> dict[int, PoolJob]:
    threads = list(filter(_is_a_pools, threading.enumerate()))
    innermost = stacks.innermost_frames() if threads else {}
    innermost[threading.get_ident()] = sys._getframe(1)  # A pool's thread may stop a call too.
    found = {}
    for thread in threads:
        ident = thread.ident or 0
        if job := job_in(thread, stacks.thread_frames(innermost.get(ident))):
            found[ident] = job
    return found


def _is_a_pools(thread: threading.Thread) -> bool:
    return getattr(thread, "_target", None) is standard._worker or type(thread).__module__ == _ANYIO


def job_in(thread: object, frames: list[FrameType]) -> PoolJob | None:
    for outer, frame in pairwise(frames[:10]):
        if outer.f_code is _RUNS_POOL and frame.f_code is _RUNS_WORK_ITEM:
            item = locals_of(frame).get("self")
            return None if item is None else PoolJob(thread, item, frame, outer)
        if outer.f_code.co_name in ("run", "_run_job") and stacks.module_of(outer) == _ANYIO:
            given = locals_of(outer)
            if "future" in given and "context" in given and _is_anyios_callee(frame):
                return AnyioJob(given["future"], given["context"], frame)
    return None


def _is_anyios_callee(frame: FrameType) -> bool:
    """Between two jobs, anyio's frame calls its queue, and may still have the last job's names."""
    return not stacks.module_of(frame).startswith(("queue", "contextlib", "asyncio.base_", "anyio"))


def threads_by_future() -> dict[object, int]:
    return readings.read(_read_threads_by_future)


def _read_threads_by_future() -> dict[object, int]:
    return {job.future: thread for thread, job in jobs().items()}


def job_on(thread: int) -> PoolJob | None:
    """Return what one thread is running at this moment, to be read but not detached."""
    is_this = thread == threading.get_ident()
    frames = stacks.thread_frames(sys._getframe()) if is_this else stacks.frames_of(thread)
    return job_in(None, frames)


def is_idle(frames: list[FrameType]) -> bool:
    """Tell whether a thread has ended, or is a pool's and has nothing to run."""
    return not frames or frames[-1].f_code is _RUNS_POOL


def default_pool(loop: asyncio.AbstractEventLoop) -> Any:
    return getattr(loop, "_default_executor", None)


def default_pool_size(loop: asyncio.AbstractEventLoop) -> int | None:
    """Return how many threads an event loop's own pool may have, once it has one."""
    return getattr(default_pool(loop), "_max_workers", None)
