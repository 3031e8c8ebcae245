"""The runnable that takes the place of a router for the length of a run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar, Token
from functools import partial
from threading import get_ident
from typing import Any

from langchain_core.runnables import Runnable

from deadlockguard.endpoint import endpoint_of
from deadlockguard.langgraph import dropped, private
from deadlockguard.langgraph.listener import listen
from deadlockguard.langgraph.tasks import submit
from deadlockguard.langgraph.visits import Config, Visit, restore
from deadlockguard.langgraph.works import NodeWork, RouterWork
from deadlockguard.runtime.activity import active
from deadlockguard.runtime.calls import acall, call

#: Reaches the router's function through the runnable that traces it.
_visit: ContextVar[Visit] = ContextVar("deadlockguard_router")


class GuardedRouter(Runnable[Any, Any]):
    def __init__(self, node: NodeWork, branch: Any) -> None:
        self.work = RouterWork(node, endpoint_of(private.function_of(branch.path)))
        self._mapped = bool(branch.ends)
        self._path = private.wrapped(branch.path, self._call, self._acall)

    def invoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        visit, tokens = _enter(config)
        try:
            return self._checked(visit, self._path.invoke(input, config))
        finally:
            _leave(visit, tokens)

    async def ainvoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        visit, tokens = _enter(config)
        try:
            return self._checked(visit, await self._path.ainvoke(input, config))
        finally:
            _leave(visit, tokens)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        visit = _visit.get()
        movable = get_ident() != visit.schedule.root.thread
        return call(self.work, partial(_route, visit, function), args, kwargs, movable=movable)

    async def _acall(self, function: Any, sync: bool, /, *args: Any, **kwargs: Any) -> Any:
        visit = _visit.get()
        async with visit.room() if sync else nullcontext():
            return await acall(self.work, partial(_route, visit, function), args, kwargs, sync=sync)

    def _checked(self, visit: Visit, result: Any) -> Any:
        dropped.check_route(visit.schedule, self.work.name, result, mapped=self._mapped)
        return result


def _enter(config: Config) -> tuple[Visit, list[Token[Any]]]:
    visit = config["configurable"][private.CALL]
    if type(visit) is not Visit:  # the router is on START, which has no code
        visit = Visit(config, submit)
    listen(config)
    return visit, [active.set(visit.schedule.root), _visit.set(visit)]


def _leave(visit: Visit, tokens: list[Token[Any]]) -> None:
    for token in tokens:
        restore(token)
    visit.end()


def _route(visit: Visit, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    activity = active.get()
    assert activity is not None
    visit.schedule.running[visit.task_id] = activity
    return function(*args, **kwargs)
