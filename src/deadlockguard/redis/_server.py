"""Talks to Redis. Every operation is a function of server.lua.

It uses redis-py's connections without its client, whose pool and retries cost more than a round
trip, and whose defaults would wait far longer than a lock should.
"""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any
from weakref import WeakSet

from deadlockguard._core import clock
from deadlockguard.errors import GuardError
from deadlockguard.redis._settings import Settings

# isort: split
import redis  # after the settings, which say what to do if it is missing

#: Seconds for which a server that has just started grants nothing.
SETTLE = 1.0
#: Seconds that a caller spends on a request which the worker's thread can make in its place.
HASTE = 0.25
_SOCKET_TIMEOUT = 2.0

_SCRIPT = files(__package__).joinpath("server.lua").read_bytes()
_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()

#: The name of a function of the script, and its arguments.
Operation = Sequence[str | float]


class Unreachable(GuardError):
    """Redis did not carry an operation out, or did not say that it had."""


class Server:
    """Any thread may call it. Each call has a connection to itself."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.lease_ms = round(settings.lease * 1000)
        self._all: WeakSet[Any] = WeakSet()
        self._idle = [self._connection()]
        self._hasty: list[Any] = []
        self.is_encrypted = isinstance(self._idle[0], redis.SSLConnection)
        #: Changes when the server restarts.
        self.run = ""
        self._offsets: deque[float] = deque(maxlen=20)

    def call(self, *operation: str | float) -> Any:
        return self.call_all([operation])[0]

    def call_all(self, operations: Sequence[Operation], hasty: bool = False) -> list[Any]:
        """Send operations in one round trip. All of them can be repeated without harm."""
        if not operations:
            return []
        idle = self._hasty if hasty else self._idle
        try:
            connection = idle.pop()
        except IndexError:
            connection = self._connection(hasty)
        try:
            try:
                return self._exchange(connection, operations)
            except (redis.RedisError, OSError) as error:
                if hasty and isinstance(error, redis.TimeoutError):
                    raise
                return self._exchange(connection, operations)  # it may only have been stale
        except (redis.RedisError, OSError) as error:
            raise self._unreachable(error) from None
        finally:
            idle.append(connection)

    def connect(self) -> Any:
        """A connection for the caller to keep."""
        connection = self._connection()
        try:
            self._greet(connection)
        except (redis.RedisError, OSError) as error:
            connection.disconnect()
            raise self._unreachable(error) from None
        return connection

    def pack(self, connection: Any, operations: Sequence[Operation]) -> Any:
        prefix = self.settings.prefix
        return connection.pack_commands(
            [("EVALSHA", _SHA, 0, *_encoded(prefix, *operation)) for operation in operations]
        )

    def listen(self, worker: str) -> Iterator[str]:
        """The messages to a worker, and an empty one in each quiet second."""
        connection = self._connection()
        try:
            connection.send_command("SUBSCRIBE", f"{self.settings.prefix}:to:{worker}")
            while True:
                kind, *_, message = connection.read_response()
                yield message if kind == "message" else ""
                if not connection.can_read(1):  # or a connection that was cut would seem quiet
                    connection.send_command("PING", check_health=False)
        except (redis.RedisError, OSError) as error:
            raise self._unreachable(error) from None
        finally:
            connection.disconnect()

    def note_time(self, microseconds: int) -> None:
        self._offsets.append(microseconds / 1e6 - clock.now())

    @property
    def offset(self) -> float:
        """What to add to this process's clock to get the server's. The fastest reply is truest."""
        return max(self._offsets.copy(), default=0.0)

    def close(self) -> None:
        for connection in self._idle + self._hasty:
            connection.disconnect()

    def close_in_child(self) -> None:
        """Or the parent's connections would outlive it, and make it seem frozen when it is dead."""
        for connection in list(self._all):
            connection.disconnect()

    def _connection(self, hasty: bool = False) -> Any:
        given = dict(self.settings.connection)
        kind = given.pop("connection_class", redis.Connection)
        for of_a_pool in ("max_connections", "timeout"):
            given.pop(of_a_pool, None)
        wanted = {"socket_timeout": _SOCKET_TIMEOUT, "socket_connect_timeout": _SOCKET_TIMEOUT}
        if kind is not redis.UnixDomainSocketConnection:
            wanted["socket_keepalive"] = True
        needed = {"protocol": 2, "decode_responses": True, "encoding": "utf-8"}
        if hasty:
            needed |= {"socket_timeout": HASTE, "socket_connect_timeout": HASTE}
        try:
            connection = kind(**wanted | given | needed, encoding_errors="surrogatepass")
        except TypeError as error:
            raise GuardError(f"The Redis URL has an unknown option: {error}.") from None
        connection.greeted = False
        self._all.add(connection)
        return connection

    def _exchange(self, connection: Any, operations: Sequence[Operation]) -> list[Any]:
        try:
            if not connection.greeted:
                self._greet(connection)
            connection.send_packed_command(self.pack(connection, operations), check_health=False)
            return [connection.read_response() for _ in operations]
        except BaseException:  # replies may be left unread
            connection.greeted = False
            connection.disconnect()
            raise

    def _greet(self, connection: Any) -> None:
        hello = "hello", self.run, round(SETTLE * 1000), self.lease_ms
        connection.send_command("EVAL", _SCRIPT, 0, self.settings.prefix, *hello)
        run, microseconds = connection.read_response()
        if run != self.run:
            self._offsets.clear()
        self.run, connection.greeted = run, True
        self.note_time(microseconds)

    def _unreachable(self, error: Exception) -> Unreachable:
        cause = str(error).rstrip(".")
        if password := self.settings.connection.get("password"):
            cause = cause.replace(password, "***")
        return Unreachable(f"Redis at {self.settings.address} cannot be used ({cause})")


def _encoded(*words: str | float) -> list[bytes]:
    """hiredis would refuse a name that is not valid Unicode, and with it the whole batch."""
    return [str(word).encode("utf-8", "surrogatepass") for word in words]
