"""Runs an agent's work as an activity, and treats a delegation as a wait that may be refused."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from crewai import Task

from deadlockguard._core import delegation
from deadlockguard._core.activity import check_fence, current, here
from deadlockguard._core.work import Args, Kwargs
from deadlockguard.crewai import _compat, _kickoffs
from deadlockguard.crewai._assignments import (
    AgentStep,
    Delegation,
    Job,
    LoneAgent,
    assignment_here,
    claim_executor,
    has_own_thread,
    substitute,
)
from deadlockguard.crewai._attached import NO_GUARD, guard_of, policy_of
from deadlockguard.crewai._steps import (
    escalate,
    is_enforced,
    is_guarded,
    kickoff_of,
    report_dropped,
)
from deadlockguard.crewai._wrapping import Proceed, cover
from deadlockguard.errors import IncidentError

#: These are the coworkers that the delegation tool which is now running has reached.
reached: ContextVar[list[Any] | None] = ContextVar("deadlockguard_reached", default=None)


def _step_for(agent: Any, task: Task, context: str | None) -> AgentStep | None:
    above = assignment_here()
    step: AgentStep
    if above is None:
        if guard_of(agent) is not None:
            step = Job(NO_GUARD, agent, task, policy_of(NO_GUARD, agent))
        elif is_guarded():
            step = AgentStep(NO_GUARD, agent, task)
        else:
            return None
    elif above.task is not task:
        step = Delegation(above.guard, agent, task, policy_of(above.guard, agent))
    elif isinstance(above, AgentStep):
        return None  # this is CrewAI's own retry
    else:
        step = AgentStep(above.guard, agent, task)
    step.context = context
    return step


def _refusal(step: AgentStep) -> str | None:
    if not isinstance(step, Delegation):
        return None
    if (coworkers := reached.get()) is not None:
        coworkers.append(step.agent)
    # Agents are compared by id, because a later CrewAI runs a busy agent as a copy.
    refusal = delegation.refusal(
        here(), lambda a: isinstance(a.work, AgentStep) and a.work.agent.id == step.agent.id
    )
    if refusal is not None:
        substitute.set(refusal)
    return refusal


@contextmanager
def _watching_delegation(step: AgentStep) -> Iterator[None]:
    """The delegation tool turns every error into a line for the model, and the run succeeds."""
    if not isinstance(step, Delegation) or here().work.kind != "agent":
        yield
        return
    try:
        yield
    except IncidentError as error:
        if is_enforced():
            escalate(error)
        raise
    except Exception as error:
        is_busy = "already running" in str(error)
        detail = "who was busy" if is_busy else f"who failed with {type(error).__name__}"
        fix = "have it delegate to one coworker once at a time." if is_busy else "mend that error."
        report_dropped([here().name, step.name], f"{detail}, so the delegation was lost", fix)
        raise


def execute(
    agent: Any, proceed: Proceed, /, task: Task, context: Any = None, *args: Any, **kwargs: Any
) -> Any:
    step = _step_for(agent, task, context)
    if step is None:
        return proceed(task, context, *args, **kwargs)
    # After `max_execution_time`, some releases wait for the work that they have given up on.
    movable = has_own_thread() or bool(getattr(agent, "max_execution_time", None))
    work = partial(step.run, proceed, (task, context, *args), kwargs, movable=movable)
    if type(step) is Job:
        return _kickoffs.run(agent, work)
    with _watching_delegation(step):
        return _refusal(step) or work()


async def aexecute(
    agent: Any, proceed: Proceed, /, task: Task, context: Any = None, *args: Any, **kwargs: Any
) -> Any:
    step = _step_for(agent, task, context)
    if step is None:
        return await proceed(task, context, *args, **kwargs)
    work = partial(step.arun, proceed, (task, context, *args), kwargs)
    if type(step) is Job:
        return await _kickoffs.arun(agent, work)
    with _watching_delegation(step):
        return _refusal(step) or await work()


def _step_for_kickoff(agent: Any, args: Args, kwargs: Kwargs) -> AgentStep | None:
    if (opened := kickoff_of(agent)) is not None:
        return LoneAgent(opened.guard, agent, args, kwargs)
    activity = current()
    work = activity.work if activity else None
    is_under_way = isinstance(work, AgentStep) and work.agent is agent
    if is_under_way or not is_guarded():
        return None
    return AgentStep(_kickoffs.guard_for(agent) or NO_GUARD, agent, None)


def _opens_a_run(agent: Any) -> bool:
    """An agent without a guard that guarded code kicks off is part of that code's own work."""
    activity = current()
    if activity and isinstance(activity.work, LoneAgent) and activity.work.agent is agent:
        return False
    return guard_of(agent) is not None or not is_guarded()


def kickoff(agent: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    if asyncio._get_running_loop() and _compat.find("is_inside_event_loop"):
        return proceed(*args, **kwargs)  # this returns the coroutine of `kickoff_async`

    def work(*args: Any, **kwargs: Any) -> Any:
        step = _step_for_kickoff(agent, args, kwargs)
        return proceed(*args, **kwargs) if step is None else step.run(proceed, args, kwargs)

    return (partial(_kickoffs.run, agent, work) if _opens_a_run(agent) else work)(*args, **kwargs)


async def akickoff(agent: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    def kickoff_async(*args: Any, **kwargs: Any) -> Any:
        step = _step_for_kickoff(agent, args, kwargs)
        return proceed(*args, **kwargs) if step is None else step.arun(proceed, args, kwargs)

    if _opens_a_run(agent):
        return await _kickoffs.arun(agent, kickoff_async, *args, **kwargs)
    return await kickoff_async(*args, **kwargs)


def create_executor(agent: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    check_fence()
    claim_executor(agent)
    result = proceed(*args, **kwargs)
    if is_guarded():
        cover(agent.agent_executor)
        for tool in getattr(agent.agent_executor, "original_tools", None) or ():
            cover(tool)
    return result


def before_retry(agent: Any, proceed: Proceed, /, e: Exception, *args: Any, **kwargs: Any) -> Any:
    if isinstance(e, IncidentError) and is_enforced():
        escalate(e)
    return proceed(e, *args, **kwargs)


def execute_in_time(agent: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    """Stop the work at `max_execution_time`, even in a release that would wait for its end."""
    step = assignment_here()
    if not isinstance(step, AgentStep):
        return proceed(*args, **kwargs)
    timer = threading.Timer(agent.max_execution_time, step.run_out_of_time, [here()])
    timer.daemon = True
    timer.start()
    try:
        return _kickoffs.leave_context(agent, proceed, *args, **kwargs)
    finally:
        timer.cancel()
