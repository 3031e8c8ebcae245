"""The store's file, in SQLite.

It uses a rollback journal and not a write-ahead log, so that the one file is the whole store and
can be copied off a machine. Connections are short, so none is carried across a fork.

A writer brings an older file up to `FORMAT`, in the transaction of its first write. A reader takes
the file in the format that it has, so that a report never changes a store.
"""

import json
import math
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from deadlockguard._core.durations import MAX_NAMES, Key, Sketch
from deadlockguard._model.incident import Incident
from deadlockguard._model.text import printable
from deadlockguard.errors import GuardError

_APPLICATION_ID = int.from_bytes(b"DLGD", "big")
_READ_PATIENCE = 10.0
# A fork waits for a write in progress, so a write gives up soon and is tried again.
_WRITE_PATIENCE = 0.1
# Durations may have one row for this many bytes of the store's size, which leaves most of it free.
_BYTES_PER_NAME = 2048

# Item N takes a file from format N to format N + 1. Released items never change.
_MIGRATIONS = (
    (
        f"PRAGMA application_id = {_APPLICATION_ID}",
        # `record` is the whole incident. The other columns repeat what a report needs of every row.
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
    ),
    (
        "ALTER TABLE incidents ADD COLUMN graph TEXT NOT NULL DEFAULT 'null'",
        # `name` is a JSON string, `counts` is a sketch, and `at` is when that last changed.
        """CREATE TABLE durations (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    at REAL NOT NULL,
    counts TEXT NOT NULL,
    PRIMARY KEY (kind, name)
)""",
    ),
)
FORMAT = len(_MIGRATIONS)


class StoreError(GuardError):
    """The file is not a store that this release can use."""


class Row(NamedTuple):
    """The outline of a stored incident. `chain`, `resources` and `graph` are JSON."""

    id: str
    at: float
    kind: str
    action: str
    time_to_detect: float
    time_to_recover: float
    chain: str
    resources: str
    graph: str


