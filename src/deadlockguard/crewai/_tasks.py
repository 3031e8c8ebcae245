"""A task as an activity. It is a leaf: the policy for the whole crew binds it."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from crewai import Task, TaskOutput
from crewai.events import crewai_event_bus
from crewai.events.types.task_events import TaskCompletedEvent, TaskStartedEvent

from deadlockguard._core.activity import Activity, check_fence, current
from deadlockguard._core.calls import acall, call
from deadlockguard._core.work import Args, Kwargs, Work
from deadlockguard._loops import live
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import Policy
from deadlockguard.crewai import _compat, _outputs, _seams
from deadlockguard.crewai._assignments import Assignment, take_over
from deadlockguard.crewai._crew_plan import CrewPlan
from deadlockguard.crewai._guards import NO_GUARD, carry_over, guard_of, name_of, policy_of
from deadlockguard.crewai._seams import Proceed, around
from deadlockguard.errors import Abandoned


class TaskStep(Assignment):
    def __init__(self, task: Task, agent: Any, context: str | None, plan: CrewPlan | None) -> None:
        guard = NO_GUARD if plan is None else plan.guard
        routes = plan is not None and plan.feeds_a_condition(task)
        own = policy_of(guard, agent, task)
        super().__init__(name_of(task), "task", own, guard.settings, routes=routes, joins=True)
        self.guard, self.task, self.agent, self.context = guard, task, agent, context
        self.orchestrator = name_of(agent)
        self._plan, self._earlier_output = plan, task.output

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        if self._plan is not None and self._plan.is_over:
            raise Abandoned
        live.started(activity, arguments=(self.task.description, self.context), turn=0)

    def end(self, activity: Activity, outcome: Any) -> None:
        live.finished(activity, getattr(outcome, "raw", outcome))

    def routed(self, worker: str | None, args: Args, incident: Incident) -> Any:
        role, result = take_over(self, worker)
        return _outputs.task_output(self.task, role, result, _outputs.mark(self.name, incident))

    def stand_in(self, result: Any, incident: Incident) -> TaskOutput:
        self.tell_later_tasks()
        record = _outputs.mark(self.name, incident)
        return _outputs.task_output(self.task, self.agent.role, result, record)

    @contextmanager
    def planned(self) -> Iterator[None]:
        _seams.extend(self.agent)
        if self._plan is not None:
            self._plan.start(self.task, self)
        try:
            yield
        finally:
            if self._plan is not None:
                self._plan.end(self.task)

    def delivery(self) -> Work:
        """The callbacks that get a fallback's result have the task's time, and a second more."""
        return Work(
            self.name, "fallback", Policy(timeout=self.policy.timeout and 1 + self.policy.timeout)
        )

    def deliver(self, output: TaskOutput) -> Iterator[Any]:
        """Do for a fallback's result what CrewAI does for a real one. Yields callback results."""
        task = self.task
        was_stuck_in_these = task.output is not self._earlier_output
        crewai_event_bus.emit(task, TaskStartedEvent(context=self.context, task=task))
        task.output, task.end_time = output, datetime.now()
        if not was_stuck_in_these:
            if task.output_file and output.raw:  # a skipped task leaves the last good file
                _compat.save_output_file(task, output)
            crews = getattr(self.agent.crew, "task_callback", None)
            for callback in (task.callback, None if crews == task.callback else crews):
                yield callback(output) if callback else None
        crewai_event_bus.emit(task, TaskCompletedEvent(output=output, task=task))


def _step_for(task: Task, agent: Any, context: str | None) -> TaskStep | None:
    activity, agent = current(), agent or task.agent
    plan = activity.run.plan if activity else None
    if not (isinstance(plan, CrewPlan) and task in plan):
        plan = None
    if agent is None or (plan is None and guard_of(task) is None):
        return None
    return TaskStep(task, agent, context, plan)


@around("task", "run")
def _run(task: Task, proceed: Proceed, agent: Any, context: str | None, tools: Any) -> Any:
    step = _step_for(task, agent, context)
    if step is None:
        return proceed(agent, context, tools)
    with step.planned():
        output = step.run(proceed, (agent, context, tools), {}, movable=bool(task.async_execution))
        if step.answered is not None:
            call(step.delivery(), _deliver, (step, output), {})
    return output


@around("task", "arun")
async def _arun(task: Task, proceed: Proceed, agent: Any, context: str | None, tools: Any) -> Any:
    step = _step_for(task, agent, context)
    if step is None:
        return await proceed(agent, context, tools)
    with step.planned():
        output = await step.arun(proceed, (agent, context, tools), {})
        if step.answered is not None:
            await acall(step.delivery(), _adeliver, (step, output), {})
    return output


def _deliver(step: TaskStep, output: TaskOutput) -> None:
    for result in step.deliver(output):
        if inspect.iscoroutine(result):
            asyncio.run(result)


async def _adeliver(step: TaskStep, output: TaskOutput) -> None:
    for result in step.deliver(output):
        if inspect.isawaitable(result):
            await result


@around("task", "run_in_thread")
def _run_in_thread(
    task: Task, proceed: Proceed, agent: Any, context: Any, tools: Any, future: Future[Any]
) -> None:
    """CrewAI passes on only an `Exception`. After any other, the crew would wait for ever."""
    try:
        proceed(agent, context, tools, future)
    except BaseException as error:
        future.set_exception(error)


@around("task", "__setattr__")
def _set(task: Task, proceed: Proceed, name: str, value: Any) -> None:
    if name == "output":  # the file and the callbacks follow, with no event before them
        check_fence()
    proceed(name, value)


@around("task", "copy")
def _copy(task: Task, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
    return carry_over(task, proceed(*args, **kwargs))
