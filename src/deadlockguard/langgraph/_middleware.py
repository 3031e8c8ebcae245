"""Policies for each model call and tool call of a `create_agent` agent."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelResponse
from langchain_core.messages import AIMessage
from langgraph.config import get_config
from typing_extensions import Unpack

from deadlockguard._core.calls import acall, call
from deadlockguard._core.settings import KEYWORDS, GuardFields, Settings
from deadlockguard._core.work import Args, Kwargs, Work, endpoint_of, run_work
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import DEFAULT, SKIP, reject_unknown
from deadlockguard.langgraph import _compat
from deadlockguard.langgraph._graph_run import Nodes
from deadlockguard.langgraph._listener import listen
from deadlockguard.langgraph._task_context import TaskContext
from deadlockguard.langgraph._tools import Escape, tool_node_in
from deadlockguard.langgraph._work import tool_input, tool_message

MODEL = "model"
#: Middleware sees single calls. These concern a whole run, or the graph.
_FOR_GUARD = ("run_timeout", "max_steps", "max_repeats", "semantic", "acyclic", "allow")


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

    def wrap_model_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        self._check_per(request)
        return self._call(self._model, request, handler, movable=False)

    async def awrap_model_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        self._check_per(request)
        return await self._acall(self._model, request, handler)

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        return self._call(_ToolWork(self._settings, request), request, handler, movable=True)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        return await self._acall(_ToolWork(self._settings, request), request, handler)

    def _call(self, work: Work, request: Any, handler: Any, *, movable: bool) -> Any:
        inputs: Args = work, _handle, (request, handler), {}
        if self._settings.on_incident:  # it is a run that has a callback
            return call(run_work("agent", self._settings), call, inputs, {"movable": movable})
        return call(*inputs, movable=movable)

    async def _acall(self, work: Work, request: Any, handler: Any) -> Any:
        inputs: Args = work, _ahandle, (request, handler), {}
        if self._settings.on_incident:
            return await acall(run_work("agent", self._settings), acall, inputs, {})
        return await acall(*inputs)

    def _check_per(self, request: Any) -> None:
        """The agent's tools are not known until it runs."""
        if self._is_checked:
            return
        submit = get_config()["configurable"][_compat.CALL]
        runner = _compat.runner_of(submit.call if type(submit) is TaskContext else submit)
        nodes = _compat.nodes_and_step(runner)[0]
        nodes = nodes.graph_run.prepared.graph.nodes if type(nodes) is Nodes else nodes
        holders = filter(None, (tool_node_in(node.bound) for node in nodes.values()))
        names = [name for holder in holders for name in holder.tools_by_name]
        self._settings.check_per(
            [MODEL, *names, *(getattr(t, "name", MODEL) for t in request.tools)]
        )
        self._is_checked = True


def _handle(request: Any, handler: Callable[[Any], Any]) -> Any:
    try:
        _listen(request)
        return handler(request)
    except Escape as escape:
        raise escape.error from None


async def _ahandle(request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
    try:
        _listen(request)
        return await handler(request)
    except Escape as escape:
        raise escape.error from None


def _listen(request: Any) -> None:
    """Tokens are progress, and those of an abandoned call are dropped."""
    listen(getattr(request.runtime, "config", None) or get_config())


class _ModelWork(Work):
    def __init__(self, settings: Settings) -> None:
        wide = settings.policy
        if wide.fallback is SKIP:  # an empty answer would end the agent's run as if it were done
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
        own = settings.own(name, decorator=DEFAULT if endpoint is None else endpoint.own)
        super().__init__(name, "tool", own.over(settings.policy), endpoint=endpoint)
        self.degrade = settings.degrade

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return tool_input(self.policy.fallback, args[0].tool_call)

    def shaped(self, result: Any, args: Args, incident: Incident) -> Any:
        return tool_message(result, args[0].tool_call, incident)
