"""An activity is one guarded call in progress.

Guarantees:
- An activity either finishes or is stopped, never both. Whoever appends to `_verdicts` first has
  decided, so the healthy path takes no lock.
- Only its own methods change its state, which is two flags that are each set once.
- The fence of a stopped activity ends at its call. A thread or task that the call merely started,
  and that may be serving other callers, no longer belongs to it.

`with activity:` is the time in which its clocks run and it can be stopped. `close` ends its
membership of the run, after any recovery. Its clocks are in `timer.py`, and where it runs is in
`placement.py`.
"""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import Context, ContextVar, copy_context
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from typing_extensions import Self

from deadlockguard._core import clock
from deadlockguard._core.durations import qualified
from deadlockguard._core.placement import Placement
from deadlockguard._core.runs import Run
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._core.timer import WORTH_TELLING, Timer
from deadlockguard._cpython import signals, stacks
from deadlockguard._cpython.thread_or_task import ThreadOrTask, current_thread_or_task
from deadlockguard._model.durations import AUTO
from deadlockguard._model.incident import Incident, Party
from deadlockguard._model.policy import DEFAULT, Mode
from deadlockguard.errors import Abandoned

if sys.version_info < (3, 11):
    from exceptiongroup import BaseExceptionGroup

if TYPE_CHECKING:
    from deadlockguard._core.work import Work

T = TypeVar("T")

active: ContextVar[Activity | None] = ContextVar("deadlockguard_activity", default=None)

_live, _main_blocks = runtime.live, runtime.main_blocks
#: Most activities never have a child, so they share this until they do. It stays empty.
_NO_CHILDREN: dict[Activity, None] = {}


class PendingRequest(Protocol):
    """A wait for something outside the process, which a feature can describe and end."""

    def describe(self) -> str:
        """Return a clause such as "waiting for the first byte from api.example.com"."""

    def fix(self) -> str:
        """Return advice that fits the wait, as a sentence that starts in lower case."""

    def close(self) -> None:
        """End the wait, whose activity was stopped. The watchdog calls this: it must not block."""


