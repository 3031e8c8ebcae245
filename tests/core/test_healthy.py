"""Healthy programs that a guard could mistake for stuck ones, or change."""

import asyncio
import contextvars
import cProfile
import gc
import threading
import weakref
from concurrent import futures

import pytest

import deadlockguard as dg
from deadlockguard._core import deadlines
from deadlockguard._core.activity import Activity
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._core.work import endpoint_of
from deadlockguard._cpython import stacks
from tests.support import auntil, is_waiting, run_script, since_3_11, spawn, until


@dg.agent_endpoint
async def reviewer(agrees):
    if agrees:
        dg.provide("scope", "agreed")


@dg.agent_endpoint
async def writer():
    return await dg.await_for("scope", by="reviewer", default="guess")


@pytest.mark.parametrize("start", [lambda call: call, asyncio.create_task, asyncio.gather])
def test_a_producer_may_run_again_while_the_code_that_starts_it_is_busy(clock, start):
    async def something_else():
        await auntil(lambda: is_waiting("writer") or waiter.done())
        await asyncio.to_thread(clock.advance, 1)

    async def main():
        nonlocal waiter
        async with dg.run():
            await start(reviewer(False))
            waiter = asyncio.create_task(writer())
            await asyncio.create_task(something_else())
            await start(reviewer(True))
            return await waiter

    waiter = None
    assert asyncio.run(main()) == "agreed"


def test_a_producer_may_be_given_to_a_pool_again(clock):
    review = dg.agent_endpoint(lambda agrees: agrees and dg.provide("scope", 1), name="reviewer")
    write = dg.agent_endpoint(lambda: dg.wait_for("scope", by="reviewer"), name="writer")
    with dg.run():
        spawn(review, False).result()
        waiter = spawn(write)
        until(lambda: is_waiting("writer") or waiter.done())
        clock.advance(1)
        spawn(review, True)
        assert until(waiter.done) and waiter.result() == 1


async def in_a_group(*calls):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(call) for call in calls]
    return tasks[-1].result()


async def with_a_limit(first, second):
    await first
    return await asyncio.wait_for(second, 20)


async def beside_slow_work(first, second):
    done = asyncio.Event()
    second = asyncio.create_task(second)
    second.add_done_callback(lambda _: done.set())
    return (await asyncio.gather(first, dg.agent_endpoint(done.wait)(), second))[-1]


@pytest.mark.parametrize(
    "both", [pytest.param(in_a_group, marks=since_3_11), with_a_limit, beside_slow_work]
)
def test_a_producer_has_ended_once_the_code_that_starts_it_needs_the_waiter(both):
    with dg.run():
        assert asyncio.run(both(reviewer(False), writer())) == "guess"


@pytest.mark.parametrize(
    "join", [lambda call: futures.wait([call], 20), lambda call: call.result(20)]
)
def test_a_producer_has_ended_once_its_script_only_waits(join):
    with dg.run():
        spawn(asyncio.run, reviewer(False)).result()
        waiter = spawn(asyncio.run, writer())
        join(waiter)
        assert waiter.result(0) == "guess"


def test_calls_of_one_function_may_wait_for_each_other():
    @dg.agent_endpoint
    async def peer(mine, theirs):
        dg.provide(mine, mine)
        return await dg.await_for(theirs, by="peer")

    async def main():
        return await asyncio.gather(peer("a", "b"), peer("b", "a"))

    with dg.run():
        assert asyncio.run(main()) == ["b", "a"]
        with pytest.raises(dg.DeadlockError, match="peer → d → peer"):
            asyncio.run(peer("c", "d"))


def test_a_call_that_schedules_its_successor_does_not_pile_up():
    @dg.agent_endpoint
    async def tick(left, counted):
        if left:
            tasks.append(asyncio.create_task(tick(left - 1, counted)))
            del tasks[:-1]
        else:
            gc.collect()
            work = endpoint_of(tick)  # the watchdog may still hold those of an earlier test
            ticks = [o for o in gc.get_objects() if type(o) is Activity and o.work is work]
            counted.set_result(len(ticks))

    async def main():
        counted = asyncio.Future()
        await tick(20, counted)
        return await counted

    tasks = []
    assert asyncio.run(main()) < 6


def test_an_error_from_a_worker_keeps_its_context_and_frees_the_arguments():
    variable = contextvars.ContextVar("variable")

    @dg.agent_endpoint(timeout=60)
    def fails(argument):
        variable.set("set before failing")
        try:
            raise ValueError
        except ValueError:
            raise KeyError  # noqa: B904

    argument = threading.Event()
    gone = weakref.ref(argument)
    gc.disable()
    try:
        raise OSError
    except OSError:
        try:
            fails(argument)
        except KeyError as error:
            context = type(error.__context__)
        del argument
        until(lambda: gone() is None)
    finally:
        gc.enable()
    assert context is ValueError and variable.get() == "set before failing"