_RECORD_FIELDS = Row._fields[:-1]
_COLUMNS = ", ".join(_RECORD_FIELDS)
# Each batch is one statement. Row by row, the writer would have to win the GIL back from busy
# agents for each, while it kept other processes out of the file.
_PUT_INCIDENTS = f"""
INSERT OR REPLACE INTO incidents ({_COLUMNS}, record, graph)
SELECT {", ".join(f"json_extract(value, '$[0].{name}')" for name in _RECORD_FIELDS)},
    json_extract(value, '$[0]'), json_extract(value, '$[1]')
FROM json_each(?)
"""
_GET_DURATIONS = """
SELECT kind, name, counts FROM json_each(?)
JOIN durations ON kind = json_extract(value, '$[0]') AND name = json_extract(value, '$[1]')
"""
_PUT_DURATIONS = """
INSERT OR REPLACE INTO durations (at, kind, name, counts)
SELECT ?, json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]')
FROM json_each(?)
"""
_DROP_OLDEST_DURATIONS = """
DELETE FROM durations WHERE rowid IN (
    SELECT rowid FROM durations ORDER BY at DESC LIMIT -1 OFFSET ?
)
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
    rows = [
        (_record(each), json.dumps(each.labels.get("graph"), default=str)) for each in incidents
    ]
    batch = json.dumps(rows, default=str)
    with _writing(path) as db:
        db.execute(_PUT_INCIDENTS, [batch])
        while db.execute(_BYTES_USED).fetchone()[0] > max_bytes:
            if not db.execute(_DROP_OLDEST).rowcount:
                break


def add_durations(path: str, counts: Mapping[Key, Mapping[int, int]], max_bytes: int) -> None:
    """Add calls to the stored sketches in one transaction, so that no process loses another's."""
    keys = json.dumps([(kind, json.dumps(name)) for kind, name in counts])
    with _writing(path) as db:
        stored = _sketches(db.execute(_GET_DURATIONS, [keys]).fetchall())
        rows = [
            (kind, json.dumps(name), stored.get((kind, name), Sketch({})).plus(new).counts)
            for (kind, name), new in counts.items()
        ]
        db.execute(_PUT_DURATIONS, [time.time(), json.dumps(rows)])
        db.execute(_DROP_OLDEST_DURATIONS, [min(MAX_NAMES, max_bytes // _BYTES_PER_NAME)])


def read_rows(path: str, since: float = 0.0) -> list[Row]:
    """Return the outline of every incident from the time `since` on."""
    query = f"SELECT {_COLUMNS}, {{}} FROM incidents WHERE at >= ?"
    queries = {1: query.format("'null'"), 2: query.format("graph")}
    return list(map(Row._make, _select(path, queries, since)))


def read_incidents(path: str, ids: Sequence[str]) -> dict[str, Incident]:
    """Return the whole records of those incidents that are still in the store, by id."""
    query = "SELECT id, record FROM incidents WHERE id IN (SELECT value FROM json_each(?))"
    found = _select(path, {1: query, 2: query}, json.dumps(ids))
    return {id: Incident.from_dict(json.loads(record)) for id, record in found}


def read_durations(
    path: str, since: float = 0.0, patience: float = _READ_PATIENCE
) -> dict[Key, Sketch]:
    """Return the sketches that have changed from the time `since` on."""
    query = "SELECT kind, name, counts FROM durations WHERE at >= ?"
    return _sketches(_select(path, {2: query}, since, patience))


def _record(incident: Incident) -> dict[str, Any]:
    """A label may be anything, and one that is not valid JSON would hold up every later write."""

    def plain(value: object) -> object:
        is_finite = isinstance(value, float) and math.isfinite(value)
        return value if is_finite or isinstance(value, str | int | None) else str(value)

    return incident.to_dict() | {"labels": {str(k): plain(v) for k, v in incident.labels.items()}}


def _sketches(rows: list[tuple[str, ...]]) -> dict[Key, Sketch]:
    return {
        (kind, json.loads(name)): Sketch({int(b): n for b, n in json.loads(counts).items()})
        for kind, name, counts in rows
    }


def _select(
    path: str, by_format: Mapping[int, str], parameter: object, patience: float = _READ_PATIENCE
) -> list[tuple[str, ...]]:
    # After `kill -9`, a reader may have to roll back a half-written transaction, so it asks for
    # write access. SQLite opens a write-protected file for reading all the same.
    with _transaction(path, "rw", patience) as db:
        query = by_format.get(_format(db, path))
        return db.execute(query, [parameter]).fetchall() if query else []


@contextmanager
def _writing(path: str) -> Iterator[sqlite3.Connection]:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with _transaction(path, "rwc", _WRITE_PATIENCE) as db:
        for version in range(_format(db, path), FORMAT):
            for statement in (*_MIGRATIONS[version], f"PRAGMA user_version = {version + 1}"):
                db.execute(statement)
        yield db


@contextmanager
def _transaction(path: str, mode: str, patience: float) -> Iterator[sqlite3.Connection]:
    uri = f"{Path(path).absolute().as_uri()}?mode={mode}"
    db = sqlite3.connect(uri, timeout=patience, isolation_level=None, uri=True)
    with closing(db), db:
        db.execute("BEGIN")
        yield db


def _format(db: sqlite3.Connection, path: str) -> int:
    """Return the store's format, which is 0 for a blank file. Any other file is refused."""
    foreign = StoreError(f"{printable(path)} is not a deadlockguard store. It was left untouched.")
    try:
        application, version, tables = db.execute(_IDENTITY).fetchone()
    except sqlite3.DatabaseError as error:
        if str(error) == "file is not a database":
            raise foreign from None
        raise
    if not (application or version or tables):
        return 0
    if application != _APPLICATION_ID:
        raise foreign
    if version > FORMAT:
        raise StoreError(
            f"{printable(path)} is in store format {version}, and this release knows format "
            f"{FORMAT}. It was left untouched. Upgrade deadlockguard, or choose another file."
        )
    return int(version)
