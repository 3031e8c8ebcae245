"""In async code, a timeout of the user's own is the only way to try a lock and back off."""

import asyncio
from contextlib import asynccontextmanager

import pytest

import deadlockguard as dg
from tests.support import auntil


async def take(lock):
    async with lock:
        return "done"


@asynccontextmanager
async def holding(lock):
    async with lock:
        yield


async def directly(first, second, both_hold):
    async with first:
        await both_hold.wait()
        async with asyncio.timeout(600), second:
            return "done"


async def in_a_helper(first, second, both_hold):
    async with first:
        await both_hold.wait()
        async with asyncio.timeout(600):
            return await take(second)


async def by_a_context_manager(first, second, both_hold):
    async with first:
        await both_hold.wait()
        async with asyncio.timeout(600), holding(second):
            return "done"


async def by_wait_for(first, second, both_hold):
    async with first:
        await both_hold.wait()
        return await asyncio.wait_for(take(second), 600)


async def plainly(first, second, both_hold):
    async with first:
        await both_hold.wait()
        return await take(second)


async def capped(first, second, both_hold):
    async with asyncio.timeout(600), first:
        await both_hold.wait()
        return await take(second)


async def capped_by_its_caller(first, second, both_hold):
    async with asyncio.timeout(600):
        return await plainly(first, second, both_hold)


async def capped_by_wait_for(first, second, both_hold):
    return await asyncio.wait_for(plainly(first, second, both_hold), 600)


async def unlimited(first, second, both_hold, limit=None):
    async with first:
        await both_hold.wait()
        async with asyncio.timeout(limit), second:
            return "done"


async def cross(way, x, y, **policy):
    both_hold = asyncio.Barrier(2)
    other = asyncio.create_task(dg.agent_endpoint(plainly, **policy)(y, x, both_hold))
    return asyncio.create_task(dg.agent_endpoint(way, **policy)(x, y, both_hold)), other


@pytest.mark.parametrize("way", [directly, in_a_helper, by_a_context_manager, by_wait_for])
def test_an_attempt_under_a_timeout_is_no_deadlock(way, clock):
    async def main():
        x, y = dg.Lock("x"), dg.Lock("y")
        trying, other = await cross(way, x, y)
        await auntil(lambda: other.done() or (x.queue.size and y.queue.size))
        for _ in range(5):  # the watchdog's looks must leave it alone too
            await asyncio.to_thread(clock.advance, 0.6)
        assert not trying.done()
        trying.cancel()  # as its timeout would
        return await other

    with dg.run() as run:
        assert asyncio.run(main()) == "done"
    assert not run.incidents


@pytest.mark.parametrize("way", [capped, capped_by_its_caller, capped_by_wait_for, unlimited])
def test_a_timeout_around_the_whole_job_or_of_none_does_not_hide_a_deadlock(way):
    async def main():
        both = await cross(way, dg.Lock("x"), dg.Lock("y"), fallback=lambda: "fallback")
        return sorted(await asyncio.gather(*both))

    with dg.run() as run:
        assert asyncio.run(main()) == ["done", "fallback"]
    assert [incident.kind for incident in run.incidents] == ["deadlock"]
