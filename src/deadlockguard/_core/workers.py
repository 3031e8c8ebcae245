"""Daemon threads on which sync calls run, so that a caller can leave a blocked one behind.

There is no queue: a call takes an idle worker or starts a new one, and never waits behind others.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from deadlockguard.errors import GuardError

#: Past this many threads that were left behind and are still blocked, sync work is refused.
MOST_STUCK = 2000
_IDLE_SECONDS = 5.0

_idle: list[Worker] = []
_stuck: set[Worker] = set()


def stuck_threads() -> int:
    """How many threads are still running a call that was abandoned. Python cannot kill them."""
    return len(_stuck)


class Worker:
    """Belongs to one activity from `take` until `release` or `leave_behind`."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.submit = self._jobs.put
        threading.Thread(target=self._serve, name="deadlockguard-worker", daemon=True).start()

    @staticmethod
    def take() -> Worker:
        if len(_stuck) >= MOST_STUCK:
            raise GuardError(
                f"{len(_stuck)} threads are still blocked in calls that were abandoned, so no more "
                "sync work is taken on. Give those calls timeouts of their own, or restart."
            )
        return Worker.idle_or_new()

    @staticmethod
    def idle_or_new() -> Worker:
        try:
            return _idle.pop()
        except IndexError:
            return Worker()

    def release(self) -> None:
        _stuck.discard(self)
        _idle.append(self)

    def leave_behind(self) -> None:
        """Count it as stuck until the jobs that it has now are done."""
        _stuck.add(self)
        self.submit(self.release)

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
            except Empty:
                try:
                    _idle.remove(self)
                except ValueError:
                    continue  # it is in use
                return


def _forget_in_child() -> None:
    _idle.clear()
    _stuck.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
