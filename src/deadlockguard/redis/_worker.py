"""This process, as one worker among many.

Two daemon threads serve it. One listens for Redis to wake it. The other makes every request that a
caller cannot make itself: for waiters, for async code, for renewals and for heartbeats. Nothing
here talks to Redis under the core's mutex, so neither the watchdog nor an event loop waits on it.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import multiprocessing.util
import os
import socket
import threading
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
from deadlockguard.redis import _presence, _probes
from deadlockguard.redis._leases import Lease
from deadlockguard.redis._server import QUICK_TIMEOUT, Operation, Server, Unreachable
from deadlockguard.redis._settings import Settings
from deadlockguard.redis._shares import Share, SharedWait

#: Seconds between renewals, and between the repeats that make up for a lost message.
_TICK = 0.2
#: Most waits end sooner than this, and are spared the search for a deadlock.
_FIRST_LOOK = 0.005
#: Followed by a lock's name, the message that it may be free. Any other is about a deadlock.
_WAKE = "w"
_MOST_UNSENT = 1000
#: Seconds for which a process that is ending waits for Redis.
_LAST_WORDS = 1.0


#: Is given the reply to an operation, or None if Redis could not be asked.
Receipt = Callable[[Any], object]


class Worker:
    def __init__(self, given: Settings) -> None:
        self.settings, self.server = given, Server(given)
        self.id, self.name = os.urandom(8).hex(), f"{socket.gethostname()}:{os.getpid()}"
        self.retired = False
        #: Why the latest request failed, if it did.
        self.trouble: str | None = None
        self.leases: dict[str, Lease] = {}
        self.waiting: dict[Share, dict[SharedWait, None]] = {}
        self._shares: WeakValueDictionary[tuple[str, int], Share] = WeakValueDictionary()
        self._serials = itertools.count()
        self._asking: set[Share] = set()
        self._errands: deque[tuple[Operation, Receipt | None]] = deque()
        self._unreleased: deque[Operation] = deque(maxlen=_MOST_UNSENT)
        self._messages: deque[str] = deque(maxlen=_MOST_UNSENT)
        self._pulse = _presence.Pulse(self)
        self._prober = _probes.Prober(self)
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._next_tick = 0.0
        self._next_look = NEVER

    def share(self, name: str, permits: int) -> Share:
        with mutex:
            return self._shares.setdefault((name, permits), Share(name, permits, self))

    def ticket(self, share: Share) -> str:
        return f"{self.id}/{next(self._serials)}/{share.permits}"

    def keep(self, lease: Lease) -> None:
        self.leases[lease.ticket] = lease
        runtime.watchdog.wake_by(lease.ends)
        if self._thread is None:
            self._ring()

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

    def ask(self, share: Share) -> None:
        """Under the mutex: have Redis told of the waiters for `share`, or that none is left."""
        self._asking.add(share)
        self._ring()

    def request(self, operation: Operation, quick: bool = True) -> Any:
        """The reply to a request from the caller's own thread, or None if there is none in time."""
        with suppress(Unreachable):
            return None if self.trouble else self.server.call_all([operation], quick)[0]
        return None

    async def arequest(self, operation: Operation, quick: bool = True) -> Any:
        """The same for async code."""
        if self.trouble:
            return None
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[Any] = loop.create_future()
        self._errands.append((operation, partial(settle_soon, reply)))
        self._ring()
        if not quick:
            return await reply
        timer = loop.call_later(QUICK_TIMEOUT, settle, reply)
        try:
            return await reply
        finally:
            timer.cancel()

    def release_later(self, share: Share, ticket: str) -> None:
        """Have a ticket released, whether or not it was granted, and however long Redis is away."""
        self._errands.append((share.release_of(ticket), None))
        self._ring()

    def publish(self, incident: Incident | None) -> None:
        """Start the heartbeats, and send `incident` with the next."""
        if incident is not None:
            self._pulse.add(incident)
        self._ring()

    def sign_off(self) -> None:
        """Leave in good order. Threads may outlive this, so their leases are served to the end."""
        self._pulse.is_leaving = True
        if self._thread is not None:
            self._next_tick = 0.0
            self._bell.put(None)
            self._pulse.has_left.wait(0 if self.trouble else _LAST_WORDS)

    def retire(self) -> None:
        self._pulse.is_leaving = self.retired = True
        self._bell.put(None)

    def _ring(self) -> None:
        if self._thread is None:
            self._start()
        self._bell.put(None)

    def _start(self) -> None:
        with mutex:
            if self._thread is None:
                self._thread = _spawn(self._work, "deadlockguard-redis")
                _spawn(self._listen, "deadlockguard-redis-listener")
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
                        self._bell.put(None)
            time.sleep(_TICK)

    def _work(self) -> None:
        while not self.retired:
            try:
                self._round()
            except Unreachable as error:
                self._fail_closed(str(error))
            except Exception as error:  # one bad round must not cost every lease in the process
                runtime.delivery.log(logging.ERROR, "The Redis thread failed in a round.", error)
                self._fail_closed(f"Redis at {self.settings.address} gave an unexpected reply")
            rest = min(self._next_tick, self._next_look) - time.monotonic()
            with suppress(Empty):
                self._bell.get(timeout=max(rest, 0))
            while not self._bell.empty():
                self._bell.get()
        with suppress(Unreachable):
            self._exchange()
            self._pulse.beat()
        self.server.close()

    def _round(self) -> None:
        now = time.monotonic()
        if now >= self._next_tick:
            self._next_tick = now + min(_TICK, self.settings.lease / 5)
            self._tick(now)
        messages = [self._messages.popleft() for _ in range(len(self._messages))]
        if woken := {message[1:] for message in messages if message.startswith(_WAKE)}:
            with mutex:
                self._asking.update(share for share in self.waiting if share.name in woken)
        self._exchange()
        for message in messages:
            if not message.startswith(_WAKE):
                self._prober.receive(message)
        if now >= self._next_look:
            self._next_look = NEVER
            self._prober.look()

    def _tick(self, now: float) -> None:
        asked = clock.now()
        leases = [lease for lease in list(self.leases.values()) if lease.error is None]
        replies = self.server.call_all([lease.renewal() for lease in leases])
        for lease, reply in zip(leases, replies, strict=True):
            lease.renewed(reply, asked)
        if self._pulse.is_leaving:
            self._exchange()
        self._pulse.beat()
        while self._unreleased:
            self.server.call(*self._unreleased[0])
            self._unreleased.popleft()
        self.trouble = None
        with mutex:
            self._asking.update(self.waiting)
        self._next_look = now

    def _exchange(self) -> None:
        """Send the errands and the waiters' requests that are due, in one round trip."""
        errands = [self._errands.popleft() for _ in range(len(self._errands))]
        with mutex:
            asking, self._asking = self._asking, set()
            tickets = {share: self.ticket(share) for share in asking if share.line.size}
            requests = [(*share.request(t), *share.place()) for share, t in tickets.items()]
        leaves = [("leave", s.name, s.permits, self.id) for s in asking if s not in tickets]
        asked = clock.now()
        try:
            replies = self.server.call_all([*(e[0] for e in errands), *requests, *leaves])
        except BaseException:
            self._errands.extend(errands)
            self._unreleased.extend(share.release_of(t) for share, t in tickets.items())
            raise
        with mutex:
            for share, reply in zip(tickets, replies[len(errands) :], strict=False):
                share.answered(tickets[share], reply, asked)
        for (_, receipt), reply in zip(errands, replies, strict=False):
            if receipt is not None:
                receipt(reply)

    def _fail_closed(self, cause: str) -> None:
        if self.trouble is None:
            runtime.delivery.log(logging.WARNING, f"{cause}. Local guarding goes on.")
        self.trouble, self._next_look = cause, NEVER
        with mutex:
            for share in list(self.waiting):
                for wait in share.waiters():
                    wait.fail_closed(cause)
            self._asking.clear()  # a place in a queue lapses by itself
        while self._errands:
            operation, receipt = self._errands.popleft()
            if receipt is None:
                self._unreleased.append(operation)
            else:
                receipt(None)


def _spawn(function: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=function, name=name, daemon=True)
    thread.start()
    return thread
