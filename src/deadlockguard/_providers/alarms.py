"""The watchdog's duty of telling model calls and requests that their time is up."""

from __future__ import annotations

from collections.abc import Callable

from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._model.durations import NEVER


class Alarms:
    """Each owner has at most one alarm. It rings under the mutex, so it must not block."""

    def __init__(self) -> None:
        self._set: dict[object, tuple[float, Callable[[], object]]] = {}

    def in_child(self) -> None:
        self._set.clear()

    def set(self, owner: object, when: float, ring: Callable[[], object]) -> None:
        self._set[owner] = when, ring
        runtime.watchdog.wake_by(when)

    def cancel(self, owner: object) -> None:
        """Once this returns, the owner's alarm is not ringing and will not."""
        with mutex:
            self._set.pop(owner, None)

    def __call__(self, now: float) -> float:
        for owner, alarm in self._set.copy().items():
            if alarm[0] <= now:
                with mutex:
                    if self._set.get(owner) is alarm:
                        del self._set[owner]
                        alarm[1]()
        return min((when for when, _ in self._set.copy().values()), default=NEVER)


def alarms() -> Alarms:
    return runtime.part(Alarms)
