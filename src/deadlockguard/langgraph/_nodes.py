"""The runnable that takes the place of a node's code for the length of a run.

The code runs where LangGraph would run it: on the caller's thread, on the run's pool, or on the
event loop's executor. Only the core moves it from there, and only to enforce a limit.
"""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from langchain_core.runnables import Runnable, RunnableSequence
from langchain_core.runnables.config import run_in_executor

from deadlockguard._core.activity import heartbeat
from deadlockguard._core.calls import acall, call
from deadlockguard.langgraph import _compat, _dropped, _interrupts
from deadlockguard.langgraph._attempts import aperform, perform
from deadlockguard.langgraph._task_context import Config, TaskContext
from deadlockguard.langgraph._tasks import submit
from deadlockguard.langgraph._tools import guard_tools
from deadlockguard.langgraph._work import NodeWork, may_move

#: This stands for the result of a node that streamed no chunk, whose edges are not followed.
_NO_CHUNK: dict[str, Any] = {}


def guard_code(work: NodeWork, bound: Runnable[Any, Any]) -> Runnable[Any, Any]:
    guarded = _GuardedNode(work, bound if work.tools is None else guard_tools(bound, work.location))
    _compat.name_like(guarded, bound)
    # A sequence keeps its length, so that the steps after it keep their numbers in a trace.
    padding = [_PassOn() for _ in _compat.steps_of(bound)[1:]]
    return RunnableSequence(guarded, *padding) if padding else guarded


class _GuardedNode(Runnable[Any, Any]):
    def __init__(self, work: NodeWork, bound: Runnable[Any, Any]) -> None:
        steps = _compat.steps_of(bound)
        self._work, self._bound = work, bound if len(steps) == 1 else _Steps(steps)
        self._sync = _compat.sync_part(bound)
        self._is_sync_only = _compat.is_sync_only(bound)
        self._streams = type(self._bound).astream is not Runnable.astream

    def invoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        task = TaskContext(config, submit)
        if task.graph_run.unsaved:
            _interrupts.save_notes(task.graph_run)
        try:
            result = call(self._work, perform, (task, input, config, self._bound.invoke), {})
        finally:
            task.end()
        if type(result) is not dict:
            _dropped.check_commands(task.graph_run, self._work.name, result)
        return result

    async def ainvoke(
        self, input: Any, config: Config = None, *, streamed: bool = False, **kwargs: Any
    ) -> Any:
        task = TaskContext(config, submit)
        if task.graph_run.unsaved:
            await _interrupts.asave_notes(task.graph_run)
        try:
            if streamed:
                result = await self._await(task, input, config, self._gather)
            elif self._sync is not None:
                result = await self._on_executor(task, input, config, self._sync)
            elif self._is_sync_only and may_move(self._work):
                # If it were awaited and then stopped, it would keep a thread of the executor.
                result = await self._on_executor(task, input, config, self._bound)
            else:
                result = await self._await(task, input, config, self._bound.ainvoke)
        finally:
            task.end()
        if type(result) is not dict:
            _dropped.check_commands(task.graph_run, self._work.name, result)
        return result

    def _await(
        self, task: TaskContext, input: Any, config: Config, function: Callable[..., Any]
    ) -> Awaitable[Any]:
        return acall(self._work, aperform, (task, input, config, function), {})

    async def _on_executor(self, task: TaskContext, input: Any, config: Config, sync: Any) -> Any:
        inputs = task, input, config, sync.invoke
        result = await run_in_executor(None, call, self._work, perform, inputs, {})
        if type(result) is dict or not isinstance(result, Runnable):
            return result
        return await self._await(task, input, config, result.ainvoke)

    async def astream(self, input: Any, config: Config = None, **kwargs: Any) -> AsyncIterator[Any]:
        """Yield one chunk, since a node's writers add up its chunks before they act anyway."""
        result = await self.ainvoke(input, config, streamed=self._streams)
        if result is not _NO_CHUNK:
            yield result

    async def _gather(self, input: Any, config: Config) -> Any:
        results = [result async for result in _PassOn().atransform(self._chunks(input, config))]
        return results[0] if results else _NO_CHUNK

    async def _chunks(self, input: Any, config: Config) -> AsyncIterator[Any]:
        chunks: Any = self._bound.astream(input, config)
        async with aclosing(chunks):
            async for chunk in chunks:
                heartbeat()
                yield chunk


class _PassOn(Runnable[Any, Any]):
    """A step that does nothing and is not traced. In a stream it adds up the chunks."""

    def invoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        return input

    async def ainvoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        return input


class _Steps(Runnable[Any, Any]):
    """A sequence that adds no run of its own to a trace, as when LangGraph runs it for a node."""

    def __init__(self, steps: list[Runnable[Any, Any]]) -> None:
        self._steps = steps

    def _each(self, config: Config) -> list[tuple[Runnable[Any, Any], Config]]:
        found = []
        for number, step in enumerate(self._steps, 1):
            callbacks = copy.copy(config["callbacks"])
            callbacks.tags = [
                f"seq:step:{number}" if t == "seq:step:1" else t for t in callbacks.tags
            ]
            found.append((step, {**config, "callbacks": callbacks}))
        return found

    def invoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        for step, own in self._each(config):
            input = step.invoke(input, own)
        return input

    async def ainvoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        for step, own in self._each(config):
            input = await step.ainvoke(input, own)
        return input

    def astream(self, input: Any, config: Config = None, **kwargs: Any) -> AsyncIterator[Any]:
        (first, own), *rest = self._each(config)
        chunks = first.astream(input, own)
        for step, own in rest:
            chunks = step.atransform(chunks, own)
        return chunks
