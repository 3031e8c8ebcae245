"""Hands incidents to code that we do not control: log handlers, telemetry and callbacks.

Any of those may block for ever. Each has a queue and, while that is not empty, a worker of its own,
so that a stuck one holds up neither the agents, nor the watchdog, nor the others.
"""

from __future__ import annotations

import contextvars
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial

from deadlockguard._core.workers import Workers

logger = logging.getLogger("deadlockguard")

#: A run that is ending waits this many seconds for its incidents to be delivered.
PATIENCE = 0.5
_LONGEST_QUEUE = 10_000
#: With this many recipients stuck for this many seconds, new ones get no worker.
_MOST_STUCK, _STUCK_AFTER = 200, 10.0


class _Backlog:
    def __init__(self) -> None:
        self.calls: deque[tuple[Callable[[], object], Future[None]]] = deque(maxlen=_LONGEST_QUEUE)
        self.busy_since = time.monotonic()


class Delivery:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.forget()

    def forget(self) -> None:
        self._backlogs: dict[Hashable, _Backlog] = {}
        self._lock = threading.RLock()

    def post(self, recipient: Hashable, deliver: Callable[[], object]) -> Future[None] | None:
        """Queue a call. Return its future, or None if the recipient is known to be stuck."""
        receipt: Future[None] = Future()
        receipt.set_running_or_notify_cancel()
        with self._lock:
            backlog = self._backlogs.get(recipient)
            is_new = backlog is None
            if backlog is None:
                if recipient is not logger and self._too_many_are_stuck():
                    message = f"{_MOST_STUCK} on_incident callbacks are stuck. No more are run."
                    self.log(logging.ERROR, message)
                    return None
                backlog = self._backlogs[recipient] = _Backlog()
            backlog.calls.append((deliver, receipt))
        if is_new:
            try:
                # Log lines are rare, and the count that ends a flood must leave no thread behind.
                drain = partial(self._drain, recipient, backlog)
                self._workers.start(drain, reuse=recipient is not logger)
            except RuntimeError:  # No thread can be started, as when the process is exiting.
                del self._backlogs[recipient]
                return None
        return receipt if time.monotonic() - backlog.busy_since < PATIENCE else None

    def log(
        self, level: int, message: str, error: BaseException | None = None
    ) -> Future[None] | None:
        """Log without waiting for the handlers."""
        context = contextvars.copy_context()
        write = partial(context.run, logger.log, level, "%s", message, exc_info=error)
        return self.post(logger, write)

    def _too_many_are_stuck(self) -> bool:
        if len(self._backlogs) < _MOST_STUCK:
            return False
        long_ago = time.monotonic() - _STUCK_AFTER
        return sum(b.busy_since < long_ago for b in self._backlogs.values()) >= _MOST_STUCK

    def _drain(self, recipient: Hashable, backlog: _Backlog) -> None:
        while True:
            with self._lock:
                if not backlog.calls:
                    del self._backlogs[recipient]
                    return
                deliver, receipt = backlog.calls.popleft()
            backlog.busy_since = time.monotonic()
            try:
                deliver()
            except BaseException as error:
                if recipient is not logger:
                    self.log(logging.ERROR, "An incident could not be delivered.", error)
            receipt.set_result(None)
