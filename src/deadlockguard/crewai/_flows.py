"""Runs a Flow's kickoff as a run, and each of its methods as an activity."""

from __future__ import annotations

import asyncio
import copy
import functools
from collections.abc import Awaitable
from typing import Any

from pydantic import BaseModel

from deadlockguard._core import stopping
from deadlockguard._core.activity import Activity, current, here
from deadlockguard._core.settings import Settings
from deadlockguard._core.work import Args, Kwargs, endpoint_of
from deadlockguard._cpython import pools
from deadlockguard._loops import live
from deadlockguard._model.policy import DEFAULT
from deadlockguard.crewai import _compat, _kickoffs
from deadlockguard.crewai._capabilities import FLOW_LOSSES
from deadlockguard.crewai._flow_losses import report_losses
from deadlockguard.crewai._method_order import MethodCall, MethodOrder, call_here
from deadlockguard.crewai._steps import Step, is_enforced, kickoff_of
from deadlockguard.crewai._wrapping import Proceed
from deadlockguard.errors import Abandoned, IncidentError


class MethodStep(Step):
    is_method = True
    shares_context = False

    def __init__(self, flow: Any, name: str, settings: Settings, *, routes: bool = False) -> None:
        endpoint = endpoint_of(_compat.flow_function(flow, name))
        own = settings.own(name, decorator=endpoint.own if endpoint else DEFAULT)
        super().__init__(name, "method", own, settings, routes=routes, endpoint=endpoint)
        self.flow = flow
        #: For each attempt that was stopped, this is the state that it sees from then on.
        self.copies: dict[int, Any] = {}

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        run = activity.run
        if isinstance(run.plan, MethodOrder) and run.plan.is_over:
            raise Abandoned  # it was queued for a thread when the Flow was stopped
        if flow_id := getattr(self.flow, "flow_id", None):  # the kickoff's inputs may have set it
            run.labels = {**run.labels, "run_id": flow_id}
        live.started(activity, state=self.flow.state)

    def end(self, activity: Activity, outcome: Any) -> None:
        live.finished(activity, outcome, self.flow.state)

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return (self.flow, *args), kwargs


class FeedbackStep(MethodStep):
    """The wait for a person that follows a `@human_feedback` method. It is part of the same lap."""

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        activity.cover_nothing()

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return (self.flow, args[-1]), {}


def kickoff(flow: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    if _compat.is_internal(flow):
        return proceed(*args, **kwargs)

    def unmasked(*args: Any, **kwargs: Any) -> Any:
        try:
            return proceed(*args, **kwargs)
        except RuntimeError as error:
            # In a running loop, CrewAI takes a method's RuntimeError to mean that there is none.
            masked = error.__context__
            if "asyncio.run() cannot" not in str(error) or masked is None or not is_enforced():
                raise
        raise masked

    return _kickoffs.run(flow, unmasked, *args, **kwargs)


async def akickoff(flow: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    if _compat.is_internal(flow):
        return await proceed(*args, **kwargs)

    @functools.wraps(proceed)
    async def supervised(*args: Any, **kwargs: Any) -> Any:
        opened = kickoff_of(flow)
        if opened is None:
            return await proceed(*args, **kwargs)
        return await _supervise(MethodOrder(flow, opened.guard), proceed(*args, **kwargs))

    return await _kickoffs.arun(flow, supervised, *args, **kwargs)


async def _supervise(order: MethodOrder, work: Awaitable[Any]) -> Any:
    root = here().run.root
    root.run.plan = order
    try:
        result = await work
    except BaseException as error:
        if isinstance(error, IncidentError) or not isinstance(error, Exception):
            order.is_over = is_enforced()
            # Otherwise a method that is stuck would keep the error from reaching the caller.
            for method in [child for child in list(root.children) if child.work.kind == "method"]:
                _abandon(method)
        raise
    if FLOW_LOSSES.is_on and not isinstance(result, _compat.find("HumanFeedbackPending") or ()):
        report_losses(order)
    return result


def _abandon(method: Activity) -> None:
    stopping.abandon(method)
    is_on_a_pool = method.fenced and not (method.moved or method.is_async or method.over)
    if is_on_a_pool and (job := pools.jobs().get(method.thread)) is not None:
        job.detach(replace=True)  # or `asyncio.run` would wait for its thread


def _order_of(flow: Any) -> MethodOrder | None:
    activity = current()
    order = activity.run.plan if activity else None
    return order if isinstance(order, MethodOrder) and order.flow is flow else None


def follow(flow: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    """Enter the call of a start method or a listener in the tree of calls."""
    order, work = _order_of(flow), proceed(*args, **kwargs)
    return work if order is None else order.follow([*args, *kwargs.values()][0], work)


def _call_of(name: str) -> MethodCall:
    """Return the running call of a method. It is outside the tree if that is not being kept."""
    call = call_here.get()
    return call if call is not None and call.name == name else MethodCall(name, None)


async def run_method(
    flow: Any, proceed: Proceed, name: str, method: Any, /, *args: Any, **kwargs: Any
) -> Any:
    order = _order_of(flow)
    if order is None:
        return await proceed(name, method, *args, **kwargs)
    call = _call_of(name)
    step = call.step = MethodStep(flow, name, order.guard.settings, routes=order.routes(name))
    call.is_sync = not asyncio.iscoroutinefunction(method)

    def run(*args: Any, **kwargs: Any) -> Any:
        return step.run(method, args, kwargs)

    async def arun(*args: Any, **kwargs: Any) -> Any:
        try:
            return await step.arun(method, args, kwargs)
        except asyncio.CancelledError:
            order.cancelled.add(name)
            raise

    try:
        returned = await proceed(name, run if call.is_sync else arun, *args, **kwargs)
    except BaseException as error:
        order.outcomes[name] = error
        raise
    order.note_result(name, returned[0] if isinstance(returned, tuple) else returned)
    return returned


async def await_feedback(flow: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    order = _order_of(flow)
    if order is None or not args:
        return await proceed(*args, **kwargs)
    call = _call_of(args[0])
    call.step = FeedbackStep(flow, call.name, order.guard.settings, routes=True)
    call.is_sync = False
    return await call.step.arun(proceed, args, kwargs)


def state(flow: Any, proceed: Proceed, /) -> Any:
    """Give a method that was stopped a copy of the state, so that it overwrites no later work."""
    activity, shared = current(), proceed()
    if activity is None or not activity.fenced:
        return shared
    for caller in activity.lineage():
        step = caller.work
        if caller.fenced and isinstance(step, MethodStep) and step.flow is flow:
            if caller.attempt not in step.copies:
                step.copies[caller.attempt] = _detached(shared)
            return step.copies[caller.attempt]
    return shared


def _detached(value: Any) -> Any:
    """Copy the containers and models in a state, but not the clients or files that they hold."""
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: _detached(held) for name, held in value})
    if type(value) is dict:
        return {key: _detached(held) for key, held in list(value.items())}
    return copy.copy(value) if isinstance(value, dict | list | set) else value
