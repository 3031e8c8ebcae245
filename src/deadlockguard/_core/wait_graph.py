"""The wait-for graph.

It has two kinds of vertex. An owner is a strand together with an activity: it holds locks and
produces values. A wait, or a gate, stands between an owner and those that it waits for. Edges are
not stored. They are read from the state of locks and activities whenever a wait is checked.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from deadlockguard._core import clock, watchdog
from deadlockguard._core.activity import Activity, current, inside, within
from deadlockguard._core.deadlock_rules import FREE, Need, Standing
from deadlockguard._cpython import stacks
from deadlockguard._cpython.thread_or_task import ThreadOrTask, current_thread_or_task, name_of
from deadlockguard._model.durations import NEVER

if TYPE_CHECKING:
    from deadlockguard._model.incident import Party
    from deadlockguard.errors import IncidentError

Owner: TypeAlias = "tuple[ThreadOrTask, Activity | None]"
Vertex: TypeAlias = "Owner | Wait | Gate"

#: The guarded wait that each strand is blocked in.
waits: dict[ThreadOrTask, Wait] = {}
#: The same waits, by activity.
waits_of: dict[Activity | None, dict[Wait, None]] = {}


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
    """One strand, blocked. Subclasses say for what. Every method is called under the mutex."""

    #: Whether its blockers hold the thing named by `label`.
    is_lock = False
    #: If so, only another wait's start can put it in a deadlock, and it needs no further check.
    has_one_blocker = False
    #: Whether it can be made to raise, so that its owner unwinds.
    unwinds = True
    #: The name of the activity that is to provide what it waits for.
    by: str | None = None
    #: Whether it has a default to return instead.
    has_default = False
    fix = ""
    #: "host:pid", if it is a wait across workers.
    worker: str | None = None

    done = False
    expired = False
    result: Any = None
    error: BaseException | None = None
    is_async = False
    #: Wakes the strand. False if its event loop has closed.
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
        """What must go on for this wait to end. FREE unless that is certain."""
        return FREE

    def holders_elsewhere(self) -> list[Party]:
        """Those outside this process's graph that are known to hold what it waits for."""
        return []

    def enlist(self) -> None:
        """Join whatever queue will end the wait, or end it now."""

    def withdraw(self) -> None:
        """Leave that queue."""

    def undo(self) -> None:
        """Give back what was granted to a strand that is no longer there to use it."""

    def review(self, now: float) -> None:
        """End the wait if it is in vain. Called before it blocks, and from time to time after."""

    def expire(self) -> None:
        """End the wait, because its time is up."""
        self.resolve(None)

    def fail(self, error: IncidentError) -> None:
        """End the wait as the victim of an incident."""
        self.resolve(error=error)

    def begin(self) -> None:
        waits[self.runs_on] = self
        waits_of.setdefault(self.activity, {})[self] = None
        self.enlist()

    def resolve(self, result: Any = None, error: BaseException | None = None) -> None:
        self.done, self.result, self.error = True, result, error
        if waits.get(self.runs_on) is self:
            del waits[self.runs_on]
        if (siblings := waits_of.get(self.activity)) is not None:
            siblings.pop(self, None)
            if not siblings:
                del waits_of[self.activity]
        self.withdraw()
        if not self.signal():
            self.undo()

    def review_by(self, when: float) -> None:
        self.due = min(self.due, when)
        watchdog.wake_by(when)


def standing(activity: Activity | None, began: float) -> Standing:
    if activity is None or activity.work.kind == "block":
        return Standing(activity.priority if activity else 0, 2, -began)
    helpless = 0
    if not _recovers(activity):
        helpless = 1 if activity.parent and any(map(_recovers, activity.lineage())) else 2
    # A retry keeps its first start time. The same one then loses each time until the other is
    # through, so two that retry cannot take turns at failing each other.
    return Standing(activity.priority, helpless, -activity.born)


def _recovers(activity: Activity) -> bool:
    policy = activity.work.policy
    has_way_out = policy.fallback is not None or policy.retries > activity.attempt
    return has_way_out and not activity.committed


def who(strand: ThreadOrTask, activity: Activity | None) -> str:
    """The name that reports use for an owner."""
    if activity is not None and activity.work.kind == "block":
        activity = next((a for a in activity.lineage() if a.work.kind != "block"), None)
    return name_of(strand) if activity is None else activity.name


class View:
    """One reading of the graph.

    `sighted` adds the waits that the watchdog has read from stacks. A `thorough` view also looks
    for tasks and threads that might yet provide a value, which is too slow to do for every wait.
    """

    def __init__(
        self,
        sighted: Callable[[ThreadOrTask], Wait | None] = lambda _: None,
        *,
        thorough: bool = False,
    ) -> None:
        self.sighted, self.thorough = sighted, thorough

    def needs(self, vertex: Vertex) -> Need[Vertex]:
        if not isinstance(vertex, tuple):
            return vertex.needs(self)
        strand, activity = vertex
        wait = waits.get(strand)
        if (
            wait
            and activity
            and wait.activity is activity
            and not (wait.is_async or activity.children)
        ):
            return False, (wait,)  # the usual case, in short
        blockers = self.blockers(strand, activity)
        if not isinstance(strand, int) and not strand.done():
            # A task also waits for any other that is blocking their event loop.
            running = asyncio.current_task(strand.get_loop())
            if running is not None and running is not strand:
                blockers += self.blockers(running, None, sync_only=True)
        return False, blockers

    def blockers(
        self, strand: ThreadOrTask, activity: Activity | None, *, sync_only: bool = False
    ) -> list[Vertex]:
        """What keeps `strand` from getting back to `activity`.

        A pool thread may have moved on to other work since it took a lock. That work's waits do
        not count, because they say nothing of who will release the lock.
        """
        found: list[Vertex] = []
        wait = waits.get(strand) or self.sighted(strand)
        if wait and within(wait.activity, activity) and not (sync_only and wait.is_async):
            found.append(wait)
        inner = inside.get(strand)
        if inner is None or not within(inner, activity):
            return found
        while inner is not None and not (sync_only and inner.is_async):
            if inner.runs_on != strand and not inner.fenced:
                found.append(owner(inner))
            elif inner.work.joins:
                children = list(inner.children)
                found += [owner(c) for c in children if c.caller != strand and is_running(c)]
            inner = inner.outer if inner is not activity and inner.caller == strand else None
        return found


def is_running(activity: Activity) -> bool:
    return not activity.verdicts and activity.work.kind != "block"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=waits.clear)
    os.register_at_fork(after_in_child=waits_of.clear)
