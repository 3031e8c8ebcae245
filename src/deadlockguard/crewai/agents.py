"""An agent's work as an activity: on a task, on a delegation, or kicked off alone."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from crewai import Task

from deadlockguard.crewai import events, kickoffs, outputs, private, seams
from deadlockguard.crewai.guards import NO_GUARD, Guard, carry_over, guard_of, name_of, policy_of
from deadlockguard.crewai.seams import Proceed, around
from deadlockguard.crewai.steps import Kickoff, Step, escalate, here, report_dropped
from deadlockguard.errors import IncidentError, StallError
from deadlockguard.incidents.record import Incident
from deadlockguard.incidents.wording import seconds
from deadlockguard.loops import live
from deadlockguard.runtime import clock, deadlines, delegation, stopping
from deadlockguard.runtime.activity import Activity, check_fence, current
from deadlockguard.runtime.orchestrator import RoundRobin
from deadlockguard.runtime.policy import DEFAULT, Policy
from deadlockguard.runtime.work import Args, Kwargs

#: The coworkers that the delegation tool which is now running has reached.
reached: ContextVar[list[Any] | None] = ContextVar("deadlockguard_reached", default=None)
#: What the guard last gave a model in place of a tool's or a coworker's result.
not_real: ContextVar[object] = ContextVar("deadlockguard_not_real", default=None)

_USER = "_deadlockguard_user"


class Assignment(Step):
    """A task in the hands of an agent. A fallback is called with that task."""

    guard: Guard
    agent: Any
    task: Any = None
    context: str | None = None

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return (self.task,), {}


class AgentStep(Assignment):
    """The agent under a task. That has the policy: this gives chains the agent's name."""

    def __init__(self, guard: Guard, agent: Any, task: Any, own: Policy = DEFAULT) -> None:
        super().__init__(name_of(agent), "agent", own, joins=True)
        self.guard, self.agent, self.task = guard, agent, task

    def end(self, activity: Activity, outcome: Any) -> None:
        limit = getattr(self.agent, "max_execution_time", None)
        if limit and type(outcome) is TimeoutError and "max_execution_time" in str(outcome):
            _stop_as_asked(activity, limit)
        if not activity.fenced and _user_of(self.agent) is activity and _has_unwound(outcome):
            del private.notes(self.agent)[_USER]
        live.finished(activity, getattr(outcome, "raw", outcome))


class Job(AgentStep):
    """An agent's work under its own policy, in a crew that has no guard."""

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        live.started(activity, arguments=(self.task.description, self.context))

    def routed(self, worker: str | None, args: Args, incident: Incident) -> Any:
        return take_over(self, worker)[1]

    def stand_in(self, result: Any, incident: Incident) -> Any:
        if (failures := private.active_tool_failures()) is not None:
            failures.append(outputs.mark(name_of(self.task), incident))
        if self.agent.crew is not None and not isinstance(self.agent.crew, str):
            seams.extend(self.agent.crew)  # so that it tells later tasks
        return outputs.as_text(result)


class Delegation(Job):
    def skipped(self, args: Args, incident: Incident) -> str:
        return outputs.stopped_message(self.name, incident)

    def stand_in(self, result: Any, incident: Incident) -> Any:
        not_real.set(text := outputs.as_text(result))
        return text


class LoneAgent(AgentStep):
    def __init__(self, guard: Guard, agent: Any, args: Args, kwargs: Kwargs) -> None:
        own = guard.own(agent)
        Step.__init__(self, name_of(agent), "agent", own, guard.settings, joins=True)
        self.guard, self.agent = guard, agent
        given = dict(zip(("messages", "response_format"), args, strict=False)) | kwargs
        self._messages, self._format = given.get("messages"), given.get("response_format")

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        live.started(activity, arguments=self._messages)

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return (self._messages,), {}

    def stand_in(self, result: Any, incident: Incident) -> Any:
        record = outputs.mark(self.name, incident)
        return outputs.agent_output(self.agent.role, self._format, result, record)


