"""An activity: one guarded call in progress.

Every guarded call passes through here, so the healthy path takes no lock. It relies on single dict
and list operations being atomic, and on readers taking copies.

The life of an activity: `with activity:` is the time that its clocks run and it can be stopped.
Within that, `enter` and `leave` bracket each stretch in which a caller waits for it, of which a
generator has many. `close` ends its membership of the run, after any recovery.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from threading import get_ident
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from deadlockguard._core import clock, watchdog
from deadlockguard._core.runs import Run, stirred
from deadlockguard._core.runtime import mutex
from deadlockguard._cpython import stacks
from deadlockguard._cpython.thread_or_task import ThreadOrTask, current_thread_or_task
from deadlockguard._model.durations import NEVER
from deadlockguard._model.frameworks import crewai_listener
from deadlockguard._model.incident import Party
from deadlockguard.errors import Abandoned

if TYPE_CHECKING:
    from deadlockguard._core.work import Work
    from deadlockguard._model.incident import Incident

#: Seconds of silence after which the watchdog starts to read an activity's stack.
QUIET = 0.5
#: Seconds that the code which follows a result gets, however near the deadline that result came.
_LEAST_LEFT = 0.1

active: ContextVar[Activity | None] = ContextVar("deadlockguard_activity", default=None)
live: dict[Activity, None] = {}
#: The innermost activity that each strand is running or waiting for.
inside: dict[ThreadOrTask, Activity] = {}
#: The open `run()` blocks of the main thread, each with the threads that are older than it.
main_blocks: list[tuple[Activity, frozenset[threading.Thread]]] = []

# Most activities never have either, so they share these until they do. Both stay empty.
_NO_CHILDREN: dict[Activity, None] = {}
NO_INCIDENTS: list[Incident] = []


def current() -> Activity | None:
    """The activity that this code belongs to."""
    activity = active.get()
    if activity is None and main_blocks:
        # A plain thread inherits no context, yet one started in a script's block is part of it.
        thread = threading.current_thread()
        return next((block for block, older in main_blocks[::-1] if thread not in older), None)
    return activity


class Activity:
    __slots__ = (
        *("work", "name", "parent", "run", "children", "priority", "context", "covers"),
        *("caller", "runs_on", "thread", "outer", "lender", "is_async", "moved", "resumed", "wake"),
        *("born", "started", "progress", "note", "deadline", "pauses", "paused_at"),
        *("verdicts", "fenced", "lost", "over", "attempt", "unsettled", "seen", "expiries"),
        *("yielded", "committed", "lap"),
    )

    def __init__(self, work: Work, after: Activity | None = None) -> None:
        """`after` is the failed attempt that this one retries or is the fallback for."""
        self.name = work.name
        self.work = work
        self.born = self.started = self.progress = clock.now()
        self.children = _NO_CHILDREN
        self.context = copy_context()
        self.covers = work.endpoint
        self.caller: ThreadOrTask = 0
        self.runs_on: ThreadOrTask = 0
        self.thread = self.attempt = self.pauses = 0
        self.outer: Activity | None = None
        self.lender: Activity | None = None
        self.is_async = self.moved = self.fenced = self.over = self.yielded = False
        #: Its result has been handed on, so no retry or fallback can take its place.
        self.committed = False
        #: When its coroutine was resumed, for as long as that is running.
        self.resumed: float | None = None
        #: Gives its caller control back.
        self.wake: Callable[[], object] | None = None
        self.note: str | None = None
        #: The loop detector's state.
        self.lap: Any = None
        #: `lost` is when, having been stopped, it counts as left running with what it holds.
        self.deadline = self.paused_at = self.lost = NEVER
        #: The first entry decides the race between finishing (None) and being stopped.
        self.verdicts: list[BaseException | None] = []
        #: The incidents that an outermost activity sees delivered before it returns.
        self.unsettled = NO_INCIDENTS
        #: What the watchdog remembers of it.
        self.seen: dict[str, float] | None = None
        #: Its progress when its waits began to expire, and the times at which they did.
        self.expiries: tuple[float, list[float]] | None = None
        self.parent: Activity | None = current() if after is None else after.parent
        self.run: Run = self._find_run() if after is None else after.run
        if after is not None:
            self.born, self.attempt, self.unsettled = after.born, after.attempt + 1, after.unsettled
            if self.run.root is after:
                self.run.root = self
        if work.is_leaf and self.run.lent is not None:
            self.work = work.under(self.run.lent)
        inherited = self.parent.priority if self.parent else 0
        self.priority: int = inherited if work.priority is None else work.priority

    def _find_run(self) -> Run:
        parent = self.parent
        if parent is None:
            if "crewai" in sys.modules:
                crewai_listener()()
            return Run(self, None, self.work.opens)
        if self.work.kind in ("run", "block"):
            return Run(self, parent.run, self.work.opens)
        return parent.run

    def join(self) -> None:
        """Become a member of the parent and of the runs around it."""
        if self.parent is None:
            return  # its run knows it as the root
        if self.parent.children is _NO_CHILDREN:
            with mutex:
                if self.parent.children is _NO_CHILDREN:
                    self.parent.children = {}
        self.parent.children[self] = None
        run: Run | None = self.run
        while run is not None:
            run.members.setdefault(self.name, {})[self] = None
            run = run.parent

    def close(self) -> None:
        parent = self.parent
        if parent is None:
            return
        parent.children.pop(self, None)
        caller = self.caller if isinstance(self.caller, int) else weakref.ref(self.caller)
        run: Run | None = self.run
        while run is not None:
            run.ended[self.name] = caller
            run.members.get(self.name, {}).pop(self, None)
            if run.expecting:
                soon = stirred[run] = clock.now() + 0.01  # by when the framework has moved on
                watchdog.wake_by(soon)
            run = run.parent
        if parent.over and not (parent.fenced or self.fenced):
            # Or a call that schedules its successor would keep all the earlier ones alive.
            self.parent, self.context = parent.parent, parent.context
            self.caller = self.runs_on = 0

    def __enter__(self) -> Self:
        self.join()  # before the check: a stop either finds this child or is seen by it
        if self.parent is not None and self.parent.fenced:
            self.over = True
            raise Abandoned
        timeout = self.work.policy.timeout
        now = self.started = clock.now()
        if not self.attempt:
            self.born = now
        if timeout is not None:
            self.deadline = now + timeout
        self.touch(now)
        live[self] = None
        self._schedule()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Finish. If it was stopped first, its outcome gives way to the reason for that."""
        self.verdicts.append(None)
        self.over = True
        live.pop(self, None)
        verdict = self.verdicts[0]
        if verdict is None:
            self.touch(clock.now())
        elif error is None or isinstance(error, Exception | Abandoned):
            with mutex:  # the stop has recorded its incident once it lets go
                raise verdict from None

    def enter(self) -> None:
        strand = self.caller = current_thread_or_task()
        if not self.moved:
            self.runs_on, self.thread = strand, get_ident()
        self.outer = inside.get(strand)
        inside[strand] = self
        if self.parent is not None and (self.work.is_leaf or self.work.opens):
            self._take_over_clock(self.parent)

    def leave(self) -> None:
        self.wake = None
        if inside.get(self.caller) is self:  # not so for a coroutine that was left behind
            if self.outer is None:
                del inside[self.caller]
            else:
                inside[self.caller] = self.outer
        self.outer = None
        if self.lender is not None:
            self.lender.resume()
            self.lender = None

    def _take_over_clock(self, above: Activity | None) -> None:
        while above is not None and not above.work.is_leaf and not above.work.opens:
            above = above.parent
        if above is not None and above.work.lends:
            above.pause()
            self.lender = above

    def touch(self, now: float) -> None:
        """Note progress, which is also progress for everything that waits on this."""
        activity: Activity | None = self
        while activity is not None:
            activity.progress = now
            activity = activity.parent

    def pause(self) -> None:
        with mutex:
            if not self.pauses:
                self.paused_at = clock.now()
            self.pauses += 1

    def resume(self) -> None:
        with mutex:
            if self.pauses == 1:
                now = self.progress = clock.now()
                self.deadline += now - self.paused_at
            self.pauses -= 1
        self._schedule()

    def commit(self) -> bool:
        """Make its result final, so that more code can run in it without another handover.

        False if a limit is so near that a stop may be under way, or was lent by a stand-in that is
        about to step down. That code then needs an activity of its own.
        """
        idle = self.work.policy.idle_timeout
        with mutex:
            now = clock.now()
            limit = self.deadline if idle is None else min(self.deadline, self.progress + idle)
            self.committed = limit - now > _LEAST_LEFT and not (self.verdicts or self.run.stand_ins)
            self.touch(now)
        return self.committed

    def time_left(self) -> float:
        return self.deadline - (self.paused_at if self.pauses else clock.now())

    def shorten(self, time_left: float) -> None:
        """Go on with no more time than an earlier activity had left."""
        if self.deadline != NEVER:
            self.deadline = min(self.deadline, self.started + max(time_left, _LEAST_LEFT))
            watchdog.wake_by(self.deadline)

    def _schedule(self) -> None:
        idle = self.work.policy.idle_timeout
        quiet = QUIET if idle is None or idle > QUIET else idle
        watchdog.wake_by(min(self.deadline, self.progress + quiet))

    def lineage(self) -> Iterator[Activity]:
        """This activity and those that it was called from, innermost first."""
        activity: Activity | None = self
        while activity is not None:
            yield activity
            activity = activity.parent

    def family(self) -> list[Activity]:
        """This activity and all that are in progress under it, outermost first."""
        found = [self]
        for activity in found:
            found.extend(list(activity.children))
        return found

    def calls_below(self) -> int:
        """How many guarded calls its strand is inside of, within this one."""
        inner, calls = inside.get(self.runs_on), 0
        while inner is not None and inner is not self:
            calls += inner.runs_on == self.runs_on
            inner = inner.outer if inner.caller == self.runs_on else None
        return calls if inner is self else 0

    def party(self) -> Party:
        """Its line in a report, before what it holds and waits for is filled in."""
        return Party(self.name, site=stacks.site_of(self))

    def __repr__(self) -> str:
        return f"<Activity {self.name!r}>"


def within(inner: Activity | None, outer: Activity | None) -> bool:
    """Whether `inner` is `outer` or was called from it. Everything is within None."""
    while inner is not outer and inner is not None:
        inner = inner.parent
    return inner is outer


def here() -> Activity:
    """`current`, for code that only ever runs in an activity."""
    activity = current()
    assert activity is not None
    return activity


def check_fence() -> None:
    """Unwind this code if its activity has been stopped."""
    activity = active.get()
    if activity is not None and activity.fenced:
        raise Abandoned


def heartbeat(note: str | None = None) -> None:
    """Report progress, which postpones `idle_timeout`. Outside an activity it does nothing."""
    activity = current()
    if activity is None:
        return
    if activity.fenced:
        raise Abandoned
    if note is not None:
        activity.note = note
    activity.touch(clock.now())


def _forget_in_child() -> None:
    # The parent process is watching these. Their threads and callers do not exist here.
    live.clear()
    inside.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
