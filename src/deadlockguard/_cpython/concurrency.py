"""Finds the tasks and threads that an activity's code has started.

We do not patch whatever starts them, so this reads what asyncio, `threading` and
`concurrent.futures` keep for themselves. Every private name of theirs that we rely on is in this
module, and has a test in `tests/core/test_helpers.py`.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import thread as pools
from contextvars import Context, ContextVar
from functools import partial
from types import BuiltinMethodType, FrameType, MethodType
from typing import Any

from deadlockguard._core.activity import Activity, active, within
from deadlockguard._cpython import stacks
from deadlockguard._cpython.thread_or_task import ThreadOrTask

_RUNS_WORK_ITEM = pools._WorkItem.run.__code__
_RUNS_POOL = pools._worker.__code__
_JOIN = threading.Thread.join.__code__
_RESULT = concurrent.futures.Future.result.__code__
_WAIT = concurrent.futures.wait.__code__
_RUN_LOOP = asyncio.BaseEventLoop.run_until_complete.__code__
_RUNNER = asyncio.Runner.run.__code__
_ASYNC_WAIT = asyncio.wait.__code__
_WAIT_FOR = asyncio.wait_for.__code__
_ENTER_CONDITION = threading.Condition.__enter__.__code__
_ENTER_ON_STACK = contextlib.ExitStack.enter_context.__code__
_GENERATOR_MANAGERS = (
    contextlib._GeneratorContextManager,
    contextlib._AsyncGeneratorContextManager,
)

_reading: ContextVar[dict[int, Any] | None] = ContextVar("deadlockguard_pools", default=None)


def owners(root: Activity) -> Iterator[tuple[ThreadOrTask, Activity]]:
    """Every task and thread that carries the context of `root` or of an activity under it."""
    loops = _loops_of(root.family())
    running = asyncio._get_running_loop()
    found: list[tuple[ThreadOrTask, Activity | None]] = [*thread_activities().items()]
    found += [(t, task_activity(t)) for t in tasks_of(loops | ({running} if running else set()))]
    return ((strand, a) for strand, a in found if a is not None and within(a, root))


def _loops_of(activities: list[Activity]) -> set[asyncio.AbstractEventLoop]:
    return {a.runs_on.get_loop() for a in activities if isinstance(a.runs_on, asyncio.Task)}


def tasks_of(loops: Iterable[asyncio.AbstractEventLoop]) -> list[asyncio.Task[Any]]:
    return [task for loop in loops for task in asyncio.all_tasks(loop)]


def task_activity(task: asyncio.Task[Any]) -> Activity | None:
    # `Task.get_context` is new in Python 3.12.
    context = next((c for c in gc.get_referents(task) if isinstance(c, Context)), None)
    return None if context is None else context.get(active)


def thread_activities() -> dict[int, Activity | None]:
    """For each thread that runs a function in a copied context, the activity in that context."""
    targets = {t.ident: getattr(t, "_target", None) for t in threading.enumerate() if t.ident}
    targets |= {ident: _function_of(item) for ident, item in work_items().items()}
    contexts = {ident: _context_of(target) for ident, target in targets.items()}
    return {
        ident: context.get(active) for ident, context in contexts.items() if context is not None
    }


def _function_of(item: Any) -> object:
    return item.task[0] if sys.version_info >= (3, 14) else item.fn


def _context_of(function: object) -> Context | None:
    # By exact types, since `isinstance` and `getattr` can run the code of a user's callable.
    while type(function) is partial:
        function = function.func
    context = function.__self__ if type(function) is BuiltinMethodType else None
    return context if type(context) is Context else None


@contextlib.contextmanager
def one_reading() -> Iterator[None]:
    """Read the pools' stacks only once, for stops that come together."""
    token = _reading.set(work_items())
    try:
        yield
    finally:
        _reading.reset(token)


def _pool_threads() -> list[Any]:
    # Iterating over the weak dictionary itself fails if a pool starts a thread meanwhile.
    references = pools._threads_queues.keyrefs()  # type: ignore[attr-defined]
    return [thread for reference in references if (thread := reference()) is not None]


