"""In async code, a timeout of the user's own is the only way to try a lock and back off."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import pytest

import deadlockguard as dg
from tests.core.meeting import Meeting

# The name does not say what this is. Python 3.10 has it only in a package.
cap = (asyncio if hasattr(asyncio, "timeout") else pytest.importorskip("async_timeout")).timeout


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
        async with cap(600), second:
            return "done"


async def in_a_helper(first, second, both_hold):
    async with first:
        await both_hold.wait()
        async with cap(600):
            return await take(second)


async def by_a_context_manager(first, second, both_hold):
    async with first:
        await both_hold.wait()
        async with cap(600), holding(second):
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
    async with cap(600), first:
        await both_hold.wait()
        return await take(second)


async def capped_by_its_caller(first, second, both_hold):
    async with cap(600):
        return await plainly(first, second, both_hold)


async def capped_by_wait_for(first, second, both_hold):
    return await asyncio.wait_for(plainly(first, second, both_hold), 600)


async def unlimited(first, second, both_hold, limit=None):
    async with first:
        await both_hold.wait()
        async with cap(limit), second:
            return "done"


def under(make, name):
    async def way(first, second, both_hold):
        async with first:
            await both_hold.wait()
            async with make(), second:
                return "done"

    return pytest.param(way, id=name)


@asynccontextmanager
async def patience(seconds=600):
    async with cap(seconds):
        yield


def briefly():
    return cap(600)


def made_earlier(make):
    async def way(first, second, both_hold):
        async with first:
            await both_hold.wait()
            limit = make(600)
            async with limit, second:
                return "done"

    return pytest.param(way, id=f"an earlier {make.__name__}")


async def only_named_so(first, second, both_hold, without_timeout=holding):
    async with first:
        await both_hold.wait()
        async with without_timeout(asyncio.Lock()), second:
            return "done"


async def cross(way, x, y, **policy):
    both_hold = Meeting()
    other = asyncio.create_task(dg.agent_endpoint(plainly, **policy)(y, x, both_hold))
    return asyncio.create_task(dg.agent_endpoint(way, **policy)(x, y, both_hold)), other


@pytest.mark.parametrize(
    "way",
    [
        *(directly, in_a_helper, by_a_context_manager, by_wait_for),
        *(under(patience, "a generator"), under(briefly, "a function")),
        *(under(partial(cap, 600), "a partial"), made_earlier(cap), made_earlier(patience)),
    ],
)
@pytest.mark.parametrize("kind", [dg.Lock, lambda name: asyncio.Lock()])
def test_an_attempt_under_a_timeout_is_no_deadlock(way, kind, clock):
    assert_left_alone(way, kind, clock)


@pytest.mark.parametrize("name", ["fail_after", "move_on_after"])
def test_anyio_s_limits_are_known_by_any_name(name, clock):
    within = getattr(pytest.importorskip("anyio"), name)

    async def way(first, second, both_hold):
        async with first:
            await both_hold.wait()
            with within(600):
                return await take(second)

    async def earlier(first, second, both_hold):
        async with first:
            await both_hold.wait()
            scope = within(600)
            with scope:
                return await take(second)

    assert_left_alone(way, dg.Lock, clock)
    assert_left_alone(earlier, dg.Lock, clock)


def assert_left_alone(way, kind, clock):
    async def main():
        x, y = kind("x"), kind("y")
        trying, other = await cross(way, x, y)
        for _ in range(20):  # Both tasks reach their second lock within a few turns of the loop.
            await asyncio.sleep(0)
        for _ in range(5):  # the watchdog's looks must leave it alone too
            await asyncio.to_thread(clock.advance, 0.6)
        assert not trying.done() and not other.done()
        trying.cancel()  # as its timeout would
        return await other

    with dg.run() as run:
        assert asyncio.run(main()) == "done"
    assert not run.incidents


@pytest.mark.parametrize(
    "way", [capped, capped_by_its_caller, capped_by_wait_for, unlimited, only_named_so]
)
def test_a_timeout_around_the_whole_job_or_of_none_does_not_hide_a_deadlock(way):
    async def main():
        both = await cross(way, dg.Lock("x"), dg.Lock("y"), fallback=lambda: "fallback")
        return sorted(await asyncio.gather(*both))

    with dg.run() as run:
        assert asyncio.run(main()) == ["done", "fallback"]
    assert [incident.kind for incident in run.incidents] == ["deadlock"]
