"""Reads a person's line in a way that can be abandoned.

A thread left behind in `input()` swallows the next line that is typed, and aborts the interpreter
at exit because it holds the lock of `sys.stdin`. So nothing here blocks for longer than a moment.
"""

from __future__ import annotations

import builtins
import inspect
import os
import select
import sys
import threading

from deadlockguard._core.activity import check_fence
from deadlockguard._core.runtime import runtime

_MOMENT = 0.05


class _Console:
    def __init__(self) -> None:
        #: One question is asked at a time.
        self.turn = threading.Lock()


def read_line(prompt: str = "") -> str:
    """Do as `input` does, but unwind, having read nothing, when its activity is stopped."""
    if not _needs_polling():
        return input(prompt) if prompt else input()
    turn = runtime.part(_Console).turn
    while not turn.acquire(timeout=_MOMENT):
        check_fence()
    try:
        print(prompt, end="", flush=True)
        return _poll()
    finally:
        turn.release()


def _needs_polling() -> bool:
    """The main thread is never left behind, and a notebook or a test has an `input` of its own."""
    if threading.current_thread() is threading.main_thread():
        return False
    if os.name != "posix" or not inspect.isbuiltin(builtins.input):
        return False
    try:
        sys.stdin.fileno()
    except (AttributeError, OSError, ValueError):
        return False
    return True


def _poll() -> str:
    line, is_ready = "", False
    while True:
        check_fence()
        part = _available(is_ready)
        line += part
        if line.endswith("\n"):
            return line[:-1]
        if is_ready and not part:
            if line:
                return line
            raise EOFError("EOF when reading a line")
        is_ready = bool(select.select([sys.stdin], [], [], _MOMENT)[0])


def _available(is_ready: bool) -> str:
    """Return as much of a line as can be had at once."""
    if sys.stdin.isatty():  # It hands over whole lines, and shares its flags with stdout.
        return sys.stdin.readline() if is_ready else ""
    # An earlier read of a pipe may have buffered this line, where `select` does not see it.
    descriptor = sys.stdin.fileno()
    was_blocking = os.get_blocking(descriptor)
    os.set_blocking(descriptor, False)
    try:
        return sys.stdin.readline()
    finally:
        os.set_blocking(descriptor, was_blocking)