def work_items() -> dict[int, Any]:
    """What each busy thread of a standard pool is running."""
    if (earlier := _reading.get()) is not None:
        return earlier
    innermost = stacks.innermost_frames()
    items = {}
    for thread in _pool_threads():
        for frame in stacks.thread_frames(innermost.get(thread.ident or 0))[:6]:
            if frame.f_code is _RUNS_WORK_ITEM and thread.ident:
                items[thread.ident] = frame.f_locals.get("self")
    return {ident: item for ident, item in items.items() if item is not None}


def awaited_by(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    awaited: asyncio.Future[Any] | None = getattr(task, "_fut_waiter", None)
    return awaited


def parts_of(future: asyncio.Future[Any] | None) -> list[Any]:
    """The unfinished tasks and pool futures that an asyncio future stands for."""
    if future is None or future.done():
        return []
    if isinstance(future, asyncio.Task):
        return [future]
    if hasattr(future, "_children"):  # a gather
        return [part for child in future._children for part in parts_of(child)]
    cells = (cell for c, _ in _callbacks(future) for cell in getattr(c, "__closure__", None) or ())
    with contextlib.suppress(ValueError):  # an empty cell
        held = [cell.cell_contents for cell in cells]
        return [source for source in held if isinstance(source, concurrent.futures.Future)]
    return []


def joined_by(task: asyncio.Task[Any], *, timed: bool = False) -> list[Any]:
    """The tasks and pool futures that must all end before a suspended task goes on.

    With `timed`, also those for which it may not wait to the end.
    """
    if parts := parts_of(awaited_by(task)):
        return parts
    for frame in list(stacks.task_frames(task))[-2:]:
        code = frame.f_code
        if code is _ASYNC_WAIT:
            return [part for each in _all_of(frame, timed) for part in parts_of(each)]
        if code is _WAIT_FOR and timed and asyncio.isfuture(frame.f_locals.get("fut")):
            return parts_of(frame.f_locals["fut"])
        if code.co_qualname.startswith("TaskGroup._") and not stacks.is_theirs(code):
            members = list(getattr(frame.f_locals.get("self"), "_tasks", ()))
            return [member for member in members if not member.done()]
    return []


def joined_in(frames: list[FrameType], *, timed: bool = False) -> list[Any]:
    """`joined_by`, for the frames of a thread. One that runs a loop waits for its main task."""
    for frame in reversed(frames):
        if stacks.origin(frame.f_code.co_filename) != "standard":
            break
        if frame.f_code is _WAIT:
            return [future for future in _all_of(frame, timed) if not future.done()]
        if frame.f_code in (_JOIN, _RESULT) and (timed or frame.f_locals.get("timeout") is None):
            target = frame.f_locals.get("self")
            return [target.ident if isinstance(target, threading.Thread) else target]
    runs = [frame for frame in frames if frame.f_code is _RUN_LOOP or frame.f_code is _RUNNER]
    if not runs:
        return []
    main = runs[0].f_locals.get("task" if runs[0].f_code is _RUNNER else "future")
    return parts_of(main) if asyncio.isfuture(main) else []


def _all_of(wait: FrameType, timed: bool) -> list[Any]:
    """The futures of a call of either `wait`."""
    given = wait.f_locals
    to_the_end = given.get("return_when") != "FIRST_COMPLETED" and given.get("timeout") is None
    return list(given["fs"]) if (timed or to_the_end) and type(given.get("fs")) is set else []


def default_pool_size(loop: asyncio.AbstractEventLoop) -> int | None:
    """How many threads an event loop's own pool may have, once it has one."""
    return getattr(getattr(loop, "_default_executor", None), "_max_workers", None)


def threads_by_future() -> dict[object, int]:
    return {item.future: thread for thread, item in work_items().items()}


def is_idle(frames: list[FrameType]) -> bool:
    """Whether a thread has ended, or is a pool's and has nothing to run."""
    return not frames or frames[-1].f_code is _RUNS_POOL


def lock_of(condition: Any) -> Any:
    return condition._lock


def entered_on(stack: Any) -> list[Any]:
    """The context managers that an `ExitStack` has yet to leave."""
    exits = [leave for _, leave in list(stack._exit_callbacks)]
    return [leave.__self__ for leave in exits if type(leave) in (MethodType, BuiltinMethodType)]


def generator_of(manager: Any) -> FrameType | None:
    """The frame of a `@contextmanager`."""
    if type(manager) not in _GENERATOR_MANAGERS:
        return None
    return getattr(manager.gen, "gi_frame", None) or getattr(manager.gen, "ag_frame", None)


def entering_in(frame: FrameType) -> Any:
    """The lock that a frame of `Condition` or `ExitStack` is taking for its caller."""
    if frame.f_code is _ENTER_CONDITION:
        return lock_of(frame.f_locals["self"])
    return frame.f_locals.get("cm") if frame.f_code is _ENTER_ON_STACK else None


def _callbacks(future: asyncio.Future[Any]) -> list[tuple[Callable[..., Any], Context]]:
    return list(future._callbacks or ())


def force_awake(task: asyncio.Task[Any]) -> None:
    """On its own loop: resume a task now, although what it awaits has not finished."""
    awaited = awaited_by(task)
    if awaited is None or awaited.done():
        return
    for callback, context in _callbacks(awaited):
        if getattr(callback, "__self__", None) is task:
            awaited.remove_done_callback(callback)
            finished = task.get_loop().create_future()
            finished.set_result(None)
            context.run(callback, finished)


def hand_over(coroutine: Any, task: asyncio.Task[Any]) -> None:
    """Make the timeouts and task groups that a coroutine is inside cancel its new task."""
    for held in gc.get_referents(*stacks.coroutines_from(coroutine)):
        if type(held) is MethodType:  # a bound `__aexit__`, before Python 3.14
            held = held.__self__
        if type(held) is asyncio.Timeout:
            held._task = task  # type: ignore[attr-defined]
        elif type(held) is asyncio.TaskGroup:
            held._parent_task = task  # type: ignore[attr-defined]


def detach_pool_threads(stopped: list[Activity]) -> None:
    """Keep the pool threads that run stopped work from holding up `asyncio.run` and the exit."""
    for loop in _loops_of(stopped):
        running = asyncio.current_task(loop)
        if running and any(running is a.runs_on or task_activity(running) is a for a in stopped):
            # It may be halfway through handing a call to a pool, which does not show it yet.
            # So read the pools again on its loop, in a context that holds no earlier reading.
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_detach_threads_of, stopped, context=Context())
    _detach_threads_of(stopped)