class Activity(Placement):
    # fmt: off
    __slots__ = (
        "_covers", "_on_end", "_parts", "_verdicts", "attempt", "children", "context", "fenced",
        "has_yielded", "id", "lap", "last_request", "mode", "name", "note", "over", "parent",
        "priority", "requests", "run", "timer", "unsettled", "work",
    )
    # fmt: on

    def __init__(self, work: Work, after: Activity | None = None) -> None:
        """`after` is the failed attempt that this one retries or is the fallback for."""
        Placement.__init__(self)
        #: No other activity in this process ever has the same number.
        self.id = next(runtime.serials)
        self.name, self.work = work.name, work
        parent = current() if after is None else after.parent
        if parent is not None and parent.fenced and work.outlives_caller:
            parent = None
        self.parent: Activity | None = parent
        self.children = _NO_CHILDREN
        self.context = copy_context()
        #: It has been stopped, so its code may start nothing more.
        self.fenced: bool = False
        #: Its caller has stopped waiting for it. If it was stopped, its code may still be running.
        self.over: bool = False
        self._verdicts: list[BaseException | None] = []
        self.timer: Timer = Timer(None if parent is None else parent.timer)
        self._covers = work.endpoint
        self.has_yielded = False
        #: This is the note of its last heartbeat.
        self.note: str | None = None
        #: The loop detector keeps its state here.
        self.lap: Any = None
        self.requests: dict[PendingRequest, ThreadOrTask] | None = None
        #: For the last request that ended a long silence, this is when that began, and its text.
        self.last_request: tuple[float, str, str] | None = None
        #: An outermost activity sees these incidents delivered before it returns.
        self.unsettled: list[Incident] | None = None
        self._parts: dict[type, Any] | None = None
        self.attempt = 0
        self._on_end: tuple[Callable[[bool], object], ...] = ()
        if parent is None:
            self.mode: Mode = runtime.mode(work.mode)
            self.priority: int = work.priority or 0
        else:
            self.mode = parent.mode if work.mode is None else runtime.mode(work.mode)
            self.priority = parent.priority if work.priority is None else work.priority
        if after is not None:
            self._follow(after)
        elif parent is None or work.kind in ("run", "block"):
            self._open_run()
        else:
            self.run: Run = parent.run
        if work.is_leaf and self.run.inherited is not None:
            self.work = work.under(self.run.inherited)

    def _follow(self, failed: Activity) -> None:
        self.attempt, self.unsettled = failed.attempt + 1, failed.unsettled
        self._parts, self.timer.first_started = failed._parts, failed.timer.first_started
        self.run = failed.run.with_root(failed, self)

    def _open_run(self) -> None:
        if self.parent is None and self.mode != "off":
            runtime.hooks.run_opens()
        self.run = Run(self, self.parent.run if self.parent else None, self.work.opens)

    # Its state

    @property
    def verdict(self) -> BaseException | None:
        """The reason why it was stopped, if it was."""
        return self._verdicts[0] if self._verdicts else None

    @property
    def observes(self) -> bool:
        """Whether the guard must leave it alone, in observe mode or off."""
        return self.mode != "enforce"

    def __enter__(self) -> Self:
        # It joins before the check, so a stop either finds this child or is seen by it.
        self.join()
        if self.parent is not None and (self.parent.fenced or self.fenced):
            if self.work.outlives_caller and not self.fenced:
                self.leave_parent()
                return self.__enter__()
            self.stop(Abandoned())
            self.over = True
            raise Abandoned
        policy, timer = self.work.policy, self.timer
        limit = policy.timeout
        if limit is AUTO:
            limit = runtime.durations.limit(self.work.kind, self.qualified_name)
        timer.start(limit, policy.idle_timeout)
        if self.mode != "off":
            _live[self] = None
            timer.schedule()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Finish. If it was stopped first, its outcome gives way to the reason for that."""
        try:
            for callback in self._on_end:
                callback(error is None and not self.fenced)
        finally:
            self._on_end = ()
            verdict = self.finish()
        if verdict is None:
            if error is None and self.work.is_timed and self.mode != "off":
                timer = self.timer
                took = timer.progress - timer.started - timer.excused
                runtime.durations.add(self.work.kind, qualified(self.run.identity, self.name), took)
            elif error is not None and self.work.kind == "run":
                self._pass_on_deadline()
        elif isinstance(error, Abandoned) and isinstance(error.__context__, KeyboardInterrupt):
            # Ctrl-C ended a sleep that was being unwound, and our exception then took its place.
            raise error.__context__ from None
        elif error is not verdict and (error is None or self._is_from_the_stop(error)):
            if isinstance(error, Abandoned):
                signals.raise_again_if_lost(error)
            raise verdict from None

    def _pass_on_deadline(self) -> None:
        """Keep a bound on the sync code that a cancelled or failed run leaves running."""
        for child in list(self.children):
            if self.timer.deadline < child.timer.deadline and not child.work.outlives_caller:
                child.timer.limit, child.timer.deadline = self.timer.limit, self.timer.deadline
                child.timer.schedule()

    def _is_from_the_stop(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup):
            return all(map(self._is_from_the_stop, error.exceptions))
        # Sync code that runs an event loop is unwound by cancelling that loop's main task.
        is_unwound = isinstance(error, asyncio.CancelledError) and not self.is_async
        return is_unwound or isinstance(error, Exception | Abandoned)

    def finish(self) -> BaseException | None:
        """End its clocks. Return the reason why it was stopped, if it was."""
        self._verdicts.append(None)
        _live.pop(self, None)
        verdict = self._verdicts[0]
        if verdict is None:
            self.over = True
            self.timer.end()
        else:
            with mutex:  # The stop has recorded its incident by the time that it lets go.
                self.over = True
        return verdict

    def stop(self, verdict: BaseException) -> bool:
        """Fence this activity alone. Return False if it had already ended or been stopped."""
        with mutex:
            is_first = not self._verdicts
            self._verdicts.append(verdict)
            if not is_first or self._verdicts[0] is not verdict:
                return False
            self.fenced = True
            return True

    # Its place in the run

    def join(self) -> None:
        """Become a member of the parent and of the runs around it."""
        parent = self.parent
        if parent is None:
            return  # Its run knows it as the root.
        if parent.children is _NO_CHILDREN:
            with mutex:
                if parent.children is _NO_CHILDREN:
                    parent.children = {}
        parent.children[self] = None
        self.run.add(self)

    def open_untimed(self) -> None:
        """Begin as a scope that no caller waits for, such as a block. `finish` ends it."""
        self.caller, self.thread = current_thread_or_task(), threading.get_ident()
        self.join()
        if self.parent is not None and self.parent.fenced:
            self.stop(Abandoned())

    def close(self) -> None:
        parent = self.parent
        if parent is None:
            if self.over and not self.fenced and not self.requests:  # A stream may yet time out.
                self._let_go_of_caller(Context())
            return
        parent.children.pop(self, None)
        self.run.remove(self)
        if parent.over and not (parent.fenced or self.fenced):
            self.parent, self.timer.outer = parent.parent, parent.timer.outer
            self._let_go_of_caller(parent.context)

    def _let_go_of_caller(self, context: Context) -> None:
        """Without this, a call that schedules its successor would keep all earlier ones alive.

        And a root is in a cycle with its run, so its caller's context variables would be left to
        the garbage collector, which may run their finalizers on the watchdog.
        """
        self.context = context
        self.caller = self.runs_on = 0

    def leave_parent(self) -> None:
        """Go on alone, because it is not part of its parent's call, which is being stopped."""
        assert self.parent is not None
        self.parent.children.pop(self, None)
        self.run.remove(self)
        self.parent = self.timer.outer = None

    def covers(self, endpoint: Work) -> bool:
        """Tell, once, whether an adapter made this activity for that very decorated function."""
        if self._covers is not endpoint:
            return False
        self._covers = None
        return True

    def cover_nothing(self) -> None:
        self._covers = None

    # What it is doing

    def yield_item(self) -> None:
        """Stop its clocks while its consumer has an item. From now on it cannot be retried."""
        self.has_yielded = True
        self.timer.pause()

    def begin_request(self, request: PendingRequest) -> None:
        if self.requests is None:
            with mutex:
                self.requests = self.requests if self.requests is not None else {}
        self.requests[request] = current_thread_or_task()

    def end_request(self, request: PendingRequest) -> None:
        if self.requests is not None:
            self.requests.pop(request, None)
        if clock.now() - self.timer.progress >= WORTH_TELLING and not self.fenced:
            self.last_request = self.timer.progress, request.describe(), request.fix()

    def part(self, kind: type[T]) -> T:
        """Return a feature's state for this call, which later attempts at it share."""
        if self._parts is None:
            with mutex:
                self._parts = self._parts if self._parts is not None else {}
        found: T | None = self._parts.get(kind)
        return self._parts.setdefault(kind, kind()) if found is None else found

    def on_end(self, callback: Callable[[bool], object]) -> None:
        """Have `callback` told, on the caller's thread, whether this attempt has ended well.

        It is called while the activity can still be stopped.
        """
        self._on_end += (callback,)

    def incidents_to_settle(self) -> list[Incident]:
        self.unsettled = self.unsettled or []
        return self.unsettled

    # Questions about it

    @property
    def qualified_name(self) -> str:
        """Its name after that of its graph, crew or Flow, if that has one."""
        return qualified(self.run.identity, self.name)

    @property
    def labels(self) -> dict[str, Any]:
        """The labels of the runs around it. An inner run's win, but the outermost names `graph`."""
        runs = [run.labels for run in self.run.lineage() if run.labels]
        found = {name: value for labels in reversed(runs) for name, value in labels.items()}
        graphs = [labels["graph"] for labels in runs if "graph" in labels]
        return found | {"graph": graphs[-1]} if graphs else found

    def setting(self, name: str) -> Any:
        """Return a field of the nearest policy that gives it, from this activity's outwards."""
        caller: Activity | None = self
        while caller is not None:
            work = caller.work
            if name in (given := vars(work.policy)):
                return given[name]
            if work.opens is not None and name in (given := vars(work.opens.policy)):
                return given[name]
            caller = caller.parent
        return getattr(runtime.installed.policy if runtime.installed else DEFAULT, name)

    def lineage(self) -> Iterator[Activity]:
        """Yield this activity and those that it was called from, innermost first."""
        activity: Activity | None = self
        while activity is not None:
            yield activity
            activity = activity.parent

    def family(self) -> list[Activity]:
        """Return this activity and all that are in progress under it, outermost first."""
        found = [self]
        for activity in found:
            found.extend(list(activity.children))
        return found

    def party(self) -> Party:
        """Return its line in a report, before what it holds and waits for is filled in."""
        return Party(self.name, site=stacks.user_site(self.frames()))

    def __repr__(self) -> str:
        return f"<Activity {self.name!r}>"


