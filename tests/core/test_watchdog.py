import asyncio
import contextvars
import gc
import logging
import pickle
import queue
import socket
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import deadlockguard as dg
from deadlockguard._core import diagnosis
from deadlockguard._core.runtime import runtime
from tests.support import Unwakeable, run_script, spawn, until


def test_progress_postpones_idle_timeout(clock):
    child = dg.agent_endpoint(lambda: clock.advance(4), name="child")

    @dg.agent_endpoint(idle_timeout=5, fallback=lambda incident: (incident.kind, pages))
    def reader():
        for progress in dg.heartbeat, child, dg.heartbeat, lambda: None:
            progress()
            pages.append(None)
            clock.advance(4)

    pages = []
    assert reader() == ("stall", [None] * 4)


@pytest.mark.parametrize("what", ["a socket read", "a queue", "a future"])
def test_long_silence_is_reported_once_and_the_run_goes_on(clock, what):
    ours, theirs = socket.socketpair()
    items, future = queue.Queue(), Future()

    @dg.agent_endpoint
    def reader():
        if what == "a socket read":
            return ours.recv(1)
        return items.get() if what == "a queue" else future.result()

    with dg.run() as run, ours, theirs:
        call = spawn(dg.agent_endpoint(lambda: reader(), name="caller"))
        until(lambda: "reader" in [state.name for state in dg.snapshot()])
        threading.Event().wait(0.05)  # nothing can signal that a thread has blocked
        clock.advance(299)
        assert not run.incidents
        clock.advance(2), clock.advance(400)
        theirs.send(b"x"), items.put(b"x"), future.set_result(b"x")
        assert call.result() == b"x"
    (incident,) = run.incidents
    assert (incident.kind, incident.chain, incident.action) == ("stall", ["reader"], "reported")
    assert f"is blocked in {what}" in str(incident)


# One look alone is what the watchdog gets after a pause of the whole process.
@pytest.mark.parametrize(("looks", "named"), [(8, [["blocker"]]), (1, [])])
def test_a_blocked_event_loop_is_laid_to_its_blocker_and_not_a_sibling(clock, looks, named):
    @dg.agent_endpoint(timeout=5)
    async def innocent():
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        return "fine"

    @dg.agent_endpoint
    async def blocker():
        for _ in range(looks):
            spawn(clock.advance, 6).result()

    async def main():
        return await asyncio.gather(innocent(), blocker())

    with dg.run() as run:
        assert asyncio.run(main()) == ["fine", None]
    assert [incident.chain for incident in run.incidents] == named
    assert all("blocks the event loop" in str(incident) for incident in run.incidents)