def _detach_threads_of(stopped: list[Activity]) -> None:
    items = work_items()
    if not items:
        return
    awaited = {part for activity in stopped for part in _awaited(activity.runs_on)}
    threads = {
        a.runs_on for a in stopped if not a.moved and a.caller != a.run.root.caller
    } | awaited
    for ident, item in items.items():
        context = _context_of(_function_of(item))
        activity = None if context is None else context.get(active)
        if item.future in awaited or ident in threads or within(activity, stopped[0]):
            for thread in _pool_threads():
                if thread.ident == ident and not item.future.done():
                    _detach(thread)
                    _leave_loops_pool(ident, item, stopped)


def _awaited(strand: ThreadOrTask) -> list[Any]:
    if isinstance(strand, int):
        return joined_in(stacks.frames_of(strand))
    return joined_by(strand)


def _leave_loops_pool(ident: int, item: Any, stopped: list[Activity]) -> None:
    """Take a thread out of a pool that serves `run_in_executor`. A loop joins those as it ends."""
    modules = [getattr(callback, "__module__", "") for callback in item.future._done_callbacks]
    is_awaited = "asyncio.futures" in modules
    own = [getattr(loop, "_default_executor", None) for loop in _loops_of(stopped)]
    if not (is_awaited or any(own)):
        return
    for frame in stacks.frames_of(ident):
        pool = frame.f_locals["executor_reference"]() if frame.f_code is _RUNS_POOL else None
        if pool is not None and (is_awaited or pool in own):
            pool._threads = {thread for thread in list(pool._threads) if thread.ident != ident}


def _detach(thread: threading.Thread) -> None:
    pools._threads_queues.pop(thread, None)  # type: ignore[attr-defined]
    if sys.version_info >= (3, 13):
        # The list of threads to join is in C, and has no way off it.
        thread._daemonic = True
        threading._thread_shutdown = _join_all_but_daemons
    else:
        threading._shutdown_locks.discard(thread._tstate_lock)  # type: ignore[attr-defined]


def _join_all_but_daemons() -> None:
    main = threading.current_thread()
    while others := [
        t for t in threading.enumerate() if t.is_alive() and not t.daemon and t is not main
    ]:
        others[0].join()
