"""Deadlocks on threading and asyncio locks, in code that knows nothing of the guard."""

import asyncio
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import deadlockguard as dg
from tests.core.meeting import Meeting
from tests.support import since_3_11, spawn, until

FALLS_BACK = {"fallback": lambda: "fallback"}


def race(clock, *functions, policy=FALLS_BACK):
    with dg.run() as run:
        calls = [spawn(dg.agent_endpoint(function, **policy)) for function in functions]
        clock.run_until(lambda: all(call.done() for call in calls))
    return run.incidents, [call.exception() or call.result() for call in calls]


@pytest.mark.parametrize("kind", [threading.Lock, threading.RLock])
def test_threads_are_named_with_variables_and_lines_and_all_fall_back(clock, kind):
    db, api, both_hold = kind(), kind(), threading.Barrier(2)

    def analyst():
        with db:
            both_hold.wait()
            with api:
                pass

    def executor():
        with api:
            both_hold.wait()
            with db:
                pass

    def latecomer():
        with db:
            pass

    (incident,), results = race(clock, analyst, executor)
    assert results == ["fallback"] * 2 and incident.kind == "deadlock"
    line = analyst.__code__.co_firstlineno + 3
    party = next(party for party in incident.parties if party.name == "analyst")
    assert (party.holds, party.waits_for) == (["db"], "api")
    assert party.site == f"test_plain_locks.py:{line} in analyst"
    (later,), results = race(clock, latecomer)
    assert results == ["fallback"] and later.victim == "latecomer" and "analyst" in later.chain


class Store:
    def __init__(self):
        self.__lock = threading.Lock()

    def move(self, other, both_hold):
        with self.__lock:
            both_hold.wait()
            other.touch()

    def touch(self):
        with self.__lock:
            pass


def in_one_statement(locks, first, second, both_hold):
    with locks[first], Meet(both_hold), locks[second]:
        pass


def by_hand(locks, first, second, both_hold):
    locks[first].acquire()
    try:
        both_hold.wait()
        locks[second].acquire()
    finally:
        locks[first].release()


def through_methods(locks, first, second, both_hold):
    locks[f"{first} store"].move(locks[f"{second} store"], both_hold)


def in_a_pool(locks, first, second, both_hold):
    ThreadPoolExecutor(1).submit(in_one_statement, locks, first, second, both_hold).result()


def in_a_thread(locks, first, second, both_hold):
    thread = threading.Thread(target=by_hand, args=(locks, first, second, both_hold), daemon=True)
    thread.start()
    thread.join()


class Meet:
    def __init__(self, barrier):
        self.barrier = barrier

    def __enter__(self):
        self.barrier.wait()

    def __exit__(self, *exception):
        pass


@pytest.mark.parametrize(
    "take", [in_one_statement, by_hand, through_methods, in_a_pool, in_a_thread]
)
def test_the_usual_ways_of_taking_a_lock_are_read(clock, take):
    locks = defaultdict(threading.Lock, {"x store": Store(), "y store": Store()})
    locks["x"], locks["y"]
    both_hold = threading.Barrier(2)
    (incident,), results = race(
        clock, lambda: take(locks, "x", "y", both_hold), lambda: take(locks, "y", "x", both_hold)
    )
    assert results == ["fallback"] * 2 and len(incident.resources) == 2


def test_on_the_callers_own_thread_it_is_reported_once(clock):
    lock = threading.Lock()

    @dg.agent_endpoint
    def twice():
        with lock:  # noqa: SIM117
            with lock:
                pass

    with dg.run() as run:
        spawn(twice)
        clock.run_until(lambda: run.incidents)
        clock.advance(1), clock.advance(1)
    assert [(i.chain, i.action) for i in run.incidents] == [
        (["twice", "lock", "twice"], "reported")
    ]


