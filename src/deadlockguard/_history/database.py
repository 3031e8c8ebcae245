"""The store's file: format 1, in SQLite.

It uses a rollback journal and not a write-ahead log, so that the one file is the whole store and
can be copied off a machine. Connections are short, so none is carried across a fork.
"""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from deadlockguard._model.incident import Incident
from deadlockguard._model.text import printable
from deadlockguard.errors import GuardError

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"DLGD")
_READ_PATIENCE = 10.0
# A fork waits for a write in progress, so a write gives up soon and is tried again.
_WRITE_PATIENCE = 0.1

# `record` is the whole incident. The other columns repeat what a report needs of every row.
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
    """CREATE TABLE incidents (
    id TEXT NOT NULL UNIQUE,
    at REAL NOT NULL,
    kind TEXT NOT NULL,
    action TEXT NOT NULL,
    time_to_detect REAL NOT NULL,
    time_to_recover REAL NOT NULL,
    chain TEXT NOT NULL,
    resources TEXT NOT NULL,
    record TEXT NOT NULL
)""",
)


class StoreError(GuardError):
    """The file is not a store that this release can use."""


class Row(NamedTuple):
    """The outline of a stored incident. `chain` and `resources` are JSON."""

    id: str
    at: float
    kind: str
    action: str
    time_to_detect: float
    time_to_recover: float
    chain: str
    resources: str


_COLUMNS = ", ".join(Row._fields)
# One statement for a whole batch. Row by row, the writer would have to win the GIL back from busy
# agents for each, while it kept other processes out of the file.
_UPSERT = f"""
INSERT OR REPLACE INTO incidents ({_COLUMNS}, record)
SELECT {", ".join(f"json_extract(value, '$.{name}')" for name in Row._fields)}, value
FROM json_each(?)
"""
_IDENTITY = """
SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
FROM pragma_application_id, pragma_user_version
"""
_BYTES_USED = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_DROP_OLDEST = """
DELETE FROM incidents WHERE rowid IN (
    SELECT rowid FROM incidents ORDER BY rowid LIMIT (SELECT count(*) / 20 + 1 FROM incidents)
)
"""


def write(path: str, incidents: Sequence[Incident], max_bytes: int) -> None:
    """Add or replace incidents in one transaction, and drop the oldest to stay in `max_bytes`."""
    records = json.dumps([incident.to_dict() for incident in incidents], default=str)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with _transaction(path, "rwc", _WRITE_PATIENCE) as db:
        if _is_blank(db, path):
            for statement in _SCHEMA:
                db.execute(statement)
        db.execute(_UPSERT, [records])
        while db.execute(_BYTES_USED).fetchone()[0] > max_bytes:
            if not db.execute(_DROP_OLDEST).rowcount:
                break


def read_rows(path: str, since: float = 0.0) -> list[Row]:
    """The outline of every incident from the time `since` on."""
    query = f"SELECT {_COLUMNS} FROM incidents WHERE at >= ?"
    return list(map(Row._make, _select(path, query, since)))


def read_incidents(path: str, ids: Sequence[str]) -> dict[str, Incident]:
    """The whole records of those incidents that are still in the store, by id."""
    query = "SELECT id, record FROM incidents WHERE id IN (SELECT value FROM json_each(?))"
    found = _select(path, query, json.dumps(ids))
    return {id: Incident.from_dict(json.loads(record)) for id, record in found}


def _select(path: str, query: str, parameter: object) -> list[tuple[str, ...]]:
    # Not read-only: after `kill -9`, a reader may have to roll back a half-written transaction.
    with _transaction(path, "rw", _READ_PATIENCE) as db:
        return [] if _is_blank(db, path) else db.execute(query, [parameter]).fetchall()


@contextmanager
def _transaction(path: str, mode: str, patience: float) -> Iterator[sqlite3.Connection]:
    uri = f"{Path(path).absolute().as_uri()}?mode={mode}"
    db = sqlite3.connect(uri, timeout=patience, isolation_level=None, uri=True)
    with closing(db), db:
        db.execute("BEGIN")
        yield db


def _is_blank(db: sqlite3.Connection, path: str) -> bool:
    """Whether the file is yet to be made a store. Refuses one that is anything else."""
    foreign = StoreError(f"{printable(path)} is not a deadlockguard store. It was left untouched.")
    try:
        application, version, tables = db.execute(_IDENTITY).fetchone()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
            raise foreign from None
        raise
    if not (application or version or tables):
        return True
    if application != _APPLICATION_ID:
        raise foreign
    if version > FORMAT:
        raise StoreError(
            f"{printable(path)} is in store format {version}, and this release knows format "
            f"{FORMAT}. It was left untouched. Upgrade deadlockguard, or choose another file."
        )
    return False
