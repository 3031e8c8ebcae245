"""Reads where a thread or a task is, without disturbing it."""

from __future__ import annotations

import asyncio
import gc
import linecache
import os
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from deadlockguard._cpython import collector
from deadlockguard._cpython.thread_or_task import ThreadOrTask

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = os.path.join(_OURS, "demo")  # plays the user's part
_DEEPEST = 12

# What a frame of the standard library says of the call that it is part of, by its file.
_BLOCKED_IN = {
    "socket.py": "a socket read",
    "ssl.py": "a socket read",
    "streams.py": "a socket read",
    "subprocess.py": "a subprocess",
    "queue.py": "a queue",
    "queues.py": "a queue",
    "_base.py": "a future",
    "threads.py": "a call on another thread",
    "threading.py": "a wait for another thread",
    "locks.py": "a wait for another task",
}
#: What `blocked_in` says of a call that only another thread or task of the program can end.
WAITS_FOR_OTHERS = ("a queue", "a lock", "a wait for another thread", "a wait for another task")
# A call into C leaves no frame, so only the line that made it can tell.
_BLOCKED_AT = {
    r"\.(recv|recv_into|recvfrom|sock_recv)\(": "a socket read",
    r"\bsleep\(": "a sleep",
    r"\.acquire\(": "a lock",
    r"(?<![\w.])input\(": "a prompt",
}
#: These name what they wrap to the garbage collector alone.
_OPAQUE = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper")
_DEBUGGER_PROMPTS = {"interaction": "pdb", "do_wait_suspend": "pydevd"}

#: The code that calls an activity's function, and so marks where its frames begin.
ENTRANCES: set[object] = set()


def innermost_frames() -> dict[int, FrameType]:
    with collector.paused():  # a collection in here can freeze the whole process
        return sys._current_frames()


def thread_frames(frame: FrameType | None) -> list[FrameType]:
    """From the thread's start to `frame`."""
    frames = []
    with collector.paused():  # or the frame's own thread could run on, and free it
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
    return frames[::-1]


def coroutines_from(link: Any) -> Iterator[Any]:
    """A suspended coroutine and those that it awaits, outermost first."""
    while link is not None:
        yield link
        if type(link).__name__ in _OPAQUE:
            link = gc.get_referents(link)[0]
        else:
            link = getattr(link, "cr_await", None) or getattr(link, "ag_await", None)


def task_frames(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """The frames in which a task is suspended, outermost first."""
    for link in coroutines_from(task.get_coro()):
        if frame := getattr(link, "cr_frame", None) or getattr(link, "ag_frame", None):
            yield frame


def frames_of(strand: ThreadOrTask, thread: int = 0) -> list[FrameType]:
    """Outermost first. A task that is running has its frames on `thread`."""
    if isinstance(strand, int):
        return thread_frames(innermost_frames().get(strand))
    if asyncio.current_task(strand.get_loop()) is strand:
        return thread_frames(innermost_frames().get(thread))
    return list(task_frames(strand))


@lru_cache(maxsize=4096)
def origin(filename: str) -> str:
    """Whose code a file is: ours, the standard library's, another library's or the user's."""
    if filename.startswith(_OURS) and not filename.startswith(_DEMO):
        return "ours"
    if "site-packages" in filename or "dist-packages" in filename:
        return "user" if filename.startswith(_DEMO) else "library"
    standard = filename.startswith((os.path.dirname(linecache.__file__) + os.sep, "<frozen"))
    return "standard" if standard else "user"


def is_theirs(code: CodeType) -> bool:
    """Whether the user or a library wrote it, and not we or the standard library."""
    return origin(code.co_filename) in ("user", "library")


def site(frame: FrameType) -> str:
    code = frame.f_code
    return f"{os.path.basename(code.co_filename)}:{frame.f_lineno} in {code.co_name}"


def calling_site() -> str | None:
    """The line that called into the guard."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and not is_theirs(frame.f_code):
        frame = frame.f_back
    return None if frame is None else site(frame)


def best_site(frames: list[FrameType]) -> str | None:
    """The innermost line that the user wrote, or failing that, that a library did."""
    for wanted in ("user", "library"):
        for frame in reversed(frames):
            if origin(frame.f_code.co_filename) == wanted:
                return site(frame)
    return None


def frames_in(activity: Activity) -> list[FrameType]:
    """The frames of an activity's own code, down to any guarded call that it has made."""
    frames = frames_of(activity.runs_on, activity.thread)
    starts = [i + 1 for i, frame in enumerate(frames) if frame.f_code in ENTRANCES]
    bounds = [0, *starts, len(frames)]
    index = max(len(starts) - activity.calls_below(), 0)
    own = frames[bounds[index] : bounds[index + 1]]
    return [frame for frame in own if origin(frame.f_code.co_filename) != "ours"]


def site_of(activity: Activity) -> str | None:
    """Where the user's code has got to. A line of a framework's would say nothing of a caller."""
    return best_site([f for f in frames_in(activity) if origin(f.f_code.co_filename) == "user"])


def trace(frames: list[FrameType]) -> list[str]:
    """From whatever called the user's code on. What leads up to that is a framework's plumbing."""
    users = (i for i, frame in enumerate(frames) if origin(frame.f_code.co_filename) == "user")
    return [site(frame) for frame in frames[max(next(users, 0) - 1, 0) :][-_DEEPEST:]]


def blocked_in(frames: list[FrameType]) -> str | None:
    """What the innermost frames are waiting in: "a socket read", "a queue"."""
    calls = list(frames)
    blocked = None
    while calls and origin(calls[-1].f_code.co_filename) == "standard":
        # The outermost one is the call that was made. A queue, say, waits on a condition inside.
        blocked = _BLOCKED_IN.get(os.path.basename(calls.pop().f_code.co_filename), blocked)
    if blocked or not calls:
        return blocked
    line = linecache.getline(calls[-1].f_code.co_filename, calls[-1].f_lineno or 0)
    return next((what for call, what in _BLOCKED_AT.items() if re.search(call, line)), None)


def debugger_is_stopped() -> bool:
    """Whether any thread is at the prompt of pdb or of an editor's debugger."""
    return any(name in sys.modules for name in _DEBUGGER_PROMPTS.values()) and any(
        frame.f_code.co_name in _DEBUGGER_PROMPTS
        and _DEBUGGER_PROMPTS[frame.f_code.co_name] in frame.f_code.co_filename
        for innermost in innermost_frames().values()
        for frame in thread_frames(innermost)
    )