def test_an_async_victim_is_cancelled_and_the_other_finishes(clock):
    db, api, both_hold = asyncio.Lock(), asyncio.Lock(), Meeting()

    async def take(first, second):
        async with first:
            await both_hold.wait()
            async with second:
                return "done"

    async def main():
        analyst = dg.agent_endpoint(take, name="analyst", **FALLS_BACK)
        executor = dg.agent_endpoint(take, name="executor", priority=1)
        return await asyncio.gather(analyst(db, api), executor(api, db))

    (incident,), results = race(clock, lambda: asyncio.run(main()), policy={})
    assert results == [["fallback", "done"]] and incident.victim == "analyst"


def test_a_cycle_of_plain_and_guarded_waits_fails_the_one_that_can_unwind(clock):
    plain, guarded, both_hold = threading.Lock(), dg.Lock("guarded"), threading.Barrier(2)

    def analyst():
        with plain:
            both_hold.wait()
            with guarded:
                return "done"

    def executor():
        with guarded:
            both_hold.wait()
            with plain:
                return "done"

    (incident,), results = race(clock, analyst, executor)
    assert results == ["fallback", "done"] and set(incident.resources) == {"plain", "guarded"}


def let_go(lock):
    lock.release()


def rebinds(box):
    mine = box.spare
    with mine:
        mine = box.x
        box.meet.wait()
        with box.y:
            return mine


def is_rebound_by_another(box):
    with box.shifting:
        box.shift()
        box.meet.wait()
        with box.y:
            pass


def releases(box):
    with box.x:
        box.x.release()
        box.meet.wait()
        with box.y:
            box.x.acquire()


def releases_in_a_helper(box):
    with box.x:
        let_go(box.x)
        box.meet.wait()
        with box.y:
            box.x.acquire()


def waits_with_a_timeout(box):
    with box.spare:
        box.meet.wait()
        if box.y.acquire(timeout=60):
            box.y.release()


@pytest.mark.parametrize(
    "misleading",
    [rebinds, is_rebound_by_another, releases, releases_in_a_helper, waits_with_a_timeout],
)
def test_misleading_source_stops_nothing(clock, misleading):
    """Each seems to hold x, which the test itself holds and gives back in the end."""
    locks = {name: threading.Lock() for name in ("x", "y", "spare", "shifting")}
    box = SimpleNamespace(**locks, meet=threading.Barrier(2), taken=threading.Event())
    box.shift = lambda: setattr(box, "shifting", box.x)

    def other():
        with box.y:
            box.meet.wait()
            box.taken.wait()
            with box.x:
                pass

    with dg.run() as run:
        calls = [spawn(dg.agent_endpoint(misleading, **FALLS_BACK), box)]
        until(lambda: box.meet.n_waiting)
        box.x.acquire()
        calls.append(spawn(dg.agent_endpoint(other, **FALLS_BACK)))
        box.taken.set()
        looks = iter(range(8))
        clock.run_until(lambda: next(looks) == 7)
        box.x.release()
        assert "fallback" not in [call.result() for call in calls]
    assert not run.incidents


@since_3_11
def test_a_wait_under_the_users_own_timeout_is_left_to_it(clock):
    db, api, both_hold, limits = asyncio.Lock(), asyncio.Lock(), Meeting(), []

    async def take(first, second):
        async with first:
            await both_hold.wait()
            async with second:
                return "done"

    async def backs_off():
        try:
            async with asyncio.timeout(60) as limit:
                limits.append(limit)
                await take(db, api)
        except TimeoutError:
            return "backed off"

    async def main():
        both = asyncio.gather(dg.agent_endpoint(backs_off)(), dg.agent_endpoint(take)(api, db))
        for _ in range(8):
            await asyncio.sleep(0)
            await asyncio.to_thread(clock.advance, 0.6)
        limits[0].reschedule(0)
        return await both

    with dg.run() as run:
        assert asyncio.run(main()) == ["backed off", "done"]
    assert not run.incidents


def test_a_timeout_says_which_plain_locks_it_saw(clock):
    db, api = threading.Lock(), threading.Lock()

    def analyst():
        with db, api:
            pass

    with api:
        (incident,), _ = race(clock, analyst, policy={"timeout": 3})
    assert (incident.parties[0].holds, incident.parties[0].waits_for) == (["db"], "api")
