"""Runs a task as an activity, which the policy for the whole crew binds."""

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
from deadlockguard.crewai import _compat, _kickoffs, _outputs
from deadlockguard.crewai._assignments import Assignment, take_over
from deadlockguard.crewai._attached import NO_GUARD, guard_of, policy_of
from deadlockguard.crewai._capabilities import OUTPUT_FILES
from deadlockguard.crewai._names import name_of
from deadlockguard.crewai._steps import is_enforced
from deadlockguard.crewai._task_order import TaskOrder
from deadlockguard.crewai._wrapping import Proceed, cover
from deadlockguard.errors import Abandoned


class TaskStep(Assignment):
    def __init__(
        self, task: Task, agent: Any, context: str | None, order: TaskOrder | None
    ) -> None:
        guard = NO_GUARD if order is None else order.guard
        failed_start = order.failed_starts.pop(id(task), None) if order else None
        routes = order is not None and order.feeds_a_condition(task)
        own = policy_of(guard, agent, task)
        if failed_start is not None:  # the retries were spent on fetching its tools
            own = Policy(retries=0).over(own)
        super().__init__(name_of(task), "task", own, guard.settings, routes=routes, joins=True)
        self.assign(guard, agent, task)
        self.context = context
        self.orchestrator = name_of(agent)
        self._order, self._earlier_output = order, task.output
        self._failed_start = failed_start

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        if self._order is not None and self._order.is_over:
            raise Abandoned
        if self._failed_start is not None:
            raise self._failed_start
        live.started(activity, arguments=(self.task.description, self.context), turn=0)

    def routed(self, worker: str | None, args: Args, incident: Incident) -> Any:
        role, result = take_over(self, worker)
        return _outputs.task_output(self.task, role, result, _outputs.mark(self.name, incident))

    def stand_in(self, result: Any, incident: Incident) -> TaskOutput:
        _outputs.owe_mark(self.task, None)
        record = _outputs.mark(self.name, incident)
        return _outputs.task_output(self.task, self.agent.role, result, record)

    @contextmanager
    def in_order(self) -> Iterator[None]:
        if self._order is not None:
            self._order.start(self.task, self)
        try:
            yield
        finally:
            if self._order is not None:
                self._order.end(self.task)

    def delivery(self) -> Work:
        """The callbacks that get a fallback's result have the task's time, and a second more."""
        limit = self.policy.timeout
        longer = limit + 1 if isinstance(limit, int | float) else limit
        return Work(self.name, "fallback", Policy(timeout=longer, in_place=self.policy.in_place))

    def deliver(self, output: TaskOutput) -> Iterator[Any]:
        """Do for a fallback's result what CrewAI does for a real one. Yields callback results."""
        task = self.task
        was_stuck_in_these = task.output is not self._earlier_output
        crewai_event_bus.emit(task, TaskStartedEvent(context=self.context, task=task))
        task.output, task.end_time = output, datetime.now()
        if not was_stuck_in_these:
            # A skipped task leaves the last good file.
            if task.output_file and output.raw and OUTPUT_FILES.is_on:
                _compat.save_output_file(task, _outputs.file_content(output))
            crews = getattr(self.agent.crew, "task_callback", None)
            for callback in (task.callback, None if crews == task.callback else crews):
                yield callback(output) if callback else None
        crewai_event_bus.emit(task, TaskCompletedEvent(output=output, task=task))


def _step_for(task: Task, agent: Any, context: str | None) -> TaskStep | None:
    activity, agent = current(), agent or task.agent
    order = activity.run.plan if activity else None
    if not (isinstance(order, TaskOrder) and task in order):
        order = None
    if agent is None or (order is None and guard_of(task) is None):
        return None
    return TaskStep(task, cover(agent), context, order)


def run(
    task: Task, proceed: Proceed, /, agent: Any, context: Any, *args: Any, **kwargs: Any
) -> Any:
    step = _step_for(task, agent, context)
    if step is None:
        return proceed(agent, context, *args, **kwargs)
    with step.in_order():
        # CrewAI has made a thread for an async task alone, so nobody can tell if it moves.
        movable = bool(task.async_execution)
        output = step.run(proceed, (agent, context, *args), kwargs, movable=movable)
        if step.answered is not None:
            call(step.delivery(), _deliver, (step, output), {})
    return output


async def arun(
    task: Task, proceed: Proceed, /, agent: Any, context: Any, *args: Any, **kwargs: Any
) -> Any:
    step = _step_for(task, agent, context)
    if step is None:
        return await proceed(agent, context, *args, **kwargs)
    with step.in_order():
        output = await step.arun(proceed, (agent, context, *args), kwargs)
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


def run_in_thread(
    task: Task,
    proceed: Proceed,
    /,
    agent: Any,
    context: Any,
    tools: Any,
    future: Future[Any],
    *args: Any,
    **kwargs: Any,
) -> None:
    """CrewAI passes on only some errors. After any other, the crew would wait for ever."""

    def settle() -> None:
        try:
            proceed(agent, context, tools, future, *args, **kwargs)
        except BaseException as error:
            if not (is_enforced() or isinstance(error, Abandoned)):
                raise
            future.set_exception(error)

    _kickoffs.resume_context(task, settle)


def set_field(task: Task, proceed: Proceed, /, name: str, value: Any) -> None:
    if name == "output":
        check_fence()  # the file and the callbacks follow, with no event before them
        _outputs.apply_owed_mark(task, value)
    proceed(name, value)
