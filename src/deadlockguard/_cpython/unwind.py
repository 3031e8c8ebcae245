"""Unwinds a blocked thread, as Ctrl-C unwinds the main one: it raises there and wakes the call.

Guarantees:
- The exception is raised in the frame that was seen blocked, or not at all. No other thread can
  run between our last look at the thread and the request, and Python delivers the exception as the
  blocked call returns. So it cannot land in whatever the thread does next.
- Nothing that other work may share is closed or killed. A thread that could be woken only in that
  way is left as it is.
- No other waiter on a `Condition` loses a notification, and no library is left with a dead waiter.
- Clean-up that is already under way is not interrupted.
"""

from __future__ import annotations

import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import starmap
from operator import methodcaller
from pathlib import Path
from types import FrameType

from deadlockguard._cpython import blocking, collector, stacks, tasks
from deadlockguard._cpython.frames import callee_of, keeps_to_itself, locals_of

_CONDITION_WAIT = threading.Condition.wait.__code__
_CONDITION_WAITS = (_CONDITION_WAIT, threading.Condition.wait_for.__code__)
_THREAD_START = threading.Thread.start.__code__
_PLAIN_LOCKS = (type(threading.Lock()), type(threading.RLock()))
#: In these, a connection carries one request at a time. An HTTP/2 connection carries many.
_ONE_REQUEST = ("http.client", "urllib3.", "httpcore._sync.", "httpcore2._sync.")
#: These speak HTTP/2 for httpcore, and for the fork of urllib3 that installs under the same name.
_MANY_REQUESTS = (".http2", ".hface")
_SOCKET_MAKERS = frozenset({"socket", "create_connection"})
#: These return when their socket is shut down. The others fail.
_READS = ("recv", "read")

Raise = Callable[[], bool]


def unwind(thread: int, frames: list[FrameType], error: type[BaseException]) -> bool:
    """Raise `error` in a thread whose stack ends in `frames`. Return False if that is not safe."""
    if not frames:
        return False
    innermost, offset = frames[-1], frames[-1].f_lasti

    def interrupt() -> bool:
        return _may_interrupt(thread, frames, error) and _raise_in(thread, innermost, offset, error)

    if innermost.f_code is _CONDITION_WAIT:
        return not _is_a_librarys_wait(frames) and _from_condition(innermost, interrupt)
    if child := _own_process(frames):
        return interrupt() and _wake(partial(_kill, child))
    if blocking.blocked_in(frames) == blocking.SLEEP:
        return interrupt()
    if connection := blocking.socket_in(innermost):
        return _from_socket(connection, frames, interrupt)
    main = tasks.main_task(frames)
    if main is None or asyncio.current_task(main.get_loop()) is not None:
        return False
    cancel = partial(main.get_loop().call_soon_threadsafe, main.cancel)
    return _may_interrupt(thread, frames, error) and _wake(cancel)


def _may_interrupt(thread: int, frames: list[FrameType], error: type[BaseException]) -> bool:
    if not getattr(sys, "_is_gil_enabled", lambda: True)() or thread == threading.get_ident():
        return False
    if _is_cleaning_up(thread, frames, (error, asyncio.CancelledError)):
        return False
    # A module that is half imported, or a thread that is half started, would harm other work.
    return not any(
        frame.f_code is _THREAD_START or frame.f_code.co_filename.startswith("<frozen importlib")
        for frame in frames
    )


def _is_cleaning_up(thread: int, frames: list[FrameType], after: tuple[type, ...]) -> bool:
    """Tell whether one of these frames is handling such an error, or another that came of it."""
    with collector.paused():  # A collection in here can freeze the whole process.
        handled: object = sys._current_exceptions().get(thread)
    handled = handled[1] if isinstance(handled, tuple) else handled
    while isinstance(handled, BaseException):
        reached = handled.__traceback__
        if isinstance(handled, after) and reached is not None and reached.tb_frame in frames:
            return True
        handled = handled.__context__
    return False


class _Flushed(BaseException):
    pass


