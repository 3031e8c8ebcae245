"""Talks to Redis through redis-py's client. Every operation is a function of server.lua."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from typing import Any
from weakref import WeakSet

from deadlockguard._core import clock
from deadlockguard.errors import GuardError
from deadlockguard.redis._settings import RedisSettings

# isort: split
import redis  # This follows the settings, which say what to do if it is missing.

#: A server that has just started grants nothing for this many seconds.
SETTLE = 1.0
#: A caller spends this many seconds on a request that the background thread can make in its place.
QUICK_TIMEOUT = 0.25
_SOCKET_TIMEOUT = 2.0
# A caller must never wait for a connection, or be refused one, behind others that Redis holds up.
_MAX_CONNECTIONS = 2**31

_SCRIPT = files(__package__).joinpath("server.lua").read_bytes()
_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()

#: An operation is the name of a function of the script, followed by its arguments.
Operation = Sequence[str | float]


class Unreachable(GuardError):
    """Redis did not carry an operation out, or did not say that it had."""


class Server:
    """One Redis server. Any thread may call it."""

    def __init__(self, settings: RedisSettings) -> None:
        self.settings = settings
        self.lease_ms = round(settings.lease * 1000)
        #: This changes when the server restarts.
        self.run = ""
        self._offsets: deque[float] = deque(maxlen=20)
        self._connections: WeakSet[Any] = WeakSet()
        self._patient = self._client()
        self._quick = self._client(
            socket_timeout=QUICK_TIMEOUT, socket_connect_timeout=QUICK_TIMEOUT
        )

    def call(self, *operation: str | float) -> Any:
        return self.call_all([operation])[0]

    def call_all(self, operations: Sequence[Operation], quick: bool = False) -> list[Any]:
        """Send operations in one round trip. Each of them can be repeated without harm."""
        if not operations:
            return []
        client = self._quick if quick else self._patient
        with self._as_unreachable():
            try:
                return self._send(client, operations)
            except (redis.RedisError, OSError) as error:
                if quick and isinstance(error, redis.TimeoutError):
                    raise
                if isinstance(error, redis.ResponseError):  # The script or its state was flushed.
                    self._greeted(*client.execute_command(*self._hello()))
                return self._send(client, operations)

    def listen(self, worker: str) -> Iterator[str]:
        """Yield the messages to a worker, and an empty one in each quiet second."""
        with self._as_unreachable(), self._patient.pubsub() as channel:
            channel.subscribe(f"{self.settings.prefix}:to:{worker}")
            while True:
                message = channel.get_message(timeout=1)
                if message is None:  # A connection that was cut would otherwise seem quiet.
                    channel.ping()
                    message = channel.get_message(timeout=_SOCKET_TIMEOUT)
                if message is None:
                    raise redis.TimeoutError("No answer to a ping")
                yield message["data"] if message["type"] == "message" else ""

    def note_time(self, microseconds: int) -> None:
        self._offsets.append(microseconds / 1e6 - clock.now())

    @property
    def offset(self) -> float:
        """Add this to the process's clock to get the server's. The fastest reply is the truest."""
        return max(self._offsets.copy(), default=0.0)

    def close(self) -> None:
        for client in (self._patient, self._quick):
            client.connection_pool.disconnect(inuse_connections=False)

    def close_in_child(self) -> None:
        """Close a forked child's copies of the sockets, which a pool only forgets.

        They would outlive the parent, and make it seem frozen when it is dead.
        """
        for connection in list(self._connections):
            connection.disconnect()

    def _client(self, **timeouts: float) -> Any:
        given = dict(self.settings.connection)
        given.pop("timeout", None)  # This option of a URL is for a blocking pool.
        defaults = {"socket_timeout": _SOCKET_TIMEOUT, "socket_connect_timeout": _SOCKET_TIMEOUT}
        if "path" not in given:
            defaults["socket_keepalive"] = True
        needed: dict[str, Any] = {
            "protocol": 2,
            "decode_responses": True,
            "encoding": "utf-8",
            "encoding_errors": "surrogatepass",
            "max_connections": _MAX_CONNECTIONS,
            "redis_connect_func": self._on_connect,
        }
        options: dict[str, Any] = {**defaults, **given, **needed, **timeouts}
        try:
            pool = redis.ConnectionPool(**options)
            pool.connection_class(**pool.connection_kwargs)  # This checks, and does not connect.
        except TypeError as error:
            raise GuardError(f"The Redis URL has an unknown option: {error}.") from None
        return redis.Redis(connection_pool=pool)

    def _send(self, client: Any, operations: Sequence[Operation]) -> list[Any]:
        commands = [("EVALSHA", _SHA, 0, *_encoded(self.settings.prefix, *o)) for o in operations]
        if len(commands) == 1:
            return [client.execute_command(*commands[0])]
        pipeline = client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        # An error that the pipeline raised itself would quote the whole command.
        replies: list[Any] = pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    def _on_connect(self, connection: Any) -> None:
        """Greet the server on each new connection, so that a restart is seen before any grant."""
        self._connections.add(connection)
        try:
            connection.on_connect()
            connection.send_command(*self._hello())
            self._greeted(*connection.read_response())
        except BaseException:
            connection.disconnect()
            raise

    def _hello(self) -> tuple[Any, ...]:
        operation = "hello", self.run, round(SETTLE * 1000), self.lease_ms
        return "EVAL", _SCRIPT, 0, self.settings.prefix, *operation

    def _greeted(self, run: str, microseconds: int) -> None:
        if run != self.run:
            self._offsets.clear()
        self.run = run
        self.note_time(microseconds)

    @contextmanager
    def _as_unreachable(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            cause = str(error).rstrip(".")
            if password := self.settings.connection.get("password"):
                cause = cause.replace(password, "***")
            message = f"Redis at {self.settings.address} cannot be used ({cause})"
            raise Unreachable(message) from None


def _encoded(*words: str | float) -> list[bytes]:
    """hiredis would refuse a name that is not valid Unicode, and with it the whole batch."""
    return [str(word).encode("utf-8", "surrogatepass") for word in words]
