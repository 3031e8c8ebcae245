"""What `_cpython` assumes of the standard library's private names."""

import asyncio
import contextlib
import contextvars
import sys
import threading
import weakref
from concurrent import futures
from functools import partial

import pytest

import deadlockguard as dg
from deadlockguard._core import contexts
from deadlockguard._core.activity import current
from deadlockguard._cpython import lock_wrappers, pools, stacks, tasks
from deadlockguard._cpython.import_hook import ImportWatcher
from tests.support import auntil, run_script, since_3_11, spawn, until


def in_a_loop(test):
    def run():
        asyncio.run(test())

    return run


async def suspended(coroutine):
    task = asyncio.create_task(coroutine)
    await auntil(lambda: tasks.awaited_by(task))
    return task


def test_threads_and_pool_threads_tell_whose_context_they_run_in(never):
    with dg.run():
        block, context = current(), contextvars.copy_context
        thread = threading.Thread(target=context().run, args=(never.wait,), daemon=True)
        thread.start()
        future = futures.ThreadPoolExecutor(1).submit(partial(context().run, never.wait))
        worker = until(lambda: pools.threads_by_future().get(future))
        assert {runs_on for runs_on, _ in contexts.owners(block)} == {thread.ident, worker}


def test_a_pool_thread_without_work_is_idle():
    with futures.ThreadPoolExecutor(1) as pool:
        worker = pool.submit(threading.get_ident).result()
        until(lambda: pools.is_idle(stacks.frames_of(worker)))
    assert not pools.is_idle(stacks.frames_of(threading.get_ident()))


@in_a_loop
async def test_a_task_tells_whose_context_it_runs_in():
    with dg.run():
        assert contexts.task_activity(asyncio.create_task(asyncio.sleep(0))) is current()


@in_a_loop
async def test_a_task_tells_which_tasks_it_waits_for():
    async def awaiting(awaitable):
        await awaitable

    async def grouping():
        async with asyncio.TaskGroup() as group:
            members.append(group.create_task(asyncio.Event().wait()))

    other, members = await suspended(asyncio.Event().wait()), []
    for wait in other, asyncio.gather(other), asyncio.wait([other]):
        assert tasks.joined_by(await suspended(awaiting(wait))) == [other]
    if sys.version_info >= (3, 11):
        assert tasks.joined_by(await suspended(grouping())) == members
    for options in {"timeout": 60}, {"return_when": asyncio.FIRST_COMPLETED}:
        task = await suspended(asyncio.wait([other], **options))
        assert (tasks.joined_by(task), tasks.joined_by(task, timed=True)) == (
            [],
            [other],
        )
    limited = await suspended(asyncio.wait_for(other, 60))
    assert tasks.joined_by(limited, timed=True) == [other]


@in_a_loop
async def test_a_task_tells_which_pool_future_it_waits_for():
    async def awaiting():
        await asyncio.wrap_future(future)

    future = futures.Future()
    assert tasks.joined_by(await suspended(awaiting())) == [future]


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_thread_tells_what_it_waits_for(never, timeout):
    future, other = futures.Future(), threading.Thread(target=never.wait, daemon=True)
    other.start()
    waits = {
        other.join: other.ident,
        future.result: future,
        partial(futures.wait, [future]): future,
    }
    for wait, part in waits.items():
        thread = threading.Thread(target=wait, args=(timeout,), daemon=True)
        thread.start()
        frames = partial(stacks.frames_of, thread.ident)
        assert until(lambda frames=frames: tasks.joined_in(frames(), timed=True)) == [part]
        assert tasks.joined_in(frames()) == ([] if timeout else [part])
    future.set_result(None)


def test_a_thread_that_runs_a_loop_waits_for_its_main_task():
    async def main():
        return tasks.joined_in(stacks.frames_of(threading.get_ident())) == [asyncio.current_task()]

    assert asyncio.run(main())
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        assert loop.run_until_complete(main())


@in_a_loop
async def test_a_task_can_be_woken_before_what_it_awaits():
    class Once:
        def __await__(self):
            future._asyncio_future_blocking = True
            yield future

    async def awaiting():
        await Once()

    future = asyncio.Future()
    task = await suspended(awaiting())
    asyncio.get_running_loop().call_soon(tasks.force_awake, task)
    await asyncio.sleep(0)
    assert task.done() and not future.done()


