import asyncio
import inspect
import threading

import pytest

import deadlockguard as dg


@pytest.mark.parametrize("policy", [{}, {"timeout": 60}])
def test_a_generator_keeps_its_protocol(policy):
    closed = []

    @dg.agent_endpoint(**policy)
    def echo():
        try:
            sent = yield threading.get_ident()
            try:
                yield sent, threading.get_ident()
            except KeyError:
                yield "caught"
            return "end"
        finally:
            closed.append(threading.get_ident())

    assert inspect.isgeneratorfunction(echo)
    items = echo()
    thread = next(items)
    assert items.send("hello") == ("hello", thread)
    assert items.throw(KeyError()) == "caught"
    with pytest.raises(StopIteration, match="end"):
        next(items)
    items = echo()
    second = next(items)
    items.close()
    assert closed == [thread, second]
    assert not [state for state in dg.snapshot() if state.name == "echo"]


def test_an_async_generator_keeps_its_protocol():
    closed = []

    @dg.agent_endpoint(timeout=60)
    async def echo():
        try:
            try:
                yield (yield 1)
            except KeyError:
                yield "caught"
        finally:
            await asyncio.sleep(0)
            closed.append(True)

    async def main():
        items = echo()
        assert [await anext(items), await items.asend(2)] == [1, 2]
        assert await items.athrow(KeyError()) == "caught"
        await items.aclose()
        assert closed == [True]
        assert [item async for item in echo()] == [1, None]

    assert inspect.isasyncgenfunction(echo)
    asyncio.run(main())


def test_a_slow_consumer_stops_the_clock_and_a_slow_producer_does_not(clock):
    @dg.agent_endpoint(timeout=10, fallback=lambda: "fallback")
    def pages():
        for page in range(9):
            clock.advance(4)
            yield page

    seen = []
    for page in pages():
        seen.append(page)
        clock.advance(100)
    assert seen == [0, 1, "fallback"]


def test_a_fallback_carries_on_from_a_stuck_generator_without_a_retry(clock, never):
    def rest():
        yield from "bc"

    @dg.agent_endpoint(timeout=5, retries=1, fallback=rest)
    def letters():
        yield "a"
        clock.advance(6)
        never.wait()

    @dg.agent_endpoint(timeout=5, retries=1, fallback=rest)
    async def async_letters():
        yield "a"
        clock.advance(6)
        await asyncio.Event().wait()

    async def main():
        return [letter async for letter in async_letters()]

    with dg.run() as run:
        assert list(letters()) == asyncio.run(main()) == ["a", "b", "c"]
    assert [incident.action for incident in run.incidents] == ["fallback"] * 2


def test_the_consumer_is_not_inside_the_generators_activity():
    @dg.agent_endpoint
    def items():
        yield

    for _ in items():
        with pytest.raises(dg.GuardError, match="needs a run"):
            dg.provide("value")