def test_an_unfinished_async_generator_is_closed_quietly_with_its_loop(caplog):
    closed = []

    @dg.agent_endpoint
    async def tokens():
        try:
            yield "first"
        finally:
            await asyncio.sleep(0)
            closed.append(True)

    async def main():
        return await anext(unfinished)

    unfinished = tokens()
    assert asyncio.run(main()) == "first" and closed and not caplog.records


def test_a_generator_that_is_collected_inside_the_guard_does_not_hang_it():
    lock = dg.Lock("db")

    @dg.agent_endpoint(timeout=60)
    def rows():
        with lock:
            yield

    garbage = [rows()]
    next(garbage[0])
    waiter = spawn(dg.agent_endpoint(lock.acquire, name="waiter"))
    until(lambda: is_waiting("waiter"))

    def collect():
        with mutex:
            garbage.clear()

    spawn(collect).result(10)
    assert waiter.result()


@since_3_11
def test_the_timeout_of_code_that_was_left_behind_does_not_cancel_its_caller(clock):
    limits = []

    @dg.agent_endpoint(timeout=1, fallback=lambda: "fallback")
    async def slow_to_unwind():
        async with asyncio.timeout(60) as limit:
            limits.append(limit)
            try:
                await asyncio.to_thread(clock.advance, 2)
                await asyncio.Event().wait()
            finally:
                await asyncio.Event().wait()

    async def main():
        result = await slow_to_unwind()
        limits[0].reschedule(0)
        await auntil(limits[0].expired)
        await asyncio.sleep(0)
        return result

    assert asyncio.run(main()) == "fallback"


def test_blocks_that_end_out_of_order_adopt_no_later_thread():
    def stream():
        with dg.run():
            yield

    first, second = stream(), stream()
    contexts = {first: contextvars.copy_context(), second: contextvars.copy_context()}
    for generator in first, second, first, second:
        contexts[generator].run(next, generator, None)
    assert isinstance(spawn(dg.provide, "scope").exception(), dg.GuardError)


def test_a_guarded_call_works_while_the_process_exits(tmp_path):
    script = """
        import atexit, deadlockguard as dg
        atexit.register(dg.agent_endpoint(timeout=5)(print), "flushed")
    """
    assert run_script(tmp_path, script) == "flushed\n"


def calls_made_by(function):
    """A measure of work that does not depend on the machine."""
    profile = cProfile.Profile()
    profile.runcall(function)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("crowded", ["a semaphore", "values", "timeouts"])
def test_twice_the_crowd_is_twice_the_work(clock, crowded):
    async def main(size):
        semaphore, lock = dg.Semaphore("api", size // 2), dg.Lock("db")

        @dg.agent_endpoint(timeout=1, fallback=dg.SKIP)
        async def member(number):
            if crowded == "values":
                return await dg.await_for(f"part {number}")
            async with semaphore if crowded == "a semaphore" else lock:
                await asyncio.sleep(0)

        async with dg.run(), lock:
            members = asyncio.gather(*map(member, range(size)))
            await asyncio.sleep(0)
            for number in range(size):
                dg.provide(f"part {number}")
                await asyncio.sleep(0)
            if crowded == "timeouts":
                with mutex:  # so that the round is this thread's
                    clock.time += 2
                    deadlines.patrol(clock.time)
            await members

    small, large = (calls_made_by(lambda size=n: asyncio.run(main(size))) for n in (200, 400))
    assert large < 2.5 * small


@pytest.mark.parametrize(("pause", "in_the_guard"), [(0.1, False), (2, True)])
def test_a_coroutine_that_a_busy_machine_holds_up_is_not_blamed(clock, pause, in_the_guard):
    done, started, go_on, threads = asyncio.Event(), threading.Event(), threading.Event(), []

    @dg.agent_endpoint
    async def held_up():
        threads.append(threading.get_ident())
        started.set()
        go_on.wait()
        dg.provide("scope")
        done.set()

    async def main():
        await asyncio.gather(dg.agent_endpoint(done.wait, timeout=0.05)(), held_up())

    with dg.run() as run:
        call = spawn(asyncio.run, main())
        started.wait()
        with runtime.watchdog._one_round, mutex:
            if in_the_guard:
                go_on.set()
                until(lambda: stacks.frames_of(threads[0])[-1].f_code.co_name == "provide")
            clock.time += pause
            deadlines.patrol(clock.time)
        go_on.set()
        call.result()
    assert not run.incidents
