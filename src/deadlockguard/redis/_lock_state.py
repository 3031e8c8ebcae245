"""One process's part in a shared lock: its leases, and its waiters.

A worker has one place in the lock's queue in Redis, at the rank of its best waiter, and hands each
permit to that waiter. A thousand waiting tasks therefore cost Redis no more than one.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from deadlockguard._core import chains, clock, reporting
from deadlockguard._core.activity import Activity
from deadlockguard._core.deadlock_rules import FREE, Need, rank
from deadlockguard._core.runtime import mutex
from deadlockguard._core.wait_graph import Owner, Vertex, View
from deadlockguard._model.durations import NEVER
from deadlockguard._model.incident import Incident, Party, Step
from deadlockguard._waits.lock_queue import Queue, priority_of
from deadlockguard._waits.locks import LockWait, Semaphore
from deadlockguard.errors import GuardError, StallError
from deadlockguard.redis import _remote
from deadlockguard.redis._leases import MEND_REDIS, Lease
from deadlockguard.redis._server import SETTLE, Operation

if TYPE_CHECKING:
    from deadlockguard.redis._session import Session

#: However short its timeout, a wait gives Redis this many seconds to answer.
_FIRST_ANSWER = 1.0


class LockState(Semaphore):
    """The core sees this as a lock, with this process's holders and waiters. Redis grants it."""

    def __init__(self, name: str, permits: int, session: Session) -> None:
        super().__init__(name, permits)
        self.session = session
        self.leases: dict[str, Lease] = {}
        #: These are the local waiters. Holders inherit from `queue`, which has remote ones too.
        self.line = Queue()
        #: Redis has yet to tell these waiters that the lock is busy.
        self.unanswered: dict[SharedWait, None] = {}
        self._remote_waiters: _remote.RemoteWaiters | None = None
        #: This says whether the latest request keeps its place in Redis when it is granted.
        self._stays = False
        #: These held the lock, in any worker, at the last refusal.
        self.last_holders: list[Owner] = []

    def request(self, ticket: str) -> Operation:
        session = self.session
        return "take", self.name, ticket, self.permits, session.server.lease_ms, session.id

    def place(self) -> Operation:
        """Return what a request adds in order to queue. The caller has the mutex."""
        first = self.line.first(clock.now())
        since = first.began + self.session.server.offset
        highest = max(map(priority_of, self.line.contenders()))
        self._stays = self.line.size > 1
        return -rank(priority_of(first), -since), highest, int(self._stays)

    def release_of(self, ticket: str) -> Operation:
        return "release", self.name, ticket, self.permits

    def is_stale(self, asked: float) -> bool:
        """Tell whether a grant took so long to arrive that too little of its lease is left."""
        return clock.now() - asked > self.session.settings.lease / 2

    def admit(self, ticket: str, token: int, holder: Owner, asked: float) -> Lease:
        lease = self.leases[ticket] = Lease(self, ticket, token, holder, asked)
        self.holders.append(holder)
        self.session.keep(lease)
        return lease

    def dismiss(self, lease: Lease) -> None:
        with mutex:
            del self.leases[lease.ticket], self.session.leases[lease.ticket]
            self._disown(lease.holder)
            if not self.leases:
                self.inherit(None)

    def inherit(self, priority: int | None) -> None:
        if self._remote_waiters is not None:
            self.queue.discard(self._remote_waiters)
        self._remote_waiters = None if priority is None else _remote.RemoteWaiters(priority)
        if self._remote_waiters is not None:
            self.queue.add(self._remote_waiters)

    def waiters(self) -> list[SharedWait]:
        return list(self.session.waiting.get(self, ()))

    def answered(self, ticket: str, reply: Any, asked: float) -> None:
        """Act on what Redis said to a request that queued. The caller has the mutex."""
        if isinstance(reply, int):
            self._hand_over(ticket, reply, asked)
            return
        refusal, detail = reply
        self.last_holders = []
        if refusal == "busy":
            self.last_holders = [(0, _remote.noted_holder(note)) for _, note in detail if note]
        elif refusal == "permits":
            for wait in self.waiters():
                wait.resolve(error=self._disagreement(detail))
        for wait in [wait for wait in self.unanswered if wait.began <= asked]:
            wait.refused(detail / 1000 if refusal == "closed" else 0.0)

    def _disagreement(self, permits: object) -> GuardError:
        return GuardError(
            f"{self.name} is in use with {permits} permits, and was asked for with {self.permits}. "
            "Give it the same number everywhere."
        )

    def _hand_over(self, ticket: str, token: int, asked: float) -> None:
        self.last_holders = []
        if self.line.size and not self.is_stale(asked):
            wait = cast(SharedWait, self.line.first(clock.now()))
            wait.resolve(self.admit(ticket, token, wait.holder, asked))
        else:
            self.session.release_later(self, ticket)
        if self.line.size or self._stays:
            self.session.ask(self)


