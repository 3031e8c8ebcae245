"""Tells from a stack what kind of call it is blocked in."""

from __future__ import annotations

import builtins
import os
import socket
import time
from types import FrameType
from typing import Any

from deadlockguard._cpython import stacks
from deadlockguard._cpython.frames import callee_of, locals_of

SOCKET, SLEEP, PROMPT, SUBPROCESS = "a socket read", "a sleep", "a prompt", "a subprocess"
QUEUE, LOCK, FUTURE = "a queue", "a lock", "a future"
_THREAD, _TASK = "a wait for another thread", "a wait for another task"
#: Only another thread or task of the program can end these.
WAITS_FOR_OTHERS = (QUEUE, LOCK, _THREAD, _TASK)

#: A frame of the standard library shows by its file what call it is part of.
_BY_FILE = {
    "socket.py": SOCKET,
    "ssl.py": SOCKET,
    "streams.py": SOCKET,
    "selector_events.py": SOCKET,
    "subprocess.py": SUBPROCESS,
    "queue.py": QUEUE,
    "queues.py": QUEUE,
    "getpass.py": PROMPT,
    "_base.py": FUTURE,
    "threads.py": "a call on another thread",
    "threading.py": _THREAD,
    "locks.py": _TASK,
}
_SLEEP = time.sleep


def blocked_in(frames: list[FrameType]) -> str | None:
    """Return what the innermost frames are waiting in, such as "a socket read" or "a queue"."""
    calls = list(frames)
    blocked = None
    while calls and stacks.origin(calls[-1].f_code.co_filename) == "standard":
        # The outermost one is the call that was made. A queue, say, waits on a condition inside.
        code = calls.pop().f_code
        by_file = _BY_FILE.get(os.path.basename(code.co_filename), blocked)
        blocked = SLEEP if code.co_name == "sleep" else by_file
    return blocked or (_call_into_c(frames[-1]) if frames else None)


def _call_into_c(frame: FrameType) -> str | None:
    callee = callee_of(frame)
    if _is_socket(callee.holder):
        return SOCKET
    name, holder, function = callee.name, callee.holder, callee.function()
    if function is _SLEEP:
        return SLEEP
    if function is builtins.input:
        return PROMPT
    if name == "get" and type(holder).__name__ == "SimpleQueue":
        return QUEUE
    return LOCK if name == "acquire" else None


def _is_socket(thing: object) -> bool:
    return issubclass(type(thing), socket.SocketType)


def socket_in(frame: FrameType) -> Any:
    """Return the socket on which an innermost frame is blocked, if it is on one."""
    holder = callee_of(frame).holder
    if _is_socket(holder):
        return holder
    wrapper = locals_of(frame).get("self") if stacks.module_of(frame) == "ssl" else None
    return wrapper if _is_socket(wrapper) else None


def peer_of(frame: FrameType) -> object:
    """Return the address that an innermost frame waits to hear from, if that can be told."""
    if stacks.module_of(frame) not in ("asyncio.streams", "aiohttp.streams"):
        connection = socket_in(frame)
        return None if connection is None else connection.getpeername()
    reader = locals_of(frame).get("self")
    protocol = getattr(reader, "_protocol", reader)
    transport = getattr(protocol, "transport", None) or getattr(reader, "_transport", None)
    return None if transport is None else transport.get_extra_info("peername")
