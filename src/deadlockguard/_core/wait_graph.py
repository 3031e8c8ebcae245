"""The wait-for graph.

It has two kinds of vertex. An owner is a thread or task together with an activity: it holds locks
and produces values. A wait, or a gate, stands between an owner and those that it waits for. Edges
are not stored. They are read from the state of locks and activities when a wait is checked.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from deadlockguard._core import clock
from deadlockguard._core.activity import Activity, current, is_running, within
from deadlockguard._core.deadlock_rules import FREE, Need, Standing
from deadlockguard._core.runtime import runtime
from deadlockguard._cpython import stacks
from deadlockguard._cpython.thread_or_task import ThreadOrTask, current_thread_or_task, name_of
from deadlockguard._model.durations import NEVER

if TYPE_CHECKING:
    from deadlockguard._model.incident import Party
    from deadlockguard.errors import IncidentError

Owner: TypeAlias = "tuple[ThreadOrTask, Activity | None]"
Vertex: TypeAlias = "Owner | Wait | Gate"

__all__ = ["Gate", "Owner", "Vertex", "View", "Wait", "is_running", "owner", "standing", "who"]


def owner(activity: Activity) -> Owner:
    return activity.runs_on, activity


class Gate:
    """A framework's hidden wait: a step barrier needs all of `blockers`, a pool slot any one."""

    def __init__(
        self, label: str, blockers: Sequence[Vertex], *, any_of: bool = False, fix: str = ""
    ) -> None:
        self.label, self.blockers, self.any_of, self.fix = label, blockers, any_of, fix

    def needs(self, view: View) -> Need[Vertex]:
        return self.any_of, self.blockers


class Wait:
    """A thread or task that is blocked. Every method is called under the mutex."""

    #: This says whether its blockers hold the thing named by `label`.
    is_lock = False
    #: If so, only another wait's start can put it in a deadlock, and it needs no further check.
    has_one_blocker = False
    #: This says whether it can be made to raise, so that its owner unwinds.
    unwinds = True
    #: This is the name of the activity that is to provide what it waits for.
    by: str | None = None
    #: This says whether it has a default to return instead.
    has_default = False
    fix = ""
    #: This is "host:pid", if it is a wait across workers.
    worker: str | None = None

    #: In observe mode, this is set once the deadlock that it is in has been reported.
    is_observed = False
    done = False
    expired = False
    result: Any = None
    error: BaseException | None = None
    is_async = False
    #: This wakes the waiter. It returns False if its event loop has closed.
    signal: Callable[[], bool]

    def __init__(self, label: str, timeout: float | None = None) -> None:
        self.label = label
        self.runs_on = current_thread_or_task()
        self.activity = current()
        self.name = who(self.runs_on, self.activity)
        self.site = stacks.calling_site()
        self.priority = self.activity.priority if self.activity else 0
        self.began = clock.now()
        self.standing = standing(self.activity, self.began)
        self.expires = NEVER if timeout is None else self.began + timeout
        self.due = self.expires

    def needs(self, view: View) -> Need[Vertex]:
        """Return what must go on for this wait to end. FREE unless that is certain."""
        return FREE

    def holders_elsewhere(self) -> list[Party]:
        """Return those outside this process's graph that are known to hold what it waits for."""
        return []

    def enlist(self) -> None:
        """Join whatever queue will end the wait, or end it now."""

    def withdraw(self) -> None:
        """Leave that queue."""

    def undo(self) -> None:
        """Give back what was granted to a waiter that is no longer there to use it."""

    def review(self, now: float) -> None:
        """End the wait if it is in vain. Called before it blocks, and from time to time after."""

    def expire(self) -> None:
        """End the wait, because its time is up."""
        self.resolve(None)

    def fail(self, error: IncidentError) -> None:
        """End the wait as the victim of an incident."""
        self.resolve(error=error)

    def begin(self) -> None:
        runtime.waits[self.runs_on] = self
        runtime.waits_of.setdefault(self.activity, {})[self] = None
        self.enlist()

    def resolve(self, result: Any = None, error: BaseException | None = None) -> None:
        self.done, self.result, self.error = True, result, error
        if runtime.waits.get(self.runs_on) is self:
            del runtime.waits[self.runs_on]
        if (siblings := runtime.waits_of.get(self.activity)) is not None:
            siblings.pop(self, None)
            if not siblings:
                del runtime.waits_of[self.activity]
        self.withdraw()
        if not self.signal():
            self.undo()

    @property
    def observes(self) -> bool:
        """Whether the guard must leave it alone, in observe mode or off."""
        return runtime.mode() != "enforce" if self.activity is None else self.activity.observes

    def review_by(self, when: float) -> None:
        self.due = min(self.due, when)
        runtime.watchdog.wake_by(when)


