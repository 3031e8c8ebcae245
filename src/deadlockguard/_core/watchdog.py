"""The one thread that keeps time.

No call sets a timer. It only makes sure that the watchdog will be awake by a certain time, which
is one comparison unless it is the earliest. The thread runs our own code and nothing else.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from deadlockguard._core import clock, delivery
from deadlockguard._core.runtime import mutex
from deadlockguard._model.durations import NEVER

#: Guards the wait-for graph and every stop. No user code runs under it. It is reentrant because
#: the garbage collector may close a generator, and so release a lock, at any point.


#: Each duty does what is due at the time given, and returns when it is next needed.
duties: list[Callable[[float], float]] = []

#: Rest for this many times as long as a round took, so that watching never crowds out working.
_REST = 4
_LONGEST_REST = 0.1
_NAME = "deadlockguard-watchdog"

_due = NEVER
_bell: SimpleQueue[None] | None = None
_one_round = threading.Lock()


def wake_by(when: float) -> None:
    """Make sure that the duties run no later than `when`."""
    global _due, _bell
    if when >= _due:
        return
    with mutex:
        if _bell is None:
            bell: SimpleQueue[None] = SimpleQueue()
            try:
                threading.Thread(target=_watch, args=(bell,), name=_NAME, daemon=True).start()
            except RuntimeError:
                if is_exiting():
                    return
                raise
            _bell = bell
        _due = min(_due, when)
        _bell.put(None)


def is_exiting() -> bool:
    """From then on Python 3.12 starts no thread, which must not fail a call in an exit handler."""
    return not threading.main_thread().is_alive()


def must_not_wait() -> bool:
    """Whether this is the watchdog or holds the mutex, as code that the collector runs may."""
    return threading.current_thread().name == _NAME or mutex._is_owned()  # type: ignore[attr-defined]


def do_round() -> None:
    """Run every duty once."""
    global _due
    with _one_round:
        with mutex:
            _due = NEVER  # whatever starts from here on rings for itself
        for duty in duties:
            try:
                wake_by(duty(clock.now()))
            except Exception as error:  # one bad round must not end every deadline in the process
                delivery.log(logging.ERROR, "The watchdog failed in a round.", error)
                wake_by(clock.now() + 1)


def _watch(bell: SimpleQueue[None]) -> None:
    do_round()  # some duties have something to start
    while True:
        left = _due - clock.now()
        if left > 0:
            try:
                bell.get(timeout=None if left == NEVER else min(left, 3600))
            except Empty:
                continue
        else:
            began = time.thread_time()
            do_round()
            time.sleep(min((time.thread_time() - began) * _REST, _LONGEST_REST))


def _restart_in_child() -> None:
    global _due, _bell, _one_round
    _due, _bell, _one_round = NEVER, None, threading.Lock()
    mutex.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=mutex.acquire, after_in_parent=mutex.release, after_in_child=_restart_in_child
    )
