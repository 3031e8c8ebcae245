"""`@task`s: each is an activity, and a wait for its result is an edge to it or to a free slot."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from langgraph.config import get_config
from langgraph.types import RetryPolicy

from deadlockguard._core.activity import active, check_fence
from deadlockguard._core.calls import acall, call
from deadlockguard._core.deadlock_rules import FREE, Need
from deadlockguard._core.runtime import mutex
from deadlockguard._core.wait_graph import Vertex, View, Wait, is_running, owner
from deadlockguard._core.waiting import ablock, block
from deadlockguard.errors import Abandoned, IncidentError
from deadlockguard.langgraph import _compat
from deadlockguard.langgraph._listener import listen
from deadlockguard.langgraph._location import location_of
from deadlockguard.langgraph._task_context import TaskContext, aperform, perform
from deadlockguard.langgraph._work import TaskWork


def sparing(policies: Sequence[RetryPolicy] | None) -> Sequence[RetryPolicy] | None:
    """The same retry policies, except that they do not retry after an incident."""
    if not policies:
        return policies
    return [each._replace(retry_on=functools.partial(_retries, each)) for each in policies]


def _retries(policy: RetryPolicy, error: Exception) -> bool:
    return not isinstance(error, IncidentError) and _compat.retries(policy, error)


def submit(caller: TaskContext, function: Callable[..., Any], input: Any, **options: Any) -> Any:
    """Hand LangGraph a guarded function in place of the task's own, and return its future."""
    check_fence()
    if caller.waited:
        caller.turn, caller.waited = caller.turn + 1, False
    job = _Job(caller, function, input)
    caller.graph_run.called.add(job.work.name)
    options["retry_policy"] = sparing(options.get("retry_policy"))
    future = caller.call(job.guarded(), input, **options)
    if isinstance(future, asyncio.Future):
        return job.watch(future)
    future.__class__, future.job = _Future, job
    return future


class _Job:
    task_id: str | None = None

    def __init__(self, caller: TaskContext, function: Callable[..., Any], input: Any) -> None:
        self.caller, self.function, self.input, self.turn = caller, function, input, caller.turn
        named = function if hasattr(function, "__name__") else getattr(function, "func", function)
        name = getattr(named, "__name__", type(function).__name__)
        location = location_of(active.get()) or caller.graph_run.prepared.location
        self.work = TaskWork("task", location.inside(name, routes=location.routes), function)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    def guarded(self) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            task, inputs = self._start(args, kwargs)
            try:
                return call(self.work, perform, inputs, {}, movable=True)
            finally:
                task.end()

        async def arun(*args: Any, **kwargs: Any) -> Any:
            task, inputs = self._start(args, kwargs)
            try:
                if self.is_async:
                    return await acall(self.work, aperform, inputs, {})
                return await acall(self.work, perform, inputs, {}, sync=True)
            finally:
                task.end()

        awaited = self.is_async or _compat.is_async(_compat.runner_of(self.caller.call))
        guarded = functools.wraps(self.function)(arun if awaited else run)
        guarded.__name__ = self.work.name
        if not hasattr(self.function, "__qualname__"):  # which is what the cache goes by
            guarded.__qualname__ = self.work.name
        return guarded

    def _start(self, args: Any, kwargs: Any) -> tuple[TaskContext, tuple[Any, ...]]:
        config = get_config()
        task = TaskContext(config, submit)
        listen(config)
        self.task_id = task.task_id
        return task, (task, (args, kwargs), config, self._call, self.turn)

    def _call(self, input: Any, config: object) -> Any:
        return self.function(*input[0], **input[1])

    def watch(self, future: asyncio.Future[Any]) -> asyncio.Task[Any]:
        """A future cannot tell who awaits it. A task that waits for it is seen through `gather`."""

        async def result() -> Any:
            try:
                if not future.done():
                    wait = _JobWait(self, future)
                    wait.site = None  # the line that matters is the one that awaits this
                    await ablock(wait)
            except Abandoned:
                raise asyncio.CancelledError from None
            finally:
                self.caller.waited = True
            return future.result()

        def pass_on(watcher: asyncio.Task[Any]) -> None:
            if watcher.cancelled():
                future.cancel()

        watcher = future.get_loop().create_task(result(), name=self.work.name)
        watcher.add_done_callback(pass_on)
        return watcher


class _Future(concurrent.futures.Future[Any]):
    job: _Job

    def result(self, timeout: float | None = None) -> Any:
        self._wait(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(timeout)

    def _wait(self, timeout: float | None) -> None:
        self.job.caller.waited = True
        if timeout is None and not self.done():
            block(_JobWait(self.job, self))


class _JobWait(Wait):
    def __init__(self, job: _Job, future: Any) -> None:
        super().__init__(job.work.name)
        self.job, self.future = job, future

    def enlist(self) -> None:
        self.future.add_done_callback(self._end)

    def _end(self, future: object) -> None:
        with mutex:
            if not self.done:
                self.resolve()

    def needs(self, view: View) -> Need[Vertex]:
        job, graph_run = self.job, self.job.caller.graph_run
        if job.task_id is None:
            slot = graph_run.slot(job.input)
            return FREE if slot is None else (False, [slot])
        activity = graph_run.running.get(job.task_id)
        if activity is None or not is_running(activity):
            return FREE
        self.label = ""  # the chain names the task itself
        return False, [owner(activity)]
