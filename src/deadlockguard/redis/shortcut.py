"""Lets an event loop take or release a free lock by itself, without ever blocking.

Going by the worker's thread costs two thread switches, which is more than the round trip. So that
thread keeps one connection ready, and a loop that finds it free writes a request and awaits the
reply, which is a single integer. Whatever is out of the ordinary is left to the thread.
"""

from __future__ import annotations

import asyncio
import re
import socket
import sys
from contextlib import suppress
from typing import Any

from deadlockguard.redis.server import Operation, Server

_INTEGER = re.compile(rb":(\d+)\r\n")


class Shortcut:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._ready: list[Any] = []
        self._spoilt: list[Any] = []
        self._is_wanted = self._exists = False

    async def request(self, operation: Operation) -> int | None:
        """None if the request must be made some other way."""
        try:
            connection = self._ready.pop()
        except IndexError:
            self._is_wanted = sys.platform != "win32"  # whose loop cannot watch a socket
            return None
        reply = None
        try:
            with suppress(OSError):
                connection._sock.sendall(b"".join(self._server.pack(connection, [operation])))
                if await _becomes_readable(connection._sock):
                    reply = _INTEGER.fullmatch(connection._sock.recv(64))
        finally:
            (self._ready if reply else self._spoilt).append(connection)
        return int(reply[1]) if reply else None

    def tend(self) -> None:
        """On the worker's thread, before it sends anything that may undo a request made here."""
        while self._spoilt:
            connection = self._spoilt.pop()
            with suppress(OSError):  # Redis hangs up once it has done what it was sent
                connection._sock.shutdown(socket.SHUT_WR)
                while connection._sock.recv(1024):
                    pass
            connection.disconnect()
            self._exists = False
        # Readable TLS data need not be a reply, so there the shortcut could block.
        if self._is_wanted and not self._exists and not self._server.is_encrypted:
            self._ready.append(self._server.connect())
            self._exists = True


async def _becomes_readable(sock: socket.socket) -> bool:
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[bool] = loop.create_future()

    def settle(readable: bool) -> None:
        if not outcome.done():
            outcome.set_result(readable)

    loop.add_reader(descriptor := sock.fileno(), settle, True)
    timer = loop.call_later(sock.gettimeout() or 0, settle, False)
    try:
        return await outcome
    finally:
        timer.cancel()
        loop.remove_reader(descriptor)
