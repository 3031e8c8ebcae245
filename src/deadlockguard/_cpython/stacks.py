"""Reads where a thread or a task is, without disturbing it."""

from __future__ import annotations

import asyncio
import gc
import os
import sys
import threading
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from types import CodeType, FrameType
from typing import Any

from deadlockguard._cpython import collector, readings
from deadlockguard._cpython.thread_or_task import ThreadOrTask

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = os.path.join(_OURS, "demo")  # The demo plays the user's part.
_STANDARD = os.path.dirname(os.__file__) + os.sep
_DEEPEST = 12

#: Only the garbage collector can see what these awaitables wrap.
_OPAQUE = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper")
_DEBUGGER_PROMPTS = {"interaction": "pdb", "do_wait_suspend": "pydevd"}


def innermost_frames() -> dict[int, FrameType]:
    """Return the frame that each other thread is in.

    This thread's own would lead back to its variables, and that cycle would keep every frame of
    every thread alive until the next collection.
    """
    with collector.paused():  # A collection in here can freeze the whole process.
        found = sys._current_frames()
    found.pop(threading.get_ident(), None)
    return found


def thread_frames(frame: FrameType | None) -> list[FrameType]:
    """Return the frames from the thread's start to `frame`."""
    frames = []
    with collector.paused():  # Otherwise the frame's own thread could run on, and free it.
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
    return frames[::-1]


def coroutines_from(link: Any) -> Iterator[Any]:
    """Yield a suspended coroutine and those that it awaits, outermost first."""
    while link is not None:
        yield link
        if type(link).__name__ in _OPAQUE:
            link = gc.get_referents(link)[0]
        else:
            link = getattr(link, "cr_await", None) or getattr(link, "ag_await", None)


def task_frames(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """Return the frames in which a task is suspended, outermost first."""
    for link in coroutines_from(task.get_coro()):
        if frame := getattr(link, "cr_frame", None) or getattr(link, "ag_frame", None):
            yield frame


def frames_of(runs_on: ThreadOrTask, thread: int = 0) -> list[FrameType]:
    """Return the frames, outermost first. A task that is running has its frames on `thread`."""
    if isinstance(runs_on, int):
        thread = runs_on
    elif asyncio.current_task(runs_on.get_loop()) is not runs_on:
        return list(task_frames(runs_on))
    if thread == threading.get_ident():
        return thread_frames(sys._getframe(1))
    if isinstance(runs_on, int):
        return thread_frames(readings.read(innermost_frames, is_brief=True).get(thread))
    return thread_frames(innermost_frames().get(thread))


@lru_cache(maxsize=4096)
def origin(filename: str) -> str:
    """Tell whose code a file is: ours, the standard library's, another library's or the user's."""
    if filename.startswith(_OURS) and not filename.startswith(_DEMO):
        return "ours"
    if "site-packages" in filename or "dist-packages" in filename:
        return "user" if filename.startswith(_DEMO) else "library"
    standard = filename.startswith((_STANDARD, "<frozen"))
    return "standard" if standard else "user"


def is_theirs(code: CodeType) -> bool:
    """Tell whether the user or a library wrote it, and not we or the standard library."""
    return origin(code.co_filename) in ("user", "library")


def site(frame: FrameType, line: int | None = None) -> str:
    code = frame.f_code
    return f"{os.path.basename(code.co_filename)}:{line or frame.f_lineno} in {code.co_name}"


def calling_site() -> str | None:
    """Return the line that called into the guard."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and not is_theirs(frame.f_code):
        frame = frame.f_back
    return None if frame is None else site(frame)


def best_site(frames: list[FrameType]) -> str | None:
    """Return the innermost line that the user wrote, or failing that, that a library did."""
    for wanted in ("user", "library"):
        for frame in reversed(frames):
            if origin(frame.f_code.co_filename) == wanted:
                return site(frame)
    return None


def user_site(frames: list[FrameType]) -> str | None:
    """Return the innermost line that the user wrote."""
    users = [frame for frame in frames if origin(frame.f_code.co_filename) == "user"]
    return site(users[-1]) if users else None


def module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if isinstance(name, str) else ""


def trace(frames: list[FrameType]) -> list[str]:
    """Describe a stack from the user's first line on, with each stretch of library frames folded.

    The innermost frame is always shown, because that is where the call is blocked.
    """
    frames = [frame for frame in frames if origin(frame.f_code.co_filename) != "ours"]
    lines: list[str] = []
    for is_users, group in groupby(frames, lambda f: origin(f.f_code.co_filename) == "user"):
        stretch = list(group)
        if is_users:
            lines += map(site, stretch)
        elif stretch[-1] is frames[-1]:
            lines += [*_folded(stretch[:-1]), site(stretch[-1])]
        elif lines:
            lines += _folded(stretch)
    return lines[-_DEEPEST:]


def _folded(frames: list[FrameType]) -> list[str]:
    if len(frames) < 2:
        return list(map(site, frames))
    packages = dict.fromkeys(module_of(frame).partition(".")[0] for frame in frames)
    return [f"({len(frames)} frames in {', '.join(filter(None, packages))})"]


def debugger_is_stopped() -> bool:
    """Tell whether any thread is at the prompt of pdb or of an editor's debugger."""
    return any(name in sys.modules for name in _DEBUGGER_PROMPTS.values()) and any(
        frame.f_code.co_name in _DEBUGGER_PROMPTS
        and _DEBUGGER_PROMPTS[frame.f_code.co_name] in frame.f_code.co_filename
        for innermost in innermost_frames().values()
        for frame in thread_frames(innermost)
    )
