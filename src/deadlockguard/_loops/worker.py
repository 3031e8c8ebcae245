"""A background thread that never holds up a caller or the exit for long."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE = 5.0  # seconds without work after which the thread ends


class Worker:
    """Runs jobs in order. Unlike an executor's thread, a stuck one lets the process exit."""

    def __init__(self, grace: float = 0.5) -> None:
        """`grace` is how many seconds the exit waits for the job in hand."""
        self._grace = grace
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._mutex = threading.Lock()
        self._busy = threading.Lock()
        self._thread: threading.Thread | None = None
        self._exiting = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._mutex:
            self._jobs.put((future, job))
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(
                    target=self._serve, name="deadlockguard-loops", daemon=True
                )
                self._thread.start()
        return future

    def _serve(self) -> None:
        atexit.register(self._halt)
        while (next_job := self._next()) is not None:
            future, job = next_job
            with self._busy:
                if self._exiting:
                    return
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)
            del next_job, future, job  # an idle thread keeps no text alive
        atexit.unregister(self._halt)

    def _next(self) -> tuple[Future[Any], Callable[[], Any]] | None:
        while True:
            try:
                return self._jobs.get(timeout=_IDLE)
            except Empty:
                with self._mutex:
                    if self._jobs.empty():
                        self._thread = None
                        return None

    def _halt(self) -> None:
        # A daemon thread that returns from native code during finalisation aborts the process.
        self._exiting = True
        if self._busy.acquire(timeout=self._grace):
            self._busy.release()
