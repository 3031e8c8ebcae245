"""Shared locks against redis-py's Lock, and what one Redis sustains.

python -m benchmarks.shared_speed
"""

import asyncio
import logging
import multiprocessing
import statistics
import time
from contextlib import closing

import redis
import redis.asyncio

import deadlockguard as dg
from deadlockguard.redis import configure
from tests.redis.servers import RedisServer

PAIRS, ROUNDS, SECONDS = 1000, 7, 3
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["deadlockguard.redis"])


def redis_cpu(server):
    used = server.client.info("cpu")
    return used["used_cpu_sys"] + used["used_cpu_user"]


def compare(server, title, ours, theirs):
    """The best of alternating rounds: microseconds for one acquire and release."""
    rounds = {ours: [], theirs: []}
    for _ in range(ROUNDS):
        for loop, times in rounds.items():
            clocks = time.perf_counter, time.process_time, lambda: redis_cpu(server)
            before = [clock() for clock in clocks]
            loop()
            times.append([(c() - b) / PAIRS * 1e6 for c, b in zip(clocks, before, strict=True)])
    best = [map(min, zip(*times, strict=True)) for times in rounds.values()]
    for what, mine, other in zip(("elapsed", "worker CPU", "Redis CPU"), *best, strict=True):
        print(f"{title}, {what}: {mine:.0f} µs, redis-py {other:.0f} µs, {mine / other:.2f}×")


def uncontended(server):
    def repeat(lock):
        def loop():
            for _ in range(PAIRS):
                with lock:
                    pass

        return loop

    def arepeat(lock):
        async def loop():
            for _ in range(PAIRS):
                async with lock:
                    pass

        return lambda: event_loop.run_until_complete(loop())

    ours = dg.Lock("ours", shared=True)
    theirs = redis.Redis.from_url(server.url).lock("theirs", timeout=15)
    compare(server, "sync", repeat(ours), repeat(theirs))
    with closing(asyncio.new_event_loop()) as event_loop:
        client = redis.asyncio.Redis.from_url(server.url)
        compare(server, "async", arepeat(ours), arepeat(client.lock("theirs", timeout=15)))
        event_loop.run_until_complete(client.aclose())


def hammer(url, name, tasks, barrier, results):
    configure(url)
    lock, count = dg.Lock(name, shared=True), 0

    async def task(number):
        nonlocal count
        own = lock if name == "one" else dg.Lock(f"{name}.{number}", shared=True)
        while time.monotonic() < end:
            async with own:
                count += 1

    async def main():
        await asyncio.gather(*map(task, range(tasks)))

    barrier.wait(30)
    end = time.monotonic() + SECONDS
    asyncio.run(main())
    while time.monotonic() < end:
        with lock:
            count += 1
    results.put(count)


def sustained(server, title, names, tasks=0):
    barrier, results = context.Barrier(len(names) + 1), context.Queue()
    for name in names:
        context.Process(
            target=hammer, args=(server.url, name, tasks, barrier, results), daemon=True
        ).start()
    barrier.wait(30)
    before, began = redis_cpu(server), time.monotonic()
    total = sum(results.get(timeout=30) for _ in names)
    cost, rate = (redis_cpu(server) - before) / total, total / (time.monotonic() - began)
    print(f"{title}: {rate:,.0f} acquisitions/s, {cost * 1e6:.0f} µs of Redis CPU each")


def member(url, index, size, rounds, barrier, results):
    logging.disable(logging.CRITICAL)
    configure(url)
    for turn in range(rounds):
        with dg.Lock(f"ring{index}", shared=True):
            barrier.wait(30)
            asked, told = time.monotonic(), 0
            try:
                with dg.Lock(f"ring{(index + 1) % size}", shared=True):
                    pass
            except dg.DeadlockError:
                told = time.monotonic()
        results.put((turn, asked, told))
        barrier.wait(30)


def ring(server, size, rounds=20):
    barrier, results, times = context.Barrier(size), context.Queue(), []
    for index in range(size):
        arguments = server.url, index, size, rounds, barrier, results
        context.Process(target=member, args=arguments, daemon=True).start()
    outcomes = sorted(results.get(timeout=30) for _ in range(size * rounds))
    for first in range(0, len(outcomes), size):
        _, asked, told = zip(*outcomes[first : first + size], strict=True)
        assert sum(map(bool, told)) == 1
        times.append((max(told) - max(asked)) * 1000)
    print(f"ring of {size} workers: {statistics.median(times):.0f} ms, at most {max(times):.0f} ms")


if __name__ == "__main__":
    with RedisServer() as server:
        configure(server.url)
        uncontended(server)
        configure(None)
        own = [f"own{n}" for n in range(8)]
        sustained(server, "8 workers, a lock each", own)
        sustained(server, "8 workers of 100 tasks, a lock each", own, tasks=100)
        sustained(server, "8 workers, one lock", ["one"] * 8)
        sustained(server, "8 workers of 100 tasks, one lock", ["one"] * 8, tasks=100)
        for size in (2, 8, 32):
            ring(server, size)
