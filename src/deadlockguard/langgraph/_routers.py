"""The runnables that take the place of a router for the length of a run."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar, Token
from functools import partial
from threading import get_ident
from typing import Any

from langchain_core.runnables import Runnable
from langchain_core.runnables.config import var_child_runnable_config

from deadlockguard._core.activity import active, here
from deadlockguard._core.calls import acall, call
from deadlockguard._core.work import endpoint_of
from deadlockguard.langgraph import _compat, _dropped
from deadlockguard.langgraph._listener import listen
from deadlockguard.langgraph._task_context import Config, TaskContext, restore
from deadlockguard.langgraph._tasks import submit
from deadlockguard.langgraph._work import NodeWork, RouterWork

#: Reaches the router's function through the runnable that traces it.
_routing: ContextVar[tuple[TaskContext, Config]] = ContextVar("deadlockguard_router")


def guard_router(writer: Any, node: NodeWork) -> Any:
    """One of a node's writers, with its router guarded if it has one."""
    branch = _compat.branch_of(writer)
    return _compat.with_path(writer, GuardedRouter(node, branch)) if branch else writer


class GuardedRouter(Runnable[Any, Any]):
    """A router as an activity. It is traced only if there is a handler to see that."""

    def __init__(self, node: NodeWork, branch: Any) -> None:
        self.work = RouterWork(node, endpoint_of(_compat.function_of(branch.path)))
        self._check = partial(_checked, node.name, bool(branch.ends))
        self._traced = _compat.wrapped(branch.path, self._call, self._acall)
        self._is_traced_outside = _compat.is_traced(branch.path)

    def invoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        task, tokens = _enter(config)
        try:
            return self._check(task, self._traced.invoke(input, config))
        finally:
            _leave(task, tokens)

    async def ainvoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        task, tokens = _enter(config)
        try:
            return self._check(task, await self._traced.ainvoke(input, config))
        finally:
            _leave(task, tokens)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        movable = get_ident() != _routing.get()[0].graph_run.root.thread
        return call(self.work, partial(self._route, function), args, kwargs, movable=movable)

    async def _acall(self, function: Any, sync: bool, /, *args: Any, **kwargs: Any) -> Any:
        return await acall(self.work, partial(self._route, function), args, kwargs, sync=sync)

    def _route(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        task, config = _routing.get()
        listen(config)  # only now, so that the router's own run in a trace costs nothing more
        if self._is_traced_outside:
            listen(var_child_runnable_config.get())
        activity = task.graph_run.running[task.task_id] = here()
        activity.lap = task.lap
        if not (self.work.has_own_time or activity.attempt):
            activity.timer.shorten(task.time_left)
        return function(*args, **kwargs)


def _checked(node: str, is_mapped: bool, task: TaskContext, result: Any) -> Any:
    _dropped.check_route(task.graph_run, node, result, mapped=is_mapped)
    return result


def _enter(config: Config) -> tuple[TaskContext, list[Token[Any]]]:
    task = config["configurable"][_compat.CALL]
    if type(task) is not TaskContext:  # the router is on START, which has no code
        task = TaskContext(config, submit)
    return task, [active.set(task.graph_run.root), _routing.set((task, config))]


def _leave(task: TaskContext, tokens: list[Token[Any]]) -> None:
    for token in tokens:
        restore(token)
    task.end()
