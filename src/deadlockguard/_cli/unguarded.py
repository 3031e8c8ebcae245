"""Warns if the command of `deadlockguard run` guards nothing, as when it replaces PYTHONPATH.

`run` becomes its command, so it is not there to see the end. It leaves an empty file, which each
guarded process touches, and a process that looks at that file. That process ends as soon as the
file has been touched. Otherwise it warns when the command has ended or a minute has passed, since
a server does not end.

It is no child of the command, which may wait for all of its own. It sees the end through a pipe
whose other end the command inherits.
"""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress

PATIENCE = 60.0

_LOOK_EVERY = 0.1
#: Programs take the lowest descriptors for their own purposes, and would close ours.
_LOWEST_DESCRIPTOR = 100
_WARNING = (
    "deadlockguard run: NOTHING {} guarded. No Python has imported LangGraph or CrewAI with the "
    "guard in place. A launcher that replaces PYTHONPATH, or starts Python with -I or -E, leaves "
    "the guard out. Put `deadlockguard run` after it, or call deadlockguard.install().\n"
)


def make_file() -> str | None:
    """Return the path of a new file that has not been touched, or None if none can be made."""
    # `tempfile` would add a tenth to the time that `run` takes.
    folder = os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp"
    path = os.path.abspath(os.path.join(folder, f"deadlockguard-run-{os.urandom(8).hex()}"))
    try:
        open(path, "x").close()
        os.chmod(path, 0o622)  # A server's workers may run as another user.
        os.utime(path, (0, 0))
    except OSError:
        return None
    return path


def watch(path: str) -> None:
    """Start the process that looks at the file. Call this just before becoming the command."""
    import fcntl

    ended, running = os.pipe()
    if child := os.fork():
        fcntl.fcntl(running, fcntl.F_DUPFD, _LOWEST_DESCRIPTOR)  # This copy survives `exec`.
        os.waitpid(child, 0)
        return
    try:
        _ignore_signals()
        if not os.fork():
            os.dup2(ended, 0)
            os.close(1)
            os.closerange(3, max(running + 1, 256))
            conclude(path, has_ended=_wait(path))
    finally:
        os._exit(0)


def _ignore_signals() -> None:
    """Ctrl-C on a command that hangs unguarded is when the warning is needed most."""
    import signal

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def _wait(path: str) -> bool:
    """Wait for the file to be touched, and return whether the command ended first."""
    import select

    deadline = time.monotonic() + PATIENCE
    while _is_untouched(path) and time.monotonic() < deadline:
        if select.select([0], [], [], _LOOK_EVERY)[0]:
            return True
    return False


def conclude(path: str, *, has_ended: bool = True) -> None:
    """Remove the file, and warn if it was never touched."""
    is_untouched = _is_untouched(path)
    with suppress(OSError):
        os.remove(path)
    if is_untouched:
        sys.stderr.write(_WARNING.format("was" if has_ended else "has yet been"))
        sys.stderr.flush()


def _is_untouched(path: str) -> bool:
    try:
        return not os.stat(path).st_mtime
    except OSError:
        return False
