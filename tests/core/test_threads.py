"""Guarded code keeps the guarantees of its threads, and a fence ends at the call."""

import asyncio
import contextvars
import queue
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

import deadlockguard as dg
from deadlockguard._core import calls, deadlines
from deadlockguard._core.activity import current
from deadlockguard._core.runtime import runtime
from deadlockguard._core.settings import Settings
from deadlockguard._core.work import Work, run_work
from deadlockguard._cpython import blocking, pools, stacks
from deadlockguard._cpython.frames import locals_of
from deadlockguard._model.policy import Policy
from deadlockguard.errors import Abandoned
from tests.support import Unwakeable, auntil, run_script, spawn, until


def test_a_thread_that_a_moved_call_starts_is_a_daemon_only_if_it_would_have_been():
    starts = dg.agent_endpoint(timeout=60)(lambda: threading.Thread().daemon)
    assert starts() is False and spawn(starts).result() is True


def test_an_executors_bound_holds_and_abandoned_work_gives_its_slot_back(clock):
    gate, running, most = Unwakeable(), [], []

    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback")
    async def stuck():
        await asyncio.to_thread(lambda: running.append(threading.current_thread()) or gate.wait())

    def counted():
        running.append(None)
        threading.Event().wait(0.01)
        most.append(len(running))
        running.pop()

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        first = asyncio.ensure_future(stuck())
        await auntil(lambda: running)
        queued = asyncio.ensure_future(asyncio.to_thread(lambda: "served"))
        await asyncio.sleep(0)
        clock.advance(6)
        assert (await first, await queued) == ("fallback", "served")
        gate.set()
        left_behind = running.pop()
        await auntil(lambda: not left_behind.is_alive())
        await asyncio.gather(*(asyncio.to_thread(counted) for _ in range(5)))

    asyncio.run(main())
    assert most == [1] * 5


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="It needs POSIX signals.")
def test_a_signal_handlers_exception_reaches_the_caller_as_itself(never):
    class SoftTimeLimitExceeded(Exception):
        pass

    def handler(*_):
        raise SoftTimeLimitExceeded

    @dg.agent_endpoint(timeout=60)
    def work():
        until(lambda: stacks.frames_of(main)[-1].f_code.co_name == "run")
        while not never.wait(0.05):  # Python misses a signal that comes just before it blocks.
            signal.pthread_kill(main, signal.SIGUSR1 if not caught else 0)

    main, caught = threading.get_ident(), []
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("Only the main thread handles signals.")
    earlier = signal.signal(signal.SIGUSR1, lambda *_: caught or caught.append(1) or handler())
    with pytest.raises(SoftTimeLimitExceeded):
        work()
    signal.signal(signal.SIGUSR1, earlier or signal.SIG_IGN)


def test_a_task_that_a_stopped_call_started_goes_on_serving_others(clock):
    served = dg.agent_endpoint(lambda number: dg.heartbeat() or number * 2, name="served")

    async def batcher():
        while True:
            number, answer = await jobs.get()
            answer.set_result(served(number))

    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback")
    async def request(number):
        started[:] = started or [asyncio.create_task(batcher())]
        jobs.put_nowait((number, answer := asyncio.Future()))
        if await answer == 0:
            clock.advance(6)
            await asyncio.Event().wait()
        return answer.result()

    async def main():
        return [await request(number) for number in range(3)]

    jobs, started = asyncio.Queue(), []
    assert asyncio.run(main()) == ["fallback", 2, 4]


def test_a_worker_that_is_busy_for_another_caller_is_not_stopped_with_its_starter(clock):
    gate, busy, go_on, answers = Unwakeable(), threading.Event(), threading.Event(), queue.Queue()

    @dg.agent_endpoint
    def served():
        busy.set()
        go_on.wait()
        dg.heartbeat()
        return "served"

    def worker():
        for _ in range(2):
            answers.put(served())

    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback")
    def request():
        threading.Thread(target=contextvars.copy_context().run, args=(worker,)).start()
        gate.wait()

    call = spawn(request)
    busy.wait()
    clock.advance(6), clock.advance(1)
    go_on.set()
    assert [call.result(20), answers.get(timeout=20), answers.get(timeout=20)] == [
        "fallback",
        "served",
        "served",
    ]
    gate.set()


