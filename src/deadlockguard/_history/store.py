"""Where incidents are stored, if anywhere. Nothing is written unless the user names a file."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from deadlockguard._history import writer

if TYPE_CHECKING:
    from deadlockguard._model.incident import Incident

VARIABLE = "DEADLOCKGUARD_STORE"
_MAX_BYTES = 256 * 1024 * 1024
_SMALLEST = 64 * 1024

_chosen: writer.Store | None = None


def store_incidents(path: str | os.PathLike[str] | None, *, max_bytes: int = _MAX_BYTES) -> None:
    """Record incidents in the SQLite file at `path`, for `deadlockguard report`.

    The oldest are dropped to keep the file near `max_bytes`. `None` hands the choice back to the
    variable DEADLOCKGUARD_STORE. A file that holds anything but a store raises `GuardError`.
    """
    global _chosen
    if path is None:
        _chosen = None
        return
    if not os.fspath(path):
        raise ValueError("The store's path is empty. Give a file's path, or None for no store.")
    if max_bytes < _SMALLEST:
        raise ValueError(f"max_bytes must be at least {_SMALLEST}, not {max_bytes!r}.")
    store = writer.Store(_absolute(path), max_bytes)
    writer.current().prepare(store)
    _chosen = store


def save(incident: Incident) -> None:
    """Have the incident written soon, over any earlier state of it. Never blocks or raises."""
    with suppress(Exception):
        if store := _chosen or _from_environment():
            writer.current().add(store, incident)


def _from_environment() -> writer.Store | None:
    path = os.environ.get(VARIABLE)
    return writer.Store(_absolute(path), _MAX_BYTES) if path else None


def _absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))
