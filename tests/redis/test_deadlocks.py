import asyncio
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

import deadlockguard as dg
from deadlockguard.redis import _deadlock_search, _membership
from tests.redis.workers import hold, lock
from tests.support import is_waiting, spawn, until


def agent(line, name, first, second, policy=None):
    @dg.agent_endpoint(name=name, **policy or {})
    def work():
        with lock(first):
            line.meet()
            with lock(second):
                return "done"

    return work()


def async_agent(line, name, first, second, policy=None):
    @dg.agent_endpoint(name=name, **policy or {})
    async def work():
        async with lock(first):
            await asyncio.to_thread(line.meet)
            async with lock(second):
                return "done"

    return asyncio.run(work())


def collide(cluster, *workers):
    """Start workers in turn, let all go on at once, and return them with their outcomes."""
    started = [cluster.start(*worker).arrived() for worker in workers]
    for worker in started:
        worker.say()
    return started, [worker.hear() for worker in started]


def only_incident(outcomes):
    (error,) = [outcome for outcome in outcomes if outcome != "done"]
    assert isinstance(error, dg.DeadlockError), error
    return error.incident


@pytest.mark.parametrize("kind", [agent, async_agent])
def test_a_cycle_over_two_workers_gets_the_usual_report(cluster, kind):
    (analyst, executor), outcomes = collide(
        cluster,
        (kind, "analyst", "search_api", "db_write", {"priority": -1}),
        (kind, "executor", "db_write", "search_api"),
    )
    incident = only_incident(outcomes)
    assert incident.chain == ["analyst", "db_write", "executor", "search_api", "analyst"]
    assert (incident.victim, incident.reason) == ("analyst", "lowest priority")
    assert [(p.name, p.holds, p.waits_for, p.worker) for p in incident.parties] == [
        ("analyst", ["search_api"], "db_write", analyst.name),
        ("executor", ["db_write"], "search_api", executor.name),
    ]
    assert all(party.site.startswith("test_deadlocks.py:") for party in incident.parties)
    assert f"executor [{executor.name}]" in str(incident) and "same order" in incident.fix


def observed_agent(line, name, first, second):
    def tell(incident):
        line.say((incident.kind, incident.action, incident.would_have))

    with dg.run(on_incident=tell):
        return agent(line, name, first, second, {"mode": "observe", "priority": -1})


def test_in_observe_mode_a_cycle_is_reported_and_not_broken(cluster):
    other = cluster.start(agent, "executor", "db", "api").arrived()
    observed = cluster.start(observed_agent, "analyst", "api", "db").arrived()
    other.say()
    observed.say()
    assert observed.hear() == ("deadlock", "observed", "raised")
    cluster.await_queue("db")
    assert not observed.has_spoken() and not other.has_spoken()


def test_the_most_recently_started_of_a_ring_is_its_one_victim(cluster):
    ring = [(agent, f"a{i}", f"l{i}", f"l{(i + 1) % 5}") for i in range(5)]
    incident = only_incident(collide(cluster, *ring)[1])
    assert (incident.victim, incident.reason) == ("a4", "most recently started")
    assert len(incident.parties) == 5


def test_a_member_with_a_fallback_gives_way(cluster):
    _, outcomes = collide(
        cluster, (agent, "a", "x", "y", {"fallback": dict}), (agent, "b", "y", "x")
    )
    assert outcomes == [{}, "done"]


def by_local_lock(line):
    local = dg.Lock("local")

    @dg.agent_endpoint
    def second():
        with local, lock("y"):
            return "done"

    @dg.agent_endpoint
    def first():
        with lock("x"):
            line.say("here")
            line.hear()
            other = spawn(second)
            until(lambda: is_waiting("second", "y"))
            with local:
                return other.result()

    return first()


def by_value(line):
    @dg.agent_endpoint
    def producer():
        with lock("y"):
            dg.provide("notes", "done")

    @dg.agent_endpoint
    def first():
        with lock("x"):
            line.meet()
            spawn(producer)
            until(lambda: is_waiting("producer"))
            return dg.wait_for("notes", by="producer")

    return first()


def by_child(line):
    @dg.agent_endpoint(timeout=30)
    def child():
        with lock("y"):
            return "done"

    @dg.agent_endpoint
    def first():
        with lock("x"):
            line.meet()
            return child()

    return first()


def by_pool(line):
    @dg.agent_endpoint
    def job():
        with lock("y"):
            return "done"

    @dg.agent_endpoint
    def first():
        with lock("x"), ThreadPoolExecutor(1) as pool:
            line.meet()
            return pool.submit(copy_context().run, job).result()

    return first()


def by_plain_lock(line):
    plain = threading.Lock()

    @dg.agent_endpoint
    def second():
        with plain, lock("y"):
            return "done"

    @dg.agent_endpoint
    def first():
        with lock("x"):
            line.meet()
            other = spawn(second)
            until(lambda: is_waiting("second", "y"))
            with plain:
                return other.result()

    return first()


