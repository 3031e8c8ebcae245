"""Makes each tool call of a `ToolNode` an activity."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import Runnable
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.config import run_in_executor

from deadlockguard._core.activity import Activity, here
from deadlockguard._core.calls import acall, call
from deadlockguard._loops import live
from deadlockguard._model.policy import DEFAULT, Policy
from deadlockguard.errors import IncidentError
from deadlockguard.langgraph import _compat, _optional
from deadlockguard.langgraph._attempts import report_failure
from deadlockguard.langgraph._location import Location
from deadlockguard.langgraph._task_context import Config, TaskContext, task_of
from deadlockguard.langgraph._work import ToolWork, may_move

if TYPE_CHECKING:
    from langgraph.prebuilt import ToolNode


class Escape(BaseException):
    """Carries a tool's incident past the handlers and retries that are meant for its errors."""

    def __init__(self, error: IncidentError) -> None:
        self.error = error


def _inner_field(runnable: object) -> str | None:
    bases = type(runnable).__mro__
    if RunnableBindingBase in bases:
        return "bound"
    return "runnable" if _optional.find("RunnableWithFallbacks") in bases else None


def tool_node_in(runnable: Any) -> ToolNode | None:
    """Return the `ToolNode` under any `with_config`, `with_retry` or `with_fallbacks`."""
    while field := _inner_field(runnable):
        runnable = getattr(runnable, field)
    return runnable if _optional.is_a(runnable, "ToolNode") else None


def guard_tools(runnable: Any, location: Location) -> Runnable[Any, Any]:
    if not _compat.has(_compat.Capability.TOOLS):
        return runnable  # type: ignore[no-any-return]
    if field := _inner_field(runnable):
        inner = guard_tools(getattr(runnable, field), location)
        return runnable.model_copy(update={field: inner})  # type: ignore[no-any-return]
    return _compat.with_hooks(runnable, _Hooks(runnable, location))


def tool_defaults(node: Policy) -> Policy:
    """Lift the graph's limits from the tools of a node that has limits of its own."""
    lifted: Any = {name: None for name in ("timeout", "idle_timeout") if node.sets(name)}
    return Policy(**lifted) if lifted else DEFAULT


class _Hooks:
    def __init__(self, node: ToolNode, location: Location) -> None:
        self._location, self._defaults = location, tool_defaults(location.own())
        self._tools = node.tools_by_name
        self._works: dict[tuple[str, object], ToolWork] = {}

    def _work(self, tool: Any) -> ToolWork:
        is_known = self._tools.get(tool.name) is tool  # Middleware may bring other tools.
        limit = here().setting("tool_timeout")
        work = self._works.get((tool.name, limit)) if is_known else None
        work = work or ToolWork(self._location.inside(tool.name), tool, self._defaults, limit)
        return self._works.setdefault((tool.name, limit), work) if is_known else work

    def run(self, run_one: Callable[..., Any], *args: Any) -> Any:
        try:
            return run_one(*args)
        except Escape as escape:
            raise escape.error from None

    async def arun(self, run_one: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        try:
            return await run_one(*args)
        except Escape as escape:
            raise escape.error from None

    def execute(self, execute: Callable[..., Any], request: Any, *args: Any) -> Any:
        if request.tool is not None:
            request = request.override(tool=_GuardedTool(self._work(request.tool), request))
        return execute(request, *args)


class _GuardedTool:
    """It stands for the tool in one request."""

    def __init__(self, work: ToolWork, request: Any) -> None:
        self._work, self._request = work, request

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request.tool, name)

    def _inputs(self, tool_call: Any, config: Config) -> tuple[Any, ...]:
        return task_of(config), tool_call, config, self._request

    def invoke(self, tool_call: Any, config: Config) -> Any:
        try:
            return call(self._work, _use, self._inputs(tool_call, config), {})
        except IncidentError as error:
            raise Escape(error) from None

    async def ainvoke(self, tool_call: Any, config: Config) -> Any:
        tool = self._request.tool
        if _compat.awaits_invoke(tool) or (_compat.is_sync_tool(tool) and may_move(self._work)):
            return await run_in_executor(None, self.invoke, tool_call, config)
        try:
            return await acall(self._work, _ause, self._inputs(tool_call, config), {})
        except IncidentError as error:
            raise Escape(error) from None


def _use(task: TaskContext, tool_call: Any, config: Config, request: Any) -> Any:
    activity = _begin(request)
    try:
        return _finish(task, activity, request.tool.invoke(tool_call, config))
    except BaseException as error:
        report_failure(task, activity, error)
        raise


async def _ause(task: TaskContext, tool_call: Any, config: Config, request: Any) -> Any:
    activity = _begin(request)
    try:
        return _finish(task, activity, await request.tool.ainvoke(tool_call, config))
    except BaseException as error:
        report_failure(task, activity, error)
        raise


def _begin(request: Any) -> Activity:
    activity = here()
    live.started(activity, arguments=request.tool_call["args"])
    return activity


def _finish(task: TaskContext, activity: Activity, result: Any) -> Any:
    live.finished(activity, result)
    task.answered(activity)
    return result
