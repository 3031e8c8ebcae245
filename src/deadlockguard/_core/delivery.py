"""Hands incidents to code that we do not control: log handlers, telemetry and callbacks.

Any of those may block for ever. Each has a queue and, while it has mail, a worker of its own, so
that a stuck one holds up neither the agents, nor the watchdog, nor the others.
"""

from __future__ import annotations

import contextvars
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial

from deadlockguard._core.workers import Worker

logger = logging.getLogger("deadlockguard")

#: How long a run that is ending waits for its incidents to be delivered.
PATIENCE = 0.5
_MOST_LETTERS = 10_000
#: With this many recipients stuck for this many seconds, new ones get no worker.
_MOST_STUCK, _STUCK_AFTER = 200, 10.0

_Letter = tuple[Callable[[], object], Future[None]]


class _Mailbox:
    def __init__(self) -> None:
        self.letters: deque[_Letter] = deque(maxlen=_MOST_LETTERS)
        self.busy_since = time.monotonic()


_mailboxes: dict[Hashable, _Mailbox] = {}
_mutex = threading.RLock()


def post(recipient: Hashable, deliver: Callable[[], object]) -> Future[None] | None:
    """Queue a delivery. Returns its receipt, or None if the recipient is known to be stuck."""
    receipt: Future[None] = Future()
    receipt.set_running_or_notify_cancel()
    with _mutex:
        mailbox = _mailboxes.get(recipient)
        if mailbox is None:
            if recipient is not logger and _too_many_are_stuck():
                log(
                    logging.ERROR,
                    f"{_MOST_STUCK} on_incident callbacks are stuck. No more are run.",
                )
                return None
            worker, mailbox = Worker.idle_or_new(), _Mailbox()
            _mailboxes[recipient] = mailbox
            worker.submit(partial(_drain, recipient, mailbox))
            worker.submit(worker.release)
        mailbox.letters.append((deliver, receipt))
    return receipt if time.monotonic() - mailbox.busy_since < PATIENCE else None


def log(level: int, message: str, error: BaseException | None = None) -> Future[None] | None:
    """Log without waiting for the handlers."""
    context = contextvars.copy_context()
    return post(logger, lambda: context.run(logger.log, level, "%s", message, exc_info=error))


def _too_many_are_stuck() -> bool:
    if len(_mailboxes) < _MOST_STUCK:
        return False
    long_ago = time.monotonic() - _STUCK_AFTER
    return sum(mailbox.busy_since < long_ago for mailbox in _mailboxes.values()) >= _MOST_STUCK


def _drain(recipient: Hashable, mailbox: _Mailbox) -> None:
    while True:
        with _mutex:
            if not mailbox.letters:
                del _mailboxes[recipient]
                return
            deliver, receipt = mailbox.letters.popleft()
        mailbox.busy_since = time.monotonic()
        try:
            deliver()
        except BaseException as error:
            if recipient is not logger:
                log(logging.ERROR, "An incident could not be delivered.", error)
        receipt.set_result(None)


def _forget_in_child() -> None:
    global _mutex
    _mutex = threading.RLock()
    _mailboxes.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
