"""Locks and semaphores that are one resource across all workers."""

from __future__ import annotations

import concurrent.futures
import sys
from typing import Any

from typing_extensions import Self

from deadlockguard._core import clock, delivery, reporting
from deadlockguard._core.activity import active, check_fence
from deadlockguard._core.runtime import mutex
from deadlockguard._core.waiting import ablock, block
from deadlockguard._cpython.thread_or_task import current_thread_or_task
from deadlockguard._model.durations import Duration, seconds
from deadlockguard._waits.locks import _ANYONE, Lock, Semaphore
from deadlockguard.redis import _membership
from deadlockguard.redis._leases import Lease
from deadlockguard.redis._server import SETTLE
from deadlockguard.redis._shares import Share, SharedWait


class SharedSemaphore(Semaphore):
    """`Semaphore(name, permits, shared=True)`. `with` and `async with` give the `Lease`."""

    def __init__(self, name: str, permits: int = 1, *, shared: bool = True) -> None:
        Semaphore.__init__(self, name, permits)
        self._share = _membership.current().share(name, permits)

    def __enter__(self) -> Lease:  # type: ignore[override]
        share = self._current()
        return _entered(_take_at_once(share) or block(SharedWait(share)))

    async def __aenter__(self) -> Lease:  # type: ignore[override]
        share = self._current()
        with _Attempt(share) as attempt:
            if attempt.is_worthwhile:
                attempt.reply = await share.worker.arequest(attempt.request)
        return _entered(
            attempt.lease or await ablock(SharedWait(share).awaited_in(sys._getframe(1)))
        )

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        if (lease := self._let_go()) is None:
            return
        with _Release(lease) as release:
            if kind is not GeneratorExit:  # the collector may close a generator on any thread
                release.reply = lease.share.worker.request(release.request, release.was_certain)
        if lease.error is not None and error is None:
            concurrent.futures.wait(_unanswered(lease), delivery.PATIENCE)
            raise lease.error

    async def __aexit__(self, kind: object = None, error: object = None, *_: object) -> None:
        if (lease := self._let_go()) is None:
            return
        with _Release(lease) as release:
            if kind is not GeneratorExit:  # a coroutine that is being closed may not await
                release.reply = await lease.share.worker.arequest(
                    release.request, release.was_certain
                )
        if lease.error is not None and error is None:
            await reporting.await_receipts(_unanswered(lease))
            raise lease.error

    def acquire(self, blocking: bool = True, timeout: Duration | None = None) -> bool:
        limit = seconds("timeout", None if timeout == -1 else timeout, zero=True) if blocking else 0
        share, asked = self._current(), clock.now()
        lease = _take_at_once(share) or block(SharedWait(share, limit, clock.now() - asked))
        if lease is None:
            return False
        if isinstance(self, Lock):
            _entered(lease)
        else:  # any thread may give the permit back
            with mutex:
                share.holders[share.holders.index(lease.holder)] = lease.holder = _ANYONE
        return True

    def release(self) -> None:
        self.__exit__()

    def locked(self) -> bool:
        """Whether every permit is held, in any worker. It asks Redis."""
        _, (holders,) = self._current().worker.server.call("holders", self.name)
        return len(holders) >= self.permits

    @property
    def token(self) -> int:
        """The fencing token of the caller's holding."""
        return self._lease().token

    @property
    def valid(self) -> bool:
        """Whether it is certain that the caller's holding still stands."""
        return bool(self._share.leases) and self._lease().valid

    def _current(self) -> Share:
        if self._share.worker.retired:  # by a fork, or by other settings
            self._share = _membership.current().share(self.name, self.permits)
        return self._share

    def _lease(self) -> Lease:
        """The caller's lease, or the likeliest if it is released away from where it was taken."""
        leases = list(self._share.leases.values())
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
            lease.share.dismiss(lease)
        if lease.share.worker.retired:  # it is the parent process's to release
            return None
        if not lease.is_live():
            lease.lose()
        return lease

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.permits)

    def __repr__(self) -> str:
        held = f"{len(self._share.leases)} of {self.permits} held here"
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

    def __init__(self, share: Share) -> None:
        check_fence()
        self.is_worthwhile = not share.line.size and len(share.leases) < share.permits
        self._share, self._ticket, self._asked = share, share.worker.ticket(share), clock.now()
        self.request = share.request(self._ticket)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        share, activity = self._share, active.get()
        if not self.is_worthwhile or self.reply == 0:
            return
        if self.reply is None or share.is_stale(self._asked) or (activity and activity.fenced):
            share.worker.release_later(share, self._ticket)  # it may have been granted
        else:
            holder = current_thread_or_task(), activity
            self.lease = share.admit(self._ticket, self.reply, holder, self._asked)


class _Release:
    """Counts a lease as lost unless its holder is known to have been alone to the end."""

    reply: Any = None

    def __init__(self, lease: Lease) -> None:
        self._lease, self.was_certain, self._asked = lease, lease.is_certain(), clock.now()
        self.request = lease.share.release_of(lease.ticket)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        lease = self._lease
        if self.reply is None:
            lease.share.worker.release_later(lease.share, lease.ticket)
        # A release that was slow may have been sent twice, and the second finds nothing.
        denied = self.reply == 0 and clock.now() - self._asked < SETTLE
        if kind is None and not self.reply and (denied or not self.was_certain):
            lease.lose()


def _take_at_once(share: Share) -> Lease | None:
    with _Attempt(share) as attempt:
        if attempt.is_worthwhile:
            attempt.reply = share.worker.request(attempt.request)
    return attempt.lease


def _entered(lease: Lease) -> Lease:
    lease.share._note_held(lease.holder[0])
    return lease


def _unanswered(lease: Lease) -> list[reporting.Receipt]:
    """Close the incident of a lease that was lost outside any guarded call."""
    assert lease.error is not None
    callers = lease.holder[1].lineage() if lease.holder[1] else ()
    guarded = any(activity.work.kind != "block" for activity in callers)
    return [] if guarded else reporting.settle([lease.error.incident])