@since_3_11
@in_a_loop
async def test_a_timeout_and_a_task_group_can_be_made_to_cancel_another_task():
    async def fails():
        await go_on.wait()
        raise KeyError

    async def limited():
        async with asyncio.timeout(None) as limit:
            triggers.append(partial(limit.reschedule, 0))
            await asyncio.Event().wait()

    async def grouped():
        async with asyncio.TaskGroup() as group:
            group.create_task(fails())
            triggers.append(go_on.set)
            await asyncio.Event().wait()

    go_on, triggers = asyncio.Event(), []
    for coroutine in limited(), grouped():
        first, other = await suspended(coroutine), await suspended(asyncio.Event().wait())
        tasks.hand_over(coroutine, other)
        triggers.pop()()
        await auntil(other.cancelled)
        assert not first.done()
        first.cancel()
        await asyncio.gather(first, return_exceptions=True)


def test_wrappers_tell_their_locks():
    @contextlib.contextmanager
    def manager():
        yield

    lock, alock = threading.Lock(), asyncio.Lock()
    assert lock_wrappers.lock_of(threading.Condition(lock)) is lock
    assert lock_wrappers.lock_of(asyncio.Condition(alock)) is alock
    assert lock_wrappers.generator_of(manager()).f_code.co_name == "manager"
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock)
        assert lock_wrappers.entered_on(stack) == [lock]


@pytest.mark.parametrize(
    "enter",
    [
        lambda lock: threading.Condition(lock).__enter__(),
        lambda lock: contextlib.ExitStack().enter_context(lock),
    ],
)
def test_a_frame_tells_which_lock_it_is_entering(enter):
    lock, threads = threading.Lock(), []
    with lock:
        spawn(lambda: threads.append(threading.get_ident()) or enter(lock))
        until(
            lambda: threads and lock_wrappers.entering_in(stacks.frames_of(threads[0])[-1]) is lock
        )


@pytest.mark.parametrize("pool", ["None", "ThreadPoolExecutor()"])
def test_a_detached_thread_holds_up_neither_its_loop_nor_the_exit(tmp_path, pool):
    """Other loops, such as uvloop, have a default pool that bears no mark of asyncio's."""
    script = f"""
        import asyncio, threading, deadlockguard as dg
        from concurrent.futures import ThreadPoolExecutor

        @dg.agent_endpoint(timeout=0.5, fallback=lambda: "fallback")
        async def stuck():
            if pool := {pool}:
                asyncio.get_running_loop().set_default_executor(pool)
            await asyncio.to_thread(threading.Event().wait)

        def outlive_the_main_thread():
            threading.main_thread().join()
            threading.Event().wait(0.1)
            print("still joined")

        threading.Thread(target=outlive_the_main_thread).start()
        print(asyncio.run(stuck()))
    """
    assert run_script(tmp_path, script, timeout=20) == "fallback\nstill joined\n"


def test_the_size_of_an_event_loops_pool_is_known_once_it_has_one():
    async def main():
        loop = asyncio.get_running_loop()
        before = pools.default_pool_size(loop)
        loop.set_default_executor(futures.ThreadPoolExecutor(3))
        return before, pools.default_pool_size(loop)

    assert asyncio.run(main()) == (None, 3)


def test_pools_can_be_read_while_one_starts_a_thread(never):
    def at_every_line(frame, event, arg):
        if len(started) < 10 and frame.f_code.co_filename in (pools.__file__, weakref.__file__):
            start_a_thread()
        return at_every_line

    def start_a_thread():
        started.append(futures.ThreadPoolExecutor(1))
        return started[-1].submit(never.wait)

    started = []
    until(start_a_thread().running)
    sys.settrace(at_every_line)
    try:
        items = pools.jobs()
    finally:
        sys.settrace(None)
    assert items and len(started) > 1


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="Such finders ended with Python 3.11.")
@pytest.mark.filterwarnings("ignore::ImportWarning")
def test_a_watched_import_passes_over_a_finder_of_the_old_kind(monkeypatch):
    class OldFinder:
        def find_module(self, name, path=None):
            return None

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, OldFinder()])
    ImportWatcher(["not_installed"], lambda: None)
    with pytest.raises(ModuleNotFoundError):
        __import__("not_installed")
