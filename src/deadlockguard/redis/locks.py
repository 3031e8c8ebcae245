"""Locks and semaphores that are one resource across all workers."""

from __future__ import annotations

import asyncio
import concurrent.futures
from contextlib import suppress
from typing import Any

from deadlockguard.incidents import delivery
from deadlockguard.redis import membership
from deadlockguard.redis.leases import Lease, Share, SharedWait
from deadlockguard.redis.server import Unreachable
from deadlockguard.runtime import clock, reporting
from deadlockguard.runtime.activity import active, check_fence
from deadlockguard.runtime.blocking import ablock, block
from deadlockguard.runtime.clock import Duration, seconds
from deadlockguard.runtime.locks import _ANYONE, Lock, Semaphore
from deadlockguard.runtime.strands import this_strand
from deadlockguard.runtime.watchdog import mutex


class SharedSemaphore(Semaphore):
    """`Semaphore(name, permits, shared=True)`. `with` and `async with` give the `Lease`."""

    def __init__(self, name: str, permits: int = 1, *, shared: bool = True) -> None:
        Semaphore.__init__(self, name, permits)
        self._share = membership.current().share(name, permits)

    def __enter__(self) -> Lease:  # type: ignore[override]
        share = self._current()
        return _entered(_take_at_once(share) or block(SharedWait(share)))

    async def __aenter__(self) -> Lease:  # type: ignore[override]
        return _entered(await ablock(SharedWait(self._current())))

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        if (lease := self._let_go()) is None:
            return
        certain = lease.is_certain()
        had_it = lease.share.worker.release(lease.share, lease.ticket)
        if (lost := _judge(lease, certain, had_it)) and error is None:
            concurrent.futures.wait(_unanswered(lease), delivery.PATIENCE)
            raise lost

    async def __aexit__(self, kind: object = None, error: object = None, *_: object) -> None:
        if (lease := self._let_go()) is None:
            return
        certain = lease.is_certain()
        if kind is GeneratorExit:  # a coroutine that is being closed may not await
            lease.share.worker.release_later(lease.share, lease.ticket)
            return
        if (lost := _judge(lease, certain, await _release(lease))) and error is None:
            await reporting.await_receipts(_unanswered(lease))
            raise lost

    def acquire(self, blocking: bool = True, timeout: Duration | None = None) -> bool:
        limit = seconds("timeout", None if timeout == -1 else timeout, zero=True) if blocking else 0
        share = self._current()
        # A request from this thread could not be cut short at the timeout.
        lease = (None if limit else _take_at_once(share)) or block(SharedWait(share, limit))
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

    def _current(self) -> Share:
        if self._share.worker.retired:  # by a fork, or by other settings
            self._share = membership.current().share(self.name, self.permits)
        return self._share

    def _lease(self) -> Lease:
        """The caller's lease, or the likeliest if it is released away from where it was taken."""
        leases = list(self._share.leases.values())
        if len(leases) == 1:
            return leases[0]
        if not leases:
            raise RuntimeError(f"{self.name} is not held by this process.")
        strand, activity = this_strand(), active.get()

        def likeness(lease: Lease) -> tuple[bool, ...]:
            holder = lease.holder
            return holder == (strand, activity), holder is _ANYONE, holder[1] is activity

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


def _take_at_once(share: Share) -> Lease | None:
    """One request from the caller's own thread. All but a grant is left to a proper wait."""
    check_fence()
    own = share.worker
    if share.line.size or own.trouble or len(share.leases) >= share.permits:
        return None
    ticket, asked = own.ticket(share), clock.now()
    try:
        token = own.server.call(*share.request(ticket))
    except BaseException as error:
        own.release_later(share, ticket)  # it may have been granted all the same
        if isinstance(error, Unreachable):
            return None
        raise
    if not isinstance(token, int):
        return None
    activity = active.get()
    if share.is_stale(asked) or (activity is not None and activity.fenced):
        own.release_later(share, ticket)
        return None
    return share.admit(ticket, token, (this_strand(), activity), asked)


def _entered(lease: Lease) -> Lease:
    lease.share._note_held(lease.holder[0])
    return lease


async def _release(lease: Lease) -> bool | None:
    loop = asyncio.get_running_loop()
    answer: asyncio.Future[bool | None] = loop.create_future()

    def settle(had_it: bool | None) -> None:
        if not answer.done():
            answer.set_result(had_it)

    def receipt(had_it: bool | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle, had_it)

    lease.share.worker.release_later(lease.share, lease.ticket, receipt)
    return await answer


def _judge(lease: Lease, was_certain: bool, had_it: bool | None) -> Exception | None:
    """The error to raise, unless the holder is known to have been alone to the end."""
    if not (was_certain if had_it is None else had_it):
        lease.lose()
    return lease.error


def _unanswered(lease: Lease) -> list[reporting.Receipt]:
    """Close the incident of a lease that was lost outside any guarded call."""
    assert lease.error is not None
    callers = lease.holder[1].lineage() if lease.holder[1] else ()
    guarded = any(activity.work.kind != "block" for activity in callers)
    return [] if guarded else reporting.settle([lease.error.incident])
