"""Inside an agent's loop: each model call and each tool call as an activity.

CrewAI makes both on pool threads, so they may always move to a worker. When a call is left behind
there, the loop above it unwinds at once.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from crewai.tools.tool_failure import ToolFailure

from deadlockguard._api.endpoint import endpoint_of
from deadlockguard._core.activity import Activity, check_fence, here
from deadlockguard._core.calls import to_its_end
from deadlockguard._core.work import Args, Kwargs
from deadlockguard._loops import live
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import DEFAULT, Policy
from deadlockguard._model.wording import for_model
from deadlockguard.crewai import _agents, _compat, _events, _seams
from deadlockguard.crewai._assignments import Delegation, assignment_here, not_real
from deadlockguard.crewai._guards import guard_of, name_of
from deadlockguard.crewai._seams import Proceed, around
from deadlockguard.crewai._steps import Step, escalate, report_dropped
from deadlockguard.errors import IncidentError

_LONGEST_NAME = 80


class ModelStep(Step):
    def __init__(self, executor: Any) -> None:
        super().__init__(f"{name_of(executor.agent)}'s model", "model", _thread_policy())
        self._messages = executor.messages

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        if advice := live.correction(activity):
            self._messages.append({"role": "user", "content": advice})
        live.model_started(activity, self._messages)

    def end(self, activity: Activity, outcome: Any) -> None:
        live.model_finished(activity)


class ToolStep(Step):
    def __init__(self, tool: Any) -> None:
        endpoint = endpoint_of(_compat.tool_function(tool))
        own = _thread_policy() if endpoint is None else endpoint.own.over(_thread_policy())
        if assignment := assignment_here():
            users = [name_of(member) for member in (assignment.agent, assignment.task) if member]
            for guard in filter(None, (guard_of(assignment.agent), assignment.guard)):
                given = guard.own_of_tool(tool, users)
                own = own if given is DEFAULT else given.over(own)
        super().__init__(tool.name, "tool", own, endpoint=endpoint)

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        live.started(activity, arguments=kwargs)

    def skipped(self, args: Args, incident: Incident) -> ToolFailure:
        return ToolFailure(message=for_model(self.name, incident))

    def stand_in(self, result: Any, incident: Incident) -> Any:
        not_real.set(result)
        return result


def _thread_policy() -> Policy:
    """Of a policy for the whole crew, only `in_place` reaches below its tasks."""
    settings = here().run.settings
    return settings.policy.only("in_place") if settings and settings.policy.in_place else DEFAULT


@around("executor", "step")
def _step(
    executor: Any, proceed: Proceed, name: str, method: Any, *args: Any, **kwargs: Any
) -> Any:
    if _events.is_guarded():
        check_fence()
        if name in _compat.MODEL_STEPS and not executor.state.is_finished:
            _wrap_tools(executor)
            _fence_rate_limit(executor)
            method = partial(_call_model, executor, name, method)
    return proceed(name, method, *args, **kwargs)


def _fence_rate_limit(executor: Any) -> None:
    """It is the last thing before each model call, and may sleep for a minute."""
    wait = executor.request_within_rpm_limit
    if getattr(wait, "func", None) is not _wait_for_turn:
        executor.request_within_rpm_limit = partial(_wait_for_turn, wait)


def _wait_for_turn(wait: Proceed | None) -> Any:
    result = True if wait is None else wait()
    check_fence()
    return result


def _call_model(executor: Any, name: str, method: Proceed, *args: Any) -> Any:
    if name == _compat.FORCED_ANSWER:
        _report_forced_answer(executor)
    # A move is most of what the guard costs a task, and stopping the task leaves its model behind
    # anyway. But a delegate's model would hold up the parallel tool calls of its delegator.
    is_delegate = isinstance(assignment_here(), Delegation)
    return _heeding(ModelStep(executor), method, args, {}, movable=is_delegate)


def _report_forced_answer(executor: Any) -> None:
    cause = "for repeating one tool call"
    if executor.iterations >= executor.max_iter:
        cause = f"at max_iter={executor.max_iter}"
    chain = [name_of(member) for member in (executor.task, executor.agent) if member]
    fix = "find out why it does not finish. If the work needs more steps, raise max_iter."
    report_dropped(chain, f"made to answer {cause}", fix)


@around("executor", "native_tools")
def _native_tools(executor: Any, proceed: Proceed) -> None:
    proceed()
    _wrap_tools(executor)


@around("executor", "planner")
def _planner(executor: Any, proceed: Proceed) -> Any:
    """An agent that plans carries out each step of its plan in another kind of executor."""
    planner = proceed()
    _wrap_tools(planner)
    return planner


def _wrap_tools(executor: Any) -> None:
    _compat.wrap_tools(executor, _call_tool)
    if executor.tools_handler is not None and executor.tools_handler.cache is not None:
        _seams.extend(executor.tools_handler.cache)


def _call_tool(tool: Any, function: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    if not _events.is_guarded():
        return function(*args, **kwargs)
    step = ToolStep(tool)
    if isinstance(tool, _compat.BaseAgentTool):
        function = partial(_delegate, tool, function)
        if step.own == _thread_policy():  # the coworker is the activity, unless this has a policy
            return function(*args, **kwargs)
    return _heeding(step, partial(to_its_end, function), args, kwargs, movable=True)


def _heeding(step: Step, function: Proceed, args: Args, kwargs: Kwargs, *, movable: bool) -> Any:
    try:
        return step.run(function, args, kwargs, movable=movable)
    except IncidentError as error:
        escalate(error)


def _delegate(tool: Any, function: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    for coworker in tool.agents:
        _seams.extend(coworker)
    reached: list[Any] = []
    token = _agents.reached.set(reached)
    try:
        result = function(*args, **kwargs)
    finally:
        _agents.reached.reset(token)
    asked = str(kwargs.get("coworker") or "nobody")[:_LONGEST_NAME]
    roles = [name_of(coworker) for coworker in tool.agents]
    known = map(tool.sanitize_agent_name, roles)
    if not reached and tool.sanitize_agent_name(asked) not in known:
        fix = f"name the coworkers in its task as they are called: {', '.join(roles)}."
        report_dropped([here().name, asked], "who is not a coworker", fix)
    return result


@around("cache", "add")
def _cache(cache: Any, proceed: Proceed, tool: str, input: str, output: Any) -> None:
    if output is not not_real.get():
        proceed(tool, input, output)
