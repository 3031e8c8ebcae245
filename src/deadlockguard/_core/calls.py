"""Makes a call as an activity, with its retries and its fallback. Adapters call these."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from deadlockguard._api import sharing  # noqa: F401 (a watchdog duty)
from deadlockguard._core import (
    orchestrator,
    reporting,
)
from deadlockguard._core.activity import Activity
from deadlockguard._core.async_calls import run_inline
from deadlockguard._core.recovery import FAILURES, Fallback, decide
from deadlockguard._core.sync_calls import WorkerCall, move_of, run_here
from deadlockguard._core.waiting import ablock, block
from deadlockguard._core.work import Args, Kwargs, Work
from deadlockguard._waits.plain import looks  # noqa: F401 (gives the watchdog its duties)

Function = Callable[..., Any]
_Runner = Callable[[Activity, Function, Args, Kwargs], Awaitable[Any]]


def call(
    work: Work, function: Function, args: Args, kwargs: Kwargs, *, movable: bool = False
) -> Any:
    """Call a sync function. `movable` says that a framework has already taken it off its thread."""
    activity = Activity(work)
    try:
        while True:
            try:
                if work.ladder is not None:
                    work.ladder.admit(activity)
                return _attempt(activity, function, args, kwargs, movable)
            except FAILURES as error:
                step = decide(activity, error, args, kwargs)
                if step is None:
                    raise
            if isinstance(step, Fallback):
                with step:
                    return step.result(answer(step, activity))
            block(step)
            activity = successor(work, activity)
    finally:
        close(activity)
        reporting.see_delivered(activity)


async def acall(
    work: Work, function: Function, args: Args, kwargs: Kwargs, *, sync: bool = False
) -> Any:
    """Await an async function, or with `sync`, a sync one that runs on a worker."""
    activity = Activity(work)
    try:
        while True:
            try:
                if work.ladder is not None:
                    await work.ladder.aadmit(activity)
                with activity:
                    run: _Runner = _run_moved if sync else run_inline
                    result = await run(activity, function, args, kwargs)
                _succeeded(activity)
                return result
            except FAILURES as error:
                step = decide(activity, error, args, kwargs)
                if step is None:
                    raise
            if isinstance(step, Fallback):
                with step:
                    return step.result(await aanswer(step, activity))
            await ablock(step)
            activity = successor(work, activity)
    except GeneratorExit:
        activity.unsettled = []  # a coroutine that is being closed may not await
        raise
    finally:
        close(activity)
        if activity.unsettled:
            await reporting.asee_delivered(activity)


def _attempt(
    activity: Activity, function: Function, args: Args, kwargs: Kwargs, movable: bool
) -> Any:
    with activity:
        if move := move_of(activity, movable):
            try:
                result = move.run(function, args, kwargs)
            finally:
                if activity.work.shares_context and not activity.fenced:
                    move.share_context()
                move.end()
        else:
            result = run_here(activity, function, args, kwargs)
    _succeeded(activity)
    return result


async def _run_moved(activity: Activity, function: Function, args: Args, kwargs: Kwargs) -> Any:
    move = WorkerCall(activity)
    try:
        return await move.arun(function, args, kwargs)
    finally:
        move.end()


def _succeeded(activity: Activity) -> None:
    run = activity.run
    if run.stand_ins and activity.work.kind not in ("fallback", "router"):
        orchestrator.restore(activity)
    if run.fallbacks and activity.work.kind == "function":
        run.forget_fallback(activity.name)


def successor(work: Work, failed: Activity) -> Activity:
    """Take a failed attempt's place in its run, with no moment at which neither is there."""
    activity = Activity(work, failed)
    activity.join()
    close(failed)
    return activity


def close(activity: Activity) -> None:
    activity.close()
    if activity.work.ladder is not None:
        activity.work.ladder.dismiss(activity)


def answer(fallback: Fallback, failed: Activity) -> Any:
    """Run a fallback for sync code, under its own deadline."""
    if fallback.is_skip:
        return fallback.function()
    activity, function = successor(fallback.work, failed), partial(to_its_end, fallback.function)
    try:
        return _attempt(activity, function, fallback.args, fallback.kwargs, movable=False)
    finally:
        activity.close()


def to_its_end(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, sync or async, from sync code."""
    result = function(*args, **kwargs)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


async def aanswer(fallback: Fallback, failed: Activity) -> Any:
    """Run a fallback for async code. A sync one goes to a worker, where it can be left behind."""
    if fallback.is_skip:
        return fallback.function()
    inline = inspect.iscoroutinefunction(fallback.function)
    runner: _Runner = run_inline if inline else _run_moved
    activity = successor(fallback.work, failed)
    try:
        with activity:
            result = await runner(activity, fallback.function, fallback.args, fallback.kwargs)
            if inspect.isawaitable(result):
                activity.moved = False
                result = await run_inline(activity, lambda: result, (), {})
            return result
    finally:
        activity.close()
