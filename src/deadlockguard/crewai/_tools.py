"""Runs each tool call of an agent as an activity, on the thread that CrewAI chose for it."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import ValidationError

from deadlockguard._core import reporting
from deadlockguard._core.activity import Activity, current, here
from deadlockguard._core.work import Args, Kwargs, endpoint_of
from deadlockguard._loops import live
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import DEFAULT, SKIP, Policy
from deadlockguard._model.wording import for_model
from deadlockguard.crewai import _agents, _compat, _outputs
from deadlockguard.crewai._assignments import Assignment, has_own_thread, in_parallel, substitute
from deadlockguard.crewai._attached import guard_of
from deadlockguard.crewai._names import name_of, tool_name
from deadlockguard.crewai._steps import Step, escalate, escalating, report_dropped
from deadlockguard.crewai._wrapping import Proceed, cover
from deadlockguard.errors import BudgetError, LivelockError


class ToolStep(Step):
    def __init__(self, tool: Any, arguments: Any, caller: Assignment) -> None:
        endpoint = endpoint_of(_compat.tool_function(tool))
        own = DEFAULT if endpoint is None else endpoint.own
        users = [name_of(member) for member in (caller.agent, caller.task) if member]
        for guard in filter(None, (guard_of(caller.agent), caller.guard)):
            given = guard.own_of_tool(tool, users)
            own = own if given is DEFAULT else given.over(own)
        self.has_own_policy = own is not DEFAULT
        policy = own.over(_inherited(tool, own))
        if policy.fallback is SKIP and tool.result_as_answer and not _compat.find("ToolFailure"):
            policy = policy.without("fallback")  # this release would take our error for the answer
        super().__init__(tool_name(tool), "tool", policy, endpoint=endpoint)
        self._tool, self._arguments = tool, arguments
        if not own.sets("timeout"):
            self.limit_name = "tool_timeout"

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        live.started(activity, arguments=self._arguments)

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Offer the arguments as the tool got them, with their defaults and in their types."""
        with suppress(ValidationError, AttributeError):
            return (), dict(
                self._tool.args_schema.model_validate(self._arguments)
            ) or self._arguments
        return (), self._arguments if isinstance(self._arguments, dict) else {}

    def skipped(self, args: Args, incident: Incident) -> Any:
        return _outputs.tool_failure(for_model(self.name, incident))

    def stand_in(self, result: Any, incident: Incident) -> Any:
        substitute.set(result)
        return result


def _inherited(tool: Any, own: Policy) -> Policy:
    """Of the policies around a tool, only `in_place` and `tool_timeout` reach it."""
    activity = here()
    stays = Policy(in_place=activity.setting("in_place"))
    limit = own.tool_timeout if own.sets("tool_timeout") else activity.setting("tool_timeout")
    if limit is None or own.sets("timeout") or _compat.is_delegation_tool(tool):
        return stays
    return Policy(timeout=limit, fallback=SKIP).over(stays)


def _step_for(tool: Any, arguments: Any) -> ToolStep | None:
    """Only an agent's own calls are activities, and not those that one tool makes of another."""
    activity = current()
    caller = activity.work if activity else None
    if not isinstance(caller, Assignment):
        return None
    if (incident := caller.wrapped_up) is not None:  # it has spent its last turn on a tool call
        reporting.add_step(incident, "stopped")
        escalate((BudgetError if incident.kind == "budget" else LivelockError)(incident))
    return ToolStep(tool, arguments, caller)


def run(tool: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    """CrewAI calls this for a model that has native tool calls."""
    return _call(tool, kwargs, partial(proceed, *args, **kwargs))


def invoke(structured: Any, proceed: Proceed, /, input: Any, *args: Any, **kwargs: Any) -> Any:
    """CrewAI calls this for a model that writes its tool calls as text."""
    tool = _compat.original_tool(structured)
    return _call(tool, _arguments_in(input), partial(proceed, input, *args, **kwargs))


def _arguments_in(given: Any) -> Any:
    """Older releases add ids of their own to the model's arguments."""
    if isinstance(given, dict):
        return {name: value for name, value in given.items() if name != "security_context"}
    return given


async def ainvoke(
    structured: Any, proceed: Proceed, /, input: Any, *args: Any, **kwargs: Any
) -> Any:
    tool = _compat.original_tool(structured)
    step = None if _compat.is_delegation_tool(tool) else _step_for(tool, _arguments_in(input))
    if step is None:
        return await proceed(input, *args, **kwargs)
    with escalating():
        return await step.arun(proceed, (input, *args), kwargs)


def _call(tool: Any, arguments: Any, function: Proceed) -> Any:
    step = _step_for(tool, arguments)
    if step is None:
        return function()
    if _compat.is_delegation_tool(tool):
        function = partial(_delegate, tool, arguments, function)
        if not step.has_own_policy:  # the coworker's work is the activity
            return function()
    with escalating():
        return step.run(function, (), {}, movable=has_own_thread())


def note_if_parallel(executor: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    is_parallel = proceed(*args, **kwargs)
    in_parallel.set(current() if is_parallel else None)
    return is_parallel


def _delegate(tool: Any, arguments: Any, function: Proceed) -> Any:
    for coworker in tool.agents:
        cover(coworker)
    reached: list[Any] = []
    token = _agents.reached.set(reached)
    try:
        result = function()
    finally:
        _agents.reached.reset(token)
    asked = arguments.get("coworker") if isinstance(arguments, dict) else None
    known = [tool.sanitize_agent_name(coworker.role) for coworker in tool.agents]
    if not reached and tool.sanitize_agent_name(str(asked or "")) not in known:
        # The name that it asked for is the model's text, which an incident must not hold.
        roles = ", ".join(map(name_of, tool.agents))
        fix = f"name the coworkers in its task as they are called: {roles}."
        report_dropped([here().name], "who delegated to someone who is not a coworker", fix)
    return result


def cache(
    handler: Any, proceed: Proceed, /, tool: str, input: str, output: Any, *args: Any, **kwargs: Any
) -> None:
    """Keep what we gave the model in place of a result out of the tool cache."""
    if output is not substitute.get():
        proceed(tool, input, output, *args, **kwargs)
