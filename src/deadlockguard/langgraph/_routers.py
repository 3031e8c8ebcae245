"""The runnable that takes the place of a router for the length of a run."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container
from contextvars import ContextVar, Token
from functools import partial
from types import SimpleNamespace
from typing import Any

from langchain_core.runnables import Runnable
from langchain_core.runnables.config import run_in_executor, var_child_runnable_config
from langgraph.types import Send

from deadlockguard._core.activity import here
from deadlockguard._core.calls import acall, call
from deadlockguard._core.work import endpoint_of
from deadlockguard._static.nonblocking import only_reads_data
from deadlockguard.langgraph import _compat, _dropped
from deadlockguard.langgraph._graph_run import current_graph_run
from deadlockguard.langgraph._listener import listen
from deadlockguard.langgraph._task_context import Config, TaskContext, task_of
from deadlockguard.langgraph._tasks import submit
from deadlockguard.langgraph._work import NodeWork, RouterWork

#: This reaches the router's function through the runnable that traces it.
_routing: ContextVar[tuple[TaskContext, Config]] = ContextVar("deadlockguard_router")
#: The routers of the prebuilt agents are written in these modules, and only read the messages.
_PREBUILT = (
    "langchain.agents.factory",
    "langgraph.prebuilt.tool_node",
    "langgraph.prebuilt.chat_agent_executor",
)


def guard_router(writer: Any, node: NodeWork, fields: Container[object]) -> Any:
    """Return one of a node's writers, with its router guarded. `fields` hold plain data."""
    branch = _compat.branch_of(writer) if _compat.has(_compat.Capability.ROUTERS) else None
    if not branch:
        return writer
    kind = _CheckedRouter if _cannot_hang(branch.path, fields) else _GuardedRouter
    return _compat.with_path(writer, kind(node, branch))


def _cannot_hang(router: Any, fields: Container[object]) -> bool:
    if not _compat.is_function(router):
        return False
    twin = None if _compat.is_on_executor(router.afunc) else router.afunc
    return all(
        getattr(function, "__globals__", {}).get("__name__") in _PREBUILT
        or only_reads_data(function, fields, [Send])
        for function in filter(None, (router.func, twin))
    )


class _CheckedRouter(Runnable[Any, Any]):
    """A router that needs no deadline, and so no activity and no other thread."""

    def __init__(self, node: NodeWork, branch: Any) -> None:
        self._name, self._router, self._is_mapped = node.name, branch.path, bool(branch.ends)

    def invoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        return self._checked(self._router.invoke(input, config))

    async def ainvoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        return self._checked(await self._router.ainvoke(input, config))

    def _checked(self, result: Any) -> Any:
        if not (self._is_mapped and type(result) is str):
            _dropped.check_route(current_graph_run(), self._name, result, mapped=self._is_mapped)
        return result


class _GuardedRouter(_CheckedRouter):
    """The activity is inside the router's traced run, so that handlers stay on their thread."""

    def __init__(self, node: NodeWork, branch: Any) -> None:
        super().__init__(node, branch)
        self._work = RouterWork(node, endpoint_of(_compat.function_of(branch.path)))
        self._is_traced = _compat.is_function(branch.path) and bool(branch.path.trace)
        self._router = self._wrapped(branch.path)

    def _wrapped(self, router: Any) -> Any:
        if not _compat.is_function(router):
            invoke, ainvoke = router.invoke, router.ainvoke
            return SimpleNamespace(
                invoke=partial(self._call, invoke), ainvoke=partial(self._acall, ainvoke)
            )
        router = copy.copy(router)
        router.func = router.func and partial(self._call, router.func)
        if _compat.is_on_executor(router.afunc):
            router.afunc = partial(run_in_executor, None, router.func)
        else:
            router.afunc = router.afunc and partial(self._acall, router.afunc)
        return router

    def invoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        task, token = _enter(config)
        try:
            return self._checked(self._router.invoke(input, config))
        finally:
            _leave(task, token)

    async def ainvoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        task, token = _enter(config)
        try:
            return self._checked(await self._router.ainvoke(input, config))
        finally:
            _leave(task, token)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return call(self._work, partial(self._route, function), args, kwargs)

    async def _acall(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return await acall(self._work, partial(self._route, function), args, kwargs)

    def _route(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        task, config = _routing.get()
        listen(config)
        if self._is_traced:  # Its traced run has made a config of its own.
            listen(var_child_runnable_config.get())
        activity = task.graph_run.running[task.task_id] = here()
        activity.lap = task.lap
        if not (self._work.has_own_time or activity.attempt):
            activity.timer.shorten(task.time_left)
        return function(*args, **kwargs)


def _enter(config: Config) -> tuple[TaskContext, Token[Any]]:
    task = task_of(config) or TaskContext(config, submit)  # START has a router but no code.
    return task, _routing.set((task, config))


def _leave(task: TaskContext, token: Token[Any]) -> None:
    try:  # noqa: SIM105 (`suppress` is slow, and this is on every router's path.)
        _routing.reset(token)
    except ValueError:  # An unfinished coroutine is being collected in another context.
        pass
    task.end()
