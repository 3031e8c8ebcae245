"""Runs one call into CrewAI as an activity. Each kind of call is a subclass of `Step`."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, TypeVar

from crewai import Crew
from typing_extensions import Self

from deadlockguard._core import reporting, stopping
from deadlockguard._core.activity import Activity, current, here
from deadlockguard._core.calls import acall, call
from deadlockguard._core.durations import identity_of
from deadlockguard._core.work import Args, Kwargs, Work, run_work
from deadlockguard._loops import live
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import Policy
from deadlockguard.crewai._attached import Guard
from deadlockguard.crewai._compat import BaseAgent
from deadlockguard.crewai._names import agents_of, name_of
from deadlockguard.crewai._open_events import OpenEvents, scope_here
from deadlockguard.crewai._wrapping import Proceed
from deadlockguard.errors import Abandoned, IncidentError

W = TypeVar("W")

#: This is what CrewAI calls a crew that has no name.
UNNAMED = "crew"


class Step(Work):
    """A step is made for one call, because the user may change CrewAI's objects between calls."""

    #: This is the latest attempt.
    activity: Activity | None = None
    #: This is the incident that a fallback answered.
    answered: Incident | None = None
    events: OpenEvents

    def run(self, function: Proceed, args: Args, kwargs: Kwargs, *, movable: bool = False) -> Any:
        with self._calling():
            return call(self, partial(self._attempt, function), args, kwargs, movable=movable)

    async def arun(self, function: Proceed, args: Args, kwargs: Kwargs) -> Any:
        with self._calling():
            return await acall(self, partial(self._aattempt, function), args, kwargs)

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        """An attempt begins."""

    def end(self, activity: Activity, outcome: Any) -> None:
        """An attempt has ended with this result or exception."""
        live.finished(activity, outcome)

    def succeeded(self, activity: Activity, result: Any) -> None:
        """An attempt has returned, and was not stopped."""
        activity.run.forget_fallback(self.name)

    def stand_in(self, result: Any, incident: Incident) -> Any:
        """Give what a fallback returned the shape that CrewAI expects."""
        return result

    def under(self, wider: Policy) -> Self:
        """A step serves one call, so it takes the limits itself where other work makes a copy."""
        self._set_policy(self.policy.over(wider))
        return self

    def shaped(self, result: Any, args: Args, incident: Incident) -> Any:
        self.answered = incident
        self._end_events()
        return self.stand_in(result, incident)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        around = step_around(Step)
        self.events = OpenEvents() if around is None else around.events
        self._scope = scope_here()
        try:
            yield
        except IncidentError:
            self._end_events()
            raise
        except BaseException as error:
            activity, caller = self.activity, current()
            if activity is None or activity.observes:
                raise
            is_interrupted = not isinstance(error, Exception)
            if is_interrupted:  # its other threads would hold up the exit
                stopping.abandon(activity)
            # A caller that is abandoned can emit nothing.
            if (is_interrupted or activity.fenced) and not (caller and caller.fenced):
                self.events.end_abandoned(self._scope, activity)
            raise

    def _end_events(self) -> None:
        if self.activity is not None:
            self.events.end_abandoned(self._scope)

    def _attempt(self, function: Proceed, /, *args: Any, **kwargs: Any) -> Any:
        activity = self._begin(args, kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            self.end(activity, error)
            raise
        return self._returned(activity, result)

    async def _aattempt(self, function: Proceed, /, *args: Any, **kwargs: Any) -> Any:
        activity = self._begin(args, kwargs)
        try:
            result = await function(*args, **kwargs)
        except BaseException as error:
            self.end(activity, error)
            if isinstance(error, asyncio.CancelledError):
                # What it has handed to a thread goes on, and can be fenced only before it ends.
                stopping.abandon(activity)
            raise
        return self._returned(activity, result)

    def _begin(self, args: Args, kwargs: Kwargs) -> Activity:
        activity = self.activity = here()
        if activity.attempt:
            self._end_events()
        self.begin(activity, args, kwargs)
        return activity

    def _returned(self, activity: Activity, result: Any) -> Any:
        self.end(activity, result)
        if not activity.fenced:
            self.succeeded(activity, result)
        return result


class Kickoff(Step):
    """The run of a crew, a Flow or a lone agent."""

    def __init__(self, app: Any, name: str, guard: Guard) -> None:
        super().__init__(name, "run", run_work(name, guard.settings).own, joins=True)
        self.app, self.guard, self.opens = app, guard, guard.settings
        self.title = None if name == UNNAMED or isinstance(app, BaseAgent) else name
        if isinstance(app, Crew):
            roles = map(name_of, agents_of(app))
            self.identity = identity_of(self.title, map(name_of, app.tasks), roles)
        #: These stand for the events whose handlers have yet to return.
        self.unhandled: set[Future[Any]] = set()
        self.has_checked_keys = False
        #: For each agent whose remote tools have been fetched, these are their `per` keys.
        self.remote_keys: dict[int, list[str]] = {}

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        activity.run.labels = {"graph": self.title or self.identity or self.name}


def step_around(kind: type[W]) -> W | None:
    """Return the innermost step of this kind that the running code is part of."""
    activity = current()
    works = (caller.work for caller in activity.lineage()) if activity else ()
    return next((work for work in works if isinstance(work, kind)), None)


def kickoff_here() -> Kickoff | None:
    """Return the kickoff that this code is directly in, outside its tasks and methods."""
    activity = current()
    if activity is None or activity.work.kind not in ("run", "function"):
        return None
    work = activity.run.root.work
    return work if isinstance(work, Kickoff) else None


def kickoff_of(app: object) -> Kickoff | None:
    """Return the run of `app`, if this code is directly in it. One entry point calls another."""
    kickoff = kickoff_here()
    return kickoff if kickoff is not None and kickoff.app is app else None


def is_guarded() -> bool:
    """Whether this code runs inside guarded work. A `run()` block alone guards nothing."""
    activity = current()
    while activity is not None and activity.work.kind == "block":
        activity = activity.parent
    return activity is not None and activity.mode != "off"


def is_enforced() -> bool:
    """Whether this code runs inside guarded work whose course we may change."""
    return is_guarded() and not here().observes


def escalate(error: IncidentError) -> NoReturn:
    """Stop the caller with an error that CrewAI would show to the model, or would retry."""
    stopping.stop(next(a for a in here().lineage() if a.work.kind != "block"), error)
    raise Abandoned from None


@contextmanager
def escalating() -> Iterator[None]:
    try:
        yield
    except IncidentError as error:
        if is_enforced():
            escalate(error)
        raise


def report_dropped(chain: list[str], detail: str, fix: str) -> None:
    reporting.report(Incident("dropped_work", chain, detail=detail, fix=fix), current())