def test_a_batcher_that_a_stopped_call_started_on_a_lasting_pool_goes_on(clock, never):
    pool, jobs, batchers = ThreadPoolExecutor(1), queue.Queue(), []
    served = dg.agent_endpoint(lambda number: number * 2, name="served")

    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback")
    def request():
        batchers.append(pool.submit(contextvars.copy_context().run, lambda: served(jobs.get())))
        never.wait()

    call = spawn(request)
    until(lambda: jobs.not_empty._waiters and batchers)
    clock.advance(6), clock.advance(1)
    jobs.put(2)
    assert (call.result(20), batchers[0].result(20)) == ("fallback", 4)


@pytest.mark.parametrize("collect", [lambda jobs: jobs, as_completed])
def test_every_job_of_a_batch_on_a_lasting_pool_is_fenced(clock, collect):
    pool, gate, jobs, started = ThreadPoolExecutor(2), Unwakeable(), [], []

    def job():
        started.append(None)
        gate.wait()
        dg.heartbeat()

    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback")
    def request():
        started.append(threading.get_ident())
        jobs.extend(pool.submit(contextvars.copy_context().run, job) for _ in range(2))
        return [each.result() for each in collect(jobs)]

    call = spawn(request)
    until(lambda: len(started) == 3 and stacks.frames_of(started[0])[-1].f_code.co_name == "wait")
    until(lambda: jobs[1:] and (jobs[0]._condition._waiters or jobs[1]._waiters))
    clock.advance(6)
    gate.set()
    assert call.result(20) == "fallback"
    assert [type(each.exception(20)) for each in jobs] == [Abandoned] * 2


def test_a_thread_whose_task_was_cancelled_with_the_call_is_fenced_and_unwound(clock):
    started, fenced = threading.Event(), []

    def job():
        try:
            started.set()
            threading.Event().wait(20)
        except Abandoned:
            fenced.append(current().fenced)

    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback")
    async def request():
        child = asyncio.create_task(asyncio.to_thread(job))
        try:
            await auntil(started.is_set)
            clock.advance(6)
            await asyncio.Event().wait()
        finally:
            child.cancel()  # as a task group does

    assert asyncio.run(request()) == "fallback"
    clock.run_until(lambda: fenced)
    assert fenced == [True]


def test_what_a_background_task_runs_later_is_no_part_of_the_run_that_started_it():
    @dg.agent_endpoint
    async def later():
        return [state.run for state in dg.snapshot() if state.name == "later"]

    async def background():
        await go_on.wait()
        return await later()

    @dg.agent_endpoint
    async def request():
        return [asyncio.create_task(background())]

    async def main():
        (task,) = await request()
        go_on.set()
        return await task

    go_on = asyncio.Event()
    assert asyncio.run(main()) == ["later"]


def test_a_comment_that_mentions_a_prompt_leaves_the_timeout_on(clock):
    items, threads = queue.SimpleQueue(), []

    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback")
    def reader():
        threads.append(threading.get_ident())
        return items.get()  # wait for the next input(s)

    call = spawn(reader)
    until(lambda: threads and blocking.blocked_in(stacks.frames_of(threads[0])) == "a queue")
    clock.advance(6)
    assert call.result(20) == "fallback"
    items.put(None)


