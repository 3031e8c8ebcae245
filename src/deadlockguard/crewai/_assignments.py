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
from deadlockguard.crewai import _compat, _outputs
from deadlockguard.crewai._attached import Guard
from deadlockguard.crewai._names import name_of
from deadlockguard.crewai._steps import Kickoff, Step
from deadlockguard.crewai._wrapping import cover
from deadlockguard.errors import IncidentError

#: This is what the guard last gave a model in place of a tool's or a coworker's result.
substitute: ContextVar[object] = ContextVar("deadlockguard_substitute", default=NotImplemented)

#: This is the agent whose tool calls CrewAI is running side by side, on threads made for them.
in_parallel: ContextVar[Activity | None] = ContextVar("deadlockguard_parallel", default=None)

_USER = "_deadlockguard_user"


class Assignment(Step):
    """A task in the hands of an agent. A fallback is called with that task."""

    guard: Guard
    agent: Any
    task: Any = None
    context: str | None = None
    #: This is the agent's latest answer, which a guardrail may reject.
    answer: Any = None
    #: This is the incident for which the agent was given a last turn, if it was.
    wrapped_up: Incident | None = None
    _is_rejected = False

    def assign(self, guard: Guard, agent: Any, task: Any = None) -> None:
        self.guard, self.agent, self.task = guard, agent, task
        for part in (getattr(agent, "llm", None), *(getattr(agent, "tools", None) or ())):
            cover(part)

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return (self.task,), {}

    def hear_guardrail(self, activity: Activity, has_passed: bool) -> None:
        self._is_rejected = not has_passed
        if not has_passed:
            live.rejected(activity, "guardrail", self.answer)

    def end(self, activity: Activity, outcome: Any) -> None:
        if self._is_rejected and type(outcome) in (Exception, ValueError):  # CrewAI has given up
            retries = (self.task or self.agent).guardrail_max_retries
            live.cut_off(activity, f"guardrail_max_retries={retries}")
        live.finished(activity, getattr(outcome, "raw", outcome))

    def succeeded(self, activity: Activity, result: Any) -> None:
        if self.wrapped_up is None:
            super().succeeded(activity, result)
        else:
            activity.run.mark_fallback(self.name, self.wrapped_up)


class AgentStep(Assignment):
    """An agent at work. Under a task, which has the policy, it only puts its name into chains."""

    model_calls = 0
    was_forced = False

    def __init__(self, guard: Guard, agent: Any, task: Any, own: Policy = DEFAULT) -> None:
        super().__init__(name_of(agent), "agent", own, joins=True)
        self.assign(guard, agent, task)

    def starting(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        self.model_calls, self.was_forced, self.wrapped_up = 0, False, None

    def run_out_of_time(self, activity: Activity) -> None:
        """Stop the work, which CrewAI's own timeout would leave running."""
        detail = f"past its max_execution_time of {seconds(self.agent.max_execution_time)}"
        deadlines.time_out(activity, detail, clock.now())

    def end(self, activity: Activity, outcome: Any) -> None:
        limit = getattr(self.agent, "max_execution_time", None)
        if limit and type(outcome) is TimeoutError and "max_execution_time" in str(outcome):
            self.run_out_of_time(activity)
        if isinstance(outcome, _compat.find("ToolExecutionFailedError") or ()):
            # CrewAI's check for identical calls raises this, in some releases and configurations.
            live.cut_off(activity, "a tool failure that CrewAI raised")
        if not activity.fenced and _user_of(self.agent) is activity and _has_unwound(outcome):
            del _compat.notes(self.agent)[_USER]
        super().end(activity, outcome)

    def succeeded(self, activity: Activity, result: Any) -> None:
        super().succeeded(activity, result)
        above = activity.parent.work if activity.parent else None
        if isinstance(above, Assignment) and above.task is self.task is not None:
            above.answer, above.wrapped_up = result, self.wrapped_up
        name = self.name if self.task is None else name_of(self.task)
        mark = None if self.wrapped_up is None else _outputs.mark(name, self.wrapped_up)
        if self.task is not None:
            _outputs.owe_mark(self.task, mark)
        elif mark is not None:
            _outputs.marked(result, mark)


class Job(AgentStep):
    """An agent's work under its own policy, in a crew that has no guard."""

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        live.started(activity, arguments=(self.task.description, self.context))

    def routed(self, worker: str | None, args: Args, incident: Incident) -> Any:
        return take_over(self, worker)[1]

    def stand_in(self, result: Any, incident: Incident) -> Any:
        _outputs.owe_mark(self.task, _outputs.mark(name_of(self.task), incident))
        return _outputs.as_text(result)


class Delegation(Job):
    """A coworker's work on a task that a model has written."""

    def skipped(self, args: Args, incident: Incident) -> str:
        return for_model(self.name, incident)

    def stand_in(self, result: Any, incident: Incident) -> Any:
        substitute.set(text := _outputs.as_text(result))
        return text


class LoneAgent(AgentStep):
    """An agent's own kickoff, which has messages in place of a task."""

    def __init__(self, guard: Guard, agent: Any, args: Args, kwargs: Kwargs) -> None:
        own = guard.own(agent)
        Step.__init__(self, name_of(agent), "agent", own, guard.settings, joins=True)
        self.assign(guard, agent)
        given = dict(zip(("messages", "response_format"), args, strict=False)) | kwargs
        self._messages, self._format = given.get("messages"), given.get("response_format")

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        live.started(activity, arguments=self._messages)

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return (self._messages,), {}

    def stand_in(self, result: Any, incident: Incident) -> Any:
        record = _outputs.mark(self.name, incident)
        return _outputs.agent_output(self.agent.role, self._format, result, record)


def has_own_thread() -> bool:
    """Whether this code is one of an agent's parallel tool calls, which may therefore move.

    CrewAI joins all their threads, so one that cannot be unwound would hold up the agent's stop.
    """
    agent = in_parallel.get()
    return agent is not None and agent is current()


def _user_of(agent: Any) -> Activity | None:
    """Return the activity that has the agent's executor."""
    user: Activity | None = _compat.note(agent, _USER)
    return user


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
    """Return the task or agent that this code works for, in its own run."""
    activity = current()
    for caller in activity.lineage() if activity else ():
        if isinstance(caller.work, Assignment | Kickoff):
            return caller.work if isinstance(caller.work, Assignment) else None
    return None


def check_workers(round_robin: RoundRobin, roles: Collection[str]) -> None:
    for worker in round_robin.workers:
        if worker not in roles:
            valid = ", ".join(map(repr, roles))
            raise ValueError(f"RoundRobin has the unknown worker {worker!r}. Roles: {valid}.")


def take_over(stuck: Assignment, worker: str | None) -> tuple[str, Any]:
    """For `RoundRobin`: give a stuck manager's task to `worker`, or if it is stuck, to the next."""
    round_robin = stuck.policy.fallback
    first = round_robin.workers.index(worker)
    members = getattr(stuck.agent.crew, "agents", ())
    team = {name: a for a in members for name in (name_of(a), a.role.strip())}
    check_workers(round_robin, team)
    *others, last = [
        team[name] for name in round_robin.workers[first:] + round_robin.workers[:first]
    ]

    def give_to(agent: Any) -> tuple[str, Any]:
        step = AgentStep(stuck.guard, cover(agent), stuck.task, Policy(timeout=round_robin.timeout))
        return agent.role, step.run(agent.execute_task, (stuck.task, stuck.context), {})

    for agent in others:
        try:
            return give_to(agent)
        except IncidentError:
            continue
    return give_to(last)