def _raise_in(thread: int, frame: FrameType, offset: int, error: type[BaseException]) -> bool:
    request = ctypes.pythonapi.PyThreadState_SetAsyncExc
    target, exception = ctypes.c_ulong(thread), ctypes.py_object(error)
    this_thread, flush = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(_Flushed)
    # A frame that has been left keeps its last offset, so we must also see that it is still the
    # innermost. Python switches threads only after a call or a jump back, and unpacking is neither.
    look = map(methodcaller("get", thread), starmap(sys._current_frames, [()]))
    with collector.paused(), suppress(_Flushed):
        # This is one line, because a tracer is called between lines.
        if not ([*look] == [frame] and frame.f_lasti == offset and request(target, exception)):
            return False
        if sys.version_info < (3, 13):
            # The request slows every thread down until some thread has taken such an exception,
            # and one that sleeps may take long. It still gets its own when it wakes. Until then
            # we must call no Python function, at whose start a traced Python 3.11 would spin.
            request(this_thread, flush)
            for _ in range(100):
                pass
    return True


def _wake(action: Callable[[], object]) -> bool:
    with suppress(OSError, RuntimeError):  # It has just ended by itself.
        action()
    return True


def _is_a_librarys_wait(frames: list[FrameType]) -> bool:
    """Tell whether a library waits on a `Condition` of its own, rather than on an event or queue.

    It then keeps its own list of waiters, which it may not tidy after such an exception. psycopg's
    pool would hand a connection to the dead waiter, and never get it back.
    """
    caller = next(f for f in reversed(frames) if f.f_code not in _CONDITION_WAITS)
    return stacks.origin(caller.f_code.co_filename) == "library"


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


def _kill(child: subprocess.Popen[bytes]) -> None:
    """Kill a child, and what it runs. The commands of a shell would keep its pipes open."""
    started = _descendants(child.pid) if child.returncode is None else []
    child.kill()
    for process in started:
        with suppress(OSError):  # It has just ended.
            os.kill(process, signal.SIGKILL)


def _descendants(root: int) -> list[int]:
    """On Linux, return those in its process group. A server that it starts leaves that group."""
    children: dict[int, list[int]] = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has just ended.
            parent, group = (entry / "stat").read_bytes().rpartition(b")")[2].split()[1:3]
            if int(group) == os.getpgid(root):
                children.setdefault(int(parent), []).append(int(entry.name))
    found = [root]
    for process in found:
        found += children.pop(process, [])
    return found[1:]


def _from_socket(connection: socket.socket, frames: list[FrameType], interrupt: Raise) -> bool:
    shut_down = partial(_shut_down, connection)
    if frames[-1].f_code.co_name == "create_connection" or _carries_one_request(frames):
        return interrupt() and _wake(shut_down)
    callers = [frame for frame in frames if stacks.is_theirs(frame.f_code)]
    if not callers or not keeps_to_itself(callers[-1], connection, _SOCKET_MAKERS):
        return False
    if callee_of(frames[-1]).name.startswith(_READS):
        return interrupt() and _wake(shut_down)
    # A call that fails takes no exception, which would then cut its caller's clean-up short.
    # So the socket's own error has to do.
    _wake(shut_down)
    return False


def _shut_down(connection: socket.socket) -> None:
    """Wake a socket's reader, but leave alone the TLS state, which that is still using."""
    if sys.platform == "win32":
        socket.SocketType.shutdown(connection, socket.SHUT_RDWR)
    else:
        # This keeps the GIL. The method gives it up, and with hundreds of threads to wake, each
        # would then cost the watchdog a wait behind all that it had woken before.
        number = map(socket.SocketType.fileno, [connection])
        next(map(ctypes.pythonapi.shutdown, number, [int(socket.SHUT_RDWR)]))


def _carries_one_request(frames: list[FrameType]) -> bool:
    users = (i for i, f in enumerate(frames) if stacks.origin(f.f_code.co_filename) == "user")
    modules = [stacks.module_of(frame) for frame in frames[max(users, default=0) :]]
    is_http = any(module.startswith(_ONE_REQUEST) for module in modules)
    return is_http and not any(module.endswith(_MANY_REQUESTS) for module in modules)
