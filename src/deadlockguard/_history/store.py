"""Where incidents and durations are stored. Nothing is written unless the user names a file."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from deadlockguard._history import writer

if TYPE_CHECKING:
    from deadlockguard._model.incident import Incident

_SMALLEST = 64 * 1024


def store_incidents(
    path: str | os.PathLike[str] | None, *, max_bytes: int = writer.MAX_BYTES
) -> None:
    """Record incidents, and the durations of healthy calls, in the SQLite file at `path`.

    `deadlockguard report` reads them, and "auto" limits start from the durations that are there.
    The oldest incidents are dropped to keep the file near `max_bytes`. `None` hands the choice back
    to the variable DEADLOCKGUARD_STORE. A file that holds anything but a store raises `GuardError`.
    """
    if path is None:
        writer.current().choose(None)
        return
    if not os.fspath(path):
        raise ValueError("The store's path is empty. Give a file's path, or None for no store.")
    if max_bytes < _SMALLEST:
        raise ValueError(f"max_bytes must be at least {_SMALLEST}, not {max_bytes!r}.")
    writer.current().choose(writer.Store.at(path, max_bytes))


def save(incident: Incident) -> None:
    """Have the incident written soon, over any earlier state of it. This never blocks or raises."""
    with suppress(Exception):
        writer.current().add(incident)
