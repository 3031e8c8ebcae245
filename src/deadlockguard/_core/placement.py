"""Where an activity's code runs, who waits for it, and what was part of its call at a stop.

`enter` and `leave` bracket each stretch in which a caller waits for it, of which a generator has
many. On a worker, `arrive` and `depart` bracket its code.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping
from types import FrameType
from typing import TYPE_CHECKING, cast

from deadlockguard._core.runtime import runtime
from deadlockguard._core.timer import Timer
from deadlockguard._cpython import pools, stacks
from deadlockguard._cpython.thread_or_task import ThreadOrTask, current_thread_or_task
from deadlockguard._model.durations import NEVER

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity
    from deadlockguard._core.work import Work

_innermost = runtime.innermost


class Placement:
    """This is a base class of `Activity` and not a field, which saves an object for each call."""

    # fmt: off
    __slots__ = (
        "_paused", "awaited", "caller", "frame", "is_async", "lost_at", "moved", "outer", "runs_on",
        "shared", "thread", "wake",
    )
    # fmt: on

    if TYPE_CHECKING:
        work: Work
        parent: Activity | None

    def __init__(self) -> None:
        #: `caller` waits for it. Its code runs on `runs_on`, which is on the thread `thread`.
        self.caller: ThreadOrTask = 0
        self.runs_on: ThreadOrTask = 0
        self.thread = 0
        #: This is the activity that `caller` was in before this one.
        self.outer: Activity | None = None
        #: While its code is running, this is the frame of ours that called it.
        self.frame: FrameType | None = None
        self.is_async = self.moved = False
        #: Calling this gives its caller control back.
        self.wake: Callable[[], object] | None = None
        #: From this time on, a stopped activity counts as left running with what it holds.
        self.lost_at = NEVER
        #: These threads and tasks were part of its call when it was stopped.
        self.awaited: Collection[ThreadOrTask] = ()
        #: These had its context too, but may serve other callers.
        self.shared: Collection[ThreadOrTask] = ()
        #: This is the caller's timer, for as long as this activity keeps it paused.
        self._paused: Timer | None = None

    def enter(self, frame: FrameType | None = None, *, is_async: bool = False) -> None:
        """Begin a stretch in which this thread or task waits for it. `frame` calls its code."""
        caller = self.caller = current_thread_or_task()
        self.is_async = is_async
        if frame is not None or not self.moved:
            self.runs_on, self.thread, self.moved = caller, threading.get_ident(), False
            self.frame = frame
        self.outer = _innermost.get(caller)
        _innermost[caller] = cast("Activity", self)
        above = self.parent if self.work.is_leaf or self.work.opens else None
        while above is not None and not above.work.is_leaf and not above.work.opens:
            above = above.parent
        if above is not None and above.work.pauses_for_children:
            above.timer.pause()
            self._paused = above.timer

    def leave(self) -> None:
        self.wake = None
        if not self.moved:
            self.frame = None
        if _innermost.get(self.caller) is self:  # This is not so for a coroutine left behind.
            if self.outer is None:
                del _innermost[self.caller]
            else:
                _innermost[self.caller] = self.outer
        self.outer = None
        paused, self._paused = self._paused, None
        if paused is not None:
            paused.resume()

    def move(self) -> None:
        """Note that its code will run on a worker."""
        self.moved = True

    def arrive(self, frame: FrameType) -> None:
        """Begin a stretch of its code on a worker. Call this on that worker."""
        self.runs_on = self.thread = threading.get_ident()
        self.frame = frame
        _innermost[self.thread] = cast("Activity", self)

    def depart(self) -> None:
        _innermost.pop(self.thread, None)
        self.wake = self.frame = None

    def wake_with(self, wake: Callable[[], object]) -> None:
        self.wake = wake

    def leave_running(self, lost_at: float, awaited: Mapping[ThreadOrTask, bool]) -> None:
        """Note the threads and tasks that were working for it, and whether each is shared."""
        self.lost_at = min(self.lost_at, lost_at)
        self.awaited = {*self.awaited, *(other for other in awaited if not awaited[other])}
        self.shared = {*self.shared, *(other for other in awaited if awaited[other])}

    def includes(self, runs_on: ThreadOrTask, thread: int = 0) -> bool:
        """Tell whether a thread or task that has this stopped activity's context is its call's."""
        thread = runs_on if isinstance(runs_on, int) else thread
        if runs_on == self.runs_on or runs_on in self.awaited or thread in self.awaited:
            return True
        if self.work.joins or not self.runs_on:
            return True
        if not isinstance(self.runs_on, int):
            job = pools.job_on(runs_on) if isinstance(runs_on, int) else None
            return job is not None and job.is_given_up()
        # Sync code cannot be cancelled, so it may go on to run an event loop or to use a pool.
        if thread == self.thread and self.frame is not None:
            return True
        job = pools.job_on(thread)
        return job is not None and (thread not in self.shared or job.is_awaited_only_by_closing())

    def frames(self) -> list[FrameType]:
        """Return the frames of its own code, down to any guarded call that it has made."""
        frames = stacks.frames_of(self.runs_on, self.thread)
        inner, below = _innermost.get(self.runs_on), set()
        while inner is not None and inner is not self:
            below.add(inner.frame)
            inner = inner.outer if inner.caller == self.runs_on else None
        start = next((i for i, frame in enumerate(frames) if frame is self.frame), 0)
        end = next((i for i, frame in enumerate(frames) if i > start and frame in below), None)
        return [f for f in frames[start:end] if stacks.origin(f.f_code.co_filename) != "ours"]
