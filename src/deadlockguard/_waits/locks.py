"""Locks and semaphores that check the wait-for graph before they block.

An uncontended acquire pops a permit from a list and takes no mutex. A check that runs at that
moment sees a permit without a holder, and rightly concludes that its taker is running.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

from typing_extensions import Self

from deadlockguard._core import chains, clock, reporting
from deadlockguard._core.activity import active, check_fence
from deadlockguard._core.deadlock_rules import FREE, Need
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._core.wait_graph import Owner, Vertex, View, Wait, who
from deadlockguard._core.waiting import ablock, block
from deadlockguard._cpython.thread_or_task import ThreadOrTask, current_thread_or_task
from deadlockguard._model.durations import NEVER, Duration, seconds
from deadlockguard._model.incident import Incident, Party, Step
from deadlockguard._model.policy import whole_number
from deadlockguard._waits import lock_order
from deadlockguard._waits.lock_queue import Queue, held
from deadlockguard._waits.plain import (
    attempts,
)
from deadlockguard.errors import StallError

#: A waiter may be kept by a lower priority for this many seconds before that is an incident.
INVERSION = 5.0

#: This owns the permits that any thread may give back, which therefore prove no deadlock.
_ANYONE: Owner = (0, None)


class Semaphore:
    """Lets `permits` holders in at a time, highest priority first. For `with` and `async with`.

    With `shared=True` it is one resource across all the workers that use the same Redis.
    """

    def __new__(cls, *args: Any, shared: bool = False, **kwargs: Any) -> Self:
        if shared and cls in (Lock, Semaphore):
            return cast(Self, object.__new__(runtime.hooks.shared_lock_class(cls.__name__)))
        return object.__new__(cls)

    def __init__(self, name: str, permits: int = 1, *, shared: bool = False) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"name={name!r} is not valid: give the name that reports should use.")
        self.name = name
        self.permits: int = whole_number("permits", permits, least=1)
        self.holders: list[Owner] = []
        self.queue = Queue()
        self._free = [None] * permits

    def __enter__(self) -> Self:
        if not self._try():
            self._granted(block(LockWait(self)))
        return self

    async def __aenter__(self) -> Self:
        if not self._try():
            self._granted(await ablock(LockWait(self).awaited_in(sys._getframe(1))))
        return self

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        self._give_back((current_thread_or_task(), active.get()))

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()

    def acquire(self, blocking: bool = True, timeout: Duration | None = None) -> bool:
        """Take it by hand. A wait with a timeout is never a deadlock: it returns False in time."""
        if self._try():
            return self._taken_by_hand()
        limit = seconds("timeout", None if timeout == -1 else timeout, zero=True)
        if blocking and self._granted(block(LockWait(self, limit))):
            return self._taken_by_hand()
        return False

    def release(self) -> None:
        self._give_back(
            _ANYONE if _ANYONE in self.holders else (current_thread_or_task(), active.get())
        )

    def locked(self) -> bool:
        return not self._free

    if TYPE_CHECKING:  # Only a shared one has these, which a type checker cannot tell.

        @property
        def token(self) -> int: ...

        @property
        def valid(self) -> bool: ...

    def _try(self) -> bool:
        activity = active.get()
        if activity is not None and activity.fenced:
            check_fence()
        try:
            self._free.pop()
        except IndexError:
            return False
        runs_on = current_thread_or_task()
        self.holders.append((runs_on, activity))
        if runs_on in held:
            self._note_held(runs_on)
        else:
            held[runs_on] = [self]
        return True

    def _granted(self, granted: bool | None) -> bool:
        if granted:
            self._note_held(current_thread_or_task())
        return bool(granted)

    def _note_held(self, runs_on: ThreadOrTask) -> None:
        mine = held.setdefault(runs_on, [])
        mine.append(self)
        for outer in mine[-2:-1]:
            if outer.permits == self.permits == 1:
                lock_order.note(outer, self)

    def _taken_by_hand(self) -> bool:
        # A permit taken by hand is often passed to a worker, which gives it back.
        self.holders.append(_ANYONE)
        self._disown((current_thread_or_task(), active.get()))
        return True

    def _give_back(self, holder: Owner) -> None:
        self._disown(holder)
        if not self.queue.size:
            self._free.append(None)
            if self.queue.size:  # One joined just now, and may have missed the permit.
                self._serve()
            return
        with mutex:
            if self.queue.size:
                self._grant()
            else:
                self._free.append(None)

    def _disown(self, holder: Owner) -> None:
        try:
            self.holders.remove(holder)
        except ValueError:
            holder = self._likeliest_holder(*holder)
        mine = held.get(holder[0])
        if mine is not None and self in mine:
            mine.remove(self)
            if not mine:
                held.pop(holder[0], None)

    def _likeliest_holder(self, runs_on: ThreadOrTask, activity: Any) -> Owner:
        """Drop a hold that ends away from where it began, as in a generator that changed thread."""
        with mutex:
            holders = list(self.holders)
            if not holders:
                raise RuntimeError(f"{self.name} was released while it was not held.") from None
            holder = max(holders, key=lambda h: (h[1] is activity, h[0] == runs_on))
            self.holders.remove(holder)
            return holder

    def _serve(self) -> None:
        with mutex:
            while self.queue.size:
                try:
                    self._free.pop()
                except IndexError:
                    return
                self._grant()

    def _grant(self) -> None:
        wait = cast(LockWait, self.queue.first(clock.now()))
        self.holders.append(wait.holder)
        wait.resolve(True)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy would let a second holder in.

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}, {len(self.holders)} of {self.permits} held>"


class Lock(Semaphore):
    """Lets one holder in at a time. It is not reentrant: taking it twice is a deadlock."""

    def __init__(self, name: str, *, shared: bool = False) -> None:
        super().__init__(name, 1, shared=shared)

    def _taken_by_hand(self) -> bool:
        return True


class LockWait(Wait):
    is_lock = True
    #: The user's own time limit will end it, so it is part of no deadlock.
    is_attempt = False
    _inversion_reported = False

    def __init__(self, lock: Semaphore, timeout: float | None = None) -> None:
        super().__init__(lock.name, timeout)
        self.lock, self.has_one_blocker = lock, lock.permits == 1
        self.holder: Owner = self.runs_on, active.get()

    def awaited_in(self, frame: FrameType) -> Self:
        self.is_attempt = attempts.is_attempt(frame)
        return self

    def enlist(self) -> None:
        self.lock.queue.add(self)
        self.lock._serve()

    def withdraw(self) -> None:
        self.lock.queue.discard(self)

    def undo(self) -> None:
        if self.result:
            self.result = None
            self.lock._give_back(self.holder)

    def needs(self, view: View) -> Need[Vertex]:
        holders = self.lock.holders[:]
        if len(holders) < self.lock.permits or self.expires != NEVER or self.is_attempt:
            return FREE
        if len(holders) > 1:
            now = clock.now()
            holders = [h for h in holders if h[1] is None or h[1].lost_at > now]
        return True, holders

    def review(self, now: float) -> None:
        self.review_behind(self.lock.holders[:], now)

    def review_behind(self, holders: list[Owner], now: float) -> None:
        if len(holders) < self.lock.permits:
            return
        if all(_is_lost(holder, now) for holder in holders) and self.expires == NEVER:
            self._fail_behind(holders, now)
        elif now - self.began >= INVERSION and not self._inversion_reported:
            self._report_inversion(holders, now)

    def _fail_behind(self, holders: list[Owner], now: float) -> None:
        incident = self._incident("stall", holders, now)
        for party in incident.parties[1:]:
            party.note = "was abandoned and may still be running"
        incident.victim, incident.detail = self.name, "which was abandoned"
        incident.fix = f"give the calls made while holding {self.label} timeouts of their own."
        incident.steps.append(Step("stopped"))
        reporting.record(incident, self.activity)
        self.fail(StallError(incident))

    def _report_inversion(self, holders: list[Owner], now: float) -> None:
        if any((a.priority if a else 0) >= self.priority for _, a in holders):
            return
        self._inversion_reported = True
        incident = self._incident("priority_inversion", holders, now)
        incident.detail = f"priority {self.priority} is kept waiting by a lower one"
        incident.fix = f"hold {self.label} for less time, or raise its holder's priority."
        reporting.report(incident, self.activity, *(activity for _, activity in holders))

    def _incident(self, kind: Any, holders: list[Owner], now: float) -> Incident:
        keepers = [
            replace(a.party() if a else Party(""), name=who(s, a), holds=[self.label])
            for s, a in holders
        ]
        return Incident(
            kind,
            [self.name, self.label, keepers[0].name],
            parties=[chains.party(self, now), *keepers],
            resources=[self.label],
            time_to_detect=now - self.began,
        )


def _is_lost(holder: Owner, now: float) -> bool:
    return holder[1] is not None and holder[1].lost_at <= now
