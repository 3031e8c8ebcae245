"""The watchdog's duty of seeing whether a step of a loop is asleep, which makes the loop a wait.

Only steps that follow a lap without news are looked at, so a healthy run pays nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

from deadlockguard._core import clock
from deadlockguard._core.activity import Activity
from deadlockguard._core.runtime import runtime
from deadlockguard._cpython import blocking, stacks
from deadlockguard._model.durations import NEVER

#: Where a model is called, a shorter sleep is taken for a back-off or for mere slowness.
_LEAST_SLEEP = 1.0
_FIRST_LOOK, _FIRST_LOOK_WITHOUT_MODEL = 0.25, 0.002


@dataclass(slots=True)
class _Watch:
    began: float
    due: float
    least_sleep: float
    was_asleep: bool = False


class Sleepers:
    def __init__(self) -> None:
        self._watches: dict[Activity, _Watch] = {}

    def watch(self, activity: Activity, *, loop_calls_model: bool) -> None:
        now = clock.now()
        due = now + (_FIRST_LOOK if loop_calls_model else _FIRST_LOOK_WITHOUT_MODEL)
        self._watches[activity] = _Watch(now, due, _LEAST_SLEEP if loop_calls_model else 0.0)
        runtime.watchdog.wake_by(due)

    def has_slept(self, activity: Activity) -> bool:
        """Stop watching an activity, and tell whether it has been asleep for long enough."""
        watch = self._watches.pop(activity, None)
        return bool(watch and watch.was_asleep and clock.now() - watch.began >= watch.least_sleep)

    def __call__(self, now: float) -> float:
        for activity, watch in list(self._watches.items()):
            if activity.over or activity.fenced:
                self._watches.pop(activity, None)
            elif watch.due <= now:
                watch.was_asleep = _is_asleep(activity)
                watch.due = NEVER if watch.was_asleep else 2 * now - watch.began
        return min((watch.due for watch in list(self._watches.values())), default=NEVER)

    def in_child(self) -> None:
        self._watches.clear()


def _is_asleep(activity: Activity) -> bool:
    """Only the user's own sleep counts: a library sleeps between retries, and a model is slow."""
    frames = [] if activity.children else activity.frames()
    callers = [frame for frame in frames if stacks.is_theirs(frame.f_code)]
    if not callers or stacks.origin(callers[-1].f_code.co_filename) != "user":
        return False
    is_in_model = any("language_models" in stacks.module_of(frame) for frame in callers)
    return not is_in_model and blocking.blocked_in(frames) == blocking.SLEEP
