"""Runs a generator as one activity. Its clocks stop while the consumer has an item.

A retry starts it again, so there is none once it has yielded. A fallback's items follow its own.
"""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any

from deadlockguard._core import calls, reporting, watchdog
from deadlockguard._core.activity import Activity
from deadlockguard._core.async_calls import run_inline
from deadlockguard._core.recovery import FAILURES, Fallback, decide
from deadlockguard._core.sync_calls import WorkerCall, move_of, run_here
from deadlockguard._core.waiting import ablock, block
from deadlockguard._core.work import Args, Kwargs, Work
from deadlockguard.errors import Abandoned

Items = Generator[Any, Any, Any]
AsyncItems = AsyncGenerator[Any, Any]


def iterate(
    work: Work, function: Callable[..., Any], args: Args, kwargs: Kwargs, *, movable: bool = False
) -> Items:
    """Iterate over what `function` returns. `send`, `throw` and `close` are passed on."""
    activity = Activity(work)
    try:
        while True:
            try:
                if work.ladder is not None:
                    work.ladder.admit(activity)
                return (yield from _attempt(activity, _start(function, args, kwargs), movable))
            except FAILURES as error:
                step = decide(activity, error, args, kwargs)
                if step is None:
                    raise
            if isinstance(step, Fallback):
                with step:
                    result = step.result(calls.answer(step, activity))
                return (yield from iterate(step.work, _items, (result,), {}))
            block(step)
            activity = calls.successor(work, activity)
    finally:
        calls.close(activity)
        reporting.see_delivered(activity)


def _start(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Items:
    return (yield from function(*args, **kwargs))


def _attempt(activity: Activity, items: Items, movable: bool) -> Items:
    with activity:
        move = move_of(activity, movable)
        resume: Callable[[Any], Any] = items.send
        value = None
        try:
            while True:
                try:
                    item = _run(activity, move, resume, value)
                except StopIteration as end:
                    return end.value
                _hand_over(activity)
                try:
                    resume, value = items.send, (yield item)
                except GeneratorExit:
                    activity.resume()
                    if move is not None and watchdog.must_not_wait():
                        move.end(items.close)
                        move = None
                    elif not sys.is_finalizing():  # by then the worker is frozen
                        _run(activity, move, lambda _: items.close(), None)
                    raise
                except BaseException as error:
                    resume, value = items.throw, error
                _take_back(activity)
        finally:
            if move is not None:
                move.end(items.close if activity.fenced else None)
            elif activity.fenced and not activity.moved:
                run_here(activity, items.close, (), {})


def _run(
    activity: Activity, move: WorkerCall | None, resume: Callable[[Any], Any], value: Any
) -> Any:
    if move is None:
        return run_here(activity, resume, (value,), {})
    return move.run(resume, (value,), {})


def _hand_over(activity: Activity) -> None:
    if activity.fenced:
        raise Abandoned
    activity.yielded = True
    activity.pause()


def _take_back(activity: Activity) -> None:
    activity.resume()
    if activity.fenced:
        raise Abandoned


async def aiterate(
    work: Work, function: Callable[..., Any], args: Args, kwargs: Kwargs
) -> AsyncItems:
    """`iterate`, for a function that returns an async generator."""
    activity = Activity(work)
    step: Any = None
    try:
        while True:
            try:
                if work.ladder is not None and not isinstance(step, Fallback):
                    await work.ladder.aadmit(activity)
                with activity:
                    items = function(*args, **kwargs)
                    resume, value = _first_step(items), None
                    try:
                        while True:
                            item = await run_inline(activity, resume, (value,), {})
                            _hand_over(activity)
                            try:
                                resume, value = items.asend, (yield item)
                            except GeneratorExit:
                                activity.resume()
                                raise
                            except BaseException as error:
                                resume, value = items.athrow, error
                            _take_back(activity)
                    except StopAsyncIteration:
                        return
                    finally:
                        await _aclose(activity, items)
            except FAILURES as error:
                step = decide(activity, error, args, kwargs)
                if step is None:
                    raise
            if isinstance(step, Fallback):
                with step:
                    result = step.result(await calls.aanswer(step, activity))
                work, function, args, kwargs = step.work, _aitems, (result,), {}
            else:
                await ablock(step)
            activity = calls.successor(work, activity)
    finally:
        calls.close(activity)
        if activity.unsettled:
            await reporting.asee_delivered(activity)


def relaying(
    opening: Callable[..., AbstractContextManager[AsyncItems]],
) -> Callable[..., AsyncItems]:
    """An async generator function that does `with opening(...) as items: yield from items`."""

    async def relay(*args: Any, **kwargs: Any) -> AsyncItems:
        with opening(*args, **kwargs) as items:
            resume, value = _first_step(items), None
            while True:
                try:
                    item = await resume(value)
                except StopAsyncIteration:
                    break
                try:
                    resume, value = items.asend, (yield item)
                except BaseException as error:
                    # Not `aclose`: an event loop that is ending may cut that short, with a warning.
                    resume, value = items.athrow, error

    return relay


def _first_step(items: AsyncItems) -> Callable[[Any], Any]:
    """`items.asend`, for a generator that its caller will close.

    A loop that ends closes all the generators that it knows of at once, and would get in the way.
    """

    def start(value: Any) -> Any:
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(firstiter=None)
        try:
            return items.asend(value)
        finally:
            sys.set_asyncgen_hooks(*hooks)

    return start


async def _aclose(activity: Activity, items: Any) -> None:
    if getattr(items, "ag_frame", items) is None or getattr(items, "ag_running", False):
        return  # it has ended, or it was left behind
    if activity.fenced:
        await items.aclose()
    else:
        await run_inline(activity, items.aclose, (), {})


def _items(result: Any) -> Items:
    """A fallback's result as items: an iterator or a list gives its own, and None gives none."""
    if isinstance(result, Iterator | list | tuple):
        return (yield from result)
    if result is not None:
        yield result


async def _aitems(result: Any) -> AsyncItems:
    if isinstance(result, AsyncIterator):
        async for item in result:
            yield item
    else:
        for item in _items(result):
            yield item
