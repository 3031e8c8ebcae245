"""The thread that writes incidents, so that no agent ever waits for a disk.

Handing an incident over waits for no lock. What cannot be written yet is kept and tried again, up
to a limit. Even the import of SQLite is left to the writer's thread.
"""

from __future__ import annotations

import atexit
import logging
import math
import os
import sys
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from deadlockguard._model.text import printable
from deadlockguard.errors import GuardError

if TYPE_CHECKING:
    from deadlockguard._model.incident import Incident

#: The longest that the store may hold up an exit or a fork, in seconds.
PATIENCE = 3.0
_MOST_WAITING = 20_000
_BATCH = 500
_SHORT_PAUSE, _LONG_PAUSE = 0.02, 1.0

_log = logging.getLogger("deadlockguard")
_writers: dict[int, Writer] = {}


class Store(NamedTuple):
    path: str
    max_bytes: int


def current() -> Writer:
    """This process's writer. A forked child leaves its parent's, with all that waits in it."""
    pid = os.getpid()
    return _writers.get(pid) or _writers.setdefault(pid, Writer())


def _flush_at_exit() -> None:
    writer = current()
    if not writer.gave_up and not writer.flush(PATIENCE):
        writer.gave_up = True
        _log.warning("The process is ending with incidents that could not be stored.")


class Writer:
    def __init__(self) -> None:
        self._waiting: dict[tuple[Store, str], Incident] = {}
        self._overflowed = False
        #: Whether the exit has already waited in vain, which it does only once.
        self.gave_up = False
        #: `None` asks for a write. An event also asks to be told when it is over.
        self._requests: SimpleQueue[threading.Event | None] = SimpleQueue()
        #: Stores whose last write failed, each with the time from which that is worth a warning.
        self._failing: dict[Store, float] = {}
        self._hooked = threading.Lock()
        self._started = threading.Lock()
        self._in_sqlite = threading.RLock()

    def prepare(self, store: Store) -> None:
        """Create the store, or raise if the file is something else. Other trouble is logged."""
        self._hook_exit_and_fork()
        try:
            self._write(store, [])
        except GuardError:
            raise
        except Exception as error:
            self._complain(store, error)

    def add(self, store: Store, incident: Incident) -> None:
        if len(self._waiting) < _MOST_WAITING:
            self._waiting[store, incident.id] = incident
        else:
            self._overflowed = True
        self._hook_exit_and_fork()
        self._start()
        if self._requests.empty():
            self._requests.put(None)
        main = threading.main_thread()
        if threading.get_ident() == main.ident and not main.is_alive():
            _flush_at_exit()  # The caller is an exit handler, and ours may have had its turn.

    def flush(self, timeout: float) -> bool:
        """Wait for what has been handed over to be written, and return whether none is left."""
        if self._started.locked():
            self._requests.put(over := threading.Event())
            return over.wait(timeout) and not self._waiting
        deadline = time.monotonic() + timeout
        while self._write_waiting() and time.monotonic() < deadline:
            time.sleep(_SHORT_PAUSE)
        return not self._waiting

    def _start(self) -> None:
        if self._started.acquire(blocking=False):
            try:
                threading.Thread(target=self._run, name="deadlockguard-store", daemon=True).start()
            except RuntimeError:  # No thread is to be had, so `flush` will do the writing.
                self._started.release()

    def _hook_exit_and_fork(self) -> None:
        if not self._hooked.acquire(blocking=False):
            return
        atexit.unregister(_flush_at_exit)  # A forked child has inherited it.
        atexit.register(_flush_at_exit)
        if "multiprocessing.util" in sys.modules:
            import multiprocessing.util

            if multiprocessing.parent_process():  # Such a child leaves by `os._exit`.
                multiprocessing.util.Finalize(None, _flush_at_exit, exitpriority=0)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork,
                after_in_parent=self._after_fork,
                after_in_child=_writers.clear,
            )

    def _before_fork(self) -> None:
        # A child forked in mid-write would inherit SQLite's locks with no thread to release them.
        if self is current():
            self._in_sqlite.acquire(timeout=PATIENCE)

    def _after_fork(self) -> None:
        with suppress(RuntimeError):
            self._in_sqlite.release()

    def _run(self) -> None:
        while True:
            try:
                request = self._requests.get(timeout=_LONG_PAUSE if self._waiting else None)
            except Empty:
                request = None
            if self._write_waiting():
                self._requests.put(request)
            elif request:
                request.set()
            if self._failing:
                time.sleep(_SHORT_PAUSE)

    def _write_waiting(self) -> bool:
        """Try every store once. Return whether one was locked, and so is worth waiting for."""
        locked = False
        waiting: dict[Store, list[str]] = {}
        for store, id in self._waiting.copy():
            waiting.setdefault(store, []).append(id)
        for store, ids in waiting.items():
            try:
                self._write_in_batches(store, ids)
            except Exception as error:
                self._complain(store, error)
                locked |= _is_locked(error)
        if self._overflowed and len(self._waiting) < _MOST_WAITING // 2:
            self._overflowed = False
            _log.warning("Some incidents were not stored: %d were waiting.", _MOST_WAITING)
        return locked

    def _write_in_batches(self, store: Store, ids: list[str]) -> None:
        # Encoding a whole batch for each failed attempt would take CPU from the agents.
        size = 1 if store in self._failing else _BATCH
        while ids:
            batch = [self._waiting.pop((store, id)) for id in ids[:size]]
            ids, size = ids[size:], _BATCH
            try:
                self._write(store, batch)
            except Exception as error:
                if _may_pass(error):
                    self._waiting.update({(store, incident.id): incident for incident in batch})
                    raise
                self._complain(store, error)
            else:
                if not ids:  # Not sooner: a disk that is nearly full still takes the first.
                    self._failing.pop(store, None)

    def _write(self, store: Store, incidents: list[Incident]) -> None:
        with self._in_sqlite:
            from deadlockguard._history import database

            database.write(store.path, incidents, store.max_bytes)

    def _complain(self, store: Store, error: Exception) -> None:
        """Warn once for each spell of trouble. A brief lock is only another process's turn."""
        now = time.monotonic()
        if now >= self._failing.setdefault(store, now + PATIENCE * _is_locked(error)):
            self._failing[store] = math.inf
            _log.warning("Incidents cannot be stored in %s: %s", printable(store.path), error)


def _is_locked(error: Exception) -> bool:
    return getattr(error, "sqlite_errorname", None) == "SQLITE_BUSY"


def _may_pass(error: Exception) -> bool:
    """Whether the trouble is with the disk or the file's state, and not a refusal."""
    return isinstance(error, OSError) or hasattr(error, "sqlite_errorname")
