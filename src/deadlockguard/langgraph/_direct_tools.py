"""Applies `tool_timeout` and `per` to a tool that a node's own code calls, as a hand-written
tool node does.

Such a call stays part of its node: the node's clock runs on, and the graph's fallback is not asked.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from langchain_core.runnables.config import run_in_executor

from deadlockguard._core.activity import check_fence, current
from deadlockguard._core.calls import acall, call
from deadlockguard._core.work import Args, Kwargs, Work, endpoint_of
from deadlockguard._model.incident import Incident
from deadlockguard._model.wording import for_model
from deadlockguard.langgraph import _compat, _optional
from deadlockguard.langgraph._location import Location, location_of
from deadlockguard.langgraph._work import tool_input, tool_message, with_tool_timeout

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool


def wrap_tools() -> None:
    _optional.wrap("BaseTool", {"invoke": _around_invoke, "ainvoke": _around_ainvoke})


def _around_invoke(original: Any) -> Any:
    def invoke(self: BaseTool, input: Any, *args: Any, **kwargs: Any) -> Any:
        if (work := _work_for(self)) is None:
            return original(self, input, *args, **kwargs)
        return call(work, original, (self, input, *args), kwargs)

    return invoke


def _around_ainvoke(original: Any) -> Any:
    async def ainvoke(self: BaseTool, input: Any, *args: Any, **kwargs: Any) -> Any:
        if (work := _work_for(self)) is None:
            return await original(self, input, *args, **kwargs)
        if _compat.is_sync_tool(self):  # If it were awaited and stopped, it would keep its thread.
            return await run_in_executor(None, self.invoke, input, *args, **kwargs)
        return await acall(work, original, (self, input, *args), kwargs)

    return ainvoke


def _work_for(tool: BaseTool) -> Work | None:
    """Return None if no setting concerns this call, or if it is an activity already."""
    check_fence()
    caller = current()
    location = location_of(caller)
    if caller is None or location is None or (caller.work.kind, caller.name) == ("tool", tool.name):
        return None
    location, alias = location.inside(tool.name), _compat.mcp_name(tool)
    limit = caller.setting("tool_timeout")
    if limit is None and not vars(location.own(alias=alias)):
        return None
    return _DirectToolWork(tool, location, alias, limit)


class _DirectToolWork(Work):
    def __init__(self, tool: BaseTool, location: Location, alias: str | None, limit: Any) -> None:
        endpoint = endpoint_of(_compat.function_of(tool))
        self.location = location
        own = location.own(endpoint, alias)
        super().__init__(tool.name, "tool", with_tool_timeout(own, limit), endpoint=endpoint)
        if self.own is not own:
            self.limit_name = "tool_timeout"

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        given = args[1]["args"] if _is_tool_call(args[1]) else args[1]
        return tool_input(self.policy.fallback, given) if type(given) is dict else ((given,), {})

    def skipped(self, args: Args, incident: Incident) -> Any:
        return None if _is_tool_call(args[1]) else for_model(self.name, incident)

    def shaped(self, result: Any, args: Args, incident: Incident) -> Any:
        return tool_message(result, args[1], incident) if _is_tool_call(args[1]) else result


def _is_tool_call(input: object) -> bool:
    return isinstance(input, dict) and input.get("type") == "tool_call"
