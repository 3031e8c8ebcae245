"""The one thread that keeps time. `_api/wiring.py` lists what it does.

Guarantees:
- It runs our own code and nothing else, so nothing that it watches can hold it up.
- No call sets a timer. A call only makes sure that the watchdog will be awake by a certain time,
  which is one comparison unless that time is the earliest.
- It sleeps while nothing is due, and it starts only when something first is.
"""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from deadlockguard._core import clock
from deadlockguard._core.delivery import Delivery
from deadlockguard._model.durations import NEVER

#: A duty does what is due at the time given, and returns when it is next needed.
Duty = Callable[[float], float]

#: It rests this many times as long as a round took, so that watching never crowds out working.
_REST = 4
#: A rest delays deadlines, so it has a limit. That rises with the slack, between these seconds.
_LOWEST_LIMIT, _HIGHEST_LIMIT = 0.005, 0.1
_NAME = "deadlockguard-watchdog"


class Watchdog:
    def __init__(self, mutex: AbstractContextManager[bool], delivery: Delivery) -> None:
        self._mutex, self._delivery = mutex, delivery
        self.duties: Sequence[Duty] = ()
        self.forget()

    def forget(self) -> None:
        self.due = NEVER
        #: A look that no deadline calls for is put off by this many seconds.
        self.slack = 0.0
        self._bell: queue.SimpleQueue[None] | None = None
        self._one_round = threading.Lock()

    def wake_by(self, when: float) -> None:
        """Make sure that the duties run no later than `when`."""
        if when >= self.due:
            return
        with self._mutex:
            if bell := self._bell or self._start():
                self.due = min(self.due, when)
                bell.put(None)

    def pace_for(self, activities: int) -> None:
        """A round takes longer with each live activity, so with thousands it comes less often."""
        self.slack = min(activities // 1000 / 2, 8)

    def _start(self) -> queue.SimpleQueue[None] | None:
        # The queue's class is looked up only now, because gevent may have replaced it.
        self._bell = queue.SimpleQueue()
        try:
            threading.Thread(
                target=self._watch, args=(self._bell,), name=_NAME, daemon=True
            ).start()
        except RuntimeError:
            self._bell = None
            if not is_exiting():
                raise
        return self._bell

    def restart(self) -> None:
        """End the thread, and start another for whatever is due."""
        with self._mutex:
            bell, due = self._bell, self.due
            self._bell, self.due = None, NEVER
            if bell is not None:
                bell.put(None)
            self.wake_by(due)

    def is_current_thread(self) -> bool:
        return threading.current_thread().name == _NAME

    def do_round(self) -> None:
        """Run every duty once."""
        with self._one_round:
            with self._mutex:
                self.due = NEVER  # Whatever starts from here on wakes the watchdog itself.
            self.wake_by(min(map(self._do, self.duties), default=NEVER))

    def _do(self, duty: Duty) -> float:
        try:
            return duty(clock.now())
        except Exception as error:  # One bad round must not end every deadline.
            self._delivery.log(logging.ERROR, "The watchdog failed in a round.", error)
            return clock.now() + 1

    def _watch(self, bell: queue.SimpleQueue[None]) -> None:
        self.do_round()  # Some duties have something to start.
        while self._bell is bell:
            left = self.due - clock.now()
            if left > 0:
                try:
                    bell.get(timeout=None if left == NEVER else min(left, 3600))
                except queue.Empty:
                    continue
            else:
                began = time.thread_time()
                self.do_round()
                limit = min(_LOWEST_LIMIT + self.slack / 40, _HIGHEST_LIMIT)
                time.sleep(min((time.thread_time() - began) * _REST, limit))


def is_exiting() -> bool:
    """From then on Python 3.12 starts no thread, which must not fail a call in an exit handler."""
    return not threading.main_thread().is_alive()
