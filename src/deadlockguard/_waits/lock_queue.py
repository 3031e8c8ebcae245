"""The order in which a lock serves its waiters: by priority, inherited and aged."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from deadlockguard._core.activity import Activity
from deadlockguard._core.deadlock_rules import inherited_priority, rank
from deadlockguard._core.runtime import runtime
from deadlockguard._core.wait_graph import Wait
from deadlockguard._cpython.thread_or_task import ThreadOrTask

if TYPE_CHECKING:
    from deadlockguard._waits.locks import Semaphore


class _Held(dict[ThreadOrTask, "list[Semaphore]"]):
    """The locks that each thread or task holds, in the order that it took them."""


class _Ranked(set[Wait]):
    """The waiters whose priority is not the default. Without any, none can inherit."""


held = runtime.part(_Held)
_ranked = runtime.part(_Ranked)


class Queue:
    """Among equals the first has waited longest, so only it and those that may inherit compete."""

    def __init__(self) -> None:
        self.size = 0
        self._by_priority: dict[int, OrderedDict[Wait, None]] = {}
        self._holding: dict[Wait, None] = {}

    def add(self, wait: Wait) -> None:
        self._by_priority.setdefault(wait.priority, OrderedDict())[wait] = None
        self.size += 1
        if wait.priority:
            _ranked.add(wait)
        if _kept(wait.runs_on, wait.activity):
            self._holding[wait] = None

    def discard(self, wait: Wait) -> None:
        equals = self._by_priority.get(wait.priority)
        if equals is None or wait not in equals:
            return
        del equals[wait]
        if not equals:
            del self._by_priority[wait.priority]
        self.size -= 1
        _ranked.discard(wait)
        self._holding.pop(wait, None)

    def contenders(self) -> list[Wait]:
        firsts = [next(iter(equals)) for equals in self._by_priority.values()]
        return [*firsts, *self._holding] if _ranked else firsts

    def first(self, now: float) -> Wait:
        contenders = self.contenders()
        if len(contenders) == 1:
            return contenders[0]
        return max(contenders, key=lambda wait: rank(priority_of(wait), now - wait.began))


def priority_of(wait: Wait) -> int:
    """Return a waiter's priority, with what it inherits."""
    return inherited_priority(wait, lambda w: w.priority, lambda w: behind(w.runs_on, w.activity))


def behind(runs_on: ThreadOrTask, activity: Activity | None) -> Iterable[Wait]:
    """Return the strongest waiters for each lock that this owner keeps."""
    return (wait for lock in _kept(runs_on, activity) for wait in lock.queue.contenders())


def holdings(activity: Activity) -> list[Semaphore]:
    """Return the locks that an activity took on its own thread or task and still holds."""
    mine = activity.runs_on, activity
    return [lock for lock in held.get(activity.runs_on, [])[:] if mine in lock.holders]


def _kept(runs_on: ThreadOrTask, activity: Activity | None) -> list[Semaphore]:
    """Return what stays locked until this owner goes on: its own locks and its callers'."""
    locks = held.get(runs_on, [])[:]
    for caller in activity.lineage() if activity else ():
        if caller.runs_on != runs_on and caller.runs_on in held:
            locks += holdings(caller)
    return locks
