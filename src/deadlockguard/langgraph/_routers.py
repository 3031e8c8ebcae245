"""The runnable that takes the place of a router for the length of a run."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextvars import ContextVar, Token
from functools import partial
from types import SimpleNamespace
from typing import Any

from langchain_core.runnables import Runnable
from langchain_core.runnables.config import run_in_executor, var_child_runnable_config

from deadlockguard._core.activity import here
from deadlockguard._core.calls import acall, call
from deadlockguard._core.work import endpoint_of
from deadlockguard.langgraph import _compat, _dropped
from deadlockguard.langgraph._listener import listen
from deadlockguard.langgraph._task_context import Config, TaskContext, task_of
from deadlockguard.langgraph._tasks import submit
from deadlockguard.langgraph._work import NodeWork, RouterWork

#: This reaches the router's function through the runnable that traces it.
_routing: ContextVar[tuple[TaskContext, Config]] = ContextVar("deadlockguard_router")


def guard_router(writer: Any, node: NodeWork) -> Any:
    """Return one of a node's writers, with its router guarded if it has one."""
    branch = _compat.branch_of(writer) if _compat.has(_compat.Capability.ROUTERS) else None
    return _compat.with_path(writer, _GuardedRouter(node, branch)) if branch else writer


class _GuardedRouter(Runnable[Any, Any]):
    """The activity is inside the router's traced run, so that handlers stay on their thread."""

    def __init__(self, node: NodeWork, branch: Any) -> None:
        self._work = RouterWork(node, endpoint_of(_compat.function_of(branch.path)))
        self._is_mapped = bool(branch.ends)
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
            return self._checked(task, self._router.invoke(input, config))
        finally:
            _leave(task, token)

    async def ainvoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        task, token = _enter(config)
        try:
            return self._checked(task, await self._router.ainvoke(input, config))
        finally:
            _leave(task, token)

    def _checked(self, task: TaskContext, result: Any) -> Any:
        if not (self._is_mapped and type(result) is str):
            _dropped.check_route(task.graph_run, self._work.name, result, mapped=self._is_mapped)
        return result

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