def test_reading_a_frame_changes_nothing_that_its_code_can_see():
    class Big:
        pass

    def read(frame):
        spawn(lambda: len(locals_of(frame))).result()

    def keeps_its_locals(model="m"):
        parameters = locals()
        later = sys._getframe()
        read(later)
        return sorted(parameters)

    def frees():
        big = Big()
        alive = weakref.ref(big)
        read(sys._getframe())
        del big
        return alive()

    assert keeps_its_locals() == ["model", "read"] and frees() is None


def test_recursion_costs_two_frames_of_ours_at_each_level():
    @dg.agent_endpoint
    def depth(n):
        return depth(n - 1) if n else len(stacks.thread_frames(sys._getframe()))

    assert depth(50) - depth(0) == 150


def test_code_outside_the_guard_that_blocks_the_loop_is_named_and_nothing_fails(clock):
    gate, started = Unwakeable(), asyncio.Event()

    @dg.agent_endpoint(timeout=5)
    async def healthy():
        started.set()
        for _ in range(5):
            await asyncio.sleep(0)
        return "fine"

    async def other_endpoint():
        blocked.set()
        gate.wait()

    async def main():
        call = asyncio.ensure_future(healthy())
        await started.wait()
        await other_endpoint()
        return await call

    blocked = threading.Event()
    with dg.run() as run:
        call = spawn(asyncio.run, main())
        blocked.wait()
        clock.advance(1)
        threading.Event().wait(0.06)  # A loop counts as blocked by the real clock.
        clock.run_until(lambda: run.incidents, step=3)
        gate.set()
        assert call.result(20) == "fine"
    (incident,) = run.incidents
    assert (incident.chain, incident.action) == (["unguarded code"], "reported")


def test_the_callers_anyio_scope_survives_a_call_that_is_slow_to_unwind(clock):
    anyio = pytest.importorskip("anyio")

    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback")
    async def slow_to_unwind():
        async def child():
            try:
                clock.advance(6)
                await anyio.sleep_forever()
            finally:
                with anyio.CancelScope(shield=True):
                    await go_on.wait()
                cleaned.set()

        async with anyio.create_task_group() as group:
            group.start_soon(child)
            await anyio.sleep_forever()

    async def main():
        with anyio.fail_after(50):
            result = await slow_to_unwind()
            go_on.set()
            await cleaned.wait()
            await asyncio.sleep(0.01)
        return result

    go_on, cleaned = asyncio.Event(), asyncio.Event()
    assert asyncio.run(main()) == "fallback"


def test_no_telemetry_code_runs_on_the_watchdog(never, monkeypatch):
    threads = []
    monkeypatch.setattr(
        runtime.hooks, "on_detection", lambda: lambda _: threads.append(runtime.must_not_wait())
    )
    dg.agent_endpoint(never.wait, timeout=0.01, fallback=dg.SKIP)()
    assert until(lambda: threads) == [False]


@pytest.mark.parametrize("is_queued", [False, True])
def test_the_thread_that_replaces_a_stuck_one_comes_and_is_no_daemon(is_queued):
    gate, running = Unwakeable(), threading.Event()

    @dg.agent_endpoint(timeout=60, fallback=lambda: "fallback")
    async def stuck():
        await asyncio.to_thread(lambda: running.set() or gate.wait())

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        # After a burst, a pool counts more idle threads than it has.
        await asyncio.gather(*(asyncio.to_thread(time.sleep, 0.002) for _ in range(10)))
        first = asyncio.ensure_future(stuck())
        await auntil(running.is_set)
        later = asyncio.to_thread(lambda: threading.Thread().daemon)
        if is_queued:
            later = asyncio.ensure_future(later)
            await asyncio.sleep(0)
        (activity,) = (a for a in list(runtime.live) if a.runs_on is first)
        spawn(deadlines.time_out, activity, "too slow", time.monotonic())  # as the watchdog does
        assert await first == "fallback"
        return await asyncio.wait_for(later, 10)

    try:
        assert asyncio.run(main()) is False
    finally:
        gate.set()


