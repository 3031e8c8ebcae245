"""One look at all stacks: who is blocked on a plain lock, thread or task, and who holds what."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from types import FrameType
from typing import Any
from weakref import ref

from deadlockguard._core import contexts, stopping
from deadlockguard._core.activity import Activity
from deadlockguard._core.deadlock_rules import Need
from deadlockguard._core.runtime import runtime
from deadlockguard._core.wait_graph import Owner, Vertex, View, Wait, is_running, standing, who
from deadlockguard._cpython import heap, lock_source, pools, stacks, tasks
from deadlockguard._cpython.thread_or_task import ThreadOrTask
from deadlockguard._waits.plain import attempts
from deadlockguard._waits.plain.claims import RLOCK, Claim, held_in, rlock_owner, wanted_in
from deadlockguard.errors import IncidentError

#: These tasks want no plain lock for as long as they await the same future. The references
#: are weak, or the watchdog would run the finalizers of what a finished task holds.
Uninvolved = dict[ref[asyncio.Task[Any]], ref[asyncio.Future[Any]]]


class InferredWait(Wait):
    """A wait that was read from a stack. It has no label if it is for a thread or a task."""

    def __init__(self, scene: Scene, runs_on: ThreadOrTask, blockers: Sequence[Vertex]) -> None:
        frames, claim = scene.frames(runs_on), scene.wants.get(runs_on)
        activity = scene.activity(runs_on)
        self.runs_on, self.activity, self.claim, self.blockers = runs_on, activity, claim, blockers
        self.name = who(runs_on, activity)
        self.label = claim.label if claim else ""
        self.site = claim.site if claim else stacks.best_site(frames)
        self.priority = activity.priority if activity else 0
        self.began = activity.timer.progress if activity else scene.now
        self.standing = standing(activity, self.began)
        self.is_lock = claim is not None
        self.is_async = not isinstance(runs_on, int) and runs_on not in scene.running
        self.unwinds = self.is_lock and self.is_async and bool(activity and is_running(activity))
        #: This is equal in two looks only if the waiter has not moved between them.
        self.place = runs_on, id(claim and claim.lock), *((id(f), f.f_lasti) for f in frames)

    def needs(self, view: View) -> Need[Vertex]:
        return False, self.blockers

    def fail(self, error: IncidentError) -> None:
        assert self.activity is not None
        stopping.stop(self.activity, error)
        if (
            self.is_async
            and not isinstance(self.runs_on, int)
            and self.runs_on != self.activity.runs_on
        ):
            with suppress(RuntimeError):  # The loop has closed.
                self.runs_on.get_loop().call_soon_threadsafe(self.runs_on.cancel)


class Scene:
    """Reads each stack only when the search for a deadlock gets to it."""

    def __init__(self, silent: list[Activity], now: float, uninvolved: Uninvolved) -> None:
        self.now = now
        loops = {a.runs_on.get_loop(): a.thread for a in silent if not isinstance(a.runs_on, int)}
        #: The tasks that are running, and so perhaps blocking their loop, with their threads.
        self.running = {
            t: thread for lp, thread in loops.items() if (t := asyncio.current_task(lp))
        }
        self._innermost = stacks.innermost_frames()
        self._innermost.pop(threading.get_ident(), None)
        self._threads = self._innermost.keys() - set(self.running.values())
        self._tasks = contexts.tasks_of(loops)
        self._inferred: dict[ThreadOrTask, InferredWait | None] = {}
        self.uninvolved: Uninvolved = {}
        unread = [task for task in self._tasks if self._may_want(task, uninvolved)]
        each: list[ThreadOrTask] = [*self._threads, *unread]
        wants = ((runs_on, wanted_in(self.frames(runs_on))) for runs_on in each)
        self.wants = {runs_on: claim for runs_on, claim in wants if claim is not None}

    def _may_want(self, task: asyncio.Task[Any], uninvolved: Uninvolved) -> bool:
        """Most tasks await the network. Until they move, they are not read a second time."""
        awaited = tasks.awaited_by(task)
        if awaited is None:
            return task in self.running
        if uninvolved.get(ref(task)) != ref(awaited) and tasks.awaits_a_lock(task):
            return True
        self.uninvolved[ref(task)] = ref(awaited)
        return False

    @cached_property
    def all(self) -> list[ThreadOrTask]:
        """The threads, and the tasks that may be in a deadlock. Few looks need these."""
        return [*self._threads, *filter(self._may_be_stuck, self._tasks)]

    def _may_be_stuck(self, task: asyncio.Task[Any]) -> bool:
        if tasks.awaited_by(task) is None:
            return task in self.running
        inner = runtime.innermost.get(task)
        if (
            task in runtime.waits
            or task in self.wants
            or (inner and (inner.moved or inner.children))
        ):
            return True
        return bool(tasks.joined_by(task))

    def frames(self, runs_on: ThreadOrTask) -> list[FrameType]:
        if isinstance(runs_on, int):
            return stacks.thread_frames(self._innermost.get(runs_on))
        if runs_on in self.running:
            return self.frames(self.running[runs_on])
        return list(stacks.task_frames(runs_on))

    def activity(self, runs_on: ThreadOrTask) -> Activity | None:
        activity = runtime.innermost.get(runs_on)
        if activity is not None and activity.runs_on != runs_on:
            activity = activity.outer
        if activity is not None:
            return activity
        return (
            self._by_thread.get(runs_on)
            if isinstance(runs_on, int)
            else contexts.task_activity(runs_on)
        )

    def inferred(self, runs_on: ThreadOrTask) -> InferredWait | None:
        if runs_on not in self._inferred:
            claim = self.wants.get(runs_on)
            blockers = self._holder(runs_on, claim) if claim else self._joined(runs_on)
            certain = blockers and not self._is_bounded(runs_on)
            self._inferred[runs_on] = InferredWait(self, runs_on, blockers) if certain else None
        return self._inferred[runs_on]

    def _holder(self, waiter: ThreadOrTask, wanted: Claim) -> list[Owner]:
        if type(wanted.lock) is RLOCK:
            thread = rlock_owner(wanted.lock)
            holders = {next((t for t, on in self.running.items() if on == thread), thread)}
            holders.discard(waiter)
        else:
            holders = {runs_on for runs_on, claim in self._claims.get(id(wanted.lock), ())}
        # Taking by hand a lock that one holds is a way to wait for another thread's signal.
        if len(holders) != 1 or (waiter in holders and not wanted.by_with):
            return []
        return [(runs_on, self.activity(runs_on)) for runs_on in holders]

    def _joined(self, runs_on: ThreadOrTask) -> list[Owner]:
        """Return the threads and tasks for whose end one is waiting."""
        if isinstance(runs_on, int) or runs_on in self.running:
            parts = tasks.joined_in(self.frames(runs_on))
            if runs_on in self.running:  # The thread waits for the main task, but a task does not.
                parts = [part for part in parts if not isinstance(part, asyncio.Task)]
        else:
            parts = tasks.joined_by(runs_on)
        others = (self._by_future.get(p) if isinstance(p, Future) else p for p in parts)
        return [(other, None) for other in others if other is not None]

    def _is_bounded(self, runs_on: ThreadOrTask) -> bool:
        """Tell whether the activity's own code will cancel this task's wait after a time."""
        activity = self.activity(runs_on)
        if isinstance(runs_on, int) or runs_on in self.running:
            return False
        frames = [] if activity is None else activity.frames()
        if activity is None or activity.runs_on is not runs_on:
            frames += self.frames(runs_on)
        return any(map(attempts.limits_time, frames))

    @cached_property
    def _claims(self) -> dict[int, list[tuple[ThreadOrTask, Claim]]]:
        """By lock, its holders among those that wait. A running one's names can change."""
        claims: dict[int, list[tuple[ThreadOrTask, Claim]]] = {}
        for runs_on in self.all:
            if self._is_waiting(runs_on):
                for claim in held_in(self.frames(runs_on)):
                    claims.setdefault(id(claim.lock), []).append((runs_on, claim))
        return claims

    def _is_waiting(self, runs_on: ThreadOrTask) -> bool:
        return bool(
            runs_on in self.wants or View().blockers(runs_on, None) or self._joined(runs_on)
        )

    @cached_property
    def _by_thread(self) -> dict[int, Activity | None]:
        return contexts.thread_activities()

    @cached_property
    def _by_future(self) -> dict[object, int]:
        return pools.threads_by_future()

    def is_as_read(self, locks: list[Any]) -> bool:
        """Tell whether these locks are in exactly the `with` statements that we took them to be in.

        Each such statement keeps its lock's bound `__exit__` alive. Counting those shows a name
        that was rebound elsewhere, and a holder that we missed. It walks the heap: do it last.
        """
        if sys.version_info >= (3, 14):  # It binds no method, so only the source can tell.
            claims = [claim for lock in locks for _, claim in self._claims.get(id(lock), ())]
            claims += [claim for claim in self.wants.values() if claim.lock in locks]
            files = ((claim.node, claim.frames[-1].f_code.co_filename) for claim in claims)
            return not any(lock_source.is_rebound_somewhere(*both) for both in files)
        exits = heap.entered_by_with(locks)
        for lock in locks:
            claims = [claim for _, claim in self._claims.get(id(lock), ())]
            wanted = [claim for claim in self.wants.values() if claim.lock is lock]
            actual = sum(other is lock for other in exits)
            waiting = sum(claim.by_with for claim in wanted)
            if type(lock) is RLOCK:  # Its holder is known for certain.
                if actual < waiting:
                    return False
            elif actual != waiting + sum(claim.by_with for claim in claims):
                return False
        return True
