"""What the guard does inside the activity of a node or `@task`, around the user's code."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from langgraph.errors import GraphInterrupt, ParentCommand

from deadlockguard._core.activity import Activity, check_fence, here
from deadlockguard._loops import live
from deadlockguard._model.policy import UNSET
from deadlockguard.errors import Abandoned
from deadlockguard.langgraph import _compat, _dropped, _interrupts
from deadlockguard.langgraph._listener import listen
from deadlockguard.langgraph._task_context import Config, TaskContext


def perform(
    task: TaskContext,
    input: Any,
    config: Config,
    function: Callable[..., Any],
    turn: int | None = None,
) -> Any:
    """Run a node's code, or a `@task`'s if its `turn` is given."""
    activity = _begin(task, input, config, turn)
    while True:
        try:
            result = function(input, config)
        except BaseException as error:
            answer = _interrupts.in_vain(activity, config, error)
            if not _starts_again(task, activity, config, error, answer):
                raise
        else:
            return _finish(task, activity, config, result)


async def aperform(
    task: TaskContext,
    input: Any,
    config: Config,
    function: Callable[..., Awaitable[Any]],
    turn: int | None = None,
) -> Any:
    activity = _begin(task, input, config, turn)
    while True:
        try:
            result = await function(input, config)
        except BaseException as error:
            if activity.fenced and _is_from_a_child(error):
                raise Abandoned from None
            answer = await _interrupts.ain_vain(activity, config, error)
            if not _starts_again(task, activity, config, error, answer):
                raise
        else:
            return _finish(task, activity, config, result)


def _is_from_a_child(error: BaseException) -> bool:
    """Tell whether something that this task awaited was cancelled, while the task itself was not.

    The `@task`s of a stopped node may end like that before the node's own cancellation arrives.
    """
    if sys.version_info < (3, 11) or not isinstance(error, asyncio.CancelledError):
        return False
    task = asyncio.current_task()
    return task is not None and not task.cancelling()


def _begin(task: TaskContext, input: Any, config: Config, turn: int | None) -> Activity:
    activity, prepared = here(), task.graph_run.prepared
    task.graph_run.running[task.task_id] = activity
    listen(config)
    if activity.attempt:
        _compat.ask_again(config["configurable"])
        task.withdraw(activity.name)
    if turn is not None:
        live.started(activity, arguments=input, turn=turn)
        return activity
    name, step = activity.name, task.step
    branch, once = prepared.branches.get(name), task.graph_run.runs_once(name, step)
    # The tools of a ToolNode report their own arguments, without the ids of the calls.
    runs_tools = name in prepared.tool_nodes
    if config["metadata"]["langgraph_path"][0] == _compat.PUSH and not runs_tools:
        live.started(activity, arguments=input, turn=step, branch=branch, once=once)
    else:
        live.started(activity, state=input, turn=step, branch=branch, once=once)
    return activity


def _finish(task: TaskContext, activity: Activity, config: Config, result: Any) -> Any:
    check_fence()
    asked, answered = _compat.questions(config["configurable"])
    if asked > answered or (
        task.graph_run.askers and _interrupts.was_swallowed(task.graph_run, activity)
    ):
        _dropped.swallowed_interrupt(activity)
    elif asked:
        live.person_answered(activity)
    live.finished(activity, result)
    if task.graph_run.fallen:
        task.answered(activity)
    task.time_left, task.lap = activity.timer.time_left(), activity.lap
    return result


def _starts_again(
    task: TaskContext, activity: Activity, config: Config, error: BaseException, answer: Any
) -> bool:
    """Deal with an error. With an `answer` to its question, the code runs again as on a resume."""
    conf = config["configurable"]
    if answer is not UNSET:
        _compat.ask_again(conf, answer)
        return True
    report_failure(task, activity, error)
    if isinstance(error, GraphInterrupt) and not activity.fenced:
        task.graph_run.parked.add(task.task_id)
    elif isinstance(error, ParentCommand) and error.args[0].graph == conf["checkpoint_ns"]:
        _dropped.check_route(task.graph_run, activity.name, error.args[0].goto, mapped=False)
    return False


def report_failure(task: TaskContext, activity: Activity, error: BaseException) -> None:
    """Note that a node, task or tool has raised, which is also how LangGraph pauses or jumps."""
    live.finished(activity, error.args[0] if isinstance(error, ParentCommand) else error)
    if isinstance(error, GraphInterrupt) and not activity.fenced:
        _interrupts.note_questions(task.graph_run, activity, error)
