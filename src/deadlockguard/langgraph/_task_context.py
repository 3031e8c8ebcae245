"""One call of a node, task or tool, and all that the guard does around the user's code in it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import Token
from functools import partial
from typing import Any

from langchain_core.messages import HumanMessage
from langgraph.errors import GraphInterrupt, ParentCommand

from deadlockguard._core.activity import Activity, check_fence, heartbeat, here
from deadlockguard._loops import live
from deadlockguard._model.durations import NEVER
from deadlockguard._model.policy import UNSET
from deadlockguard.langgraph import _compat, _dropped, _interrupts
from deadlockguard.langgraph._graph_run import GraphRun

Config = Any
_set = object.__setattr__


class TaskContext:
    """Made when LangGraph starts a task, and shared with the task's routers and tools.

    It stands in the task's config for the function that submits a `@task`.
    """

    __slots__ = (
        *("call", "submit", "graph_run", "step", "task_id"),
        *("incident", "turn", "waited", "time_left", "lap"),
    )

    def __init__(self, config: Config, submit: Callable[..., Any]) -> None:
        conf = config["configurable"]
        call = conf[_compat.CALL]
        # A retry of LangGraph's own starts from the last attempt's config.
        self.call: Any = call.call if type(call) is TaskContext else call
        self.submit = submit
        runner = _compat.runner_of(self.call)
        nodes, self.step = _compat.nodes_and_step(runner)
        graph_run: GraphRun = nodes.graph_run
        if graph_run.runner is None:
            graph_run.unsaved = _interrupts.notes_of_answers(runner, graph_run)
        graph_run.runner = runner
        self.graph_run, self.task_id = graph_run, conf[_compat.TASK_ID]
        incidents = graph_run.root.run.incidents
        self.incident = incidents[-1] if incidents else None
        #: The `@task`s that it submits with no wait between them share a turn.
        self.turn, self.waited = 0, False
        #: What the node's code left of its timeout, which is all that its routers get.
        self.time_left = NEVER
        #: The loop detector's record of that code, to which their model calls belong.
        self.lap: Any = None
        conf[_compat.CALL] = self
        conf[_compat.SEND] = partial(_if_not_fenced, conf[_compat.SEND])
        runtime = conf[_compat.RUNTIME]  # made for this attempt alone
        _set(runtime, "stream_writer", partial(_as_progress, runtime.stream_writer))
        _set(runtime, "heartbeat", partial(_as_progress, runtime.heartbeat))

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.submit(self, *args, **options)

    def end(self) -> None:
        """The task's code and its recovery are over."""
        graph_run = self.graph_run
        graph_run.running.pop(self.task_id, None)
        incidents = graph_run.root.run.incidents
        if incidents and incidents[-1] is not self.incident and graph_run.runner:
            _compat.uncache(graph_run.runner, self.task_id)  # a fallback may have had a part in it

    def fell_back(self, name: str) -> None:
        self.graph_run.fallen[name], self.time_left = self.step, NEVER

    def answered(self, activity: Activity) -> None:
        """A real result in a later step takes the place of a fallback's."""
        if self.graph_run.fallen.get(activity.name, self.step) != self.step:
            self.graph_run.fallen.pop(activity.name, None)
            activity.run.forget_fallback(activity.name)


def restore(token: Token[Any]) -> None:
    try:  # noqa: SIM105 (this is on every node's path)
        token.var.reset(token)
    except ValueError:  # an unfinished coroutine is being collected, in some other context
        pass


def _if_not_fenced(function: Callable[[Any], Any], value: Any) -> Any:
    check_fence()
    return function(value)


def _as_progress(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    heartbeat()
    return function(*args, **kwargs)


def perform(
    task: TaskContext,
    input: Any,
    config: Config,
    function: Callable[..., Any],
    turn: int | None = None,
) -> Any:
    """The inside of a node's activity, or given its `turn`, of a task's."""
    activity, input = _begin(task, input, config, turn)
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
    activity, input = _begin(task, input, config, turn)
    while True:
        try:
            result = await function(input, config)
        except BaseException as error:
            answer = await _interrupts.ain_vain(activity, config, error)
            if not _starts_again(task, activity, config, error, answer):
                raise
        else:
            return _finish(task, activity, config, result)


def _begin(task: TaskContext, input: Any, config: Config, turn: int | None) -> tuple[Activity, Any]:
    activity, prepared = here(), task.graph_run.prepared
    task.graph_run.running[task.task_id] = activity
    if activity.attempt:
        _compat.ask_again(config["configurable"])
    if turn is not None:
        live.started(activity, arguments=input, turn=turn)
        return activity, input
    name, step = activity.name, task.step
    branch, once = prepared.branches.get(name), task.graph_run.runs_once(name, step)
    # The tools of a ToolNode report their own arguments, without the ids of the calls.
    runs_tools = name in prepared.tool_nodes
    if config["metadata"]["langgraph_path"][0] == _compat.PUSH and not runs_tools:
        live.started(activity, arguments=input, turn=step, branch=branch, once=once)
    else:
        live.started(activity, state=input, turn=step, branch=branch, once=once)
    return activity, _corrected(activity, input) if prepared.semantic and not runs_tools else input


def _corrected(activity: Activity, state: Any) -> Any:
    """The state, with any message to an agent that is going round in circles."""
    if not isinstance(state, dict) or not isinstance(state.get("messages"), list):
        return state
    text = live.correction(activity)
    return {**state, "messages": [*state["messages"], HumanMessage(text)]} if text else state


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
    """The code has raised. With an `answer` to its question it runs again, as on any resume."""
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
    """A node, task or tool ends with an exception, perhaps LangGraph's way to pause or jump."""
    live.finished(activity, error.args[0] if isinstance(error, ParentCommand) else error)
    if isinstance(error, GraphInterrupt) and not activity.fenced:
        _interrupts.note_questions(task.graph_run, activity, error)
