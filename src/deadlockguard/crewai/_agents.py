"""An agent's work as an activity, and a delegation as a wait that may be refused."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from crewai import Task

from deadlockguard._core import delegation
from deadlockguard._core.activity import check_fence, here
from deadlockguard.crewai import _events, _kickoffs
from deadlockguard.crewai._assignments import (
    AgentStep,
    Delegation,
    Job,
    LoneAgent,
    assignment_here,
    claim_executor,
    not_real,
)
from deadlockguard.crewai._guards import NO_GUARD, carry_over, guard_of, policy_of
from deadlockguard.crewai._seams import Proceed, around
from deadlockguard.crewai._steps import escalate, report_dropped
from deadlockguard.errors import IncidentError

#: The coworkers that the delegation tool which is now running has reached.
reached: ContextVar[list[Any] | None] = ContextVar("deadlockguard_reached", default=None)


def _step_for(agent: Any, task: Task, context: str | None) -> AgentStep | None:
    above = assignment_here()
    if above is None:
        if guard_of(agent) is None:
            return None
        step: AgentStep = Job(NO_GUARD, agent, task, policy_of(NO_GUARD, agent))
    elif above.task is not task:
        step = Delegation(above.guard, agent, task, policy_of(above.guard, agent))
    elif isinstance(above, AgentStep):
        return None  # CrewAI's own retry
    else:
        step = AgentStep(above.guard, agent, task)
    step.context = context
    return step


def _refusal(step: AgentStep) -> str | None:
    if not isinstance(step, Delegation):
        return None
    if (coworkers := reached.get()) is not None:
        coworkers.append(step.agent)
    # By id, because a later CrewAI runs a busy agent as a copy.
    refusal = delegation.refusal(
        here(), lambda a: isinstance(a.work, AgentStep) and a.work.agent.id == step.agent.id
    )
    not_real.set(refusal)
    return refusal


@contextmanager
def _heeded(step: AgentStep) -> Iterator[None]:
    """The delegation tool turns every error into a line for the model, and the run succeeds."""
    if not isinstance(step, Delegation) or here().work.kind != "agent":
        yield
        return
    try:
        yield
    except IncidentError as error:
        escalate(error)
    except Exception as error:
        is_busy = "already running" in str(error)
        detail = "who was busy" if is_busy else f"who failed with {type(error).__name__}"
        fix = "have it delegate to one coworker once at a time." if is_busy else "mend that error."
        report_dropped([here().name, step.name], f"{detail}, so the delegation was lost", fix)
        raise


@around("agent", "execute_task")
def _execute(
    agent: Any, proceed: Proceed, task: Task, context: Any = None, *args: Any, **kwargs: Any
) -> Any:
    step = _step_for(agent, task, context)
    if step is None:
        return proceed(task, context, *args, **kwargs)
    work = partial(step.run, proceed, (task, context, *args), kwargs)
    if type(step) is Job:
        return _kickoffs.run(agent, work)
    with _heeded(step):
        return _refusal(step) or work()


@around("agent", "aexecute_task")
async def _aexecute(
    agent: Any, proceed: Proceed, task: Task, context: Any = None, *args: Any, **kwargs: Any
) -> Any:
    step = _step_for(agent, task, context)
    if step is None:
        return await proceed(task, context, *args, **kwargs)
    work = partial(step.arun, proceed, (task, context, *args), kwargs)
    if type(step) is Job:
        return await _kickoffs.arun(agent, work)
    with _heeded(step):
        return _refusal(step) or await work()


@around("agent", "kickoff")
def _kickoff(agent: Any, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
    guard = guard_of(agent)
    if guard is None or asyncio._get_running_loop():  # there, it returns `kickoff_async(...)`
        return proceed(*args, **kwargs)
    step = LoneAgent(guard, agent, args, kwargs)
    return _kickoffs.run(agent, lambda *a, **k: step.run(proceed, a, k), *args, **kwargs)


@around("agent", "kickoff_async")
async def _kickoff_async(agent: Any, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
    guard = guard_of(agent)
    if guard is None:
        return await proceed(*args, **kwargs)

    def kickoff_async(*args: Any, **kwargs: Any) -> Any:
        return LoneAgent(guard, agent, args, kwargs).arun(proceed, args, kwargs)

    return await _kickoffs.arun(agent, kickoff_async, *args, **kwargs)


@around("agent", "create_agent_executor")
def _create_executor(agent: Any, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
    check_fence()
    claim_executor(agent)
    return proceed(*args, **kwargs)


@around("agent", "before_retry")
def _before_retry(agent: Any, proceed: Proceed, error: Exception, *args: Any, **kwargs: Any) -> Any:
    if isinstance(error, IncidentError) and _events.is_guarded():
        escalate(error)
    return proceed(error, *args, **kwargs)


@around("agent", "copy")
def _copy(agent: Any, proceed: Proceed) -> Any:
    return carry_over(agent, proceed())
