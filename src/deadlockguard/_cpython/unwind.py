"""Unwinds a blocked thread, as Ctrl-C unwinds the main one: it raises there and wakes the call.

Guarantees:
- The exception is raised in the frame that was seen blocked, or not at all. No other thread can
  run between our last look at that frame and the request, and Python delivers the exception as the
  blocked call returns. So it cannot land in whatever the thread does next.
- Nothing that other work may share is closed or killed. A thread that could be woken only in that
  way is left as it is.
- No other waiter on a `Condition` loses a notification.
- Clean-up that is already under way is not interrupted.
"""

from __future__ import annotations

import asyncio
import ctypes
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType

from deadlockguard._cpython import blocking, stacks, tasks
from deadlockguard._cpython.frames import callee_of, keeps_to_itself, locals_of

_CONDITION_WAIT = threading.Condition.wait.__code__
_THREAD_START = threading.Thread.start.__code__
_PLAIN_LOCKS = (type(threading.Lock()), type(threading.RLock()))
#: In these, a connection carries one request at a time. An HTTP/2 connection carries many.
_ONE_REQUEST = ("http.client", "urllib3.connection", "httpcore._sync.", "httpcore2._sync.")
_SOCKET_MAKERS = frozenset({"socket", "create_connection"})

Raise = Callable[[], bool]


def unwind(thread: int, frames: list[FrameType], error: type[BaseException]) -> bool:
    """Raise `error` in a thread whose stack ends in `frames`. Return False if that is not safe."""
    if not frames or not _may_interrupt(thread, frames, error):
        return False
    innermost = frames[-1]
    interrupt = partial(_raise_in, thread, innermost, innermost.f_lasti, error)
    if innermost.f_code is _CONDITION_WAIT:
        return _from_condition(innermost, interrupt)
    if child := _own_process(frames):
        return interrupt() and _wake(child.kill)
    if blocking.blocked_in(frames) == blocking.SLEEP:
        return interrupt()
    if connection := _own_socket(frames):
        # The plain method leaves alone the TLS state, which the blocked thread is still using.
        shut_down = partial(socket.SocketType.shutdown, connection, socket.SHUT_RDWR)
        return interrupt() and _wake(shut_down)
    if stacks.module_of(innermost) == "selectors" and (main := tasks.main_task(frames)):
        return _wake(partial(main.get_loop().call_soon_threadsafe, main.cancel))
    return False


def _may_interrupt(thread: int, frames: list[FrameType], error: type[BaseException]) -> bool:
    if not getattr(sys, "_is_gil_enabled", lambda: True)() or thread == threading.get_ident():
        return False
    handled: object = sys._current_exceptions().get(thread)
    handled = handled[1] if isinstance(handled, tuple) else handled
    if isinstance(handled, (error, asyncio.CancelledError)):
        return False
    # A module that is half imported, or a thread that is half started, would harm other work.
    return not any(
        frame.f_code is _THREAD_START or frame.f_code.co_filename.startswith("<frozen importlib")
        for frame in frames
    )


class _Flushed(BaseException):
    pass


def _raise_in(thread: int, frame: FrameType, offset: int, error: type[BaseException]) -> bool:
    request = ctypes.pythonapi.PyThreadState_SetAsyncExc
    target, exception = ctypes.c_ulong(thread), ctypes.py_object(error)
    # Python switches threads only after a call or a jump back, so this line is atomic.
    if not (frame.f_lasti == offset and request(target, exception)):
        return False
    if sys.version_info < (3, 13):
        # The request slows every thread down until some thread has taken such an exception, and
        # one that sleeps may take long. It still gets its own when it wakes.
        with suppress(_Flushed):
            request(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(_Flushed))
            for _ in range(100):
                pass
    return True


def _wake(action: Callable[[], object]) -> bool:
    with suppress(OSError, RuntimeError):  # It has just ended by itself.
        action()
    return True


def _from_condition(frame: FrameType, interrupt: Raise) -> bool:
    variables = locals_of(frame)
    condition, waiter = variables.get("self"), variables.get("waiter")
    if condition is None or waiter is None or callee_of(frame).holder is not waiter:
        return False
    if type(condition._lock) not in _PLAIN_LOCKS or not condition._lock.acquire(blocking=False):
        return False
    try:
        if waiter not in condition._waiters or not interrupt():
            return False
        with suppress(ValueError):
            condition._waiters.remove(waiter)
        return _wake(waiter.release)
    finally:
        condition._lock.release()


def _own_process(frames: list[FrameType]) -> subprocess.Popen[bytes] | None:
    """Return the child that the thread is waiting for, if no other code can have got hold of it."""
    inner = len(frames)
    while inner and stacks.module_of(frames[inner - 1]) in ("subprocess", "selectors"):
        inner -= 1
    if callee_of(frames[-1]).name not in ("waitpid", "poll", "select", "read", "sleep"):
        return None
    for index, frame in enumerate(frames[inner:], inner):
        child = locals_of(frame).get("self")
        if isinstance(child, subprocess.Popen) and frame.f_code.co_name in ("wait", "communicate"):
            made_by_run = index > inner and frames[index - 1].f_code.co_name in ("run", "call")
            is_own = made_by_run or keeps_to_itself(frames[inner - 1], child, frozenset({"Popen"}))
            return child if is_own else None
    return None


def _own_socket(frames: list[FrameType]) -> socket.socket | None:
    """Return the socket that the thread is blocked on, if no other work can be using it."""
    connection: socket.socket | None = blocking.socket_in(frames[-1])
    if connection is None:
        return None
    if frames[-1].f_code.co_name == "create_connection":
        return connection
    users = (i for i, f in enumerate(frames) if stacks.origin(f.f_code.co_filename) == "user")
    modules = [stacks.module_of(frame) for frame in frames[max(users, default=0) :]]
    if any(module.startswith(_ONE_REQUEST) for module in modules):
        return None if any(module.endswith("http2") for module in modules) else connection
    callers = [frame for frame in frames if stacks.is_theirs(frame.f_code)]
    is_own = bool(callers) and keeps_to_itself(callers[-1], connection, _SOCKET_MAKERS)
    return connection if is_own else None
