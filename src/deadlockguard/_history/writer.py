"""Keeps the store up to date in the background, so that no agent ever waits for a disk.

Guarantees:
- Handing an incident over waits for no lock.
- What cannot be written yet is kept and tried again, up to a limit.
- Each healthy call is added to the store once, by the process that made it, and each process
  reads back what the others have added.
- Without a store, nothing is imported, started or written.
"""

from __future__ import annotations

import atexit
import logging
import math
import os
import queue
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from deadlockguard._core.runtime import runtime
from deadlockguard._model.text import printable
from deadlockguard.errors import GuardError

if TYPE_CHECKING:
    from deadlockguard._core.durations import Key
    from deadlockguard._model.incident import Incident

VARIABLE = "DEADLOCKGUARD_STORE"
MAX_BYTES = 256 * 1024 * 1024
#: The store may hold up an exit or a fork for at most this many seconds.
PATIENCE = 3.0
_MOST_WAITING = 20_000
_BATCH = 500
_RETRY_PAUSE = 0.02
#: Durations are saved this often while there are new ones, and read this often otherwise.
_SAVE_EVERY, _READ_EVERY = 0.5, 2.0
#: A row is dated before it is committed, so each read goes back this many seconds before the last.
_READ_OVERLAP = 10.0
_READ_PATIENCE = 0.5

_log = logging.getLogger("deadlockguard")


