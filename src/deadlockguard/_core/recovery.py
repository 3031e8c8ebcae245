"""Decides what follows an incident: a fresh attempt, a fallback, or the error."""

from __future__ import annotations

import inspect
import random
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from deadlockguard._core import reporting
from deadlockguard._core.activity import Activity
from deadlockguard._core.orchestrator import RoundRobin
from deadlockguard._core.runtime import runtime
from deadlockguard._core.wait_graph import Wait
from deadlockguard._core.work import Args, Kwargs, Work
from deadlockguard._cpython import stacks
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import SKIP, Policy
from deadlockguard.errors import IncidentError, StallError

if sys.version_info < (3, 11):
    from exceptiongroup import ExceptionGroup

_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.05, 10.0
#: A fallback has its activity's own deadline within these bounds, and the longest if it has none.
_SHORTEST_FALLBACK, _UNLIMITED_FALLBACK = 1.0, 300.0


class _Retried(WeakSet[Incident]):
    """The incidents that ended a leaf that was retried, or its fallback."""


def explained(error: BaseException, activity: Activity) -> BaseException:
    """Return our own error in place of a client's timeout error that `model_timeout` caused.

    The client's error was raised `from` a `StallError`, and an SDK may have wrapped it since.
    An error that the user's code raised in answer to that one is theirs, and passes unchanged.
    """
    if not isinstance(error, Exception) or isinstance(error, IncidentError):
        return error
    link: BaseException | None = error
    for _ in range(10):
        if link is None or _is_raised_by_user(link):
            break
        # CrewAI raises an error from itself, which leaves the real cause only in its context.
        cause = link.__context__ if link.__cause__ is link else link.__cause__
        if isinstance(cause, StallError) and "Timeout" in type(link).__name__:
            if cause.incident.action != "stopped":
                reporting.add_step(cause.incident, "stopped")
            reporting.record(cause.incident, activity)
            return StallError(cause.incident)
        link = cause or link.__context__
    return error


