"""Makes each `@task` an activity, and a wait for its result an edge to it or to a free slot."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import inspect
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from langgraph.config import get_config
from langgraph.types import RetryPolicy

from deadlockguard._core.activity import check_fence, here, is_running
from deadlockguard._core.calls import acall, call
from deadlockguard._core.deadlock_rules import FREE, Need
from deadlockguard._core.runtime import mutex
from deadlockguard._core.wait_graph import Vertex, View, Wait, owner
from deadlockguard._core.waiting import ablock, block
from deadlockguard.errors import Abandoned, IncidentError
from deadlockguard.langgraph._attempts import aperform, perform
from deadlockguard.langgraph._location import location_of
from deadlockguard.langgraph._task_context import TaskContext
from deadlockguard.langgraph._work import TaskWork


def without_incidents(policies: Sequence[RetryPolicy] | None) -> Sequence[RetryPolicy] | None:
    """Return the same retry policies, except that they do not retry after an incident."""
    if not policies:
        return policies
    return [each._replace(retry_on=functools.partial(_retries, each)) for each in policies]


def _retries(policy: RetryPolicy, error: Exception) -> bool:
    if isinstance(error, IncidentError):
        return False
    kinds = policy.retry_on
    if isinstance(kinds, type | Sequence):
        return isinstance(error, kinds if isinstance(kinds, type) else tuple(kinds))
    return kinds(error)


def submit(caller: TaskContext, function: Callable[..., Any], input: Any, **options: Any) -> Any:
    """Hand LangGraph a guarded function in place of the task's own, and return its future."""
    check_fence()
    if caller.waited:
        caller.turn, caller.waited = caller.turn + 1, False
    job = _Job(caller, function, input)
    caller.graph_run.called.add(job.work.name)
    options["retry_policy"] = without_incidents(options.get("retry_policy"))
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
        location = location_of(here()) or caller.graph_run.prepared.location
        self.work = TaskWork("task", location.inside(name, routes=location.routes), function)
        # A step waits for its tasks even when their caller has been stopped.
        callers = takewhile(lambda a: a is not caller.graph_run.root, here().lineage())
        self._must_move = any(each.work.moves for each in callers)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    def guarded(self) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            task, inputs = self._start(args, kwargs)
            try:
                return call(self.work, perform, inputs, {}, movable=self._must_move)
            finally:
                task.end()

        async def arun(*args: Any, **kwargs: Any) -> Any:
            task, inputs = self._start(args, kwargs)
            try:
                return await acall(self.work, aperform, inputs, {})
            finally:
                task.end()

        guarded = functools.wraps(self.function)(arun if self.is_async else run)
        guarded.__name__ = self.work.name
        if not hasattr(self.function, "__qualname__"):  # The cache goes by this name.
            guarded.__qualname__ = self.work.name
        return guarded

    def _start(self, args: Any, kwargs: Any) -> tuple[TaskContext, tuple[Any, ...]]:
        config = get_config()
        task = TaskContext(config, submit)
        self.task_id = task.task_id
        return task, (task, (args, kwargs), config, self._call, self.turn)

    def _call(self, input: Any, config: object) -> Any:
        return self.function(*input[0], **input[1])

    def watch(self, future: asyncio.Future[Any]) -> asyncio.Task[Any]:
        """Return a task that waits for `future`, since a future cannot tell who awaits it."""

        async def result() -> Any:
            try:
                if not future.done():
                    wait = _JobWait(self, future)
                    wait.site = None  # The line that matters is the one that awaits this.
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
            slot = graph_run.slot(job.input) or (not job.is_async and graph_run.executor_thread())
            return (False, [slot]) if slot else FREE
        activity = graph_run.running.get(job.task_id)
        if activity is None or not is_running(activity):
            return FREE
        self.label = ""  # The chain names the task itself.
        return False, [owner(activity)]