def standing(activity: Activity | None, began: float) -> Standing:
    if activity is None or activity.work.kind == "block":
        return Standing(activity.priority if activity else 0, 2, -began)
    helpless = 0
    if not _recovers(activity):
        helpless = 1 if activity.parent and any(map(_recovers, activity.lineage())) else 2
    # A retry keeps its first start time. The same one then loses each time until the other is
    # through, so two that retry cannot take turns at failing each other.
    return Standing(activity.priority, helpless, -activity.timer.first_started)


def _recovers(activity: Activity) -> bool:
    policy = activity.work.policy
    return policy.fallback is not None or policy.retries > activity.attempt


def who(runs_on: ThreadOrTask, activity: Activity | None) -> str:
    """Return the name that reports use for an owner."""
    if activity is not None and activity.work.kind == "block":
        activity = next((a for a in activity.lineage() if a.work.kind != "block"), None)
    return name_of(runs_on) if activity is None else activity.name


class View:
    """One reading of the graph.

    `inferred` adds the waits that the watchdog has read from stacks. A `thorough` view also looks
    for tasks and threads that might yet provide a value, which is too slow to do for every wait.
    """

    def __init__(
        self,
        inferred: Callable[[ThreadOrTask], Wait | None] = lambda _: None,
        *,
        thorough: bool = False,
    ) -> None:
        self.inferred, self.thorough = inferred, thorough

    def needs(self, vertex: Vertex) -> Need[Vertex]:
        if not isinstance(vertex, tuple):
            return vertex.needs(self)
        runs_on, activity = vertex
        wait = runtime.waits.get(runs_on)
        if (
            wait
            and activity
            and wait.activity is activity
            and not (wait.is_async or activity.children)
        ):
            return False, (wait,)  # This is the usual case, in short.
        blockers = self.blockers(runs_on, activity)
        if not isinstance(runs_on, int) and not runs_on.done():
            # A task also waits for any other that is blocking their event loop.
            running = asyncio.current_task(runs_on.get_loop())
            if running is not None and running is not runs_on:
                blockers += self.blockers(running, None, sync_only=True)
        return False, blockers

    def blockers(
        self, runs_on: ThreadOrTask, activity: Activity | None, *, sync_only: bool = False
    ) -> list[Vertex]:
        """Return what keeps `runs_on` from getting back to `activity`.

        A pool thread may have moved on to other work since it took a lock. That work's waits do
        not count, because they say nothing of who will release the lock.
        """
        found: list[Vertex] = []
        wait = runtime.waits.get(runs_on) or self.inferred(runs_on)
        if wait and within(wait.activity, activity) and not (sync_only and wait.is_async):
            found.append(wait)
        inner = runtime.innermost.get(runs_on)
        if inner is None or not within(inner, activity):
            return found
        while inner is not None and not (sync_only and inner.is_async):
            if inner.runs_on != runs_on and not inner.fenced:
                found.append(owner(inner))
            elif inner.work.joins:
                children = list(inner.children)
                found += [owner(c) for c in children if c.caller != runs_on and is_running(c)]
            inner = inner.outer if inner is not activity and inner.caller == runs_on else None
        return found
