"""Lowers the service of a system that keeps failing: skip, then one at a time, then a person."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakSet

from deadlockguard._core import clock, reporting
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._core.wait_graph import Wait
from deadlockguard._cpython import blocking
from deadlockguard._cpython.thread_or_task import current_thread_or_task
from deadlockguard._model.durations import NEVER, Duration, seconds
from deadlockguard._model.incident import Incident, Step
from deadlockguard._model.policy import whole_number
from deadlockguard.errors import StallError

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity

_SKIP, _ONE_AT_A_TIME, _PERSON = 1, 2, 3
#: An activity that is silent for this long no longer keeps others from their turn.
_LONGEST_TURN = 30.0


class _Everyone(WeakSet["Degrade"]):
    """Every `Degrade` in the process."""


class Degrade:
    """The level of service of one guarded graph, crew or Flow, across all its runs.

    The first incident that retries do not mend brings level 1: the failing work is skipped.
    `escalate_after` more within `recover_after` bring level 2, where activities run one at a
    time, and as many again level 3, where no work starts until a person calls `confirm`.
    Levels 1 and 2 end once they have lasted `recover_after`.
    """

    def __init__(self, *, escalate_after: int = 3, recover_after: Duration = 600) -> None:
        self._escalate_after: int = whole_number("escalate_after", escalate_after, least=1)
        self._recover_after = seconds("recover_after", recover_after) or NEVER
        self._level = self._strikes = 0
        self._since = 0.0
        self._counted: WeakSet[Incident] = WeakSet()
        self._running: dict[Activity, None] = {}
        self._queue: dict[_Turn, None] = {}
        with mutex:
            runtime.part(_Everyone).add(self)

    @property
    def level(self) -> int:
        """0 in normal service, else 1, 2 or 3."""
        if self._level < _PERSON and clock.now() - self._since >= self._recover_after:
            return 0
        return self._level

    def confirm(self) -> None:
        """A person has looked: go back to normal service."""
        with mutex:
            self._level = self._strikes = 0
            self._serve()

    @staticmethod
    def confirm_all() -> None:
        """`confirm` every `Degrade` that is waiting for a person, as after `degrade=True`."""
        with mutex:
            for degrade in list(runtime.part(_Everyone)):
                if degrade.level == _PERSON:
                    degrade.confirm()

    def escalate(self, incident: Incident) -> bool:
        """Count an incident. False if the work is now a person's, and may not be skipped."""
        with mutex:
            level = self.level
            if incident not in self._counted and level < _PERSON:
                self._counted.add(incident)
                self._strikes += 1
                if level == 0 or self._strikes >= self._escalate_after:
                    self._climb_to(level + 1, incident)
            return self._level < _PERSON

    def _climb_to(self, level: int, incident: Incident) -> None:
        self._level, self._strikes, self._since = level, 0, clock.now()
        if level > _SKIP:
            reporting.add_step(incident, "handed_over" if level == _PERSON else "serialized")

    def turn(self, activity: Activity, *, is_async: bool) -> Wait | None:
        """Return the wait that must end before an activity starts, if there is one."""
        # A sync call in a task must not wait for its turn: it would block those that have theirs.
        may_wait = is_async or isinstance(current_thread_or_task(), int)
        if activity.observes or self.level <= _SKIP or (self.level < _PERSON and not may_wait):
            return None
        activity.join()
        return _Turn(self, activity)

    def dismiss(self, activity: Activity) -> None:
        if activity in self._running:
            with mutex:
                self._running.pop(activity, None)
                self._serve()

    def _serve(self) -> None:
        now = clock.now()
        for turn in list(self._queue):
            turn.review(now)

    def __deepcopy__(self, memo: object) -> Degrade:
        return self


class _Turn(Wait):
    """A wait to start. It is never part of a deadlock, because blocked work gives up its turn."""

    def __init__(self, degrade: Degrade, starter: Activity) -> None:
        super().__init__("its turn")
        self.degrade, self.starter, self.name = degrade, starter, starter.name

    def enlist(self) -> None:
        self.degrade._queue[self] = None

    def withdraw(self) -> None:
        self.degrade._queue.pop(self, None)

    def review(self, now: float) -> None:
        level = self.degrade.level
        if level < _ONE_AT_A_TIME:
            self.resolve()
        elif level == _PERSON:
            if now - self.began >= (self.starter.work.policy.human_timeout or 0):
                self._refuse()
        elif all(self._gives_way(other, now) for other in self.degrade._running):
            self.degrade._running[self.starter] = None
            self.resolve()

    def _gives_way(self, running: Activity, now: float) -> bool:
        if not running.runs_on:
            return False  # It has only just been let in.
        if running.fenced or now - running.timer.progress >= _LONGEST_TURN:
            return True
        if running.runs_on in runtime.waits or any(a.work.degrade for a in running.family()[1:]):
            return True
        if now - max(self.began, running.timer.progress) < 0.25:
            return False
        return blocking.blocked_in(running.frames()) in blocking.WAITS_FOR_OTHERS

    def _refuse(self) -> None:
        incident = Incident(
            "stall",
            [self.name, "a person"],
            victim=self.name,
            detail="service is suspended after repeated incidents",
            fix="look into those incidents, then call deadlockguard.Degrade.confirm_all().",
            steps=[Step("handed_over")],
        )
        reporting.report(incident, self.starter)
        self.resolve(error=StallError(incident))