@pytest.mark.parametrize(
    ("local_part", "between"),
    [
        (by_local_lock, ["local", "second"]),
        (by_value, ["notes", "producer"]),
        (by_child, ["child"]),
        (by_pool, ["job"]),
        (by_plain_lock, ["plain", "second"]),
    ],
)
def test_a_cycle_may_pass_through_local_waits(cluster, local_part, between):
    (here, _), outcomes = collide(
        cluster, (local_part,), (agent, "other", "y", "x", {"priority": -1})
    )
    incident = only_incident(outcomes)
    assert incident.chain == ["first", *between, "y", "other", "x", "first"]
    assert incident.victim == "other" and incident.parties[0].worker == here.name


def test_the_victim_may_be_in_a_local_wait(cluster):
    def second(local):
        with local, lock("y"):
            return "done"

    @dg.agent_endpoint(priority=-1)
    def first():
        local = dg.Lock("local")
        with lock("x"):
            other.say()
            going = spawn(dg.agent_endpoint(second, priority=1), local)
            until(lambda: is_waiting("second", "y"))
            with pytest.raises(dg.DeadlockError, match="Victim: first"):
                local.acquire()
        return going.result(10)

    other = cluster.start(agent, "other", "y", "x").arrived()
    assert first() == other.hear() == "done"


def test_a_cycle_of_shared_locks_within_one_process(cluster):
    class Together:
        meet = threading.Barrier(2).wait

    with dg.run() as run:
        both = [spawn(agent, Together, "a", "x", "y"), spawn(agent, Together, "b", "y", "x")]
        only_incident([future.exception(10) or future.result() for future in both])
    assert len(run.incidents) == 1


def test_code_outside_any_activity_takes_part(cluster):
    other = cluster.start(agent, "other", "y", "x", {"priority": 1}).arrived()
    with lock("x"), pytest.raises(dg.DeadlockError, match="Victim: MainThread"):
        other.say()
        lock("y").acquire()
    assert other.hear() == "done"


def with_permit(line, name):
    @dg.agent_endpoint(name=name)
    def work():
        with dg.Semaphore("api", 2, shared=True):
            line.meet()
            with lock("db"):
                return "done"

    return work()


def wants_permit(line):
    @dg.agent_endpoint
    def writer():
        with lock("db"):
            line.meet()
            with dg.Semaphore("api", 2, shared=True):
                return "done"

    return writer()


def test_a_semaphore_is_deadlocked_only_once_all_its_holders_are(cluster):
    writer, a, b = (
        cluster.start(*w).arrived()
        for w in [(wants_permit,), (with_permit, "a"), (with_permit, "b")]
    )
    writer.say()
    a.say()
    until(lambda: len(cluster.keys("graph:*")) == 2)
    assert not lock("db").acquire(timeout=0.6)
    assert not writer.has_spoken() and not a.has_spoken()
    b.say()
    incident = only_incident([worker.hear() for worker in (writer, a, b)])
    assert incident.victim == "b" and {p.name for p in incident.parties} == {"writer", "a", "b"}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="asyncio.timeout is new in Python 3.11")
def test_an_async_attempt_under_a_timeout_is_no_deadlock(cluster):
    async def attempt():
        async with lock("x"):
            other.say()
            async with asyncio.timeout(1.5), lock("y"):
                pass

    other = cluster.start(agent, "other", "y", "x").arrived()
    with dg.run() as run, pytest.raises(TimeoutError):
        asyncio.run(attempt())
    assert (other.hear(), run.incidents) == ("done", [])


def test_a_wait_with_a_timeout_is_no_deadlock(cluster):
    other = cluster.start(agent, "other", "y", "x").arrived()
    with lock("x"):
        other.say()
        assert not lock("y").acquire(timeout=0.6)
    assert other.hear() == "done"


def changes_its_mind(line):
    """Holds y and waits for x, and then gives that wait up."""

    async def wait():
        async with lock("y"):
            try:
                async with lock("x"):
                    pass
            except asyncio.CancelledError:
                await asyncio.to_thread(line.meet)
        return "done"

    async def main():
        task = asyncio.create_task(wait())
        await asyncio.to_thread(line.hear)
        task.cancel()
        return await task

    return asyncio.run(main())


def test_a_stale_part_of_the_graph_is_no_deadlock(cluster, monkeypatch):
    sent, send = [], _deadlock_search.DeadlockSearch._tell
    monkeypatch.setattr(
        _deadlock_search.DeadlockSearch, "_tell", lambda *a: (sent.append(a), send(*a))
    )

    def release_once_suspected():
        until(lambda: len(sent) >= 3)
        other.say()

    with lock("x"):
        other = cluster.start(changes_its_mind)
        (key,) = until(lambda: cluster.keys("graph:*"))
        stale = cluster.server.client.get(key)
        other.say()
        other.arrived()
        cluster.server.client.set(key, stale, ex=30)
        cluster.server.client.zadd(f"{cluster.prefix}:blocked", {json.loads(stale)["id"]: 1e15})
        spawn(release_once_suspected)
        with lock("y"):
            pass
    assert other.hear() == "done"


def test_redis_lets_one_member_be_failed_on_fresh_evidence_only(cluster):
    cluster.start(hold, "db").arrived()
    call = _membership.current().server.call
    now, (((ticket, _),),) = call("holders", "db")

    def convict(victim, seen=now, held=ticket):
        return call("mark_victim", victim, seen, 20_000, 2, "a", "b", "db", held)

    assert not convict("a", seen=now - 30_000) and not convict("a", held="released")
    assert convict("a") and not convict("b") and not convict("a")