def test_a_job_that_is_detached_can_still_be_failed_and_its_pool_keeps_its_size():
    gate, threads, pool = Unwakeable(), [], ThreadPoolExecutor(1)
    future = pool.submit(lambda: threads.append(threading.current_thread()) or gate.wait())
    (stuck,) = until(lambda: threads)
    try:
        for replace in False, True, True:
            pools.jobs()[stuck.ident].detach(replace=replace)
        pools.jobs()[stuck.ident].fail(error := ValueError())
        assert future.exception(20) is error
        successor = pool.submit(threading.current_thread).result(20)
    finally:
        gate.set()
    until(lambda: not stuck.is_alive())
    assert pool._threads == {successor}


def test_the_exit_waits_for_anothers_job_that_a_stopped_call_waited_for(tmp_path):
    script = """
        import contextvars, time
        from concurrent.futures import ThreadPoolExecutor
        import deadlockguard as dg

        def save():
            time.sleep(1)
            print("saved", flush=True)

        pool = ThreadPoolExecutor(1)
        saving = pool.submit(contextvars.copy_context().run, save)
        dg.agent_endpoint(lambda: saving.result(), timeout=0.1, fallback=dg.SKIP)()
    """
    assert run_script(tmp_path, script) == "saved\n"


def test_a_shielded_call_that_others_await_outlives_the_call_that_started_it(clock):
    @dg.agent_endpoint
    async def load():
        started.set()
        await go_on.wait()
        dg.heartbeat()
        return "loaded"

    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback")
    async def request():
        cache[:] = cache or [asyncio.create_task(load())]
        return await asyncio.shield(cache[0])

    async def main():
        first = asyncio.ensure_future(request())
        await started.wait()
        clock.advance(3)
        second = asyncio.ensure_future(request())
        await asyncio.sleep(0)
        clock.advance(3)
        assert await first == "fallback"
        go_on.set()
        return await second

    cache, started, go_on = [], asyncio.Event(), asyncio.Event()
    assert asyncio.run(main()) == "loaded"


def test_what_a_cancelled_run_leaves_running_keeps_the_runs_deadline(clock):
    started, ended = threading.Event(), threading.Event()

    @dg.agent_endpoint
    def node():
        try:
            started.set()
            threading.Event().wait(20)
        finally:
            ended.set()

    async def main():
        work = run_work("graph", Settings(run_timeout=5))
        run = asyncio.ensure_future(calls.acall(work, asyncio.to_thread, (node,), {}))
        await auntil(started.is_set)
        run.cancel()
        await asyncio.wait([run])
        clock.advance(4)
        assert not ended.wait(0.05)
        clock.run_until(ended.is_set)
        assert any(incident.victim == "node" for incident in block.incidents)

    with dg.run() as block:
        asyncio.run(main())


def test_a_call_that_is_stopped_as_it_starts_is_not_made(clock):
    class SlowToStart(Work):
        def starting(self, *arguments):
            clock.advance(6)

    made = []
    work = SlowToStart("work", own=Policy(timeout=5, in_place=True))
    with pytest.raises(dg.StallError):
        calls.call(work, made.append, ("request",), {})
    assert made == []


def test_a_loop_that_is_only_busy_names_nobody(clock):
    turns, arrived = queue.SimpleQueue(), queue.SimpleQueue()

    @dg.agent_endpoint(timeout=5)
    async def healthy():
        for _ in range(5):
            await asyncio.sleep(0)
        return "fine"

    async def short_turn():
        arrived.put(None)
        turns.get()

    async def main():
        return (await asyncio.gather(healthy(), *(short_turn() for _ in range(10))))[0]

    with dg.run() as run:
        call = spawn(asyncio.run, main())
        for _ in range(10):
            arrived.get()
            clock.advance(2)
            threading.Event().wait(0.06)  # A loop counts as blocked by the real clock.
            turns.put(None)
        assert call.result(20) == "fine" and not run.incidents