def _user_of(agent: Any) -> Activity | None:
    """The activity that has the agent's executor."""
    return private.notes(agent).get(_USER)


def _has_unwound(outcome: object) -> bool:
    """After a cancellation, a step of the executor may still be running on another thread."""
    return isinstance(outcome, Exception) or not isinstance(outcome, BaseException)


def _stop_as_asked(activity: Activity, limit: float) -> None:
    """CrewAI's own timeout raises on time, and leaves the work running."""
    now, detail = clock.now(), f"past its max_execution_time of {seconds(limit)}"
    incident = deadlines.describe("timeout", activity, detail, now - activity.started, now)
    incident.victim = activity.name
    stopping.stop(activity, StallError(incident))


def assignment_here() -> Assignment | None:
    """The task or agent that this code works for, in its own run."""
    activity = current()
    for caller in activity.lineage() if activity else ():
        if isinstance(caller.work, Assignment | Kickoff):
            return caller.work if isinstance(caller.work, Assignment) else None
    return None


def check_workers(rota: RoundRobin, roles: Collection[str]) -> None:
    for worker in rota.workers:
        if worker not in roles:
            valid = ", ".join(map(repr, roles))
            raise ValueError(f"RoundRobin has the unknown worker {worker!r}. Roles: {valid}.")


def take_over(stuck: Assignment, worker: str | None) -> tuple[str, Any]:
    """For `RoundRobin`: give a stuck manager's task to `worker`, or if it is stuck, to the next."""
    rota = stuck.policy.fallback
    first = rota.workers.index(worker)
    members = getattr(stuck.agent.crew, "agents", ())
    team = {name: a for a in members for name in (private.role_template(a), name_of(a))}
    check_workers(rota, team)
    *others, last = [team[name] for name in rota.workers[first:] + rota.workers[:first]]

    def give_to(agent: Any) -> tuple[str, Any]:
        step = AgentStep(stuck.guard, seams.extend(agent), stuck.task, Policy(timeout=rota.timeout))
        return agent.role, step.run(agent.execute_task, (stuck.task, stuck.context), {})

    for agent in others:
        try:
            return give_to(agent)
        except IncidentError:
            continue
    return give_to(last)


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
        return kickoffs.run(agent, work)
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
        return await kickoffs.arun(agent, work)
    with _heeded(step):
        return _refusal(step) or await work()


@around("agent", "kickoff")
def _kickoff(agent: Any, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
    guard = guard_of(agent)
    if guard is None or asyncio._get_running_loop():  # there, it returns `kickoff_async(...)`
        return proceed(*args, **kwargs)
    step = LoneAgent(guard, agent, args, kwargs)
    return kickoffs.run(agent, lambda *a, **k: step.run(proceed, a, k), *args, **kwargs)


@around("agent", "kickoff_async")
async def _kickoff_async(agent: Any, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
    guard = guard_of(agent)
    if guard is None:
        return await proceed(*args, **kwargs)

    def kickoff_async(*args: Any, **kwargs: Any) -> Any:
        return LoneAgent(guard, agent, args, kwargs).arun(proceed, args, kwargs)

    return await kickoffs.arun(agent, kickoff_async, *args, **kwargs)


@around("agent", "create_agent_executor")
def _create_executor(agent: Any, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
    """An agent keeps one executor for life. Abandoned work may keep it, and the agent gets anew."""
    check_fence()
    user = _user_of(agent)
    if user is not None and user.fenced:
        agent.agent_executor = None
        del private.notes(agent)[_USER]
    activity = current()
    if activity is not None and isinstance(activity.work, AgentStep):
        private.notes(agent).setdefault(_USER, activity)
    return proceed(*args, **kwargs)


@around("agent", "before_retry")
def _before_retry(agent: Any, proceed: Proceed, error: Exception, *args: Any, **kwargs: Any) -> Any:
    if isinstance(error, IncidentError) and events.is_guarded():
        escalate(error)
    return proceed(error, *args, **kwargs)


@around("agent", "copy")
def _copy(agent: Any, proceed: Proceed) -> Any:
    return carry_over(agent, proceed())
