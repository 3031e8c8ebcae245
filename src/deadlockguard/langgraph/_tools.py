"""Makes each tool call of a `ToolNode` an activity."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from langchain_core.runnables import Runnable, RunnableWithFallbacks
from langchain_core.runnables.base import RunnableBindingBase
from langgraph.prebuilt import ToolNode

from deadlockguard._core.activity import Activity, here
from deadlockguard._core.calls import acall, call
from deadlockguard._loops import live
from deadlockguard._model.policy import DEFAULT, Policy
from deadlockguard.errors import IncidentError
from deadlockguard.langgraph import _compat
from deadlockguard.langgraph._location import Location
from deadlockguard.langgraph._task_context import Config, TaskContext, report_failure
from deadlockguard.langgraph._work import ToolWork


class Escape(BaseException):
    """Carries a tool's incident past the handlers and retries that are meant for its errors."""

    def __init__(self, error: IncidentError) -> None:
        self.error = error


def _inner_field(runnable: object) -> str | None:
    bases = type(runnable).__mro__
    if RunnableBindingBase in bases:
        return "bound"
    return "runnable" if RunnableWithFallbacks in bases else None


def tool_node_in(runnable: Any) -> ToolNode | None:
    """The `ToolNode` that a node is, under any `with_config`, `with_retry` or `with_fallbacks`."""
    while field := _inner_field(runnable):
        runnable = getattr(runnable, field)
    return runnable if ToolNode in type(runnable).__mro__ else None


def guard_tools(runnable: Any, location: Location) -> Runnable[Any, Any]:
    if field := _inner_field(runnable):
        inner = guard_tools(getattr(runnable, field), location)
        return runnable.model_copy(update={field: inner})  # type: ignore[no-any-return]
    return _compat.with_hooks(runnable, _Hooks(runnable, location))


def tool_defaults(node: Policy) -> Policy:
    """A limit given to the node itself takes the place of the graph's for its tools."""
    lifted: Any = {name: None for name in ("timeout", "idle_timeout") if node.sets(name)}
    return Policy(**lifted) if lifted else DEFAULT


class _Hooks:
    def __init__(self, node: ToolNode, location: Location) -> None:
        self._location, self._defaults = location, tool_defaults(location.own())
        self._works = {id(tool): (tool, self._work(tool)) for tool in node.tools_by_name.values()}

    def _work(self, tool: Any) -> ToolWork:
        function = _compat.function_of(tool)
        return ToolWork("tool", self._location.inside(tool.name), function, self._defaults)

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
            known = self._works.get(id(request.tool))  # middleware may bring others
            work = known[1] if known else self._work(request.tool)
            request = request.override(tool=_GuardedTool(work, request))
        return execute(request, *args)


class _GuardedTool:
    """Stands for the tool in one request."""

    def __init__(self, work: ToolWork, request: Any) -> None:
        self._work, self._request = work, request

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request.tool, name)

    def _inputs(self, tool_call: Any, config: Config) -> tuple[Any, ...]:
        return config["configurable"][_compat.CALL], tool_call, config, self._request

    def invoke(self, tool_call: Any, config: Config) -> Any:
        try:
            return call(self._work, _use, self._inputs(tool_call, config), {}, movable=True)
        except IncidentError as error:
            raise Escape(error) from None

    async def ainvoke(self, tool_call: Any, config: Config) -> Any:
        sync = _compat.is_sync_tool(self._request.tool)
        inputs = self._inputs(tool_call, config)
        try:
            return await acall(self._work, _use if sync else _ause, inputs, {}, sync=sync)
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
