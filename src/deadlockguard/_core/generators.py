"""Runs a generator as one activity. Its clocks stop while the consumer has an item.

A retry starts it again, so there is none once it has yielded. A fallback's items follow its own.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any

from deadlockguard._core import reporting
from deadlockguard._core.activity import Activity, check_fence
from deadlockguard._core.async_calls import run_inline
from deadlockguard._core.attempts import Attempts, Function, to_its_end
from deadlockguard._core.calls import acall
from deadlockguard._core.relaying import AsyncItems, first_step
from deadlockguard._core.runtime import runtime
from deadlockguard._core.sync_calls import WorkerCall, run_here, worker_for
from deadlockguard._core.waiting import ablock, block
from deadlockguard._core.work import Args, Kwargs, Work
from deadlockguard.errors import Abandoned

Items = Generator[Any, Any, Any]


def iterate(
    work: Work, function: Function, args: Args, kwargs: Kwargs, *, movable: bool = False
) -> Items:
    """Iterate over what `function` returns. `send`, `throw` and `close` are passed on."""
    attempts = Attempts(work, function, args, kwargs)
    try:
        while True:
            with attempts:
                while attempts.must_wait and (wait := attempts.next_wait()):
                    block(wait)
                if attempts.is_skipped:
                    return (yield from _as_items(attempts.succeeded(attempts.function())))
                return (yield from _attempt(attempts, movable))
    except Abandoned as error:
        if not _came_of_closing(error):
            raise
    finally:
        attempts.close(attempts.activity)
        reporting.see_delivered(attempts.activity)


def _came_of_closing(error: BaseException) -> bool:
    """A stopped consumer drops its generator, and Python prints whatever closing that raises."""
    cause = error.__context__
    return isinstance(cause, GeneratorExit) or (cause is not None and _came_of_closing(cause))


def _start(attempts: Attempts) -> Items:
    if attempts.fallback is None:
        return (yield from attempts.function(*attempts.args, **attempts.kwargs))
    result = to_its_end(attempts.function, *attempts.args, **attempts.kwargs)
    check_fence()
    return (yield from _as_items(attempts.succeeded(result)))


def _attempt(attempts: Attempts, movable: bool) -> Items:
    items = _start(attempts)
    with attempts.activity as activity:
        worker = worker_for(activity, movable)
        resume: Callable[[Any], Any] = items.send
        value = None
        try:
            while True:
                try:
                    item = _run(activity, worker, resume, value)
                except StopIteration as end:
                    return end.value
                _hand_over(activity)
                try:
                    resume, value = items.send, (yield item)
                except GeneratorExit:
                    activity.timer.resume()
                    if worker is not None and runtime.must_not_wait():
                        worker.end(items.close)
                        worker = None
                    elif not sys.is_finalizing():  # By then the worker is frozen.
                        _run(activity, worker, lambda _: items.close(), None)
                    raise
                except BaseException as error:
                    resume, value = items.throw, error
                _take_back(activity)
        finally:
            if worker is not None:
                worker.end(items.close if activity.fenced else None)
            elif activity.fenced and not activity.moved:
                run_here(activity, items.close, (), {})


def _run(
    activity: Activity, worker: WorkerCall | None, resume: Callable[[Any], Any], value: Any
) -> Any:
    if worker is None:
        return run_here(activity, resume, (value,), {})
    return worker.run(resume, (value,), {})


def _hand_over(activity: Activity) -> None:
    if activity.fenced:
        raise Abandoned
    activity.yield_item()


def _take_back(activity: Activity) -> None:
    activity.timer.resume()
    if activity.fenced:
        raise Abandoned


async def aiterate(work: Work, function: Function, args: Args, kwargs: Kwargs) -> AsyncItems:
    """Do as `iterate` does, for a function that returns an async generator."""
    attempts = Attempts(work, function, args, kwargs)
    try:
        while True:
            with attempts:
                while attempts.must_wait and (wait := attempts.next_wait(is_async=True)):
                    await ablock(wait)
                if attempts.is_skipped:
                    for item in _as_items(attempts.succeeded(attempts.function())):
                        yield item
                    return
                with attempts.activity as activity:
                    items = _afallback(attempts) if attempts.fallback else function(*args, **kwargs)
                    resume, value = first_step(items), None
                    try:
                        while True:
                            item = await run_inline(activity, resume, (value,), {})
                            _hand_over(activity)
                            try:
                                resume, value = items.asend, (yield item)
                            except GeneratorExit:
                                activity.timer.resume()
                                raise
                            except BaseException as error:
                                resume, value = items.athrow, error
                            _take_back(activity)
                    except StopAsyncIteration:
                        return
                    finally:
                        await _aclose(activity, items)
    except Abandoned as error:
        if not _came_of_closing(error):
            raise
    finally:
        attempts.close(attempts.activity)
        if attempts.activity.unsettled:
            await reporting.asee_delivered(attempts.activity)


async def _afallback(attempts: Attempts) -> AsyncItems:
    function, args, kwargs = attempts.function, attempts.args, attempts.kwargs
    if inspect.iscoroutinefunction(function):
        result = await function(*args, **kwargs)
    else:
        result = await acall(
            Work(attempts.work.name, "fallback"), function, args, kwargs, sync=True
        )
    check_fence()
    result = attempts.succeeded(result)
    if isinstance(result, AsyncIterator):
        async for item in result:
            yield item
    else:
        for item in _as_items(result):
            yield item


async def _aclose(activity: Activity, items: Any) -> None:
    if getattr(items, "ag_frame", items) is None or getattr(items, "ag_running", False):
        return  # It has ended, or it was left behind.
    if activity.fenced:
        await items.aclose()
    else:
        await run_inline(activity, items.aclose, (), {})


def _as_items(result: Any) -> Items:
    """Yield a fallback's result: an iterator or a list gives its items, and None gives none."""
    if isinstance(result, Iterator | list | tuple):
        return (yield from result)
    if result is not None:
        yield result
