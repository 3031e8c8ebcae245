"""The watchdog's duty of starting new calls one at a time while like calls time out in a flood.

Python shares the GIL evenly. Hundreds of workers that all begin a request would leave the watchdog
almost no time, and would open connections faster than stopped ones close. So they get the time that
stopping leaves over, the newest first.

Guarantees:
- Only sync calls on workers wait, and only those with the name of the ones that were stopped.
- A call's clock runs while it waits, so its fallback is not delayed as long as all of them hang.
- As soon as one of these calls ends by itself, all the others start, and they get back the time
  that they waited. They may well be healthy, and must not time out because of us.
"""

from __future__ import annotations

import queue
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from deadlockguard._core import clock
from deadlockguard._core.activity import Activity
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._model.durations import NEVER
from deadlockguard.errors import Abandoned

#: More than this many like calls that are overdue at once make an outage.
_FLOOD = 20
#: It ends when no call has had to wait for this many seconds.
_CALM = 1.0
#: One round starts calls for this many seconds at most.
_TURN = 0.01


@dataclass
class _Outage:
    ends: float = 0.0
    waiting: dict[Activity, Callable[[], object]] = field(default_factory=dict)
    #: These calls have started, and each had waited for this many seconds.
    started: dict[Activity, float] = field(default_factory=dict)
    has_recovered: bool = False

    def is_over(self, now: float) -> bool:
        return self.has_recovered or (now >= self.ends and not self.waiting)

    def start_newest(self) -> None:
        try:
            activity, start = self.waiting.popitem()
        except KeyError:  # The last one has just left.
            return
        self.started[activity] = clock.now() - activity.timer.started
        start()

    def call_ended(self, activity: Activity) -> None:
        self.started.pop(activity, None)
        if not activity.fenced and not self.has_recovered:
            self.has_recovered = True
            self.start_all()

    def start_all(self) -> None:
        with mutex:
            while self.waiting:
                self.start_newest()
            if self.has_recovered:
                for activity in list(self.started):
                    activity.timer.excuse(self.started.pop(activity, 0.0), clock.now())


class Outages:
    def __init__(self) -> None:
        self.by_name: dict[str, _Outage] = {}

    def in_child(self) -> None:
        self.by_name.clear()

    def note(self, overdue: list[Activity], now: float) -> None:
        names = Counter(a.qualified_name for a in overdue if a.moved and not a.observes)
        for name in [name for name, count in names.items() if count > _FLOOD]:
            self.by_name.setdefault(name, _Outage()).ends = now + _CALM

    def wait_for_turn(self, activity: Activity) -> None:
        """Block the caller of an activity that is about to move, until it may start."""
        name = activity.qualified_name
        outage = self.by_name.get(name)
        if outage is None or activity.work.kind == "fallback" or runtime.must_not_wait():
            return
        turn: queue.SimpleQueue[None] = queue.SimpleQueue()
        activity.on_end(lambda _: outage.call_ended(activity))
        activity.move()
        activity.enter()
        try:
            outage.waiting[activity] = wake = partial(turn.put, None)
            activity.wake_with(wake)
            runtime.watchdog.wake_by(clock.now())
            if self.by_name.get(name) is outage and not activity.fenced:
                turn.get()
        finally:
            outage.waiting.pop(activity, None)
            activity.leave()
        if activity.fenced:
            raise Abandoned

    def __call__(self, now: float) -> float:
        due = NEVER
        for name, outage in list(self.by_name.items()):
            if outage.is_over(now):
                del self.by_name[name]
                outage.start_all()
                continue
            turn_ends = time.monotonic() + _TURN
            while outage.waiting and time.monotonic() < turn_ends:
                outage.start_newest()
                time.sleep(_TURN / 100)  # This lets its worker run until it blocks.
            if outage.waiting:
                outage.ends = now + _CALM
            due = min(due, now if outage.waiting else outage.ends)
        return due
