"""One look at every strand: who is blocked on a plain lock, thread or task, and who holds what."""

from __future__ import annotations

import asyncio
import gc
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from types import BuiltinMethodType, FrameType, MethodType
from typing import Any

from deadlockguard._core import stopping
from deadlockguard._core.activity import Activity, inside
from deadlockguard._core.deadlock_rules import Need
from deadlockguard._core.wait_graph import (
    Owner,
    Vertex,
    View,
    Wait,
    is_running,
    standing,
    waits,
    who,
)
from deadlockguard._cpython import concurrency, lock_source, stacks
from deadlockguard._cpython.thread_or_task import ThreadOrTask
from deadlockguard._waits.plain import attempts
from deadlockguard._waits.plain.claims import RLOCK, Claim, held_in, rlock_owner, wanted_in
from deadlockguard.errors import IncidentError

#: The tasks that can be part of no deadlock for as long as they await the same future.
Dull = dict[asyncio.Task[Any], asyncio.Future[Any]]


class InferredWait(Wait):
    """A wait that was read from a stack. It has no label if it is for a thread or a task."""

    def __init__(self, scene: Scene, strand: ThreadOrTask, blockers: Sequence[Vertex]) -> None:
        frames, claim = scene.frames(strand), scene.wants.get(strand)
        activity = scene.activity(strand)
        self.runs_on, self.activity, self.claim, self.blockers = strand, activity, claim, blockers
        self.name = who(strand, activity)
        self.label = claim.label if claim else ""
        self.site = claim.site if claim else stacks.best_site(frames)
        self.priority = activity.priority if activity else 0
        self.began = activity.progress if activity else scene.now
        self.standing = standing(activity, self.began)
        self.is_lock = claim is not None
        self.is_async = not isinstance(strand, int) and strand not in scene.running
        self.unwinds = self.is_lock and self.is_async and bool(activity and is_running(activity))
        #: Equal in two looks only if the strand has not moved between them.
        self.place = strand, id(claim and claim.lock), *((id(f), f.f_lasti) for f in frames)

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
            with suppress(RuntimeError):  # the loop has closed
                self.runs_on.get_loop().call_soon_threadsafe(self.runs_on.cancel)


