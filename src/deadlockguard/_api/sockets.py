"""The Unix sockets through which `top` and `stop` reach the guarded processes of this user.

Guarantees:

- Only the owner gets through. The sockets are in a folder that nobody else can enter, which is
  checked before each use, and on Linux each end also checks the user of the other.
- A socket that outlives its process is removed by the next connection to it. A socket gets its
  name only once it listens, so a refused connection proves that the process has gone.

The folder is under /tmp whatever TMPDIR says, because a service and a shell seldom agree on that.
A message is one line of JSON, and each connection carries one request and one reply.
"""

from __future__ import annotations

import json
import os
import socket
import stat
import struct
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from deadlockguard.errors import GuardError

FOLDER_VARIABLE = "DEADLOCKGUARD_TOP_DIR"

Message = dict[str, Any]


def private_folder() -> Path:
    """The folder of this user's sockets. It is made if it is missing."""
    if sys.platform == "win32":
        raise GuardError("`top` and `stop` need Unix sockets, which Python lacks on Windows.")
    folder = Path(os.environ.get(FOLDER_VARIABLE) or f"/tmp/deadlockguard-{os.geteuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise GuardError(
            f"{folder} is not a folder that only you can use. "
            f"Remove it, or name another in {FOLDER_VARIABLE}."
        )
    return folder


def listen(path: Path) -> socket.socket:
    with ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        unfinished = path.with_suffix(".new")
        listener.bind(str(unfinished))
        unfinished.chmod(0o600)
        listener.listen()
        unfinished.rename(path)
        on_failure.pop_all()
    return listener


def is_owner(connection: socket.socket) -> bool:
    if sys.platform != "linux":
        return True  # The folder's permissions have let it through.
    credentials = struct.Struct("iII")
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return bool(credentials.unpack(raw)[1] == os.geteuid())


def send(connection: socket.socket, message: Message) -> None:
    connection.sendall(json.dumps(message, default=str).encode() + b"\n")


def receive(connection: socket.socket, most_bytes: int = -1) -> Message:
    with connection.makefile("rb") as lines:
        if not (line := lines.readline(most_bytes)):
            raise ConnectionResetError("The other end has closed the connection.")
    return dict(json.loads(line))


def ask(request: Message, patience: float, pid: int | None) -> list[tuple[int, Message | None]]:
    """The pid and reply of each guarded process, or of one. A reply that is late is None."""
    replies: list[tuple[int, Message | None]] = []
    with ExitStack() as opened:
        asked = []
        for owner, path in _sockets(pid):
            connection = opened.enter_context(socket.socket(socket.AF_UNIX))
            try:
                if _connect(connection, path):
                    send(connection, request)
                    asked.append((owner, connection))
            except BlockingIOError:  # It has not accepted a connection for a long time.
                replies.append((owner, None))
            except ConnectionError:  # It has just ended.
                pass
        end = time.monotonic() + patience
        for owner, connection in asked:
            connection.settimeout(max(end - time.monotonic(), 0.1))
            try:
                replies.append((owner, receive(connection)))
            except TimeoutError:
                replies.append((owner, None))
            except (ConnectionError, json.JSONDecodeError):  # It ended as it answered.
                pass
    return replies


def remove_stale() -> None:
    """Remove the sockets of processes that were killed, so that they cannot pile up."""
    for _, path in _sockets(None):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            _connect(connection, path)


def _sockets(pid: int | None) -> list[tuple[int, Path]]:
    found = [(path.name.partition("-")[0], path) for path in private_folder().glob("*-*")]
    ours = [(int(owner), path) for owner, path in found if owner.isdecimal() and path.is_socket()]
    return sorted(entry for entry in ours if pid in (None, entry[0]))


def _connect(connection: socket.socket, path: Path) -> bool:
    connection.settimeout(1)
    try:
        connection.connect(str(path))
    except (ConnectionRefusedError, FileNotFoundError):
        with suppress(FileNotFoundError):
            if path.suffix != ".new" or time.time() - path.stat().st_mtime > 60:
                path.unlink()
        return False
    return is_owner(connection)
