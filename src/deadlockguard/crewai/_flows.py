"""A Flow's kickoff as a run, and each of its methods as an activity."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable
from typing import Any

from crewai.flow import HumanFeedbackPending

from deadlockguard._api.endpoint import endpoint_of
from deadlockguard._core import stopping
from deadlockguard._core.activity import Activity, current, here
from deadlockguard._core.settings import Settings
from deadlockguard._core.work import Args, Kwargs
from deadlockguard._loops import live
from deadlockguard._model.policy import DEFAULT
from deadlockguard.crewai import _compat, _kickoffs
from deadlockguard.crewai._flow_losses import report_losses
from deadlockguard.crewai._flow_plan import FlowPlan, call_here
from deadlockguard.crewai._seams import Proceed, around
from deadlockguard.crewai._steps import Step, kickoff_of
from deadlockguard.errors import IncidentError


class MethodStep(Step):
    is_method = True
    shares_context = False

    def __init__(self, flow: Any, name: str, settings: Settings, *, routes: bool = False) -> None:
        endpoint = endpoint_of(_compat.flow_function(flow, name))
        own = settings.own(name, decorator=endpoint.own if endpoint else DEFAULT)
        super().__init__(name, "method", own, settings, routes=routes, endpoint=endpoint)
        self._flow = flow

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        live.started(activity, state=self._flow.state)

    def end(self, activity: Activity, outcome: Any) -> None:
        live.finished(activity, outcome, self._flow.state)

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return (self._flow, *args), kwargs


class FeedbackStep(MethodStep):
    """The wait for a person that follows a `@human_feedback` method. It is part of the same lap."""

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        activity.covers = None

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return (self._flow, args[-1]), {}


@around("flow", "kickoff")
def _kickoff(flow: Any, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
    try:
        return _kickoffs.run(flow, proceed, *args, **kwargs)
    except RuntimeError as error:
        # In a running loop, CrewAI takes a method's RuntimeError to mean that there is no loop.
        if "asyncio.run() cannot" not in str(error) or error.__context__ is None:
            raise
        masked = error.__context__
    raise masked


@around("flow", "kickoff_async", "resume_async")
async def _kickoff_async(flow: Any, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
    @functools.wraps(proceed)
    async def planned(*args: Any, **kwargs: Any) -> Any:
        kickoff = kickoff_of(flow)
        if kickoff is None:
            return await proceed(*args, **kwargs)
        return await _supervise(FlowPlan(flow, kickoff.guard), proceed(*args, **kwargs))

    return await _kickoffs.arun(flow, planned, *args, **kwargs)


async def _supervise(plan: FlowPlan, work: Awaitable[Any]) -> Any:
    root = here().run.root
    root.run.plan = plan
    try:
        result = await work
    except BaseException as error:
        if isinstance(error, IncidentError) or not isinstance(error, Exception):
            for method in list(root.children):  # or one that is stuck would keep the error in
                stopping.abandon(method)
        raise
    if not isinstance(result, HumanFeedbackPending):
        report_losses(plan)
    return result


def _plan_of(flow: Any) -> FlowPlan | None:
    activity = current()
    plan = activity.run.plan if activity else None
    return plan if isinstance(plan, FlowPlan) and plan.flow is flow else None


@around("flow", "start", "listener")
def _call(flow: Any, proceed: Proceed, name: str, *args: Any, **kwargs: Any) -> Any:
    plan, work = _plan_of(flow), proceed(name, *args, **kwargs)
    return work if plan is None else plan.follow(name, work)


@around("flow", "method")
async def _method(
    flow: Any, proceed: Proceed, name: str, method: Any, /, *args: Any, **kwargs: Any
) -> Any:
    plan, call = _plan_of(flow), call_here.get()
    if plan is None or call is None:
        return await proceed(name, method, *args, **kwargs)
    step = call.step = MethodStep(flow, name, plan.guard.settings, routes=plan.routes(name))
    call.is_sync = not asyncio.iscoroutinefunction(method)

    def run(*args: Any, **kwargs: Any) -> Any:
        return step.run(method, args, kwargs, movable=True)

    async def arun(*args: Any, **kwargs: Any) -> Any:
        try:
            return await step.arun(method, args, kwargs)
        except asyncio.CancelledError:
            plan.cancelled.add(name)
            raise

    try:
        returned = await proceed(name, run if call.is_sync else arun, *args, **kwargs)
    except BaseException as error:
        plan.outcomes[name] = error
        raise
    plan.note_result(name, returned[0])
    return returned


@around("flow", "feedback")
async def _feedback(flow: Any, proceed: Proceed, name: str, *args: Any) -> Any:
    plan, call = _plan_of(flow), call_here.get()
    if plan is None or call is None:
        return await proceed(name, *args)
    call.step = FeedbackStep(flow, name, plan.guard.settings, routes=True)
    call.is_sync = False
    return await call.step.arun(proceed, (name, *args), {})
