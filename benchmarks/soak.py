"""Many runs at once, with faults injected. Exits with 1 unless every one ends as it should.

python benchmarks/soak.py [--runs 100000] [--at-once 1000] [--seed 0]
"""

import argparse
import asyncio
import gc
import logging
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import deadlockguard as dg

LONG = 600
SHORT = 0.05
THREADS = 100

guarded = dg.agent_endpoint(timeout=LONG)
falls_back = dg.agent_endpoint(timeout=LONG, fallback=lambda: "fallback")
times_out = dg.agent_endpoint(timeout=SHORT, fallback=lambda: "fallback")
#: Contended by all the healthy runs, which take them in one order.
API, DB = dg.Semaphore("api", 8), dg.Lock("db")

#: Each scenario with its weight, its result and the kinds of the incidents that it must give.
SCENARIOS = []


def scenario(weight, result, *kinds):
    return lambda function: SCENARIOS.append((function, weight, result, list(kinds)))


def raised(function, *args):
    try:
        return function(*args)
    except BaseException as error:
        return type(error)


@scenario(20, "fine")
def healthy(release):
    @guarded
    def step():
        with API, DB:
            dg.provide("result", "fine")
        return dg.wait_for("result")

    return step()


@scenario(40, "fine")
async def healthy_async(release):
    @guarded
    async def producer():
        async with API, DB:
            dg.provide("result", "fine")

    return (await asyncio.gather(guarded(dg.await_for)("result", by="producer"), producer()))[0]


@scenario(5, [0, 1, 2])
def healthy_stream(release):
    return list(guarded(lambda: (yield from range(3)))())


@scenario(3, ["done", "fallback"], "deadlock")
def deadlock(release):
    x, y, both_hold = dg.Lock("x"), dg.Lock("y"), threading.Barrier(2)

    @falls_back
    def take(first, second):
        with first:
            both_hold.wait()
            with second:
                return "done"

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(copy_context().run, take, x, y)
        return sorted([take(y, x), other.result()])


async def cross(x, y):
    both_hold = asyncio.Barrier(2)

    @falls_back
    async def take(first, second):
        async with first:
            await both_hold.wait()
            async with second:
                return "done"

    return sorted(await asyncio.gather(take(x, y), take(y, x)))


@scenario(6, ["done", "fallback"], "deadlock")
async def deadlock_async(release):
    return await cross(dg.Lock("x"), dg.Lock("y"))


@scenario(0.2, ["done", "fallback"], "deadlock")
async def deadlock_on_plain_locks(release):
    return await cross(asyncio.Lock(), asyncio.Lock())


@scenario(3, "fallback", "timeout")
def hang(release):
    return times_out(release.wait)()


@scenario(6, "fallback", "timeout")
async def hang_async(release):
    return await times_out(asyncio.Event().wait)()


@scenario(2, ZeroDivisionError, "timeout")
def raising_fallback(release):
    return raised(dg.agent_endpoint(release.wait, timeout=SHORT, fallback=lambda: 1 / 0))


@scenario(0.5, "fallback", "timeout")
def stuck_callback(release):
    with dg.run(on_incident=lambda incident: release.wait()):
        return times_out(release.wait)()


def fail_holding_locks(error):
    with API, DB:
        raise error


@scenario(3, KeyError)
def exception(release):
    return raised(falls_back(fail_holding_locks), KeyError())


@scenario(3, KeyboardInterrupt)
def interrupt(release):
    return raised(falls_back(fail_holding_locks), KeyboardInterrupt())


@scenario(6, True)
async def cancellation(release):
    @falls_back
    async def step():
        async with API:
            await asyncio.Event().wait()

    task = asyncio.create_task(step())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled()


async def one_run(chosen, pool, tally):
    function, _, expected, kinds = chosen
    release = threading.Event()  # lets the threads that were left behind end afterwards
    try:
        async with dg.run() as run:
            if asyncio.iscoroutinefunction(function):
                result = await function(release)
            else:
                call = pool.submit(copy_context().run, function, release)
                result = await asyncio.wrap_future(call)
    except Exception as error:
        result = error
    release.set()
    if (result, [incident.kind for incident in run.incidents]) == (expected, kinds):
        tally[function.__name__] += 1
    else:
        tally["wrong"] += 1
        print(f"{function.__name__} gave {result!r} and {run.incidents}")


async def soak(runs, at_once, rng, tally):
    plan = iter(rng.choices(SCENARIOS, [weight for _, weight, *_ in SCENARIOS], k=runs))

    async def lane():
        for chosen in plan:
            await one_run(chosen, pool, tally)

    with ThreadPoolExecutor(THREADS) as pool:
        await asyncio.wait_for(asyncio.gather(*(lane() for _ in range(at_once))), LONG + runs / 100)


def level():
    """Threads and allocated blocks, once the idle workers have ended."""
    end = time.monotonic() + 20
    while threading.active_count() > 2 and time.monotonic() < end:
        time.sleep(0.1)
    gc.collect()
    return threading.active_count(), sys.getallocatedblocks()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("--runs", 100_000), ("--at-once", 1000), ("--seed", 0):
        parser.add_argument(name, type=int, default=default)
    args = parser.parse_args()
    logging.getLogger("deadlockguard").disabled = True
    rng, tally, began, levels = random.Random(args.seed), Counter(), time.monotonic(), []
    for share in 0.2, 0.8:  # the first part fills the caches
        asyncio.run(soak(round(args.runs * share), args.at_once, rng, tally))
        levels.append(level())
    (_, before), (threads, after) = levels
    print(dict(tally))
    print(f"{args.runs} runs in {time.monotonic() - began:.0f} s, {tally['wrong']} wrong")
    print(f"afterwards: {threads} threads, {dg.stuck_threads()} stuck, {after - before:+} blocks")
    return bool(tally["wrong"] or threads > 2 or dg.snapshot() or after - before > 2000)


if __name__ == "__main__":
    sys.exit(main())
