"""The watchdog's duty of ending the threads and requests of stopped calls.

A stopped thread may be running, or blocked where it cannot be woken. So it is looked at again,
less and less often, until it has left the stopped call.
The exit waits a moment for that, since a worker is a daemon and its clean-up would be cut short.
"""

from __future__ import annotations

import asyncio
import atexit
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType

from deadlockguard._core import clock, contexts
from deadlockguard._core.activity import Activity, active, is_running, within
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._cpython import pools, readings, stacks, tasks
from deadlockguard._cpython.thread_or_task import ThreadOrTask
from deadlockguard._model.durations import NEVER
from deadlockguard.errors import Abandoned, IncidentError

#: These bound the seconds between two looks at a thread.
_SOONEST, _LATEST = 0.02, 10.0
#: One round unwinds threads for this many seconds at most.
_TURN = 0.02
#: Stopped code gets this many seconds to unwind before we do without it.
_PATIENCE = 0.2
#: It may hold its locks, and hold up the exit, for this many seconds.
UNWINDING = 1.0


@dataclass
class _Target:
    thread: int
    activity: Activity
    #: This is the pool's job, if the thread is not the activity's own.
    job: pools.PoolJob | None = None
    since: float = 0.0
    due: float = 0.0
    is_unwound: bool = False

    @property
    def key(self) -> tuple[int, object]:
        return self.thread, self.activity if self.job is None else self.job.future

    def own_frames(self, frames: list[FrameType]) -> list[FrameType]:
        """Return the frames of the stopped call, or none if the thread has left it."""
        first = self.activity.frame if self.job is None else self.job.frame
        return next((frames[i:] for i, frame in enumerate(frames) if frame is first), [])


class Unwinding:
    def __init__(self) -> None:
        self._targets: dict[tuple[int, object], _Target] = {}
        #: This is when the latest target was added, by the real clock.
        self._added_at = 0.0
        self._waits_at_exit = False

    def in_child(self) -> None:
        self._targets.clear()

    def add(self, activity: Activity) -> None:
        self._add(_Target(activity.thread, activity))

    def add_jobs(
        self,
        stopped: Activity,
        awaited: Collection[ThreadOrTask] = (),
        loops: Collection[asyncio.AbstractEventLoop] = (),
    ) -> None:
        """Keep the jobs of a stopped call from holding up their pools and the exit."""
        loops_pools = [pools.default_pool(loop) for loop in loops]
        jobs = pools.jobs()
        waited = {each: jobs[each] for each in awaited if isinstance(each, int) and each in jobs}
        for thread, job in (contexts.jobs_under(stopped) | waited).items():
            if not getattr(runtime.innermost.get(thread), "fenced", True):
                continue  # The thread is running a guarded call that goes on.
            owner = None if job.context is None else job.context.get(active)
            if job.context is not None and (owner is None or not owner.fenced):
                continue  # The job is another caller's.
            owner = owner if within(owner, stopped) else None
            if thread in awaited or (owner and owner.includes(thread)):
                job.detach(replace=job.serves_a_loop() or job.runs_in(loops_pools))
                # Any other job may be a worker that the call only started, and that serves others.
                ends_with_it = thread in awaited or job.is_in_a_closing_pool() or job.is_given_up()
                if owner and ends_with_it and thread not in runtime.innermost:
                    self._add(_Target(thread, owner, job))

    def _add(self, target: _Target) -> None:
        if target.key in self._targets:
            return
        target.since, self._added_at = clock.now(), time.monotonic()
        self._targets[target.key] = target
        if not self._waits_at_exit:
            self._waits_at_exit = True
            atexit.register(self._wait_for_clean_up)
        runtime.watchdog.wake_by(target.since)

    def _wait_for_clean_up(self) -> None:
        end = self._added_at + UNWINDING
        while self._targets and time.monotonic() < end:
            time.sleep(_SOONEST / 4)

    def __call__(self, now: float) -> float:
        due = [target for target in list(self._targets.values()) if target.due <= now]
        innermost = stacks.innermost_frames() if due else {}
        turn_ends = time.thread_time() + _TURN
        looked_at = []
        with readings.shared():
            for target in due:
                # Each gets its first look at once, so that stops can never outrun unwinding.
                if target.due and time.thread_time() > turn_ends:
                    continue
                target.due = now + min(max((now - target.since) / 4, _SOONEST), _LATEST)
                frames = stacks.thread_frames(innermost.get(target.thread))
                if self._is_done_with(target, target.own_frames(frames), now):
                    del self._targets[target.key]
                looked_at.append(target.activity)
        _close_requests([activity for activity in looked_at if activity.requests])
        return min((target.due for target in list(self._targets.values())), default=NEVER)

    def _is_done_with(self, target: _Target, frames: list[FrameType], now: float) -> bool:
        if tasks.joined_in(frames, timed=True):
            with mutex:  # It may be closing a pool, whose queued jobs start as the others end.
                self.add_jobs(target.activity)
        if frames and not target.is_unwound:
            self._unwind(target, frames)
        if frames and target.job is None and now - target.since >= _PATIENCE:
            release_callers([target.activity])
        return not frames

    def _unwind(self, target: _Target, frames: list[FrameType]) -> None:
        from deadlockguard._cpython.unwind import unwind  # It loads ctypes, which few runs need.

        inner = runtime.innermost.get(target.thread if target.job else target.activity.runs_on)
        if inner is not None and (not inner.fenced or inner.thread != target.thread):
            return  # The thread is running healthy work, or is about to be woken by a stop.
        called = [f for f in frames if stacks.origin(f.f_code.co_filename) != "standard"]
        if not called or _is_our_own_wait(called[-1], frames[0]):
            return
        if unwind(target.thread, frames, Abandoned):
            target.is_unwound = True
            for caller in inner.lineage() if inner else ():
                if same := self._targets.get((target.thread, caller)):
                    same.is_unwound = True


