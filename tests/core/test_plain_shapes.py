"""The many ordinary ways to write one deadlock, and code that only looks like one."""

import asyncio
import subprocess
import sys
import threading
from concurrent import futures
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass

import pytest

import deadlockguard as dg
from deadlockguard._core.runtime import runtime
from deadlockguard._cpython import stacks
from deadlockguard._waits.plain import claims, looks
from tests.core.meeting import Meeting
from tests.core.test_plain_locks import FALLS_BACK, race
from tests.support import spawn, until


@contextmanager
def holding(lock):
    with lock:
        yield


@contextmanager
def holding_by_hand(lock):
    lock.acquire()
    try:
        yield
    finally:
        lock.release()


class Holding:
    def __init__(self, lock):
        self._lock = lock

    def __enter__(self):
        self._lock.acquire()
        return self

    def __exit__(self, *exception):
        self._lock.release()


@dataclass
class Delegating:
    lock: object

    def acquire(self):
        return self.lock.acquire()

    def __enter__(self):
        self.acquire()

    def __exit__(self, *exception):
        self.lock.release()


class Registry:
    def __init__(self, **locks):
        self._locks, self._guard = locks, threading.Lock()

    def lock_for(self, key):
        with self._guard:
            lock = self._locks.setdefault(key, threading.Lock())
        return lock

    @property
    def first(self):
        return self._locks["first"]

    @contextmanager
    def locked(self, key="first"):
        with self.lock_for(key):
            yield


def wrapped_in(manager):
    def take(first, second, meet):
        with manager(first):
            meet.wait()
            with manager(second):
                pass

    return pytest.param(take, id=manager.__name__)


def made_earlier(manager):
    def take(first, second, meet):
        one, other = manager(first), manager(second)
        with one:
            meet.wait()
            with other:
                pass

    return pytest.param(take, id=f"an earlier {manager.__name__}")


def from_a_registry(first, second, meet):
    registry = Registry(first=first, second=second)
    with registry.first:
        meet.wait()
        with registry.lock_for("second"):
            pass


def through_a_method(first, second, meet):
    registry = Registry(first=first, second=second)
    with registry.locked():
        meet.wait()
        with registry.locked(key="second"):
            pass


def on_a_stack(first, second, meet):
    with ExitStack() as stack:
        stack.enter_context(first)
        meet.wait()
        stack.enter_context(second)


def without_try(first, second, meet):
    first.acquire()
    meet.wait()
    second.acquire(blocking=True)
    second.release()
    first.release()


def on_a_condition(first, second, meet):
    if first.acquire(timeout=5):
        meet.wait()
        if second.acquire():
            second.release()
        first.release()


def briefly(lock):
    lock.acquire()
    try:
        pass
    finally:
        lock.release()


def in_a_helper(first, second, meet):
    with first:
        meet.wait()
        briefly(second)


def by_position(first, second, meet):
    forks, seat = [second, first], 1
    with forks[seat]:
        meet.wait()
        with forks[(seat + 1) % len(forks)]:
            pass


def beside_its_data(first, second, meet):
    shared = {"lock": first}
    with shared["lock"]:
        shared["count"] = meet.wait()
        with second:
            pass


def on_one_line(first, second, meet):
    first.acquire(); meet.wait(); second.acquire()  # noqa: E702  # fmt: skip
    second.release(); first.release()  # noqa: E702  # fmt: skip


def over_several_lines(first, second, meet):
    with (
        first,
        holding(threading.Lock()),
    ):
        meet.wait()
        with (
            threading.Lock(),
            second,
        ):
            pass


class Private:
    def __init__(self, first, second):
        self.__first, self.__second = first, second

    def take(self, meet):
        def inner():
            with self.__first:
                meet.wait()
                with self.__second:
                    pass

        inner()


def by_private_names(first, second, meet):
    Private(first, second).take(meet)


def behind_a_wait(first, second, meet):
    with first:
        meet.wait()
        futures.wait([futures.ThreadPoolExecutor(1).submit(briefly, second)])


@pytest.mark.parametrize(
    "take",
    [
        *map(wrapped_in, [holding, holding_by_hand, Holding, Delegating]),
        *map(made_earlier, [holding, Holding, threading.Condition]),
        *(from_a_registry, through_a_method, on_a_stack, without_try, on_a_condition, in_a_helper),
        *(by_position, beside_its_data, behind_a_wait),
        *(on_one_line, over_several_lines, by_private_names),
    ],
)
@pytest.mark.parametrize("kind", [threading.Lock, threading.RLock])
def test_threads(clock, kind, take):
    db, api, meet = kind(), kind(), threading.Barrier(2)
    (incident,), results = race(clock, lambda: take(db, api, meet), lambda: take(api, db, meet))
    assert results == ["fallback"] * 2 and len(incident.resources) == 2


def test_a_helper_is_reported_by_its_callers_name_and_line(clock):
    db, api, meet = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def analyst():
        with holding(db):
            meet.wait()
            with holding(api):
                pass

    def executor():
        with Holding(api):
            meet.wait()
            with Holding(db):
                pass

    (incident,), _ = race(clock, analyst, executor)
    assert {(p.name, p.waits_for, p.site) for p in incident.parties} == {
        (f.__name__, lock, f"test_plain_shapes.py:{f.__code__.co_firstlineno + 3} in {f.__name__}")
        for f, lock in [(analyst, "api"), (executor, "db")]
    }


