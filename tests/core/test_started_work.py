"""A stop reaches the work that a call is waiting for, unless another caller wants that too."""

import asyncio
import contextvars
import threading

import pytest

import deadlockguard as dg
from deadlockguard.demo.provider import HANG, Provider
from tests.providers.clients import ASK, no_coroutine_runs
from tests.support import auntil

anyio, httpx = pytest.importorskip("anyio"), pytest.importorskip("httpx")

BODY = {"model": "m", "messages": ASK}
limited = dg.agent_endpoint(timeout=5, fallback=lambda: "fallback")


async def on_anyios_thread(ask, aask):
    await anyio.to_thread.run_sync(ask)


async def guarded_on_anyios_thread(ask, aask):
    await anyio.to_thread.run_sync(dg.agent_endpoint(ask))


async def on_the_thread_of_a_task_group(ask, aask):
    async with anyio.create_task_group() as group:
        group.start_soon(anyio.to_thread.run_sync, ask)


async def as_completed(ask, aask):
    for each in asyncio.as_completed([aask()]):
        await each


async def with_wait(ask, aask):
    await asyncio.wait([asyncio.ensure_future(aask())])


@pytest.mark.parametrize(
    "start",
    [
        on_anyios_thread,
        guarded_on_anyios_thread,
        on_the_thread_of_a_task_group,
        as_completed,
        with_wait,
    ],
)
def test_awaited_work_loses_its_request_and_sends_no_other(clock, start):
    refused = []

    def ask():
        with httpx.Client(timeout=None, verify=False) as client:
            for _ in range(2):
                try:
                    client.post(url, json=BODY)
                except BaseException as error:
                    refused.append(type(error).__name__)

    async def aask():
        async with httpx.AsyncClient(timeout=None, verify=False) as client:
            for _ in range(2):
                try:
                    await client.post(url, json=BODY)
                except BaseException as error:
                    refused.append(type(error).__name__)

    async def main():
        call = asyncio.ensure_future(limited(start)(ask, aask))
        await auntil(lambda: provider.requests)
        clock.advance(6)
        assert await call == "fallback"
        await auntil(lambda: clock.advance(0.01) or len(refused) == 2)
        await auntil(lambda: provider.open_requests == 0)

    with Provider([HANG, "Four."]) as provider:
        url = f"{provider.url}/chat/completions"
        asyncio.run(main())
    assert (refused, len(provider.requests)) == (["Abandoned"] * 2, 1)


def test_anyios_thread_goes_on_to_serve_others(clock):
    started = threading.Event()

    @limited
    async def stuck():
        await anyio.to_thread.run_sync(lambda: started.set() or threading.Event().wait(20))

    @dg.agent_endpoint
    async def healthy():
        return await anyio.to_thread.run_sync(lambda: dg.heartbeat() or "fine")

    async def main():
        call = asyncio.ensure_future(stuck())
        await auntil(started.is_set)
        clock.advance(6)
        assert await call == "fallback"
        for _ in range(10):
            clock.advance(0.1)
            assert await healthy() == "fine"

    asyncio.run(main())


async def directly(shared):
    return await shared


async def through_a_task(shared):
    return await asyncio.ensure_future(directly(shared))


async def through_gather(shared):
    return (await asyncio.gather(shared))[0]


class Load:
    """Makes a future for a result that comes when `go_on` is set."""

    def __init__(self):
        self.go_on, self.is_started = threading.Event(), False

    def _sync(self):
        self.is_started = True
        self.go_on.wait(20)
        dg.heartbeat()
        return "loaded"

    async def _async(self):
        self.is_started = True
        await auntil(self.go_on.is_set)
        dg.heartbeat()
        return "loaded"

    def task(self):
        return asyncio.ensure_future(self._async())

    def guarded_task(self):
        return asyncio.ensure_future(dg.agent_endpoint(self._async)())

    def gather(self):
        return asyncio.gather(self._async())

    def thread(self):
        run = contextvars.copy_context().run
        return asyncio.get_running_loop().run_in_executor(None, run, self._sync)


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)
    assert no_coroutine_runs()


@pytest.mark.parametrize("wait", [directly, through_a_task, through_gather])
@pytest.mark.parametrize("make", [Load.task, Load.guarded_task, Load.gather, Load.thread])
def test_a_cached_future_outlives_its_starter_while_another_awaits_it(clock, make, wait):
    load, cache = Load(), []

    @limited
    async def request():
        cache[:] = cache or [make(load)]
        return await wait(cache[0])

    async def main():
        first = asyncio.ensure_future(request())
        await auntil(lambda: load.is_started)
        clock.advance(3)
        second = asyncio.ensure_future(request())
        await settle()
        clock.advance(3)
        assert await first == "fallback"
        clock.advance(1)
        load.go_on.set()
        return await second

    assert asyncio.run(main()) in ("loaded", ["loaded"])


def test_a_task_that_another_call_started_outlives_a_call_that_awaits_it(clock):
    async def main():
        load = Load()
        task = load.task()
        call = asyncio.ensure_future(limited(directly)(task))
        await settle()
        clock.advance(6)
        assert await call == "fallback"
        load.go_on.set()
        return await task

    assert asyncio.run(main()) == "loaded"


def test_a_cached_task_is_cancelled_once_all_who_await_it_are_stopped(clock):
    cache = []

    @limited
    async def request():
        cache[:] = cache or [Load().task()]
        return await cache[0]

    async def main():
        calls = []
        for _ in range(2):
            calls.append(asyncio.ensure_future(request()))
            await settle()
            clock.advance(3)
        await calls[0]
        clock.advance(3)
        assert await asyncio.gather(*calls) == ["fallback"] * 2
        assert cache[0].cancelled()

    asyncio.run(main())