class Scene:
    """Reads each strand only when the search for a deadlock gets to it."""

    def __init__(self, silent: list[Activity], now: float, dull: Dull) -> None:
        self.now = now
        loops = {a.runs_on.get_loop(): a.thread for a in silent if not isinstance(a.runs_on, int)}
        #: The tasks that are running, and so perhaps blocking their loop, with their threads.
        self.running = {
            t: thread for lp, thread in loops.items() if (t := asyncio.current_task(lp))
        }
        self._innermost = stacks.innermost_frames()
        del self._innermost[threading.get_ident()]
        threads = self._innermost.keys() - set(self.running.values())
        self.dull: Dull = {}
        tasks = [task for task in concurrency.tasks_of(loops) if self._matters(task, dull)]
        self.strands: list[ThreadOrTask] = [*threads, *tasks]
        self._sighted: dict[ThreadOrTask, InferredWait | None] = {}
        wants = ((strand, wanted_in(self.frames(strand))) for strand in self.strands)
        self.wants = {strand: claim for strand, claim in wants if claim is not None}

    def _matters(self, task: asyncio.Task[Any], dull: Dull) -> bool:
        """Most tasks await the network. Until they move, they are not read a second time."""
        awaited = concurrency.awaited_by(task)
        if awaited is None:
            return task in self.running
        if dull.get(task) is not awaited and self._may_be_stuck(task):
            return True
        self.dull[task] = awaited
        return False

    def _may_be_stuck(self, task: asyncio.Task[Any]) -> bool:
        inner = inside.get(task)
        if (
            task in waits
            or concurrency.joined_by(task)
            or (inner and (inner.moved or inner.children))
        ):
            return True
        return wanted_in(self.frames(task)) is not None

    def frames(self, strand: ThreadOrTask) -> list[FrameType]:
        if isinstance(strand, int):
            return stacks.thread_frames(self._innermost.get(strand))
        if strand in self.running:
            return self.frames(self.running[strand])
        return list(stacks.task_frames(strand))

    def activity(self, strand: ThreadOrTask) -> Activity | None:
        activity = inside.get(strand)
        if activity is not None and activity.runs_on != strand:
            activity = activity.outer
        if activity is not None:
            return activity
        return (
            self._by_thread.get(strand)
            if isinstance(strand, int)
            else concurrency.task_activity(strand)
        )

    def sighted(self, strand: ThreadOrTask) -> InferredWait | None:
        if strand not in self._sighted:
            claim = self.wants.get(strand)
            blockers = self._holder(strand, claim) if claim else self._joined(strand)
            certain = blockers and not self._is_bounded(strand)
            self._sighted[strand] = InferredWait(self, strand, blockers) if certain else None
        return self._sighted[strand]

    def _holder(self, waiter: ThreadOrTask, wanted: Claim) -> list[Owner]:
        if type(wanted.lock) is RLOCK:
            thread = rlock_owner(wanted.lock)
            holders = {next((t for t, on in self.running.items() if on == thread), thread)}
            holders.discard(waiter)
        else:
            holders = {strand for strand, claim in self._claims.get(id(wanted.lock), ())}
        # Taking by hand a lock that one holds is a way to wait for another thread's signal.
        if len(holders) != 1 or (waiter in holders and not wanted.by_with):
            return []
        return [(strand, self.activity(strand)) for strand in holders]

    def _joined(self, strand: ThreadOrTask) -> list[Owner]:
        """The threads and tasks for whose end a strand is waiting."""
        if isinstance(strand, int) or strand in self.running:
            parts = concurrency.joined_in(self.frames(strand))
        else:
            parts = concurrency.joined_by(strand)
        others = (self._by_future.get(p) if isinstance(p, Future) else p for p in parts)
        return [(other, None) for other in others if other is not None]

    def _is_bounded(self, strand: ThreadOrTask) -> bool:
        """Whether the activity's own code will cancel this task's wait after a time."""
        activity = self.activity(strand)
        if isinstance(strand, int) or strand in self.running:
            return False
        frames = [] if activity is None else stacks.frames_in(activity)
        if activity is None or activity.runs_on is not strand:
            frames += self.frames(strand)
        return any(map(attempts.limits_time, frames))

    @cached_property
    def _claims(self) -> dict[int, list[tuple[ThreadOrTask, Claim]]]:
        """By lock, its holders among the strands that wait. A running one's names can change."""
        claims: dict[int, list[tuple[ThreadOrTask, Claim]]] = {}
        for strand in self.strands:
            if self._is_waiting(strand):
                for claim in held_in(self.frames(strand)):
                    claims.setdefault(id(claim.lock), []).append((strand, claim))
        return claims

    def _is_waiting(self, strand: ThreadOrTask) -> bool:
        return bool(strand in self.wants or View().blockers(strand, None) or self._joined(strand))

    @cached_property
    def _by_thread(self) -> dict[int, Activity | None]:
        return concurrency.thread_activities()

    @cached_property
    def _by_future(self) -> dict[object, int]:
        return concurrency.threads_by_future()

    def is_as_read(self, locks: list[Any]) -> bool:
        """Whether these locks are in exactly the `with` statements that we took them to be in.

        Each such statement keeps its lock's bound `__exit__` alive. Counting those shows a name
        that was rebound elsewhere, and a holder that we missed. It walks the heap: do it last.
        """
        if sys.version_info >= (3, 14):  # which binds no method, so only the source can tell
            claims = [claim for lock in locks for _, claim in self._claims.get(id(lock), ())]
            claims += [claim for claim in self.wants.values() if claim.lock in locks]
            files = ((claim.node, claim.frames[-1].f_code.co_filename) for claim in claims)
            return not any(lock_source.is_rebound_somewhere(*both) for both in files)
        exits = [
            method.__self__
            for method in gc.get_referrers(*locks)
            if issubclass(type(method), MethodType | BuiltinMethodType)
            and method.__name__ in ("__exit__", "__aexit__")
        ]
        for lock in locks:
            claims = [claim for _, claim in self._claims.get(id(lock), ())]
            wanted = [claim for claim in self.wants.values() if claim.lock is lock]
            actual = sum(other is lock for other in exits)
            waiting = sum(claim.by_with for claim in wanted)
            if type(lock) is RLOCK:  # its holder is known for certain
                if actual < waiting:
                    return False
            elif actual != waiting + sum(claim.by_with for claim in claims):
                return False
        return True
