"""Which Redis to use, under what prefix, and with what lease."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from deadlockguard._api.sharing import VARIABLE
from deadlockguard._model.durations import Duration, seconds
from deadlockguard.errors import GuardError

try:
    import redis
except ImportError as error:
    raise GuardError(
        "Sharing across workers needs the redis package: pip install 'deadlockguard[redis]'."
    ) from error

_PREFIX_VARIABLE, _LEASE_VARIABLE = "DEADLOCKGUARD_REDIS_PREFIX", "DEADLOCKGUARD_REDIS_LEASE"
_LEASE, _SHORTEST_LEASE, _LONGEST_LEASE = 15.0, 0.1, 3600.0


@dataclass(frozen=True)
class RedisSettings:
    #: These are the keywords of a redis-py connection. They hold the password.
    connection: dict[str, Any] = field(repr=False)
    prefix: str
    lease: float

    @property
    def address(self) -> str:
        """The server, as it may be shown."""
        given = self.connection
        return given.get("path") or f"{given.get('host', 'localhost')}:{given.get('port', 6379)}"


def read(
    url: str | None = None, prefix: str | None = None, lease: Duration | None = None
) -> RedisSettings:
    """Take what is not given from the environment, and then from the defaults."""
    url = os.environ.get(VARIABLE) if url is None else url
    if not url:
        raise GuardError(
            f"No Redis is configured: set {VARIABLE}, or call "
            "deadlockguard.redis.configure(url) before making a shared lock."
        )
    if prefix is None:
        prefix = os.environ.get(_PREFIX_VARIABLE) or "deadlockguard"
    if not isinstance(prefix, str) or not prefix:
        raise ValueError(f"prefix={prefix!r} is not valid: give the text that starts every key.")
    return RedisSettings(_connection(url), prefix, _lease(lease))


def _connection(url: str) -> dict[str, Any]:
    if not isinstance(url, str):
        raise TypeError(f"The Redis URL must be a string, not a {type(url).__name__}.")
    try:
        if not _has_stray_password(url.strip()):
            return dict(redis.connection.parse_url(url.strip()))  # type: ignore[no-untyped-call]
    except ValueError:
        pass  # Its message quotes the URL.
    raise GuardError(
        "The Redis URL is not valid. Write redis://[user:password@]host:port/db, rediss://... or "
        "unix:///path, and percent-encode any / ? # or @ in the password."
    )


def _has_stray_password(url: str) -> bool:
    """Tell whether a slip would turn some of the password into the address, which errors show."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    # An unquoted / ? or # in a password ends the host early, and leaves its @ further on.
    further_on = parts.fragment + parts.query.partition("=")[0] + (parts.path if host else "")
    return "@" in further_on or "password=" in (host + parts.path).lower()


def _lease(given: Duration | None) -> float:
    bounds = f"give {_SHORTEST_LEASE:g} to {_LONGEST_LEASE:g} seconds"
    if (lease := seconds("lease", given)) is not None:
        if not _SHORTEST_LEASE <= lease <= _LONGEST_LEASE:
            raise ValueError(f"lease={given!r} is not valid: {bounds}.")
        return lease
    text = os.environ.get(_LEASE_VARIABLE)
    try:
        return _lease(float(text or _LEASE))
    except ValueError:
        raise GuardError(f"{_LEASE_VARIABLE}={text!r} is not valid: {bounds}.") from None
