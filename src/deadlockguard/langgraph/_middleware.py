"""Puts a policy on each model call and tool call of a `create_agent` agent."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelResponse
from langchain_core.messages import AIMessage
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool
from typing_extensions import Unpack

from deadlockguard._core.calls import acall, call
from deadlockguard._core.settings import KEYWORDS, GuardFields, Settings
from deadlockguard._core.work import Args, Kwargs, Work, endpoint_of, run_work
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import DEFAULT, SKIP, reject_unknown
from deadlockguard.langgraph import _compat
from deadlockguard.langgraph._listener import listen
from deadlockguard.langgraph._models import wrap_models
from deadlockguard.langgraph._task_context import task_of
from deadlockguard.langgraph._tools import Escape, tool_node_in
from deadlockguard.langgraph._work import tool_input, tool_message, with_tool_timeout

MODEL = "model"
#: Middleware sees single calls, and these settings concern a whole run or the graph.
_FOR_GUARD = (
    *("run_timeout", "max_steps", "max_repeats", "semantic", "acyclic", "allow", "correct"),
    *("wrap_up", "max_model_calls", "max_tokens", "max_cost", "prices"),
)


class GuardMiddleware(AgentMiddleware[Any, Any]):
    """Takes the keywords of `guard` that concern one call. `per` names tools, or "model"."""

    def __init__(self, **fields: Unpack[GuardFields]) -> None:
        super().__init__()
        for name in _FOR_GUARD:
            if name in fields:
                raise TypeError(
                    f"{name} is for a whole agent: give it to guard(agent, {name}=...)."
                )
        reject_unknown(fields, [name for name in KEYWORDS if name not in _FOR_GUARD])
        self._settings = Settings(**fields)
        self._model = _ModelWork(self._settings)
        self._is_checked = not self._settings.per
        wrap_models()

    def wrap_model_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        self._check_per(request)
        return self._call(self._model, request, handler)

    async def awrap_model_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        self._check_per(request)
        return await self._acall(self._model, request, handler)

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        return self._call(_ToolWork(self._settings, request), request, handler)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        return await self._acall(_ToolWork(self._settings, request), request, handler)

    def _call(self, work: Work, request: Any, handler: Any) -> Any:
        if self._settings.mode == "off":
            return handler(request)
        inputs: Args = work, _handle, (request, handler), {}
        if self._settings.on_incident:  # Only a run can have a callback.
            return call(run_work("agent", self._settings), call, inputs, {})
        return call(*inputs)

    async def _acall(self, work: Work, request: Any, handler: Any) -> Any:
        if self._settings.mode == "off":
            return await handler(request)
        inputs: Args = work, _ahandle, (request, handler), {}
        if self._settings.on_incident:
            return await acall(run_work("agent", self._settings), acall, inputs, {})
        return await acall(*inputs)

    def _check_per(self, request: Any) -> None:
        """Check the keys at the first model call, since the agent's tools are not known before."""
        if self._is_checked or (nodes := _nodes_of_agent()) is None:
            return
        holders = filter(None, (tool_node_in(node.bound) for node in nodes.values()))
        tools = [*(t for holder in holders for t in holder.tools_by_name.values()), *request.tools]
        named = [tool for tool in tools if isinstance(tool, BaseTool)]
        self._settings.check_per([MODEL, *(t.name for t in named), *map(_compat.mcp_name, named)])
        self._is_checked = True


def _nodes_of_agent() -> dict[str, Any] | None:
    config: Any = var_child_runnable_config.get() or {}
    if task := task_of(config):
        return task.graph_run.prepared.graph.nodes  # type: ignore[no-any-return]
    runner = _compat.runner_of(config.get("configurable", {}).get(_compat.CALL))
    return _compat.nodes_in(runner) if runner and _compat.is_readable(runner) else None


def _handle(request: Any, handler: Callable[[Any], Any]) -> Any:
    try:
        _begin(request)
        return handler(request)
    except Escape as escape:
        raise escape.error from None


async def _ahandle(request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
    try:
        _begin(request)
        return await handler(request)
    except Escape as escape:
        raise escape.error from None


def _begin(request: Any) -> None:
    """Listen to the call, so that its tokens are progress and are dropped once it is stopped."""
    listen(getattr(request.runtime, "config", None) or var_child_runnable_config.get())


class _ModelWork(Work):
    def __init__(self, settings: Settings) -> None:
        wide = settings.policy
        if wide.fallback is SKIP:  # An empty answer would end the run as if it were done.
            wide = wide.without("fallback")
        super().__init__(MODEL, "model", settings.own(MODEL).over(wide), routes=True)
        self.degrade = settings.degrade

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return args[:1], {}

    def shaped(self, result: Any, args: Args, incident: Incident) -> Any:
        if result is None or isinstance(result, str):
            result = AIMessage(result or "")
        if isinstance(result, dict) and "messages" in result:
            return ModelResponse(result=list(result["messages"]))
        return ModelResponse(result=[result]) if isinstance(result, AIMessage) else result


class _ToolWork(Work):
    def __init__(self, settings: Settings, request: Any) -> None:
        name = request.tool_call["name"]
        endpoint = endpoint_of(_compat.function_of(request.tool))
        alias = request.tool and _compat.mcp_name(request.tool)
        own = settings.own(alias, name, decorator=DEFAULT if endpoint is None else endpoint.own)
        limited = with_tool_timeout(own, settings.policy.tool_timeout)
        super().__init__(name, "tool", limited.over(settings.policy), endpoint=endpoint)
        if limited is not own:
            self.limit_name = "tool_timeout"
        self.degrade = settings.degrade

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return tool_input(self.policy.fallback, args[0].tool_call["args"])

    def shaped(self, result: Any, args: Args, incident: Incident) -> Any:
        return tool_message(result, args[0].tool_call, incident)
