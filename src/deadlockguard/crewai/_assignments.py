"""The kinds of work that an agent is given: a task, a delegation, or a kickoff of its own."""

from __future__ import annotations

from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

from deadlockguard._core import clock, deadlines
from deadlockguard._core.activity import Activity, current
from deadlockguard._core.orchestrator import RoundRobin
from deadlockguard._core.work import Args, Kwargs
from deadlockguard._loops import live
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import DEFAULT, Policy
from deadlockguard._model.wording import for_model, seconds
from deadlockguard.crewai import _compat, _outputs, _seams
from deadlockguard.crewai._guards import Guard, name_of
from deadlockguard.crewai._steps import Kickoff, Step
from deadlockguard.errors import IncidentError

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

    def tell_later_tasks(self) -> None:
        """Have the crew, guarded or not, say in their context that this result is partial."""
        if self.agent.crew is not None and not isinstance(self.agent.crew, str):
            _seams.extend(self.agent.crew)


class AgentStep(Assignment):
    """An agent at work. Under a task, which has the policy, it only lends chains its name."""

    def __init__(self, guard: Guard, agent: Any, task: Any, own: Policy = DEFAULT) -> None:
        super().__init__(name_of(agent), "agent", own, joins=True)
        self.guard, self.agent, self.task = guard, agent, task

    def end(self, activity: Activity, outcome: Any) -> None:
        limit = getattr(self.agent, "max_execution_time", None)
        if limit and type(outcome) is TimeoutError and "max_execution_time" in str(outcome):
            # CrewAI's own timeout raises on time, and leaves the work running.
            detail = f"past its max_execution_time of {seconds(limit)}"
            deadlines.time_out(activity, detail, clock.now())
        if not activity.fenced and _user_of(self.agent) is activity and _has_unwound(outcome):
            del _compat.notes(self.agent)[_USER]
        live.finished(activity, getattr(outcome, "raw", outcome))


class Job(AgentStep):
    """An agent's work under its own policy, in a crew that has no guard."""

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        live.started(activity, arguments=(self.task.description, self.context))

    def routed(self, worker: str | None, args: Args, incident: Incident) -> Any:
        return take_over(self, worker)[1]

    def stand_in(self, result: Any, incident: Incident) -> Any:
        if (failures := _compat.active_tool_failures()) is not None:
            failures.append(_outputs.mark(name_of(self.task), incident))
        self.tell_later_tasks()
        return _outputs.as_text(result)


class Delegation(Job):
    def skipped(self, args: Args, incident: Incident) -> str:
        return for_model(self.name, incident)

    def stand_in(self, result: Any, incident: Incident) -> Any:
        not_real.set(text := _outputs.as_text(result))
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
        record = _outputs.mark(self.name, incident)
        return _outputs.agent_output(self.agent.role, self._format, result, record)


def _user_of(agent: Any) -> Activity | None:
    """The activity that has the agent's executor."""
    return _compat.notes(agent).get(_USER)


def claim_executor(agent: Any) -> None:
    """An agent keeps one executor for life. If abandoned work has that, it gets a new one."""
    user = _user_of(agent)
    if user is not None and user.fenced:
        agent.agent_executor = None
        del _compat.notes(agent)[_USER]
    activity = current()
    if activity is not None and isinstance(activity.work, AgentStep):
        _compat.notes(agent).setdefault(_USER, activity)


def _has_unwound(outcome: object) -> bool:
    """After a cancellation, a step of the executor may still be running on another thread."""
    return isinstance(outcome, Exception) or not isinstance(outcome, BaseException)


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
    team = {name: a for a in members for name in (_compat.role_template(a), name_of(a))}
    check_workers(rota, team)
    *others, last = [team[name] for name in rota.workers[first:] + rota.workers[:first]]

    def give_to(agent: Any) -> tuple[str, Any]:
        step = AgentStep(
            stuck.guard, _seams.extend(agent), stuck.task, Policy(timeout=rota.timeout)
        )
        return agent.role, step.run(agent.execute_task, (stuck.task, stuck.context), {})

    for agent in others:
        try:
            return give_to(agent)
        except IncidentError:
            continue
    return give_to(last)
