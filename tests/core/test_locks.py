import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import deadlockguard as dg
from tests.support import Unwakeable, auntil, is_waiting, spawn, until


def crossing(first, second, **policies):
    """Starts `early` and then `late`, which take two locks in opposite orders."""
    late_holds = threading.Event()

    @dg.agent_endpoint(**policies.get("early", {}))
    def early():
        with first:
            late_holds.wait()
            with second:
                return "done"

    @dg.agent_endpoint(**policies.get("late", {}))
    def late():
        with second:
            if not late_holds.is_set():
                late_holds.set()
                until(lambda: is_waiting("early"))
            with first:
                return "done"

    with dg.run() as run:
        calls = [spawn(early)]
        until(first.locked)
        calls.append(spawn(late))
        return run, [call.exception() or call.result() for call in calls]


def test_a_deadlock_is_named_with_its_locks_and_lines(caplog):
    run, (early, late) = crossing(dg.Lock("db"), dg.Lock("api"))
    (incident,) = run.incidents
    assert early == "done" and isinstance(late, dg.DeadlockError) and late.incident is incident
    assert incident.chain == ["early", "api", "late", "db", "early"]
    assert [(p.name, p.holds, p.waits_for) for p in incident.parties] == [
        ("early", ["db"], "api"),
        ("late", ["api"], "db"),
    ]
    assert all(party.site.startswith("test_locks.py:") for party in incident.parties)
    assert "Victim: late (most recently started). The error was raised." in str(incident)
    assert "take api and db in the same order" in incident.fix
    assert until(lambda: [r.message for r in caplog.records if "Deadlock" in r.message]) == [
        str(incident)
    ]


@pytest.mark.parametrize(
    "policies, victim, reason",
    [
        ({"late": {"priority": 1}}, "early", "lowest priority"),
        ({"early": {"fallback": lambda: "done"}}, "early", "it has a fallback or retries"),
        ({"early": {"retries": 1}}, "early", "it has a fallback or retries"),
        ({"early": {"fallback": lambda: "done", "priority": 1}}, "late", "lowest priority"),
    ],
)
def test_the_victim_follows_the_fixed_rule(policies, victim, reason):
    run, results = crossing(dg.Lock("db"), dg.Lock("api"), **policies)
    assert [(incident.victim, incident.reason) for incident in run.incidents] == [(victim, reason)]
    assert results.count("done") == (2 if "fallback or" in reason else 1)


def test_two_that_retry_cannot_chase_each_other():
    locks, tries = [dg.Lock("db"), dg.Lock("api")], [0, 0]
    both_hold = threading.Barrier(2)

    def agent(me):
        tries[me] += 1
        with locks[me]:
            if tries[me] == 1:
                both_hold.wait()
            with locks[1 - me]:
                return "done"

    with dg.run() as run:
        calls = [spawn(dg.agent_endpoint(agent, name=f"a{i}", retries=1000), i) for i in (0, 1)]
        assert [call.result() for call in calls] == ["done", "done"]
    assert sorted(tries)[0] == 1
    assert len({incident.victim for incident in run.incidents}) == 1


def test_a_ring_of_a_hundred_threads_loses_one_victim():
    locks = [dg.Lock(f"lock{i}") for i in range(100)]
    all_hold, results = threading.Barrier(100), []

    def agent(i):
        with locks[i]:
            all_hold.wait()
            with locks[(i + 1) % 100]:
                results.append(i)

    guarded = [dg.agent_endpoint(agent, name=f"agent{i}", fallback=dg.SKIP) for i in range(100)]
    threads = [threading.Thread(target=guarded[i], args=(i,)) for i in range(100)]
    with dg.run() as run:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    (incident,) = run.incidents
    assert len(results) == 99 and len(incident.chain) == 201
    assert incident.victim not in [f"agent{i}" for i in results]


def test_a_cycle_across_a_thread_and_two_event_loops():
    locks, all_hold = [dg.Lock(name) for name in "xyz"], threading.Barrier(3)

    def in_thread():
        with locks[0]:
            all_hold.wait()
            with locks[1]:
                return "done"

    async def in_loop(i):
        async with locks[i]:
            await asyncio.to_thread(all_hold.wait)
            async with locks[(i + 1) % 3]:
                return "done"

    with dg.run() as run:
        calls = [spawn(in_thread), spawn(asyncio.run, in_loop(1)), spawn(asyncio.run, in_loop(2))]
        results = [call.exception() or call.result() for call in calls]
    assert results.count("done") == 2 and len(run.incidents) == 1


@pytest.mark.parametrize("policy", [{}, {"timeout": 60}])
def test_a_child_that_needs_its_callers_lock_is_a_deadlock(policy):
    lock = dg.Lock("db")

    @dg.agent_endpoint(**policy)
    def child():
        with lock:
            pass

    @dg.agent_endpoint
    def parent():
        with lock:
            child()

    with pytest.raises(dg.DeadlockError) as caught:
        parent()
    assert caught.value.incident.chain == ["parent", "child", "db", "parent"]
    assert not lock.locked()


def test_a_holder_that_awaits_its_own_tasks_is_found_by_the_watchdog():
    lock = dg.Lock("db")

    @dg.agent_endpoint(fallback=lambda: "fallback")
    async def child():
        async with lock:
            pass

    @dg.agent_endpoint
    async def parent():
        async with lock:
            return await asyncio.gather(child(), child())

    assert asyncio.run(parent()) == ["fallback", "fallback"]


