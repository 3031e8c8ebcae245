"""Answers `deadlockguard top` and `deadlockguard stop` from inside a guarded process.

It has a thread of its own, so it answers while an event loop is blocked. The thread starts with the
first run, and not with `install`, so that a server which forks its workers has no thread of ours
when it does. Each forked child that runs something gets its own socket.
"""

from __future__ import annotations

import atexit
import logging
import os
import socket
import threading
from contextlib import suppress
from pathlib import Path

from deadlockguard._api import snapshots, sockets
from deadlockguard._core import clock, deadlines
from deadlockguard._core.runtime import runtime
from deadlockguard._model.durations import NEVER
from deadlockguard.errors import GuardError

VARIABLE = "DEADLOCKGUARD_TOP"

_LONGEST_REQUEST = 4096
#: A client that stalls for this many seconds is dropped, so that the next is served.
_PATIENCE = 5.0
#: At this interval the socket is made again if a cleaner of /tmp has removed it.
_CHECK_EVERY = 30.0

_log = logging.getLogger("deadlockguard")


class Control:
    """This is a duty of the watchdog, which starts the thread once it is wanted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listener: socket.socket | None = None
        self._path: Path | None = None
        self._has_started = self._has_exited = False
        atexit.register(self._exit)

    def __call__(self, now: float) -> float:
        is_wanted = runtime.installed or os.environ.get(VARIABLE) == "1"
        if is_wanted and not self._has_started and hasattr(socket, "AF_UNIX"):
            self._has_started = True
            with suppress(RuntimeError):  # Python starts no thread once it is exiting.
                threading.Thread(target=self._serve, name="deadlockguard-top", daemon=True).start()
        return NEVER

    def _serve(self) -> None:
        try:
            sockets.remove_stale()
            while listener := self._listen():
                with suppress(TimeoutError, ConnectionError):
                    _answer(listener.accept()[0])
        except (GuardError, OSError) as error:
            _log.warning("`deadlockguard top` cannot reach this process. %s", error)
            self._exit()

    def _listen(self) -> socket.socket | None:
        with self._lock:
            if not self._has_exited and not (self._path and self._path.exists()):
                self._close()
                # Containers that share the folder may have the same pid.
                self._path = sockets.private_folder() / f"{os.getpid()}-{os.urandom(3).hex()}.sock"
                self._listener = sockets.listen(self._path)
                self._listener.settimeout(_CHECK_EVERY)
            return None if self._has_exited else self._listener

    def _close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        self._listener = self._path = None

    def _exit(self) -> None:
        with self._lock, suppress(OSError):
            self._has_exited = True
            if self._path is not None:
                self._path.unlink()

    def before_fork(self) -> None:
        self._lock.acquire()

    def after_fork(self) -> None:
        self._lock.release()

    def in_child(self) -> None:
        self._close()  # Left open here, the parent's socket would seem alive after its death.
        self._has_started = False


def _answer(connection: socket.socket) -> None:
    with connection:
        connection.settimeout(_PATIENCE)
        try:
            if sockets.is_owner(connection):
                sockets.send(connection, _reply(sockets.receive(connection, _LONGEST_REQUEST)))
        except OSError:  # The client has gone, or only wanted to know that this process is alive.
            pass
        except Exception:
            _log.exception("A request of `deadlockguard top` or `stop` has failed.")


def _reply(request: sockets.Message) -> sockets.Message:
    if "stop" in request:
        return _stop(request["stop"])
    return snapshots.process_state(request["limit"])


def _stop(wanted: str) -> sockets.Message:
    for activity in list(runtime.live):
        if snapshots.id_of(activity) != wanted:
            continue
        if activity.observes:
            return {"error": f"{activity.name} runs in observe mode, in which nothing is stopped."}
        if deadlines.time_out(activity, "stopped by `deadlockguard stop`", clock.now()):
            return {"stopped": activity.name}
    return {"error": f"No live activity has the ID {wanted}. It may have ended or been stopped."}
