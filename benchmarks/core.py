"""The decorator, the lock, detection, import time and memory, each beside its alternative."""

import asyncio
import gc
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from contextlib import contextmanager

from func_timeout import func_timeout
from locklib import SmartLock

import deadlockguard as dg

STATES = {"small": {"n": 1}, "1 MB": {"pages": ["x" * 1000 for _ in range(1000)]}}


def side_by_side(times, *contenders, rounds=15):
    """CPU microseconds a call for each contender: the best of interleaved rounds."""
    best = [float("inf")] * len(contenders)
    for _ in range(rounds):
        for index, contender in enumerate(contenders):
            began = time.process_time()
            contender(times)
            best[index] = min(best[index], (time.process_time() - began) / times * 1e6)
    return best


def compared(work, ours, theirs, target):
    print(f"{work:58} {ours:7.2f} µs  against {theirs:7.2f}  {ours / theirs:.2f}×  (≤ {target}×)")


def sync_decorator(size, state):
    def step(state):
        return state

    guarded = dg.agent_endpoint(timeout=60)(step)
    ours, theirs = side_by_side(
        500,
        lambda times: [guarded(state) for _ in range(times)],
        lambda times: [func_timeout(60, step, (state,)) for _ in range(times)],
    )
    compared(f"sync decorator, {size} state / func_timeout", ours, theirs, 0.5)


def async_decorator(size, state):
    async def step(state):
        return state

    def awaiting(make):
        async def loop(times):
            for _ in range(times):
                await make()
            await asyncio.sleep(0)  # in which the loop clears cancelled timers

        return lambda times: asyncio.run(loop(times))

    guarded = dg.agent_endpoint(timeout=60)(step)
    ours, theirs = side_by_side(
        2000, awaiting(lambda: guarded(state)), awaiting(lambda: asyncio.wait_for(step(state), 60))
    )
    compared(f"async decorator, {size} state / asyncio.wait_for", ours, theirs, 1)


def taking(lock):
    def loop(times):
        for _ in range(times):
            with lock:
                pass

    return loop


def uncontended_lock():
    ours, theirs = side_by_side(
        20_000, dg.agent_endpoint(taking(dg.Lock("db"))), taking(SmartLock())
    )
    compared("uncontended Lock / locklib's SmartLock", ours, theirs, 0.5)


def contended_lock():
    def queue_of(lock, tasks):
        async def take():
            async with lock:
                await asyncio.sleep(0)

        async def crowd():
            await asyncio.gather(*(take() for _ in range(tasks)))

        asyncio.run(crowd())

    for tasks in 100, 10_000:
        ours, theirs = side_by_side(
            tasks,
            lambda n: queue_of(dg.Lock("db"), n),
            lambda n: queue_of(asyncio.Lock(), n),
            rounds=5,
        )
        work = f"a task through a Lock with {tasks} waiting / asyncio.Lock"
        print(f"{work:58} {ours:7.2f} µs  against {theirs:7.2f}")


def generator():
    (ours,) = side_by_side(20_000, lambda times: list(dg.agent_endpoint(count)(times)))
    print(f"{'an item of a guarded generator':58} {ours:7.2f} µs")


def count(times):
    yield from range(times)


@contextmanager
def other_activities(number):
    loop, release = asyncio.new_event_loop(), asyncio.Event()
    idle = dg.agent_endpoint(timeout=3600)(release.wait)
    tasks = [loop.create_task(idle()) for _ in range(number)]
    thread = threading.Thread(target=loop.run_until_complete, args=(asyncio.wait(tasks),))
    thread.start()
    while len(dg.snapshot()) < number:
        time.sleep(0.1)
    yield
    loop.call_soon_threadsafe(release.set)
    thread.join()
    loop.close()


def ring(size):
    """Wall seconds from the wait that closes a ring until its victim, an earlier waiter, knows."""
    locks, all_hold = [dg.Lock(f"lock{i}") for i in range(size)], threading.Barrier(size)
    times = []

    def agent(i):
        with locks[i]:
            all_hold.wait()
            if i == 0:
                while sum(lock.queue.size for lock in locks) < size - 1:
                    time.sleep(0.005)
                time.sleep(0.01)
                times.append(time.perf_counter())
            try:
                with locks[(i + 1) % size]:
                    pass
            except dg.DeadlockError:
                times.append(time.perf_counter())

    agents = [dg.agent_endpoint(agent, priority=-(i == size // 2)) for i in range(size)]
    threads = [threading.Thread(target=agents[i], args=(i,)) for i in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    closed, told = times
    return told - closed


def detection():
    with other_activities(10_000):
        times = sorted(ring(100) * 1000 for _ in range(31))
    work = "closing wait to victim told, ring of 100, 10,000 live"
    print(f"{work:58} {statistics.median(times):7.2f} ms  median; worst {times[-1]:.2f}  (< 1 ms)")


def import_time():
    """With cached bytecode, as in an installed package."""
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        for code in "import deadlockguard", "from deadlockguard import agent_endpoint, Lock, guard":
            timed = f"from time import perf_counter as now; t = now(); {code}; print(now() - t)"
            command = [sys.executable, "-c", timed]
            times = [float(subprocess.check_output(command, env=env)) for _ in range(9)]
            print(f"{code:58} {statistics.median(times) * 1000:7.2f} ms  (< 100 ms)")


def memory():
    async def bytes_each(wrap, number=5000):
        release = asyncio.Event()
        idle = wrap(release.wait)
        await wrap(asyncio.sleep)(0)  # whatever happens once is not counted
        gc.collect()
        tracemalloc.start()
        tasks = [asyncio.create_task(idle()) for _ in range(number)]
        await asyncio.sleep(0)
        gc.collect()
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        release.set()
        await asyncio.wait(tasks)
        return used / number

    added = asyncio.run(bytes_each(dg.agent_endpoint(timeout=3600)))
    added -= asyncio.run(bytes_each(lambda function: function))
    print(f"{'memory added to a live async call':58} {added:7.0f} bytes  (< 2048)")


if __name__ == "__main__":
    logging.getLogger("deadlockguard").disabled = True
    for size, state in STATES.items():
        sync_decorator(size, state)
        async_decorator(size, state)
    for measure in uncontended_lock, contended_lock, generator, detection, import_time, memory:
        measure()