def test_no_literal_of_the_source_is_in_an_incident(clock):
    db, api, meet = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def take(registry, table):
        with registry.locked("postgres://app:SECRET@db"):
            meet.wait()
            with table["SECRET"]:
                pass

    def taking(first, second):
        given = Registry(**{"postgres://app:SECRET@db": first}), {"SECRET": second}
        return lambda: take(*given)

    (incident,), _ = race(clock, taking(db, api), taking(api, db))
    assert len(incident.resources) == 2 and "SECRET" not in f"{incident} {incident.to_dict()}"


@asynccontextmanager
async def aholding(lock):
    async with lock:
        yield


async def abriefly(lock):
    await lock.acquire()
    lock.release()


async def awrapped(first, second, meet):
    async with aholding(first):
        await meet.wait()
        async with aholding(second):
            pass


async def aconditions(first, second, meet):
    one, other = asyncio.Condition(first), asyncio.Condition(second)
    async with one:
        await meet.wait()
        async with other:
            pass


async def astacked(first, second, meet):
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(first)
        await meet.wait()
        await stack.enter_async_context(second)


async def in_a_group(first, second, meet):
    async with first, asyncio.TaskGroup() as group:
        await meet.wait()
        group.create_task(abriefly(second))


async def in_a_wait(first, second, meet):
    async with first:
        await meet.wait()
        await asyncio.wait([asyncio.create_task(abriefly(second))])


@pytest.mark.parametrize("take", [awrapped, aconditions, astacked, in_a_group, in_a_wait])
def test_tasks(clock, take):
    if take is in_a_group and sys.version_info < (3, 11):
        pytest.skip("Task groups are new in Python 3.11.")

    async def main():
        db, api, meet = asyncio.Lock(), asyncio.Lock(), Meeting()
        guarded = dg.agent_endpoint(take, **FALLS_BACK)
        return await asyncio.gather(guarded(db, api, meet), guarded(api, db, meet))

    (incident,), results = race(clock, lambda: asyncio.run(main()), policy={})
    assert set(*results) == {None, "fallback"} and incident.kind == "deadlock"


def test_it_is_named_within_a_second_even_after_a_late_heartbeat(clock, monkeypatch):
    # The rest after a look follows its real cost, which the threads of earlier tests raise.
    monkeypatch.setattr(looks, "_DUTY", 0)
    clock.advance(1)
    lock, beat, threads = threading.Lock(), threading.Event(), []

    @dg.agent_endpoint(**FALLS_BACK)
    def twice():
        beat.wait()
        dg.heartbeat()
        with lock:
            threads.append(threading.get_ident())
            with lock:
                pass

    with dg.run() as run:
        call = spawn(twice)
        until(dg.snapshot)
        clock.advance(0)
        clock.time += 0.05
        beat.set()
        until(lambda: threads and claims.wanted_in(stacks.frames_of(threads[0])))
        began = clock.time
        while not run.incidents and clock.time < began + 1:
            with runtime.watchdog._one_round:
                due = runtime.watchdog.due
            clock.advance(max(due - clock.time, 0.01))  # only when it asks to be woken
        assert clock.time < began + 1 and call.result() == "fallback"


def test_a_program_that_is_given_on_the_command_line():
    program = """if True:
        import threading, deadlockguard as dg
        lock = threading.Lock()
        @dg.agent_endpoint(fallback=lambda incident: print(incident.chain))
        def twice():
            with lock:
                with lock:
                    pass
        twice()
    """
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=20)
    assert output == "['twice', 'lock', 'twice']\n"


@contextmanager
def only_at_first(lock):
    with lock:
        pass
    yield


@contextmanager
def only_if(lock, wanted=False):
    if wanted:
        with lock:
            yield
    else:
        yield


class PassesThrough(Holding):
    def __enter__(self):
        self._lock.acquire()
        self._lock.release()

    def __exit__(self, *exception):
        pass


class Unlocks(Holding):
    def unlock(self):
        self._lock.release()

    def __exit__(self, *exception):
        if self is None:
            self._lock.release()


def unlocked_early(x, y, meet):
    with Unlocks(x) as hold:
        hold.unlock()
        meet.wait()
        with y:
            pass


def released_on_an_earlier_lap(x, y, meet):
    x.acquire()
    for lap in range(2):
        if lap:
            meet.wait()
            with y:
                return
        x.release()


def handed_over(x, y, meet):
    x.acquire()
    spawn(x.release).result()
    meet.wait()
    with y:
        x.acquire()
        x.release()


def taken_off_the_stack(x, y, meet):
    with ExitStack() as stack:
        stack.enter_context(x)
        stack.close()
        meet.wait()
        with y:
            pass


def seems_inside(manager):
    def take(x, y, meet):
        with manager(x):
            meet.wait()
            with y:
                pass

    return pytest.param(take, id=manager.__name__)


@pytest.mark.parametrize(
    "misleading",
    [
        *map(seems_inside, [only_at_first, only_if, PassesThrough]),
        *(unlocked_early, released_on_an_earlier_lap, handed_over, taken_off_the_stack),
    ],
)
def test_a_lock_that_only_seems_to_be_held_stops_nothing(clock, misleading):
    x, y, meet, looks = threading.Lock(), threading.Lock(), threading.Barrier(2), iter(range(8))

    def other():
        with y:
            meet.wait()
            with x:
                pass

    with dg.run() as run:
        calls = [spawn(dg.agent_endpoint(misleading, **FALLS_BACK), x, y, meet)]
        until(lambda: meet.n_waiting)
        x.acquire()
        calls.append(spawn(dg.agent_endpoint(other, **FALLS_BACK)))
        clock.run_until(lambda: next(looks) == 7)
        x.release()
        assert [call.result() for call in calls] == [None, None]
    assert not run.incidents
