"""Values that one activity provides and others wait for."""

from __future__ import annotations

from typing import Any

from deadlockguard._core import chains, clock, reporting
from deadlockguard._core.activity import Activity, active, current, heartbeat
from deadlockguard._core.deadlock_rules import FREE, Need
from deadlockguard._core.runs import Run
from deadlockguard._core.runtime import mutex
from deadlockguard._core.wait_graph import Vertex, View, Wait
from deadlockguard._core.waiting import ablock, block
from deadlockguard._model.durations import Duration, seconds
from deadlockguard._model.incident import Incident, Kind, Step
from deadlockguard._model.policy import UNSET
from deadlockguard._waits import producers
from deadlockguard.errors import GuardError, IncidentError, StallError


def provide(name: str, value: Any = None) -> None:
    """Make `value` visible within this run, and wake those that wait for it."""
    own = _activity("provide").run
    heartbeat()
    with mutex:
        own.values = own.values or {}
        own.values[name] = value
        for run in own.lineage():
            if run is not own:
                run.nested_values = run.nested_values or {}
                run.nested_values[name] = value
            for wait in list((run.expecting or {}).get(name, ())):
                if isinstance(wait, _ValueWait):
                    wait.look()


def wait_for(
    name: str, *, by: str | None = None, timeout: Duration | None = None, default: Any = UNSET
) -> Any:
    """Return the value provided as `name`, waiting for it if need be.

    `by` names the activity that provides it, which lets a wait in vain end at once. When the
    value will not come, or not within `timeout`, this returns `default` or raises `StallError`.
    """
    return block(_ValueWait(name, by, timeout, default, _activity("wait_for").run))


async def await_for(
    name: str, *, by: str | None = None, timeout: Duration | None = None, default: Any = UNSET
) -> Any:
    """Do as `wait_for` does, in async code."""
    return await ablock(_ValueWait(name, by, timeout, default, _activity("await_for").run))


def find(name: str, by: str | None, own: Run) -> Any:
    """Return the value that a waiter in the run `own` can see, or UNSET.

    What a nested run provided is seen by the run around it, but not by its siblings unless they
    name its producer. Parallel copies of one subgraph therefore keep their values apart.
    """
    scope = own if by is None else producers.scope_of(by, own)
    for run in own.lineage():
        if run.values and name in run.values:
            return run.values[name]
        if run.nested_values and name in run.nested_values and run in (own, scope):
            return run.nested_values[name]
    return UNSET


def _activity(function: str) -> Activity:
    activity = current() or active.get()
    if activity is None:
        raise GuardError(
            f"{function}() needs a run: call it in guarded code or in `with deadlockguard.run():`. "
            "A new thread joins the run if it is started through `contextvars.copy_context().run`."
        )
    return activity


class RunWait(Wait):
    """A wait that is looked at again whenever an activity of its run ends."""

    run: Run

    def enlist(self) -> None:
        for run in self.run.lineage():
            run.expecting = run.expecting or {}
            run.expecting.setdefault(self.label, {})[self] = None

    def withdraw(self) -> None:
        for run in self.run.lineage():
            if run.expecting and (alike := run.expecting.get(self.label)):
                alike.pop(self, None)
                if not alike:
                    del run.expecting[self.label]


class _ValueWait(RunWait):
    def __init__(
        self, name: str, by: str | None, timeout: Duration | None, default: Any, run: Run
    ) -> None:
        super().__init__(name, seconds("timeout", timeout, zero=True))
        self.by, self.default, self.run = by, default, run
        self.has_default = default is not UNSET
        self.fix = f"have {by} provide {name} before it waits, or give that wait a default."

    def enlist(self) -> None:
        super().enlist()
        self.look()

    def look(self) -> None:
        value = find(self.label, self.by, self.run)
        if value is not UNSET:
            self.resolve(value)

    def needs(self, view: View) -> Need[Vertex]:
        ways = None if self.by is None else producers.ways(self.by, self, view)
        return (True, ways) if ways else FREE

    def review(self, now: float) -> None:
        if self.by is not None and not self.is_observed and producers.ended_for_good(self.by, self):
            detail = "which will not run again and has not provided it"
            self._give_up("stall", detail, f"have {self.by} provide {self.label} on every path")

    def expire(self) -> None:
        detail = "not provided in time"
        self._give_up("timeout", detail, f"find out what delays {self.by or self.label}")

    def _give_up(self, kind: Kind, detail: str, fix: str) -> None:
        is_observed = kind == "stall" and self.observes
        if self.has_default and not is_observed:  # The user planned for this: it is no incident.
            self.resolve(self.default)
            return
        now = clock.now()
        incident = Incident(
            kind,
            [self.name, self.label, *([self.by] if self.by else [])],
            victim=self.name,
            detail=detail,
            parties=[chains.party(self, now)],
            resources=[self.label],
            fix=f"{fix}, or give the wait a default.",
            steps=[Step("stopped")],
            time_to_detect=now - self.began,
        )
        if is_observed:
            self.is_observed = True
            reporting.observe(
                incident, self.activity, would_have="default" if self.has_default else None
            )
            return
        reporting.record(incident, self.activity)
        self.resolve(error=StallError(incident))

    def fail(self, error: IncidentError) -> None:
        if self.has_default:
            reporting.publish(error.incident)
            self.resolve(self.default)
        else:
            self.resolve(error=error)
