"""Gives back a signal whose handler was cut short by unwinding.

A signal ends a sleep of the main thread, and Python then runs its handler. If an exception of ours
was waiting for that sleep to end, it is raised before the handler's first statement.
"""

from __future__ import annotations

import signal
import threading
from functools import partial

from deadlockguard._cpython import stacks
from deadlockguard._cpython.frames import locals_of


def raise_again_if_lost(error: BaseException) -> None:
    """Raise the signal again whose handler is the last frame of this error's traceback, if any."""
    last = error.__traceback__
    if last is None or threading.current_thread() is not threading.main_thread():
        return
    while last.tb_next is not None:
        last = last.tb_next
    code = last.tb_frame.f_code
    if stacks.origin(code.co_filename) == "ours":
        return  # Most stops are raised by our own code, and reading every handler is slow.
    handled = [number for number in signal.valid_signals() if _code_of(number) is code]
    if handled:
        # One function may handle several signals, and its first argument says which this was.
        given = locals_of(last.tb_frame).values()
        numbers = [value for value in given if type(value) is int and value in handled]
        signal.raise_signal([*numbers, *handled][0])


def _code_of(number: int) -> object:
    handler: object = signal.getsignal(number)
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler, "__code__", None)