def test_an_import_that_blocks_the_event_loop_gets_its_own_fix(clock, tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import sys\nsys.take_long()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.take_long", lambda: spawn(clock.advance, 6).result(), raising=False)

    @dg.agent_endpoint(timeout=5)
    async def lazy():
        __import__("slow_to_import")

    with pytest.raises(dg.StallError, match=r"(?s)with an import.*as the program starts"):
        asyncio.run(lazy())


def test_a_late_result_from_a_blocked_loop_is_dropped(clock):
    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback")
    async def blocker():
        clock.advance(6)
        return "late"

    async def main():
        return await blocker(), await asyncio.sleep(0.01, "not cancelled")

    assert asyncio.run(main()) == ("fallback", "not cancelled")


def test_a_snapshot_shows_holds_waits_and_heartbeats(clock):
    db = dg.Lock("db")

    @dg.agent_endpoint
    def analyst():
        with db:
            dg.heartbeat("page 12 of 40")
            dg.wait_for("scope")

    with dg.run():
        call = spawn(analyst)
        until(lambda: [s for s in dg.snapshot() if s.waits_for == ["scope"]])
        clock.advance(3)
        (state,) = [s for s in dg.snapshot() if s.name == "analyst"]
        dg.provide("scope")
        call.result()
    assert (state.holds, state.heartbeat) == (["db"], "page 12 of 40")
    assert state.silent_for == pytest.approx(3)


def test_stuck_callbacks_and_log_handlers_hold_nothing_up(never):
    class Stuck(logging.Handler):
        def handle(self, record):
            never.wait()

    handler, seen = Stuck(), []
    stuck = dg.agent_endpoint(timeout=0.01, fallback=lambda: "fallback")(never.wait)
    logging.getLogger("deadlockguard").addHandler(handler)
    try:
        with dg.run(on_incident=seen.append), dg.run(on_incident=lambda _: never.wait()):
            assert [stuck() for _ in range(5)] == ["fallback"] * 5
    finally:
        logging.getLogger("deadlockguard").removeHandler(handler)
    until(lambda: len(seen) == 5)


def test_a_raising_callback_is_logged_and_an_async_one_runs_on_the_runs_loop(caplog):
    loops = []

    async def alert(incident):
        loops.append(asyncio.get_running_loop())

    @dg.agent_endpoint(timeout=0.01, fallback=dg.SKIP)
    async def stuck():
        await asyncio.Event().wait()

    async def main():
        async with dg.run(on_incident=lambda _: 1 / 0), dg.run(on_incident=alert):
            await stuck()
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(main())
    until(lambda: "ZeroDivisionError" in caplog.text)


def test_an_error_survives_pickling_and_names_stay_text(never):
    with pytest.raises(dg.StallError) as caught:
        dg.agent_endpoint(never.wait, name="a\n\x1b[2Jb", timeout=0.01)()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert str(copy) == str(caught.value) and r"a\n\x1b[2Jb" in str(copy)
    assert dg.Incident.from_dict(copy.incident.to_dict()).to_dict() == copy.incident.to_dict()


def test_the_watchdog_sleeps_when_nothing_is_due(tmp_path):
    script = """
        import time
        import deadlockguard as dg
        from deadlockguard._core.runtime import runtime

        dg.agent_endpoint(timeout=60)(print)("called")
        while runtime.watchdog.due != float("inf"):
            time.sleep(0.05)
        """
    assert run_script(tmp_path, script) == "called\n"


def test_deadlines_work_after_a_fork(tmp_path):
    script = """
        import os, queue, warnings
        import deadlockguard as dg

        warnings.simplefilter("ignore")
        stuck = dg.agent_endpoint(timeout=0.05, fallback=lambda: "left")(queue.SimpleQueue().get)
        stuck()
        if os.fork() == 0:
            print(dg.stuck_threads(), stuck(), flush=True)
            os._exit(0)
        os.wait()
        """
    assert run_script(tmp_path, script) == "0 left\n"


@pytest.mark.parametrize("prompt", ["breakpoint()", "input()"])
def test_the_clocks_stop_at_a_debugger_or_a_prompt(tmp_path, prompt):
    script = f"""
        import os, threading
        import deadlockguard as dg

        reading, writing = os.pipe()
        os.dup2(reading, 0)

        @dg.agent_endpoint(timeout=1, in_place=True)
        def inspected():
            threading.Timer(2, os.write, (writing, b"continue\\n")).start()
            {prompt}
            return "finished"

        import pdb
        print(inspected())
        """
    assert run_script(tmp_path, script).endswith("finished\n")


def test_a_collection_while_stacks_are_read_does_not_freeze_the_process(tmp_path):
    script = """
        import gc, threading, time
        from deadlockguard._cpython import stacks

        class Garbage:
            def __init__(self):
                self.cycle, self.local = self, threading.local()

        def make_frames(depth):
            return make_frames(depth - 1) if depth else time.sleep(0.0001)

        def keep_busy():
            while True:
                make_frames(3)

        threads = [threading.Thread(target=keep_busy, daemon=True) for _ in range(8)]
        for thread in threads:
            thread.start()
        gc.set_threshold(5)
        for _ in range(1500):
            Garbage(), time.sleep(0), Garbage()
            stacks.frames_of(threads[0].ident)
        print(gc.isenabled())
        """
    assert run_script(tmp_path, script, timeout=30) == "True\n"


@pytest.mark.parametrize("moment", ["as its thread starts", "once it is submitted"])
@pytest.mark.parametrize("others", [0, 1])
def test_a_deadline_that_passes_as_a_call_is_handed_to_the_loops_pool(clock, never, moment, others):
    def pass_deadline(now):
        if now == moment:
            started.wait()
            passed = Unwakeable()  # The real hand-over is not blocked, so it cannot be unwound.
            spawn(clock.advance, 61).add_done_callback(lambda _: passed.set())
            passed.wait()

    class Threads(set):
        def add(self, thread):
            pass_deadline("as its thread starts")
            super().add(thread)

    class Pool(ThreadPoolExecutor):
        def submit(self, *args):
            self._threads = Threads()
            future = super().submit(*args)
            pass_deadline("once it is submitted")
            return future

    @dg.agent_endpoint(timeout=60, fallback=lambda: "fallback")
    async def stuck():
        await asyncio.to_thread(lambda: started.set() or never.wait())

    async def main():
        asyncio.get_running_loop().set_default_executor(Pool())
        return await stuck()

    started, overdue_too = (
        threading.Event(),
        dg.agent_endpoint(never.wait, name="other", timeout=60),
    )
    for _ in range(others):  # stops that come together share one reading of the pools
        spawn(overdue_too)
        until(lambda: "other" in [state.name for state in dg.snapshot()])
    assert spawn(asyncio.run, main()).result(10) == "fallback"


def test_progress_just_as_a_stall_is_being_described_ends_it(clock, monkeypatch):
    def describe(kind, activity, *details):
        activity.timer.touch(clock.time)
        return original(kind, activity, *details)

    original = diagnosis.describe
    monkeypatch.setattr(diagnosis, "describe", describe)
    assert dg.agent_endpoint(lambda: clock.advance(6) or "done", idle_timeout=5)() == "done"


@pytest.mark.parametrize("is_async", [False, True])
def test_a_slow_call_that_has_ended_keeps_nothing_of_its_context(clock, is_async):
    """Otherwise the watchdog could be the last to let go, and would run the user's finalizers."""

    class Client:
        pass

    @dg.agent_endpoint
    def sync():
        clock.advance(1)

    @dg.agent_endpoint
    async def coroutine():
        await asyncio.to_thread(clock.advance, 1)

    def request():
        client.set(Client())
        dg.agent_endpoint(lambda: asyncio.run(coroutine()) if is_async else sync())()
        return weakref.ref(client.get())

    client = contextvars.ContextVar("client")
    gc.disable()
    try:
        alive = contextvars.Context().run(request)
        with runtime.watchdog._one_round:  # A round may still be reading the call.
            assert alive() is None
    finally:
        gc.enable()
