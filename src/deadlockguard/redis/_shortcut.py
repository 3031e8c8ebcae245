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

from deadlockguard._cpython.thread_or_task import settle
from deadlockguard.redis._server import Operation, Server, Unreachable

_INTEGER = re.compile(rb":(\d+)\r\n")


class Shortcut:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._ready: list[Any] = []
        self._spoilt: list[Any] = []
        self._is_wanted = self._exists = False

    async def request(self, operation: Operation) -> int | None:
        """None if the request must be made some other way. The caller limits its time."""
        try:
            connection = self._ready.pop()
        except IndexError:
            self._is_wanted = sys.platform != "win32"  # whose loop cannot watch a socket
            return None
        reply = None
        try:
            with suppress(OSError):
                connection._sock.sendall(b"".join(self._server.pack(connection, [operation])))
                await _until_readable(connection._sock)
                reply = _INTEGER.fullmatch(connection._sock.recv(64))
        finally:
            (self._ready if reply else self._spoilt).append(connection)
        return int(reply[1]) if reply else None

    def tend(self) -> None:
        """On the worker's thread: replace a connection that may have a reply left unread."""
        while self._spoilt:
            self._spoilt.pop().disconnect()
            self._exists = False
        # Readable TLS data need not be a reply, so there the shortcut could block.
        if self._is_wanted and not self._exists and not self._server.is_encrypted:
            with suppress(Unreachable):
                self._ready.append(self._server.connect())
                self._exists = True


async def _until_readable(sock: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    readable: asyncio.Future[None] = loop.create_future()
    loop.add_reader(descriptor := sock.fileno(), settle, readable)
    try:
        await readable
    finally:
        loop.remove_reader(descriptor)
