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
from queue import Empty, SimpleQueue
from typing import NamedTuple
from weakref import WeakValueDictionary

from deadlockguard.incidents import delivery
from deadlockguard.incidents.record import Incident
from deadlockguard.redis import presence, probes
from deadlockguard.redis.leases import Lease, Share, SharedWait
from deadlockguard.redis.server import Operation, Server, Unreachable
from deadlockguard.redis.settings import Settings
from deadlockguard.runtime import clock, sharing, watchdog
from deadlockguard.runtime.clock import NEVER
from deadlockguard.runtime.watchdog import mutex

#: Seconds between renewals, and between the repeats that make up for a lost message.
_TICK = 0.2
#: Most waits end sooner than this, and are spared the search for a deadlock.
_FIRST_LOOK = 0.005
_MOST_UNSENT = 1000
#: Seconds for which a process that is ending waits for Redis.
_LAST_WORDS = 1.0


class _Release(NamedTuple):
    share: Share
    ticket: str
    #: Told whether Redis still had the lease, or None if it could not be asked.
    receipt: Callable[[bool | None], object] | None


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
        self._releases: deque[_Release] = deque()
        self._unreleased: deque[Operation] = deque(maxlen=_MOST_UNSENT)
        self._messages: deque[str] = deque(maxlen=_MOST_UNSENT)
        self._pulse = presence.Pulse(self)
        self._prober = probes.Prober(self)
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
        watchdog.wake_by(lease.ends)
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

    def release(self, share: Share, ticket: str) -> bool | None:
        """Whether Redis still had the lease, or None if it could not be asked."""
        had_it = None
        try:
            if self.trouble is None:
                had_it = bool(self.server.call(*share.release_of(ticket)))
        except Unreachable:
            pass
        finally:
            if had_it is None:
                self.release_later(share, ticket)
        return had_it

    def release_later(
        self, share: Share, ticket: str, receipt: Callable[[bool | None], object] | None = None
    ) -> None:
        self._releases.append(_Release(share, ticket, receipt))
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
                delivery.log(logging.ERROR, "The Redis thread failed in a round.", error)
            rest = min(self._next_tick, self._next_look) - time.monotonic()
            with suppress(Empty):
                self._bell.get(timeout=max(rest, 0))
                while True:
                    self._bell.get_nowait()
        with suppress(Unreachable):
            self._exchange()
            self._pulse.beat()
        self.server.close()

    def _round(self) -> None:
        now = time.monotonic()
        if now >= self._next_tick:
            self._next_tick = now + min(_TICK, self.settings.lease / 5)
            self._tick(now)
        passing = []
        while self._messages:
            message = self._messages.popleft()
            if message.startswith(probes.MARK):
                passing.append(message)
            else:
                with mutex:
                    self._asking.update(s for s in self.waiting if s.name == message[1:])
        self._exchange()
        for message in passing:
            self._prober.pass_on(message)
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
        """Send the releases and the requests that are due, in one round trip."""
        releases = [self._releases.popleft() for _ in range(len(self._releases))]
        with mutex:
            asking, self._asking = self._asking, set()
            tickets = {share: self.ticket(share) for share in asking if share.line.size}
            requests = [(*share.request(t), *share.place()) for share, t in tickets.items()]
        leaves = [("leave", s.name, s.permits, self.id) for s in asking if s not in tickets]
        frees = [release.share.release_of(release.ticket) for release in releases]
        asked = clock.now()
        try:
            replies = self.server.call_all([*frees, *requests, *leaves])
        except Unreachable:
            self._releases.extend(releases)
            self._unreleased.extend(share.release_of(t) for share, t in tickets.items())
            raise
        for release, had_it in zip(releases, replies, strict=False):
            if release.receipt is not None:
                release.receipt(bool(had_it))
        with mutex:
            for (share, ticket), reply in zip(tickets.items(), replies[len(frees) :], strict=False):
                share.answered(ticket, reply, asked)

    def _fail_closed(self, cause: str) -> None:
        if self.trouble is None:
            delivery.log(logging.WARNING, f"{cause}. Local guarding goes on.")
        self.trouble, self._next_look = cause, NEVER
        with mutex:
            for share in list(self.waiting):
                for wait in share.waiters():
                    wait.fail_closed(cause)
            self._asking.clear()  # a place in a queue lapses by itself
        while self._releases:
            share, ticket, receipt = self._releases.popleft()
            self._unreleased.append(share.release_of(ticket))
            if receipt is not None:
                receipt(None)


def _spawn(function: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=function, name=name, daemon=True)
    thread.start()
    return thread