class SharedWait(LockWait):
    lock: LockState

    def __init__(self, state: LockState, timeout: float | None = None, spent: float = 0.0) -> None:
        """`spent` is the part of the timeout that a first request has used up."""
        super().__init__(state, timeout and max(timeout - spent, 0.0))
        self.limit = self.expires
        #: This says why it cannot yet be said that the lock is busy.
        self.doubt: str | None = "has not answered"
        #: These callers' clocks stand still for a new server, until that time at the latest.
        self._paused: list[Activity] = []
        self._paused_until = NEVER
        self._expire_at(self.began - spent + _FIRST_ANSWER)

    def _expire_at(self, earliest: float) -> None:
        self.expires = max(self.limit, earliest)
        self.review_by(self.expires)

    def enlist(self) -> None:
        self.lock.unanswered[self] = None
        self.lock.line.add(self)
        self.lock.queue.add(self)
        self.lock.session.enlist(self)

    def withdraw(self) -> None:
        self.lock.unanswered.pop(self, None)
        self.lock.line.discard(self)
        self.lock.queue.discard(self)
        self.lock.session.withdraw(self)
        self._restart_clocks()

    def undo(self) -> None:
        lease, self.result = self.result, None
        if lease is not None:
            self.lock.dismiss(lease)
            self.lock.session.release_later(self.lock, lease.ticket)

    def refused(self, closed_for: float) -> None:
        if not closed_for:
            del self.lock.unanswered[self]
            self.doubt = None
            self._restart_clocks()
            self._expire_at(self.limit)
        elif closed_for <= SETTLE:
            patience = clock.now() + closed_for + _FIRST_ANSWER
            self._stop_clocks(patience)
            self._expire_at(patience)
        else:
            self.doubt = "has restarted, and grants nothing until the earlier leases have run out"
            self._restart_clocks()
            self._expire_at(self.limit)

    def _stop_clocks(self, until: float) -> None:
        """The second in which a new server grants nothing must not fail a healthy run."""
        if self.activity is not None and self._paused_until == NEVER:
            self._paused, self._paused_until = list(self.activity.lineage()), until
            for caller in self._paused:
                caller.timer.pause()

    def _restart_clocks(self) -> None:
        while self._paused:
            self._paused.pop().timer.resume()

    def needs(self, view: View) -> Need[Vertex]:
        """This process can tell what the wait needs only if it holds every permit itself."""
        live = all(lease.is_live() for lease in list(self.lock.leases.values()))
        return super().needs(view) if live and self.limit == NEVER else FREE

    def holders_elsewhere(self) -> list[Party]:
        if self.doubt is not None:
            return [Party(self._server, note=self.doubt)]
        return [replace(a.party(), holds=[self.label]) for _, a in self.lock.last_holders if a]

    def review(self, now: float) -> None:
        if now >= self._paused_until:
            self._restart_clocks()
        if self.doubt is None and self.limit == NEVER:
            self.review_behind(self.lock.last_holders, now)

    def expire(self) -> None:
        if self.doubt is None:
            self.resolve(None)
        else:
            self.fail_closed(f"{self._server} {self.doubt}")

    @property
    def _server(self) -> str:
        return f"Redis at {self.lock.session.settings.address}"

    def fail_closed(self, cause: str) -> None:
        now = clock.now()
        incident = Incident(
            "stall",
            [self.name, self.label],
            victim=self.name,
            detail=cause,
            parties=[chains.party(self, now)],
            resources=[self.label],
            fix=MEND_REDIS,
            steps=[Step("stopped")],
            time_to_detect=now - self.began,
        )
        reporting.record(incident, self.activity)
        self.resolve(error=StallError(incident))