def _is_raised_by_user(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and stacks.origin(frames[-1].f_code.co_filename) == "user"


def decide(
    activity: Activity, error: Exception, args: Args, kwargs: Kwargs
) -> BackOff | Fallback | None:
    """Return the next step, or None if the error is to be raised."""
    step = _next_step(activity, error, args, kwargs)
    if step is not None and error is activity.verdict:
        # Nobody will see these. They lead back to the activity, and that cycle would keep the
        # call's arguments alive until a full collection.
        error.__traceback__ = error.__context__ = None
    return step


def _next_step(
    activity: Activity, error: Exception, args: Args, kwargs: Kwargs
) -> BackOff | Fallback | None:
    incidents = _incidents_in(error)
    for each in incidents:
        reporting.tell_of_detection(each)
    if not incidents or activity.observes or (activity.parent and activity.parent.fenced):
        return None
    work, incident = activity.work, incidents[0]
    if not activity.has_yielded and _may_retry(activity, incident):
        for each in incidents:
            reporting.add_step(each, "retried")
            reporting.publish(each)
        return BackOff(activity.attempt)
    _note_retried(activity, incident)
    answer = work.policy.fallback
    if work.degrade is not None:
        if not work.degrade.escalate(incident) and answer is None:
            return None
        if answer is None and not work.routes:
            answer = SKIP
    return None if answer is None else Fallback(activity, answer, incidents, args, kwargs)


def _may_retry(activity: Activity, incident: Incident) -> bool:
    work = activity.work
    if activity.attempt >= work.policy.retries:
        return False
    if incident.kind in ("livelock", "budget"):  # It would only pay for the same laps again.
        return False
    # The whole graph's `retries` are used once, by the innermost work, and not at every level.
    return work.own.sets("retries") or incident not in runtime.part(_Retried)


def _note_retried(activity: Activity, incident: Incident) -> None:
    if activity.attempt and activity.work.is_leaf:
        runtime.part(_Retried).add(incident)


def _incidents_in(error: BaseException) -> list[Incident]:
    """Return none at all if an exception of the user's own is among them: that must get out."""
    if isinstance(error, IncidentError):
        return [] if error.final else [error.incident]
    if not isinstance(error, ExceptionGroup):
        return []
    found = [_incidents_in(member) for member in error.exceptions]
    return [incident for each in found for incident in each] if all(found) else []


class BackOff(Wait):
    """The pause before a retry. It is random, so that victims do not come back in step."""

    def __init__(self, attempt: int) -> None:
        longest = min(_FIRST_BACK_OFF * 2 ** min(attempt, 16), _LONGEST_BACK_OFF)
        # The shared generator is left alone, so that a seeded program's numbers do not change.
        super().__init__("its back-off", random.SystemRandom().uniform(longest / 2, longest))

    def review(self, now: float) -> None:
        if now >= self.expires:
            self.resolve()


class Fallback:
    """The call that answers for a failed activity."""

    def __init__(
        self, failed: Activity, answer: Any, incidents: list[Incident], args: Args, kwargs: Kwargs
    ) -> None:
        self._failed, self._incidents, self._args = failed, incidents, args
        work, incident = failed.work, incidents[0]
        self.function: Callable[..., Any] = answer
        self.args: Args = ()
        self.kwargs: Kwargs = {}
        if answer is SKIP:
            self.function = lambda: work.skipped(args, incident)
        elif isinstance(answer, RoundRobin):
            self.function = lambda: answer.stand_in(failed, args, incident)
        else:
            offered = work.fallback_input(args, kwargs)
            self.args, self.kwargs = _fit(answer, *offered, incident, work.is_method)
        policy = work.policy
        own_limit = (
            min(failed.timer.limit, policy.timeout) if policy.timeout else policy.idle_timeout
        )
        limit = max(own_limit or _UNLIMITED_FALLBACK, _SHORTEST_FALLBACK)
        if isinstance(answer, RoundRobin):
            limit = max(limit, answer.timeout * len(answer.workers))
        own = Policy(timeout=limit, priority=failed.priority, in_place=policy.in_place)
        self.work = Work(work.name, "fallback", own)
        self.is_skip = answer is SKIP
        self._has_ended = False
        for each in incidents:
            reporting.add_step(each, "skipped" if self.is_skip else "fallback")

    def answered(self, answer: Any) -> Any:
        """Mark the activity's result as a fallback's, and give it the framework's shape."""
        incident = self._incidents[0]
        shaped = self._failed.work.shaped(answer, self._args, incident)
        self._failed.run.mark_fallback(self._failed.name, incident)
        self._end(None)
        return shaped

    def failed(self, error: BaseException) -> None:
        if isinstance(error, IncidentError):
            _note_retried(self._failed, error.incident)
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        for incident in () if self._has_ended else self._incidents:
            if isinstance(error, Exception):
                reporting.add_step(incident, "raised")
            else:
                incident.steps[-1].at = time.time()  # Recovery ends when the fallback does.
            reporting.publish(incident)
        self._has_ended = True


def _fit(
    fallback: Callable[..., Any], args: Args, kwargs: Kwargs, incident: Incident, is_method: bool
) -> tuple[Args, Kwargs]:
    """Return as much of the activity's input as the fallback has parameters for."""
    try:
        parameters = inspect.signature(fallback).parameters
    except ValueError:  # It is a built-in such as `dict`.
        return (), {}
    kinds = {parameter.kind for parameter in parameters.values()}
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        spare = [value for name, value in kwargs.items() if name not in parameters]
        kwargs = {name: value for name, value in kwargs.items() if name in parameters}
    else:
        spare = []
    if "incident" in parameters and "incident" not in kwargs:
        kwargs = {**kwargs, "incident": incident}
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return args, kwargs
    places = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    open_places = [p for p in places if p.name not in kwargs]
    takes_self = bool(open_places) and open_places[0].name in ("self", "cls")
    if is_method and not takes_self and len(open_places) < len(args):
        args = args[1:]
    required = sum(p.default is p.empty for p in open_places)
    values = [*args, *spare[: max(required - len(args), 0)]]
    given = dict(zip((p.name for p in open_places), values, strict=False))
    only = [p.name for p in places if p.kind == p.POSITIONAL_ONLY and p.name in given]
    return tuple(given.pop(name) for name in only), given | kwargs