def current() -> Activity | None:
    """Return the activity that this code belongs to."""
    activity = active.get()
    if activity is not None:
        return after_its_end(activity) if activity.fenced or activity.over else activity
    if _main_blocks:
        # A plain thread inherits no context, yet one started in a script's block is part of it.
        thread = threading.current_thread()
        return next((block for block, older in _main_blocks[::-1] if thread not in older), None)
    return None


def after_its_end(activity: Activity) -> Activity | None:
    """Decide where code belongs that still has the context of a stopped or finished activity."""
    if not activity.fenced:
        if activity.work.kind == "block" or not activity.run.root.over:
            return activity
    elif activity.includes(current_thread_or_task(), threading.get_ident()):
        return activity
    return next((a for a in activity.lineage() if not (a.fenced or a.over)), None)


def within(inner: Activity | None, outer: Activity | None) -> bool:
    """Tell whether `inner` is `outer` or was called from it. Everything is within None."""
    while inner is not outer and inner is not None:
        inner = inner.parent
    return inner is outer


def is_running(activity: Activity) -> bool:
    return not (activity.fenced or activity.over) and activity.work.kind != "block"


def here() -> Activity:
    """Return `current()`, for code that only ever runs in an activity."""
    activity = current() or active.get()
    assert activity is not None
    return activity


def check_fence() -> None:
    """Unwind this code if its activity has been stopped."""
    activity = active.get()
    if activity is not None and activity.fenced and current() is activity:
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
    activity.timer.touch(clock.now())
