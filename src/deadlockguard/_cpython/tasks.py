"""Reads what a task or a thread is waiting for, and takes a coroutine out of its task.

We do not patch whatever starts tasks and threads, so this reads what asyncio and anyio keep for
themselves. Each private name that it relies on has a test in `tests/core/test_cpython.py`.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import gc
import sys
import threading
from collections.abc import Callable
from contextvars import Context
from types import FrameType, FunctionType, MethodType
from typing import Any

from deadlockguard._cpython import readings, stacks
from deadlockguard._cpython.frames import locals_of

_JOIN = threading.Thread.join.__code__
_RESULT = concurrent.futures.Future.result.__code__
_WAIT = concurrent.futures.wait.__code__
_ASYNC_WAIT = asyncio.wait.__code__
_ACQUIRE = asyncio.Lock.acquire.__code__
_WAIT_FOR = asyncio.wait_for.__code__
#: By the code that runs an event loop, the variable that holds its main task.
_MAIN_TASK = {asyncio.BaseEventLoop.run_until_complete.__code__: "future"}
if sys.version_info >= (3, 11):
    _MAIN_TASK[asyncio.Runner.run.__code__] = "task"

IsShared = Callable[[asyncio.Future[Any]], bool]


def context_of(task: asyncio.Task[Any]) -> Context | None:
    # `Task.get_context` is new in Python 3.12.
    return next((c for c in gc.get_referents(task) if isinstance(c, Context)), None)


def cancellations(task: asyncio.Task[Any]) -> int:
    """Return how often a task has been asked to cancel. Python 3.10 does not count that."""
    if sys.version_info >= (3, 11):
        return task.cancelling()
    return 0


def uncancel(task: asyncio.Task[Any]) -> None:
    if sys.version_info >= (3, 11):
        task.uncancel()


def awaited_by(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    awaited: asyncio.Future[Any] | None = getattr(task, "_fut_waiter", None)
    return awaited


def awaits_a_lock(task: asyncio.Task[Any]) -> bool:
    innermost = list(stacks.coroutines_from(task.get_coro()))[-2:]
    return any(getattr(link, "cr_code", None) is _ACQUIRE for link in innermost)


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
        if timed and code.co_name == "_wait_for_one" and stacks.module_of(frame) == "asyncio.tasks":
            return [part for each in _uncollected(frame, task) for part in parts_of(each)]
        if code is _ASYNC_WAIT:
            return [part for each in _all_of(frame, timed) for part in parts_of(each)]
        if code is _WAIT_FOR and timed and asyncio.isfuture(locals_of(frame).get("fut")):
            return parts_of(locals_of(frame)["fut"])
        if _is_leaving_task_group(frame):
            members = list(getattr(locals_of(frame).get("self"), "_tasks", ()))
            return [member for member in members if not member.done()]
    return []


def _uncollected(wait: FrameType, task: asyncio.Task[Any]) -> list[Any]:
    """The futures for which `asyncio.as_completed` is still waiting."""
    if sys.version_info >= (3, 13):
        return list(getattr(locals_of(wait).get("self"), "_todo", ()))
    # This frame has only the queue of results. The tasks' callbacks lead to that queue.
    by_queue = readings.read(MethodType(_tasks_by_queue, task.get_loop()))
    return list(by_queue.get(locals_of(wait).get("done"), ()))


def _tasks_by_queue(loop: asyncio.AbstractEventLoop) -> dict[object, list[Any]]:
    found: dict[object, list[Any]] = {}
    for task in asyncio.all_tasks(loop):
        for callback, _ in _callbacks(task):
            if type(callback) is FunctionType and callback.__qualname__.startswith("as_completed."):
                cells = zip(callback.__code__.co_freevars, callback.__closure__ or (), strict=True)
                for queue in [cell.cell_contents for name, cell in cells if name == "done"]:
                    found.setdefault(queue, []).append(task)
    return found


def anyio_job_of(task: asyncio.Task[Any]) -> object:
    """Return the future of the call of `anyio.to_thread` that a task is awaiting, if it is."""
    innermost = list(stacks.task_frames(task))[-3:]
    calls = (frame for frame in innermost if frame.f_code.co_name == "run_sync_in_worker_thread")
    return next((locals_of(frame).get("future") for frame in calls), None)


def joined_in(frames: list[FrameType], *, timed: bool = False) -> list[Any]:
    """`joined_by`, for the frames of a thread. One that runs a loop waits for its main task."""
    for frame in reversed(frames):
        if stacks.origin(frame.f_code.co_filename) != "standard":
            break
        if frame.f_code is _WAIT:
            return [future for future in _all_of(frame, timed) if not future.done()]
        if frame.f_code in (_JOIN, _RESULT) and (timed or locals_of(frame).get("timeout") is None):
            target = locals_of(frame).get("self")
            return [target.ident if isinstance(target, threading.Thread) else target]
    return parts_of(main_task(frames))


def main_task(frames: list[FrameType]) -> asyncio.Future[Any] | None:
    """Return the task until whose end these frames are running an event loop."""
    runs = (locals_of(f).get(_MAIN_TASK[f.f_code]) for f in frames if f.f_code in _MAIN_TASK)
    return next((main for main in runs if asyncio.isfuture(main)), None)


def _is_leaving_task_group(frame: FrameType) -> bool:
    in_group = stacks.module_of(frame) in ("asyncio.taskgroups", "anyio._backends._asyncio")
    return in_group and frame.f_code.co_name in ("__aexit__", "_aexit")


def _all_of(wait: FrameType, timed: bool) -> list[Any]:
    """The futures of a call of either `wait`."""
    given = locals_of(wait)
    to_the_end = given.get("return_when") != "FIRST_COMPLETED" and given.get("timeout") is None
    return list(given["fs"]) if (timed or to_the_end) and type(given.get("fs")) is set else []


def _callbacks(future: asyncio.Future[Any]) -> list[tuple[Callable[..., Any], Context]]:
    return list(getattr(future, "_callbacks", None) or ())


def interested_in(future: asyncio.Future[Any]) -> list[Context]:
    """Return the contexts of all who are to hear of a future's end, and of a task's own code."""
    own = context_of(future) if isinstance(future, asyncio.Task) else None
    return [context for _, context in _callbacks(future)] + ([] if own is None else [own])


def shared_futures(task: asyncio.Task[Any], is_shared: IsShared) -> list[tuple[Any, Any]]:
    """Return the shared futures that cancelling a task would reach, each after its waiter."""
    found = []
    unread: list[tuple[Any, Any]] = [(task, awaited_by(task))]
    seen: set[object] = {task}  # Tasks that await one another would be read for ever.
    while unread:
        waiter, future = unread.pop()
        if future is None or future.done():
            continue
        if is_shared(future):
            found.append((waiter, future))
        elif not isinstance(future, asyncio.Task):
            unread += [(waiter, child) for child in getattr(future, "_children", ())]
        elif future not in seen:
            seen.add(future)
            unread.append((future, awaited_by(future)))
    return found


def cancel(task: asyncio.Task[Any], is_shared: IsShared) -> None:
    """On its own loop: cancel a task and all that it awaits, except for shared futures."""
    waits = shared_futures(task, is_shared)
    spared = {future for _, future in waits if isinstance(future, asyncio.Future)}
    # If a future refuses, the task that awaits it takes the cancellation when it is next woken.
    for future in spared:
        future.cancel = lambda *args, **kwargs: False  # type: ignore[method-assign]
    try:
        task.cancel()
    finally:
        for future in spared:
            del future.cancel
    for waiter in dict(waits):
        if getattr(waiter, "_must_cancel", False):
            force_awake(waiter)


def is_shielded(task: asyncio.Task[Any]) -> bool:
    """Tell whether a task is awaited through `asyncio.shield`, so as to outlive its waiter."""
    names = (getattr(callback, "__qualname__", "") for callback, _ in _callbacks(task))
    return any(name.startswith("shield.") for name in names)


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
    if sys.version_info >= (3, 11):
        for held in gc.get_referents(*stacks.coroutines_from(coroutine)):
            if type(held) is MethodType:  # Before Python 3.14, a frame holds a bound `__aexit__`.
                held = held.__self__
            if type(held) is asyncio.Timeout:
                held._task = task  # type: ignore[attr-defined]
            elif type(held) is asyncio.TaskGroup:
                held._parent_task = task  # type: ignore[attr-defined]


def anyio_scope(task: object) -> Any:
    """Return the innermost anyio cancel scope that a task is in, if any."""
    states = getattr(sys.modules.get("anyio._backends._asyncio"), "_task_states", None)
    return getattr(states.get(task), "cancel_scope", None) if states else None


def hand_over_anyio_scopes(old: asyncio.Task[Any], new: asyncio.Task[Any], kept: Any) -> None:
    """Move to `new` the cancel scopes that `old` has entered inside the scope `kept`.

    anyio insists that a task leaves its scopes in order, so `old` could never leave `kept`.
    """
    innermost = scope = anyio_scope(old)
    inner = []
    while scope is not None and scope is not kept:
        inner.append(scope)
        scope = scope._parent_scope
    if not inner or scope is not kept:
        return
    for scope in [scope for scope in inner if scope._host_task is old]:
        scope._host_task = new
        while getattr(scope, "_pending_uncancellations", 0):
            scope._pending_uncancellations -= 1
            uncancel(old)
    innermost._tasks.discard(old)
    innermost._tasks.add(new)
    inner[-1]._parent_scope = None
    if kept is not None:
        kept._child_scopes.discard(inner[-1])
        kept._tasks.add(old)
    backend = sys.modules["anyio._backends._asyncio"]
    backend._task_states[old].cancel_scope = kept
    backend._task_states[new] = backend.TaskState(None, innermost)
