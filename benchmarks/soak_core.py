"""The soak's scenarios for decorated functions. They need no framework."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from soak_kit import API, DB, LONG, SHORT, ahang, cross, fail, hang, scenario, stuck_listener

import deadlockguard as dg

guarded = dg.agent_endpoint(timeout=LONG)
falls_back = dg.agent_endpoint(name="step", timeout=LONG, fallback=lambda: "fallback")
times_out = dg.agent_endpoint(name="step", timeout=SHORT, fallback=lambda: "fallback")


@scenario(20, "fine")
def healthy():
    @guarded
    def step():
        with API, DB:
            dg.provide("result", "fine")
        return dg.wait_for("result")

    return step()


@scenario(40, "fine")
async def healthy_async():
    @guarded
    async def producer():
        async with API, DB:
            dg.provide("result", "fine")

    return (await asyncio.gather(guarded(dg.await_for)("result", by="producer"), producer()))[0]


@scenario(5, [0, 1, 2])
def healthy_stream():
    return list(guarded(lambda: (yield from range(3)))())


@scenario(3, ["done", "fallback"], "deadlock: step")
def deadlock():
    take = falls_back(cross)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(copy_context().run, take, 0)
        return sorted([take(1), other.result()])


async def across(x, y):
    holding = {x: asyncio.Event(), y: asyncio.Event()}

    @falls_back
    async def take(first, second):
        async with first:
            holding[first].set()
            await holding[second].wait()
            async with second:
                return "done"

    return sorted(await asyncio.gather(take(x, y), take(y, x)))


@scenario(6, ["done", "fallback"], "deadlock: step")
async def deadlock_async():
    return await across(dg.Lock("x"), dg.Lock("y"))


@scenario(0.2, ["done", "fallback"], "deadlock: step")
async def deadlock_on_plain_locks():
    return await across(asyncio.Lock(), asyncio.Lock())


@scenario(3, "fallback", "timeout: step")
def hung():
    return times_out(hang)()


@scenario(3, ("fallback", "the lock came free"), "timeout: step")
def unwound():
    lock = threading.Lock()

    def holds():
        with lock:
            threading.Event().wait()

    result = times_out(holds)()
    with lock:
        return result, "the lock came free"


@scenario(6, "fallback", "timeout: step")
async def hung_async():
    return await times_out(ahang)()


@scenario(2, ZeroDivisionError, "timeout: hang")
def raising_fallback():
    return dg.agent_endpoint(hang, timeout=SHORT, fallback=lambda: 1 / 0)()


@scenario(0.5, "fallback", "timeout: step")
def stuck_callback():
    with dg.run(on_incident=stuck_listener()):
        return times_out(hang)()


@scenario(3, KeyError)
def exception():
    return falls_back(fail)(KeyError())


@scenario(3, KeyboardInterrupt)
def interrupt():
    return falls_back(fail)(KeyboardInterrupt())


@scenario(6, True)
async def cancellation():
    @falls_back
    async def step():
        async with API:
            await asyncio.Event().wait()

    task = asyncio.create_task(step())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled()
