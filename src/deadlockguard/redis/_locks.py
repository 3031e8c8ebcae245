"""Locks and semaphores that are one resource across all workers."""

from __future__ import annotations

import concurrent.futures
import sys
from typing import Any

from typing_extensions import Self

from deadlockguard._core import clock, delivery, reporting
from deadlockguard._core.activity import active, check_fence, current
from deadlockguard._core.runtime import mutex
from deadlockguard._core.waiting import ablock, block
from deadlockguard._cpython.thread_or_task import current_thread_or_task
from deadlockguard._model.durations import Duration, seconds
from deadlockguard._waits.locks import _ANYONE, Lock, Semaphore
from deadlockguard.redis import _membership
from deadlockguard.redis._leases import Lease
from deadlockguard.redis._lock_state import LockState, SharedWait
from deadlockguard.redis._server import SETTLE


class SharedSemaphore(Semaphore):
    """`Semaphore(name, permits, shared=True)`. `with` and `async with` give the `Lease`."""

    def __init__(self, name: str, permits: int = 1, *, shared: bool = True) -> None:
        Semaphore.__init__(self, name, permits)
        self._state = _membership.current().lock_state(name, permits)

    def __enter__(self) -> Lease:  # type: ignore[override]
        state = self._current()
        return _entered(_take_at_once(state) or block(SharedWait(state)))

    async def __aenter__(self) -> Lease:  # type: ignore[override]
        state = self._current()
        with _Attempt(state) as attempt:
            if attempt.is_worthwhile:
                attempt.reply = await state.session.arequest(attempt.request)
        return _entered(
            attempt.lease or await ablock(SharedWait(state).awaited_in(sys._getframe(1)))
        )

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        if (lease := self._let_go()) is None:
            return
        with _Release(lease) as release:
            if kind is not GeneratorExit:  # The collector may close a generator on any thread.
                release.reply = lease.state.session.request(release.request, release.was_certain)
        if lease.error is not None and error is None:
            concurrent.futures.wait(_unanswered(lease), delivery.PATIENCE)
            raise lease.error

    async def __aexit__(self, kind: object = None, error: object = None, *_: object) -> None:
        if (lease := self._let_go()) is None:
            return
        with _Release(lease) as release:
            if kind is not GeneratorExit:  # A coroutine that is being closed may not await.
                release.reply = await lease.state.session.arequest(
                    release.request, release.was_certain
                )
        if lease.error is not None and error is None:
            await reporting.await_receipts(_unanswered(lease))
            raise lease.error

    def acquire(self, blocking: bool = True, timeout: Duration | None = None) -> bool:
        limit = seconds("timeout", None if timeout == -1 else timeout, zero=True) if blocking else 0
        state, asked = self._current(), clock.now()
        lease = _take_at_once(state) or block(SharedWait(state, limit, clock.now() - asked))
        if lease is None:
            return False
        if isinstance(self, Lock):
            _entered(lease)
        else:  # Any thread may give the permit back.
            with mutex:
                state.holders[state.holders.index(lease.holder)] = lease.holder = _ANYONE
        return True

    def release(self) -> None:
        self.__exit__()

    def locked(self) -> bool:
        """Tell whether every permit is held, in any worker. It asks Redis."""
        _, (holders,) = self._current().session.server.call("holders", self.name)
        return len(holders) >= self.permits

    @property
    def token(self) -> int:
        """The fencing token of the caller's holding."""
        return self._lease().token

    @property
    def valid(self) -> bool:
        """Whether it is certain that the caller's holding still stands."""
        return bool(self._state.leases) and self._lease().valid

    def _current(self) -> LockState:
        if self._state.session.retired:  # A fork or other settings have ended it.
            self._state = _membership.current().lock_state(self.name, self.permits)
        return self._state

    def _lease(self) -> Lease:
        """Return the caller's lease, or the likeliest if it was taken somewhere else."""
        leases = list(self._state.leases.values())
        if len(leases) == 1:
            return leases[0]
        if not leases:
            raise RuntimeError(f"{self.name} is not held by this process.")
        runs_on, activity = current_thread_or_task(), active.get()

        def likeness(lease: Lease) -> tuple[bool, ...]:
            holder = lease.holder
            return holder == (runs_on, activity), holder is _ANYONE, holder[1] is activity

        return max(reversed(leases), key=likeness)

    def _let_go(self) -> Lease | None:
        with mutex:
            lease = self._lease()
            lease.state.dismiss(lease)
        if lease.state.session.retired:  # Only the parent process may release it.
            return None
        if not lease.is_live():
            lease.lose()
        return lease

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.permits)

    def __repr__(self) -> str:
        held = f"{len(self._state.leases)} of {self.permits} held here"
        return f"<{type(self).__name__} {self.name!r}, {held}>"


class SharedLock(SharedSemaphore, Lock):
    """`Lock(name, shared=True)`."""

    def __init__(self, name: str, *, shared: bool = True) -> None:
        super().__init__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name,)


class _Attempt:
    """One request that does not queue. Any outcome but a grant is left to a proper wait."""

    lease: Lease | None = None
    reply: Any = None

    def __init__(self, state: LockState) -> None:
        check_fence()
        self.is_worthwhile = not state.line.size and len(state.leases) < state.permits
        self._state, self._ticket, self._asked = state, state.session.ticket(state), clock.now()
        self.request = state.request(self._ticket)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        state, activity = self._state, active.get()
        if not self.is_worthwhile or self.reply == 0:
            return
        if self.reply is None or state.is_stale(self._asked) or _is_fenced():
            state.session.release_later(state, self._ticket)  # It may have been granted.
        else:
            holder = current_thread_or_task(), activity
            self.lease = state.admit(self._ticket, self.reply, holder, self._asked)


class _Release:
    """Counts a lease as lost unless its holder is known to have been alone to the end."""

    reply: Any = None

    def __init__(self, lease: Lease) -> None:
        self._lease, self.was_certain, self._asked = lease, lease.is_certain(), clock.now()
        self.request = lease.state.release_of(lease.ticket)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        lease = self._lease
        if self.reply is None:
            lease.state.session.release_later(lease.state, lease.ticket)
        # A release that was slow may have been sent twice, and the second finds nothing.
        denied = self.reply == 0 and clock.now() - self._asked < SETTLE
        if kind is None and not self.reply and (denied or not self.was_certain):
            lease.lose()


def _is_fenced() -> bool:
    activity = current()
    return activity is not None and activity.fenced


def _take_at_once(state: LockState) -> Lease | None:
    with _Attempt(state) as attempt:
        if attempt.is_worthwhile:
            attempt.reply = state.session.request(attempt.request)
    return attempt.lease


def _entered(lease: Lease) -> Lease:
    lease.state._note_held(lease.holder[0])
    return lease


def _unanswered(lease: Lease) -> list[reporting.Receipt]:
    """Close the incident of a lease that was lost outside any guarded call."""
    assert lease.error is not None
    callers = lease.holder[1].lineage() if lease.holder[1] else ()
    guarded = any(activity.work.kind != "block" for activity in callers)
    return [] if guarded else reporting.settle([lease.error.incident])
