import asyncio
import threading

import pytest

import deadlockguard as dg
from tests.support import auntil, is_waiting, spawn, until


def agent(name, function, **policy):
    return dg.agent_endpoint(function, name=name, **policy)


def test_a_value_reaches_sync_and_async_waiters_and_stays_in_its_run():
    with dg.run() as run:
        first = spawn(agent("writer", lambda: dg.wait_for("scope", by="reviewer")))
        second = spawn(asyncio.run, agent("editor", dg.await_for)("scope"))
        until(lambda: is_waiting("writer") and is_waiting("editor"))
        agent("reviewer", dg.provide)("scope", None)
        assert (first.result(), second.result(), dg.wait_for("scope")) == (None, None, None)
    with dg.run():
        assert dg.wait_for("scope", timeout=0, default="unseen") == "unseen"
    assert not run.incidents


def test_a_timeout_gives_the_default_or_raises():
    with dg.run() as run:
        assert dg.wait_for("scope", timeout=0.01, default=None) is None
        assert not run.incidents
        with pytest.raises(dg.StallError, match="scope → reviewer"):
            dg.wait_for("scope", by="reviewer", timeout=0.01)


def ring(**extra):
    names, all_started = ["manager", "analyst", "executor"], threading.Barrier(3)

    def work(i):
        all_started.wait()
        following = names[(i + 1) % 3]
        dg.wait_for(f"{following}'s part", by=following, **extra.get(names[i], {}))
        dg.provide(f"{names[i]}'s part")

    def start(i):
        call = spawn(agent(names[i], work, **extra.get("policy", {})), i)
        until(lambda: all_started.n_waiting == i + 1 or i == 2)
        return call

    with dg.run() as run:
        return run, [call.exception() for call in [start(i) for i in range(3)]]


def test_a_cycle_of_values_is_broken_by_a_fallback_that_provides():
    run, errors = ring(policy={"fallback": lambda: dg.provide("executor's part")})
    (incident,) = run.incidents
    assert errors == [None] * 3 and incident.victim == "executor"
    assert incident.chain[::2] == ["manager", "analyst", "executor", "manager"]


def test_a_wait_with_a_default_is_the_way_out_of_a_cycle():
    run, errors = ring(manager={"timeout": 600, "default": "guess"})
    assert errors == [None] * 3
    assert [(i.kind, i.victim, i.action) for i in run.incidents] == [
        ("deadlock", "manager", "default")
    ]


def test_a_wait_ends_at_once_when_its_producer_has_ended():
    with dg.run():
        agent("reviewer", lambda: None)()
        assert dg.wait_for("scope", by="reviewer", default="guess") == "guess"
        with pytest.raises(dg.StallError, match="will not run again"):
            dg.wait_for("scope", by="reviewer")


def test_a_wait_ends_when_its_producer_does():
    @dg.agent_endpoint
    async def reviewer():
        await auntil(lambda: is_waiting("writer"))

    async def main():
        writer = agent("writer", dg.await_for)("scope", by="reviewer", default="guess")
        async with dg.run():
            return await asyncio.gather(reviewer(), writer)

    assert asyncio.run(main()) == [None, "guess"]


def test_a_producer_that_is_called_again_or_retried_has_not_ended(clock):
    attempts = []

    @dg.agent_endpoint(retries=1)
    def reviewer(ready):
        attempts.append(ready)
        if len(attempts) == 2:
            dg.wait_for("missing", timeout=0)
        if ready:
            dg.provide("scope", "agreed")

    with dg.run():
        writer = spawn(agent("writer", lambda: dg.wait_for("scope", by="reviewer")))
        until(lambda: is_waiting("writer"))
        reviewer(False)
        clock.advance(5)
        spawn(reviewer, True)
        clock.run_until(writer.done)
        assert writer.result() == "agreed"


def test_a_task_that_the_producer_started_may_still_provide(clock):
    go_on = asyncio.Event()

    async def later():
        await go_on.wait()
        dg.provide("scope", "agreed")

    @dg.agent_endpoint
    async def reviewer():
        task = asyncio.create_task(later())
        await dg.await_for("draft", by="writer")
        await task

    @dg.agent_endpoint
    async def writer():
        dg.provide("draft", await dg.await_for("scope", by="reviewer"))

    async def main():
        async with dg.run() as run:
            both = asyncio.gather(reviewer(), writer())
            await auntil(lambda: is_waiting("writer") and is_waiting("reviewer"))
            clock.advance(1), clock.advance(1)
            go_on.set()
            await both
        return run.incidents

    assert asyncio.run(main()) == []


def test_five_waits_that_expire_without_progress_are_a_stall():
    @dg.agent_endpoint
    def poller(progress):
        for _ in range(12):
            dg.wait_for("answer", timeout=0.001, default=None)
            progress()

    with dg.run() as run:
        poller(dg.heartbeat)
        assert not run.incidents
        poller(lambda: None)
    assert [(i.kind, i.chain, i.action) for i in run.incidents] == [
        ("stall", ["poller", "answer"], "reported")
    ]


def test_the_chain_names_a_producer_that_is_stuck_in_what_it_called():
    executor = agent("executor", lambda: dg.wait_for("approval", by="manager"))
    with pytest.raises(dg.DeadlockError) as caught:
        agent("manager", lambda: agent("analyst", lambda: executor())())()
    assert caught.value.incident.chain == ["manager", "analyst", "executor", "approval", "manager"]
