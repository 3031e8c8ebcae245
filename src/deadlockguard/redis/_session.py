"""This process's session with Redis, as one worker among many.

Two background threads serve it. One listens for Redis to wake it. The other makes every request
that a caller cannot make itself: for waiters, async code, renewals and heartbeats. Nothing here
talks to Redis under the core's mutex, so neither the watchdog nor an event loop waits on it.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import multiprocessing.util
import os
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakValueDictionary

from deadlockguard._api import sharing
from deadlockguard._core import clock
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._cpython.thread_or_task import settle, settle_soon
from deadlockguard._model.durations import NEVER
from deadlockguard._model.incident import Incident
from deadlockguard.redis import _deadlock_search, _presence
from deadlockguard.redis._leases import Lease
from deadlockguard.redis._lock_state import LockState, SharedWait
from deadlockguard.redis._server import QUICK_TIMEOUT, Operation, Server, Unreachable
from deadlockguard.redis._settings import RedisSettings

#: Leases are renewed this often, and requests are repeated to make up for a lost message.
_TICK = 0.2
#: Most waits end sooner than this, and are spared the search for a deadlock.
_FIRST_LOOK = 0.005
#: This and a lock's name say that the lock may be free. Any other message is about a deadlock.
_WAKE = "w"
_MOST_UNSENT = 1000
#: A process that is ending waits this many seconds for Redis.
_EXIT_PATIENCE = 1.0


#: This is given the reply to an operation, or None if Redis could not be asked.
OnReply = Callable[[Any], object]


class Session:
    def __init__(self, given: RedisSettings) -> None:
        self.settings, self.server = given, Server(given)
        self.id, self.name = os.urandom(8).hex(), f"{socket.gethostname()}:{os.getpid()}"
        self.retired = False
        #: This says why the latest request failed, if it did.
        self.trouble: str | None = None
        self.leases: dict[str, Lease] = {}
        self.waiting: dict[LockState, dict[SharedWait, None]] = {}
        self._states: WeakValueDictionary[tuple[str, int], LockState] = WeakValueDictionary()
        self._serials = itertools.count()
        self._asking: set[LockState] = set()
        self._queued: deque[tuple[Operation, OnReply | None]] = deque()
        self._unreleased: deque[Operation] = deque(maxlen=_MOST_UNSENT)
        self._messages: deque[str] = deque(maxlen=_MOST_UNSENT)
        self._heartbeats = _presence.HeartbeatSender(self)
        self._search = _deadlock_search.DeadlockSearch(self)
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._is_started = False
        self._next_tick = 0.0
        self._next_look = NEVER

    def lock_state(self, name: str, permits: int) -> LockState:
        with mutex:
            return self._states.setdefault((name, permits), LockState(name, permits, self))

    def ticket(self, state: LockState) -> str:
        return f"{self.id}/{next(self._serials)}/{state.permits}"

    def keep(self, lease: Lease) -> None:
        self.leases[lease.ticket] = lease
        runtime.watchdog.wake_by(lease.ends)
        if not self._is_started:
            self._wake()

    def confirm(self, lease: Lease) -> None:
        """Renew a lease now, unless that would block an event loop."""
        if lease.is_live() and asyncio._get_running_loop() is None and not self.retired:
            asked = clock.now()
            with suppress(Unreachable):
                lease.renewed(self.server.call(*lease.renewal()), asked)

    def enlist(self, wait: SharedWait) -> None:
        self.waiting.setdefault(wait.lock, {})[wait] = None
        if self.leases:
            self._next_look = min(self._next_look, time.monotonic() + _FIRST_LOOK)
        self.ask(wait.lock)

    def withdraw(self, wait: SharedWait) -> None:
        waiters = self.waiting.get(wait.lock, {})
        waiters.pop(wait, None)
        if not waiters:
            self.waiting.pop(wait.lock, None)
            if wait.result is None:
                self.ask(wait.lock)

    def ask(self, state: LockState) -> None:
        """Have Redis told of a lock's waiters, or that none is left. The caller has the mutex."""
        self._asking.add(state)
        self._wake()

    def request(self, operation: Operation, quick: bool = True) -> Any:
        """Ask from the caller's own thread. Return the reply, or None if none comes in time."""
        with suppress(Unreachable):
            return None if self.trouble else self.server.call_all([operation], quick)[0]
        return None

    async def arequest(self, operation: Operation, quick: bool = True) -> Any:
        """Ask as `request` does, but from the session's thread, so that no event loop blocks."""
        if self.trouble:
            return None
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[Any] = loop.create_future()
        self._queued.append((operation, partial(settle_soon, reply)))
        self._wake()
        if not quick:
            return await reply
        timer = loop.call_later(QUICK_TIMEOUT, settle, reply)
        try:
            return await reply
        finally:
            timer.cancel()

    def release_later(self, state: LockState, ticket: str) -> None:
        """Have a ticket released, whether or not it was granted, and however long Redis is away."""
        self._queued.append((state.release_of(ticket), None))
        self._wake()

    def publish(self, incident: Incident | None) -> None:
        """Start the heartbeats, and send `incident` with the next."""
        if incident is not None:
            self._heartbeats.add(incident)
        self._wake()

    def sign_off(self) -> None:
        """Leave in good order. Threads may outlive this, so their leases are served to the end."""
        self._heartbeats.is_leaving = True
        if self._is_started:
            self._next_tick = 0.0
            self._wakeups.put(None)
            self._heartbeats.has_left.wait(0 if self.trouble else _EXIT_PATIENCE)

    def retire(self) -> None:
        self._heartbeats.is_leaving = self.retired = True
        self._wakeups.put(None)

    def _wake(self) -> None:
        if not self._is_started:
            self._start()
        self._wakeups.put(None)

    def _start(self) -> None:
        with mutex:
            if not self._is_started:
                runtime.workers.start(self._work)
                self._is_started = True
                runtime.workers.start(self._listen)
                # Unlike `atexit`, this also runs when a process of `multiprocessing` ends.
                multiprocessing.util.Finalize(None, self.sign_off, exitpriority=0)
                sharing.join()

    def _listen(self) -> None:
        while not self.retired:
            with suppress(Unreachable):
                for message in self.server.listen(self.id):
                    if self.retired:
                        return
                    if message:
                        self._messages.append(message)
                        self._wakeups.put(None)
            time.sleep(_TICK)

    def _work(self) -> None:
        while not self.retired:
            try:
                self._round()
            except Unreachable as error:
                self._fail_closed(str(error))
            except Exception as error:  # One bad round must not cost every lease in the process.
                runtime.delivery.log(logging.ERROR, "The Redis thread failed in a round.", error)
                self._fail_closed(f"Redis at {self.settings.address} gave an unexpected reply")
            rest = min(self._next_tick, self._next_look) - time.monotonic()
            with suppress(Empty):
                self._wakeups.get(timeout=max(rest, 0))
            while not self._wakeups.empty():
                self._wakeups.get()
        with suppress(Unreachable):
            self._exchange()
            self._heartbeats.beat()
        self.server.close()

    def _round(self) -> None:
        now = time.monotonic()
        if now >= self._next_tick:
            self._next_tick = now + min(_TICK, self.settings.lease / 5)
            self._tick(now)
        messages = [self._messages.popleft() for _ in range(len(self._messages))]
        if woken := {message[1:] for message in messages if message.startswith(_WAKE)}:
            with mutex:
                self._asking.update(state for state in self.waiting if state.name in woken)
        self._exchange()
        for message in messages:
            if not message.startswith(_WAKE):
                self._search.receive(message)
        if now >= self._next_look:
            self._next_look = NEVER
            self._search.look()

    def _tick(self, now: float) -> None:
        asked = clock.now()
        leases = [lease for lease in list(self.leases.values()) if lease.error is None]
        replies = self.server.call_all([lease.renewal() for lease in leases])
        for lease, reply in zip(leases, replies, strict=True):
            lease.renewed(reply, asked)
        if self._heartbeats.is_leaving:
            self._exchange()
        self._heartbeats.beat()
        while self._unreleased:
            self.server.call(*self._unreleased[0])
            self._unreleased.popleft()
        self.trouble = None
        with mutex:
            self._asking.update(self.waiting)
        self._next_look = now

    def _exchange(self) -> None:
        """Send the queued operations and the waiters' requests, in one round trip."""
        queued = [self._queued.popleft() for _ in range(len(self._queued))]
        with mutex:
            asking, self._asking = self._asking, set()
            tickets = {state: self.ticket(state) for state in asking if state.line.size}
            requests = [(*state.request(t), *state.place()) for state, t in tickets.items()]
        leaves = [("leave", s.name, s.permits, self.id) for s in asking if s not in tickets]
        asked = clock.now()
        try:
            replies = self.server.call_all([*(e[0] for e in queued), *requests, *leaves])
        except BaseException:
            self._queued.extend(queued)
            self._unreleased.extend(state.release_of(t) for state, t in tickets.items())
            raise
        with mutex:
            for state, reply in zip(tickets, replies[len(queued) :], strict=False):
                state.answered(tickets[state], reply, asked)
        for (_, on_reply), reply in zip(queued, replies, strict=False):
            if on_reply is not None:
                on_reply(reply)

    def _fail_closed(self, cause: str) -> None:
        if self.trouble is None:
            runtime.delivery.log(logging.WARNING, f"{cause}. Local guarding goes on.")
        self.trouble, self._next_look = cause, NEVER
        with mutex:
            for state in list(self.waiting):
                for wait in state.waiters():
                    wait.fail_closed(cause)
            self._asking.clear()  # A place in a queue lapses by itself.
        while self._queued:
            operation, on_reply = self._queued.popleft()
            if on_reply is None:
                self._unreleased.append(operation)
            else:
                on_reply(None)