class Store(NamedTuple):
    path: str
    max_bytes: int

    @classmethod
    def at(cls, path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> Store:
        return cls(os.path.abspath(os.path.expanduser(path)), max_bytes)


def current() -> Writer:
    return runtime.part(Writer)


class Writer:
    def __init__(self) -> None:
        self._chosen: Store | None = None
        #: This is the store whose durations were last read, with the time of that.
        self._read: tuple[Store | None, float] = None, 0.0
        self.in_child()

    def in_child(self) -> None:
        """Drop all that waits to be written, because the parent process will write it."""
        self._waiting: dict[tuple[Store, str], Incident] = {}
        self._unsaved: dict[Key, dict[int, int]] = {}
        self._overflowed = self._exit_gave_up = self._has_looked = False
        self._next_save = 0.0
        #: `None` asks for a write. An event also asks to be told when that is over.
        self._requests: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()
        #: These stores' last writes failed. Each has the time from which that is worth a warning.
        self._failing: dict[Store, float] = {}
        self._hooked = threading.Lock()
        self._started = threading.Lock()
        self._in_sqlite = threading.RLock()

    def before_fork(self) -> None:
        # A child forked in mid-write would inherit SQLite's locks with no thread to release them.
        self._in_sqlite.acquire(timeout=PATIENCE)

    def after_fork(self) -> None:
        with suppress(RuntimeError):
            self._in_sqlite.release()

    @property
    def store(self) -> Store | None:
        path = os.environ.get(VARIABLE)
        return self._chosen or (Store.at(path) if path else None)

    def choose(self, store: Store | None) -> None:
        """Create the store, or raise if the file is something else. Other trouble is logged."""
        if store is not None:
            try:
                self._write(store, [])
            except GuardError:
                raise
            except Exception as error:
                self._complain(store, error)
        self._chosen = store
        self.prepare()

    def prepare(self) -> None:
        """Read the stored durations as code is guarded, so that its first call has its limit."""
        self._has_looked = False
        if (store := self.store) and store != self._read[0]:
            with suppress(Exception):  # The background thread tries again, and warns.
                self._read_durations(store)

    def run_opens(self) -> None:
        """Start to save durations if there is a store. This is on the path of every run."""
        if not self._has_looked:
            self._has_looked = True
            if self.store:
                self._start()

    def add(self, incident: Incident) -> None:
        if (store := self.store) is None:
            return
        if len(self._waiting) < _MOST_WAITING:
            self._waiting[store, incident.id] = incident
        else:
            self._overflowed = True
        self._start()
        if self._requests.empty():
            self._requests.put(None)
        main = threading.main_thread()
        if threading.get_ident() == main.ident and not main.is_alive():
            _flush_at_exit()  # The caller is an exit handler, and ours may have had its turn.

    def flush(self, timeout: float) -> bool:
        """Wait for all that is known to be written, and return whether no incident is left."""
        if self._started.locked():
            self._requests.put(over := threading.Event())
            return over.wait(timeout) and not self._waiting
        deadline = time.monotonic() + timeout
        while self._write_all(is_asked=True) and time.monotonic() < deadline:
            time.sleep(_RETRY_PAUSE)
        return not self._waiting

    def flush_at_exit(self) -> None:
        if not self._exit_gave_up and not self.flush(PATIENCE):
            self._exit_gave_up = True
            _log.warning("The process is ending with records that could not be stored.")

    def _start(self) -> None:
        if self._hooked.acquire(blocking=False):
            _hook_exit()
        if self._started.acquire(blocking=False):
            # The queue is made only now, because gevent may have replaced its class.
            self._requests = queue.SimpleQueue()
            try:
                runtime.workers.start(self._run)
            except RuntimeError:  # No thread is to be had, so `flush` will do the writing.
                self._started.release()

    def _run(self) -> None:
        while True:
            try:
                request = self._requests.get(timeout=_SAVE_EVERY)
            except queue.Empty:
                request = None
            if self._write_all(is_asked=request is not None):
                self._requests.put(request)
            elif request:
                request.set()
            if self._failing:
                time.sleep(_RETRY_PAUSE)

    def _write_all(self, is_asked: bool) -> bool:
        """Try every store once. Return whether one was locked, and so is worth waiting for."""
        waiting: dict[Store, list[str]] = {}
        for store, id in self._waiting.copy():
            waiting.setdefault(store, []).append(id)
        shared = self.store if is_asked or time.monotonic() >= self._next_save else None
        if shared is not None:
            waiting.setdefault(shared, [])
        locked = False
        for store, ids in waiting.items():
            try:
                self._write_in_batches(store, ids)
                if store == shared:
                    self._share_durations(store)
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
                if not ids:  # A disk that is nearly full still takes the first batch.
                    self._failing.pop(store, None)

    def _write(self, store: Store, incidents: list[Incident]) -> None:
        with self._in_sqlite:
            from deadlockguard._history import database

            database.write(store.path, incidents, store.max_bytes)

    def _share_durations(self, store: Store) -> None:
        self._next_save = time.monotonic() + _SAVE_EVERY
        is_stale = store != self._read[0] or abs(time.time() - self._read[1]) >= _READ_EVERY
        if self._unsaved:
            self._save_durations(store)
        self._unsaved = runtime.durations.take_unsaved()
        if self._unsaved:
            self._save_durations(store)
        if is_stale:
            self._read_durations(store)
            if self._failing.get(store) != math.inf:  # Another process's turn is over.
                self._failing.pop(store, None)

    def _save_durations(self, store: Store) -> None:
        with self._in_sqlite:
            from deadlockguard._history import database

            database.add_durations(store.path, self._unsaved, store.max_bytes)
        self._unsaved = {}
        self._failing.pop(store, None)

    def _read_durations(self, store: Store) -> None:
        since = self._read[1] - _READ_OVERLAP if store == self._read[0] else 0.0
        now = time.time()
        with self._in_sqlite:
            from deadlockguard._history import database

            if os.path.exists(store.path):
                runtime.durations.load(database.read_durations(store.path, since, _READ_PATIENCE))
        self._read = store, now

    def _complain(self, store: Store, error: Exception) -> None:
        """Warn once for each spell of trouble. A brief lock is only another process's turn."""
        now = time.monotonic()
        if now >= self._failing.setdefault(store, now + PATIENCE * _is_locked(error)):
            self._failing[store] = math.inf
            _log.warning("Incidents cannot be stored in %s: %s", printable(store.path), error)


def _hook_exit() -> None:
    atexit.unregister(_flush_at_exit)  # A forked child has inherited it.
    atexit.register(_flush_at_exit)
    if "multiprocessing.util" in sys.modules:
        import multiprocessing.util

        if multiprocessing.parent_process():  # Such a child leaves by `os._exit`.
            multiprocessing.util.Finalize(None, _flush_at_exit, exitpriority=0)


def _flush_at_exit() -> None:
    current().flush_at_exit()


def _is_locked(error: Exception) -> bool:
    # Python 3.10 gives SQLite's errors no code.
    return str(error) == "database is locked"


def _may_pass(error: Exception) -> bool:
    """Tell whether the trouble is with the disk or the file's state, and is not a refusal."""
    return isinstance(error, OSError) or type(error).__module__ == "sqlite3"