def _is_our_own_wait(caller: FrameType, entrance: FrameType) -> bool:
    """Tell whether the guard's own code made the blocked call. That code ends its own waits."""
    return caller is not entrance and stacks.origin(caller.f_code.co_filename) == "ours"


def _close_requests(stopped: list[Activity]) -> None:
    if not stopped:
        return
    with mutex:  # Closing takes it, and each turn would queue behind all the callers just woken.
        for activity in stopped:
            for request, made_by in list((activity.requests or {}).items()):
                if activity.includes(made_by):
                    activity.end_request(request)
                    request.close()


def can_release_caller(activity: Activity) -> bool:
    """Tell whether it runs in place on a framework's pool, whose future can carry its error."""
    parent, work = activity.parent, activity.work
    if activity.moved or activity.is_async or activity.outer is not None or parent is None:
        return False
    if work.policy.in_place or work.moves or not is_running(parent):
        return False
    if work.kind == "function" and not parent.work.joins:
        return False  # The pool is the user's own.
    job = pools.jobs().get(activity.thread) if activity.runs_on == activity.thread else None
    return type(job) is pools.PoolJob  # anyio would fail on a future that is already settled.


def release_callers(stopped: list[Activity]) -> None:
    """Let the framework go on without stopped activities that are stuck on its threads.

    The first error may end the run, which then joins its pool. So all the threads leave it first.
    """
    with mutex:
        failures = [failure for activity in stopped if (failure := _leave_behind(activity))]
    for failure in failures:
        # A future's callbacks are the framework's code, which must not run on the watchdog.
        runtime.workers.start(failure)


def _leave_behind(activity: Activity) -> Callable[[], None] | None:
    """Return the function that gives its caller the error."""
    verdict = activity.verdict
    if not isinstance(verdict, IncidentError) or activity.over or activity.frame is None:
        return None
    job = pools.jobs().get(activity.thread) if can_release_caller(activity) else None
    if job is None:
        return None
    for member in reversed(activity.family()):
        if member.caller == activity.thread:
            member.finish()
            member.close()
    job.detach(replace=True)
    return lambda: _fail(job, verdict)


def _fail(job: pools.PoolJob, error: IncidentError) -> None:
    with suppress(Exception):  # The call has just returned after all.
        job.fail(error)
