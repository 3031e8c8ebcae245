"""Reusable threads on which sync calls run, so that a caller can leave a blocked one behind.

Guarantees:
- A job never waits behind another: it takes an idle worker or starts a new one. The bound on live
  work is that of the callers, each of which keeps its own thread while it waits.
- A worker never holds up the exit, but a thread that its job starts does, as it would unguarded.
- A worker that is left behind counts as stuck until its job returns, and then it ends.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

#: With this many threads still blocked in abandoned calls, work with a deadline is refused.
MOST_STUCK = 2000
_IDLE_SECONDS = 0.5


class Workers:
    def __init__(self) -> None:
        self.idle: list[Worker] = []
        self.stuck: set[Worker] = set()

    def take(self) -> Worker:
        """Return a worker that is the caller's until it calls `release` or `leave_behind`."""
        try:
            return self.idle.pop()
        except IndexError:
            return Worker(self)

    def start(self, job: Callable[[], object], *, reuse: bool = True) -> None:
        """Run one job in the background. It must not raise."""
        worker = self.take()
        worker.submit(job)
        worker.submit(worker.release if reuse else None)

    def are_exhausted(self) -> bool:
        return len(self.stuck) >= MOST_STUCK

    def end_idle(self) -> None:
        while self.idle:
            self.take().leave_behind()

    def forget(self) -> None:
        self.idle.clear()
        self.stuck.clear()


class Worker(threading.Thread):
    def __init__(self, pool: Workers) -> None:
        super().__init__(name="deadlockguard-worker", daemon=True)
        self._pool = pool
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        #: A new thread is a daemon if the one that starts it says so. A job's caller sets this.
        self.acts_as_daemon = True
        self.start()

    @property
    def daemon(self) -> bool:  # type: ignore[override]
        return self.acts_as_daemon

    def submit(self, job: Callable[[], object] | None) -> None:
        """None ends the thread."""
        self._jobs.put(job)

    def release(self) -> None:
        self.acts_as_daemon = True
        self._pool.idle.append(self)

    def leave_behind(self) -> None:
        self._pool.stuck.add(self)
        self._jobs.put(None)

    def run(self) -> None:
        while self._run_next():
            pass
        self._pool.stuck.discard(self)

    def _run_next(self) -> bool:
        try:
            job = self._jobs.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            try:
                self._pool.idle.remove(self)
            except ValueError:
                return True  # A caller has just taken it.
            return False
        if job is not None:
            job()
        return job is not None