def test_a_sync_wait_that_blocks_the_holders_event_loop_is_a_deadlock():
    lock = dg.Lock("db")

    async def holder():
        async with lock:
            await asyncio.sleep(0)

    async def blocker():
        with lock:
            pass

    async def main():
        return await asyncio.gather(holder(), blocker(), return_exceptions=True)

    assert [type(result) for result in asyncio.run(main())] == [type(None), dg.DeadlockError]


def test_tasks_and_threads_of_one_activity_are_separate_owners(clock):
    lock, order = dg.Lock("db"), []

    async def use(i):
        async with lock:
            order.append(i)
            await asyncio.sleep(0)
            clock.advance(1)

    @dg.agent_endpoint
    async def node():
        async with lock:
            later = asyncio.create_task(use("later"))
            await auntil(lambda: is_waiting("node", "db"))
            clock.advance(1), clock.advance(1)
        await asyncio.gather(later, *map(use, range(5)))

    with dg.run() as run:
        asyncio.run(node())
    assert order == ["later", 0, 1, 2, 3, 4] and not run.incidents


def test_permits_that_are_passed_to_workers_are_no_deadlock():
    slots, go_on = dg.Semaphore("slots", 2), threading.Event()

    @dg.agent_endpoint
    def submitter(pool):
        for _ in range(5):
            slots.acquire()
            pool.submit(lambda: (go_on.wait(), slots.release()))

    with dg.run() as run, ThreadPoolExecutor(4) as pool:
        call = spawn(submitter, pool)
        until(lambda: is_waiting("submitter"))
        go_on.set()
        call.result()
    assert not run.incidents and not slots.holders


def test_a_lock_left_held_by_earlier_work_on_the_same_thread_is_no_deadlock():
    lock = dg.Lock("db")
    take = dg.agent_endpoint(lambda: lock.acquire(), name="take")
    with dg.run() as run:
        call = spawn(lambda: (take(), take()))
        until(lambda: is_waiting("take"))
        lock.release()
        assert call.result() == (True, True)
    assert not run.incidents


def test_a_wait_with_a_timeout_returns_false_instead_of_deadlocking():
    lock = dg.Lock("db")
    with dg.run() as run, lock:
        assert not lock.acquire(timeout=0.01)
        assert not lock.acquire(blocking=False)
    assert not run.incidents
    with pytest.raises(RuntimeError, match="not held"):
        lock.release()


def test_a_cancelled_waiter_leaves_the_lock_usable():
    lock = dg.Lock("db")

    async def take():
        async with lock:
            return "got it"

    async def main():
        async with lock:
            before, after, patient = (asyncio.create_task(take()) for _ in range(3))
            await asyncio.sleep(0)
            before.cancel()
            await asyncio.sleep(0)
        after.cancel()  # it has been granted the lock, and has not run yet
        return await patient

    assert asyncio.run(main()) == "got it" and not lock.locked()


def test_a_lock_is_never_taken_from_an_abandoned_holder(clock):
    lock, go_on = dg.Lock("db"), Unwakeable()

    @dg.agent_endpoint(timeout=10, fallback=dg.SKIP)
    def writer():
        with lock:
            go_on.wait()

    @dg.agent_endpoint
    def reader():
        with lock:
            return "read"

    spawn(writer)
    until(lock.locked)
    waiting = spawn(reader)
    until(lambda: is_waiting("reader"))
    clock.advance(11)
    clock.advance(1)
    for error in waiting.exception(), spawn(reader).exception():
        assert error.incident.chain == ["reader", "db", "writer"] and "abandoned" in str(error)
    go_on.set()
    until(lambda: not lock.locked())
    assert reader() == "read"


def test_a_holder_that_unwinds_on_its_timeout_passes_the_lock_on(clock):
    lock = dg.Lock("db")

    @dg.agent_endpoint(timeout=5, fallback=dg.SKIP)
    async def writer():
        async with lock:
            await asyncio.sleep(0)
            clock.advance(6)
            await asyncio.Event().wait()

    async def reader():
        async with lock:
            return "read"

    async def main():
        return await asyncio.gather(writer(), reader())

    assert asyncio.run(main()) == [None, "read"]


def test_a_timeout_names_the_holder_that_it_waited_for(clock):
    lock = dg.Lock("db")
    go_on = threading.Event()
    spawn(dg.agent_endpoint(lambda: (lock.acquire(), go_on.wait()), name="hog"))
    until(lock.locked)
    call = spawn(dg.agent_endpoint(lambda: lock.acquire(), name="reader", timeout=5))
    until(lambda: is_waiting("reader"))
    clock.advance(6)
    assert call.exception().incident.chain == ["reader", "db", "hog"]
    go_on.set()


def test_an_incident_is_recorded_where_its_error_is_caught():
    lock, seen = dg.Lock("db"), []

    @dg.agent_endpoint
    def careful():
        with lock, pytest.raises(dg.DeadlockError), lock:
            pass

    with dg.run(on_incident=seen.append) as run:
        careful()
        assert seen == run.incidents != []


def test_opposite_orders_that_have_not_hung_yet_are_logged_once(caplog):
    db, api = dg.Lock("db"), dg.Lock("api")
    with dg.run() as run, caplog.at_level(logging.WARNING, "deadlockguard"):
        for _ in range(3):
            with db, api:
                pass
            with api, db:
                pass
    (message,) = [record.message for record in caplog.records if "Lock order" in record.message]
    assert message.count("test_locks.py:") == 2 and not run.incidents
