"""Which worker this process is. A fork, or other settings, make it a new one."""

from __future__ import annotations

import os

from deadlockguard._api import sharing
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._model.durations import NEVER, Duration
from deadlockguard.errors import GuardError
from deadlockguard.redis import _settings
from deadlockguard.redis._settings import Settings
from deadlockguard.redis._worker import Worker

_chosen: Settings | None = None
_worker: Worker | None = None


def configure(url: str | None, *, prefix: str | None = None, lease: Duration | None = None) -> None:
    """Share locks, heartbeats and incidents through the Redis at `url`.

    `prefix` starts every key. `lease` is how long a holder keeps a lock without renewing it.
    What is left out comes from the environment, and `configure(None)` hands all back to it.
    """
    global _chosen
    only_environment = url is None and prefix is None and lease is None
    chosen = None if only_environment else _settings.read(url, prefix, lease)
    if chosen is None or _worker is None or _worker.settings != chosen:
        _retire()
    _chosen, runtime.part(sharing.Sharing).configured = chosen, chosen is not None
    if sharing.is_wanted():
        current().publish(None)


def current() -> Worker:
    """The worker for the settings as they are now. One that is in use keeps those that it has."""
    global _worker
    with mutex:
        if _worker is None or not _is_in_use(_worker):
            wanted = _chosen or _settings.read()
            if _worker is None or _worker.settings != wanted:
                if _worker is not None:
                    _worker.retire()
                _worker = Worker(wanted)
        return _worker


def _is_in_use(worker: Worker) -> bool:
    return bool(worker.leases or worker.waiting)


def _retire() -> None:
    global _worker
    with mutex:
        if _worker is not None and _is_in_use(_worker):
            raise GuardError("Redis cannot be configured while a shared lock is held or awaited.")
        old, _worker = _worker, None
    if old is not None:
        old.sign_off()
        old.retire()


def expire_leases(now: float) -> float:
    """A duty of the watchdog, which acts even while the worker's thread is waiting for Redis."""
    due = NEVER
    for lease in list(_worker.leases.values()) if _worker else ():
        if lease.is_live():
            due = min(due, lease.ends)
        else:
            lease.lose()
    return due


def _forget_in_child() -> None:
    global _worker
    if _worker is not None:
        _worker.server.close_in_child()
        _worker.retired, _worker = True, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
