"""One call into CrewAI as an activity. Each kind of call says what it adds, sync or async."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from deadlockguard._core import reporting, stopping
from deadlockguard._core.activity import Activity, current, here
from deadlockguard._core.calls import acall, call
from deadlockguard._core.work import Args, Kwargs, Work, run_work
from deadlockguard._loops import live
from deadlockguard._model.incident import Incident
from deadlockguard.crewai import _compat, _events
from deadlockguard.crewai._guards import Guard
from deadlockguard.crewai._seams import Proceed
from deadlockguard.errors import Abandoned, IncidentError


class Step(Work):
    """It is made for one call, since CrewAI's objects are the user's to change between calls."""

    #: The latest attempt.
    activity: Activity | None = None
    #: The incident that a fallback answered.
    answered: Incident | None = None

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

    def stand_in(self, result: Any, incident: Incident) -> Any:
        """Give what a fallback returned the shape that CrewAI expects."""
        return result

    def shaped(self, result: Any, args: Args, incident: Incident) -> Any:
        self._call.answered = incident
        self._call._tidy()
        return self.stand_in(result, incident)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        _events.listen()
        self._scope = _compat.open_events()
        self._call = self  # the core copies a work that it lends limits to
        try:
            yield
        except IncidentError:
            self._tidy()
            raise
        except BaseException as error:
            # Cancelled or interrupted: what it started on other threads would hold up the exit.
            if self.activity is not None and not isinstance(error, Exception):
                stopping.abandon(self.activity)
            caller = current()  # one that is abandoned can emit nothing
            if self.activity and self.activity.fenced and not (caller and caller.fenced):
                self._tidy()
            raise

    def _tidy(self) -> None:
        if self.activity is not None:
            _events.tidy(self.activity, self._scope)

    def _attempt(self, function: Proceed, /, *args: Any, **kwargs: Any) -> Any:
        activity = self._begin(args, kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            self.end(activity, error)
            raise
        return self._succeeded(activity, result)

    async def _aattempt(self, function: Proceed, /, *args: Any, **kwargs: Any) -> Any:
        activity = self._begin(args, kwargs)
        try:
            result = await function(*args, **kwargs)
        except BaseException as error:
            self.end(activity, error)
            raise
        return self._succeeded(activity, result)

    def _begin(self, args: Args, kwargs: Kwargs) -> Activity:
        activity = self.activity = here()
        if activity.attempt:
            self._tidy()
        self.begin(activity, args, kwargs)
        return activity

    def _succeeded(self, activity: Activity, result: Any) -> Any:
        self.end(activity, result)
        if not activity.fenced:
            activity.run.forget_fallback(self.name)
        return result


class Kickoff(Step):
    """The run of a crew, a Flow or a lone agent."""

    def __init__(self, app: Any, name: str, guard: Guard) -> None:
        super().__init__(name, "run", run_work(name, guard.settings).own, joins=True)
        self.app, self.guard, self.opens = app, guard, guard.settings


def kickoff_of(app: object) -> Kickoff | None:
    """The run of `app`, if this code is directly in it. One entry point often calls another."""
    activity = current()
    work = activity.run.root.work if activity else None
    is_direct = activity is not None and activity.work.kind in ("run", "function")
    return work if is_direct and isinstance(work, Kickoff) and work.app is app else None


def escalate(error: IncidentError) -> NoReturn:
    """Stop the caller with an error that CrewAI would show to the model, or would retry."""
    stopping.stop(next(a for a in here().lineage() if a.work.kind != "block"), error)
    raise Abandoned from None


def report_dropped(chain: list[str], detail: str, fix: str) -> None:
    reporting.report(Incident("dropped_work", chain, detail=detail, fix=fix), current())
