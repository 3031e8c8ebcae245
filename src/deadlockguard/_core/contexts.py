"""Finds the threads and tasks that work for an activity, by their contexts and their waits."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from deadlockguard._core.activity import Activity, active, within
from deadlockguard._core.runtime import runtime
from deadlockguard._cpython import pools, readings, stacks, tasks
from deadlockguard._cpython.thread_or_task import ThreadOrTask, running_loop

#: A coroutine that has not yielded for this many seconds is blocking its event loop.
BLOCKING = 0.05


def owners(root: Activity) -> Iterator[tuple[ThreadOrTask, Activity]]:
    """Yield every task and thread that has the context of `root` or of an activity under it."""
    running = running_loop()
    loops = loops_of(root.family()) | ({running} if running else set())
    found: list[tuple[ThreadOrTask, Activity | None]] = [*thread_activities().items()]
    found += [(task, task_activity(task)) for task in tasks_of(loops)]
    return ((runs_on, a) for runs_on, a in found if a is not None and within(a, root))


def loops_of(activities: list[Activity]) -> set[asyncio.AbstractEventLoop]:
    return {a.runs_on.get_loop() for a in activities if not isinstance(a.runs_on, int)}


def tasks_of(loops: Iterable[asyncio.AbstractEventLoop]) -> list[asyncio.Task[Any]]:
    return [task for loop in loops for task in asyncio.all_tasks(loop)]


def task_activity(task: asyncio.Task[Any]) -> Activity | None:
    context = tasks.context_of(task)
    return None if context is None else context.get(active)


def thread_activities() -> dict[int, Activity | None]:
    return {thread: context.get(active) for thread, context in pools.thread_contexts().items()}


def waited_for(runs_on: ThreadOrTask) -> list[ThreadOrTask | None]:
    """Return the threads and tasks for which one is waiting, perhaps with a time limit.

    None stands for a future on which no thread of a standard pool is working.
    """
    if isinstance(runs_on, int):
        parts = tasks.joined_in(stacks.frames_of(runs_on), timed=True)
    else:
        parts = tasks.joined_by(runs_on, timed=True)
        if not parts and (job := tasks.anyio_job_of(runs_on)) is not None:
            return [pools.threads_by_future().get(job)]
    return _runners(parts)


def _runners(parts: list[Any]) -> list[ThreadOrTask | None]:
    threads = pools.threads_by_future() if any(isinstance(p, Future) for p in parts) else {}
    return [threads.get(part) if isinstance(part, Future) else part for part in parts]


def all_waited_for(runs_on: ThreadOrTask) -> dict[ThreadOrTask, bool]:
    """Return those, and the ones that they are waiting for in turn, with whether each is shared."""
    found: dict[ThreadOrTask, bool] = {}
    unread = [runs_on]
    while unread:
        waiter = unread.pop()
        shared = _behind_shared_futures(waiter)
        for other in waited_for(waiter):
            if other and other != runs_on and other not in found:
                found[other] = other in shared or is_shared(other)
                unread += [] if found[other] else [other]
    return found


def _behind_shared_futures(waiter: ThreadOrTask) -> set[ThreadOrTask | None]:
    """A cached `gather` or `run_in_executor` is shared, though each part has one waiter."""
    waits = [] if isinstance(waiter, int) else tasks.shared_futures(waiter, serves_others)
    return set(_runners([part for _, future in waits for part in tasks.parts_of(future)]))


def is_shared(runs_on: ThreadOrTask) -> bool:
    """Tell whether the result of a task or a pool's thread is meant for more than one caller."""
    if not isinstance(runs_on, int):
        return tasks.is_shielded(runs_on) or serves_others(runs_on)
    job = pools.jobs().get(runs_on)
    return job is not None and job.waiters() > 1


def serves_others(future: asyncio.Future[Any]) -> bool:
    """Tell whether code outside every stopped call is awaiting a future, or has started it."""
    callers = (context.get(active) for context in tasks.interested_in(future))
    return any(a is None or not any(each.fenced for each in a.lineage()) for a in callers)


def jobs_under(activity: Activity) -> dict[int, pools.PoolJob]:
    """Return, by thread, the pool jobs that have the context of an activity or of one under it."""
    return readings.read(_jobs_by_activity).get(activity, {})


def _jobs_by_activity() -> dict[Activity, dict[int, pools.PoolJob]]:
    found: dict[Activity, dict[int, pools.PoolJob]] = {}
    for thread, job in pools.jobs().items():
        owner = None if job.context is None else job.context.get(active)
        for caller in owner.lineage() if owner else ():
            found.setdefault(caller, {})[thread] = job
    return found


def only_started(activity: Activity, awaited: Collection[ThreadOrTask]) -> list[int]:
    """Return the threads of the jobs that a call has started, but is not collecting."""
    jobs = pools.jobs()
    collected = [jobs[thread] for thread in awaited if isinstance(thread, int) and thread in jobs]
    return [
        thread
        for thread, job in jobs_under(activity).items()
        if not job.waiters() and not job.shares_a_pool_with(collected)
    ]


def is_one_call(runs_on: ThreadOrTask, thread: int = 0) -> bool:
    """Tell whether a thread or task has no code of the user's around its guarded call."""
    for frame in stacks.frames_of(runs_on, thread):
        origin = stacks.origin(frame.f_code.co_filename)
        if origin == "ours":
            return True
        if origin != "standard":
            return False
    return False


def blocker_of(activity: Activity, now: float) -> Activity | None:
    """Return the activity whose coroutine has kept this one's event loop from running."""
    if isinstance(activity.runs_on, int):
        return None
    running = asyncio.current_task(activity.runs_on.get_loop())
    inner = None if running is None else runtime.innermost.get(running)
    while inner is not None and inner.timer.resumed is None:
        inner = inner.outer
    resumed = None if inner is None else inner.timer.resumed
    return inner if resumed is not None and now - resumed >= BLOCKING else None
