"""The runnable that takes the place of a node's code for the length of a run."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from threading import get_ident
from typing import Any

from langchain_core.runnables import Runnable
from langchain_core.runnables.config import run_in_executor

from deadlockguard._core.activity import active, heartbeat
from deadlockguard._core.calls import acall, call
from deadlockguard.langgraph import _compat, _dropped, _interrupts
from deadlockguard.langgraph._listener import listen
from deadlockguard.langgraph._task_context import Config, TaskContext, aperform, perform, restore
from deadlockguard.langgraph._tasks import submit
from deadlockguard.langgraph._work import NodeWork

#: The result of a node that streamed no chunk. Its edges are then not followed.
_NO_CHUNK: dict[str, Any] = {}


class GuardedNode(Runnable[Any, Any]):
    def __init__(self, work: NodeWork, bound: Runnable[Any, Any]) -> None:
        steps = _compat.steps_of(bound)
        self.work, self.bound = work, bound if len(steps) == 1 else _Steps(steps)
        self._sync = _compat.sync_part(bound)
        if _compat.is_sync_only(bound) and work.moves and not work.policy.in_place:
            self._sync = bound  # or time spent in a queue would count against its deadline
        self._streams = type(self.bound).astream is not Runnable.astream

    def invoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        return self.run(input, config, perform, self.hand_on)

    def run(
        self, input: Any, config: Config, inside: Callable[..., Any], after: Callable[..., Any]
    ) -> Any:
        """Call `inside` as the node's activity, then `after` with its or a fallback's result."""
        task = TaskContext(config, submit)
        listen(config)
        if task.graph_run.unsaved:
            _interrupts.save_notes(task.graph_run)
        root = task.graph_run.root
        token = active.set(root)
        try:
            inputs = task, input, config, self.bound.invoke
            result = call(self.work, inside, inputs, {}, movable=get_ident() != root.thread)
            return after(task, result, config)
        finally:
            active.reset(token)
            task.end()

    async def ainvoke(
        self, input: Any, config: Config = None, *, streamed: bool = False, **kwargs: Any
    ) -> Any:
        task = TaskContext(config, submit)
        listen(config)
        if task.graph_run.unsaved:
            await _interrupts.asave_notes(task.graph_run)
        token = active.set(task.graph_run.root)
        try:
            function = self._gather if streamed else self.bound.ainvoke
            if self._sync is None or streamed:
                result = await acall(self.work, aperform, (task, input, config, function), {})
            else:
                result = await self._on_worker(task, input, config, self._sync)
            return self.hand_on(task, result, config)
        finally:
            restore(token)
            task.end()

    async def _on_worker(self, task: TaskContext, input: Any, config: Config, sync: Any) -> Any:
        inputs = task, input, config, sync.invoke
        result = await run_in_executor(None, call, self.work, perform, inputs, {})
        if type(result) is dict or not isinstance(result, Runnable):
            return result
        return await acall(self.work, aperform, (task, input, config, result.ainvoke), {})

    async def astream(self, input: Any, config: Config = None, **kwargs: Any) -> AsyncIterator[Any]:
        """A node's writers add up its chunks before they act, so nothing is lost by it here."""
        result = await self.ainvoke(input, config, streamed=self._streams)
        if result is not _NO_CHUNK:
            yield result

    async def _gather(self, input: Any, config: Config) -> Any:
        results = [result async for result in _compat.gathered(self._chunks(input, config))]
        return results[0] if results else _NO_CHUNK

    async def _chunks(self, input: Any, config: Config) -> AsyncIterator[Any]:
        chunks: Any = self.bound.astream(input, config)
        async with aclosing(chunks):
            async for chunk in chunks:
                heartbeat()
                yield chunk

    def hand_on(self, task: TaskContext, result: Any, config: Config) -> Any:
        if type(result) is not dict:
            _dropped.check_commands(task.graph_run, self.work.name, result)
        return result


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
