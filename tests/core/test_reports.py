"""What reports, notices and the log say."""

import asyncio
import logging
import os
import queue
import socket
import threading
import uuid

import pytest

import deadlockguard as dg
from deadlockguard._core.runtime import runtime
from deadlockguard._cpython import blocking, stacks
from tests.support import Unwakeable, auntil, spawn, until


def logged(caplog, start):
    return [r.getMessage() for r in caplog.records if r.getMessage().startswith(start)]


def test_a_report_follows_awaits_into_child_tasks(clock):
    async def wait_for_inventory():
        await asyncio.Queue().get()

    @dg.agent_endpoint(timeout=5)
    async def search():
        await asyncio.gather(asyncio.create_task(wait_for_inventory()))

    async def main():
        call = asyncio.ensure_future(search())
        for _ in range(3):
            await asyncio.sleep(0)
        clock.advance(6)
        await call

    with pytest.raises(dg.StallError) as caught:
        asyncio.run(main())
    (party,) = caught.value.incident.parties
    assert party.site.endswith("in wait_for_inventory") and party.note == "is blocked in a queue"
    assert party.stack[0].endswith("in search") and "fills or drains" in caught.value.incident.fix


def test_a_report_names_a_sockets_peer(clock):
    threads = []

    @dg.agent_endpoint(timeout=5)
    def reader():
        with socket.create_connection(server.getsockname()) as connection:
            threads.append(threading.get_ident())
            connection.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as server:
        call = spawn(reader)
        until(lambda: threads and blocking.blocked_in(stacks.frames_of(threads[0])))
        clock.advance(6)
        assert f"a socket read from 127.0.0.1:{server.getsockname()[1]}" in str(call.exception())


def test_labels_reach_the_incident_and_its_report(never):
    order = uuid.uuid4()
    with dg.run(labels={"order": order, "tenant": "a"}), dg.run(labels={"tenant": "b\n"}) as run:
        dg.agent_endpoint(never.wait, timeout=0.01, fallback=dg.SKIP)()
    (incident,) = run.incidents
    where = {"host": socket.gethostname(), "pid": os.getpid()}
    assert incident.labels == {**where, "order": str(order), "tenant": "b\n"}
    assert str(incident).splitlines()[0].endswith(rf"(order {order}, tenant b\n)")
    with pytest.raises(TypeError, match="give a dict"):
        dg.run(labels=["order"])


def test_a_long_wait_gets_one_notice_a_minute_for_each_name(clock, caplog):
    items, name = queue.Queue(), f"reader {uuid.uuid4()}"
    reader = dg.agent_endpoint(lambda: items.get(), name=name)

    def start():
        waiting = len(items.not_empty._waiters)
        calls.append(spawn(reader))
        until(lambda: len(items.not_empty._waiters) > waiting)

    calls = []
    with dg.run() as run:
        start(), start(), clock.advance(29)
        assert not logged(caplog, f"Still waiting: {name}")
        clock.advance(2), start(), clock.advance(31), start(), clock.advance(31)
        notices = until(lambda: logged(caplog, f"Still waiting: {name}")[1:])
        for _ in calls:
            items.put(None)
    assert len(notices) == 1 and "is blocked in a queue" in notices[0] and not run.incidents


def test_a_wait_that_is_usual_for_its_name_gets_no_notice(clock, caplog):
    name = f"slow {uuid.uuid4()}"
    slow = dg.agent_endpoint(lambda: [clock.advance(40), clock.advance(40)], name=name)
    for _ in range(6):
        slow()
    runtime.delivery.log(logging.WARNING, "This follows any notice.").result(20)
    assert len(logged(caplog, f"Still waiting: {name}")) == 3


@pytest.mark.parametrize(("silence", "lines"), [(6, 1), (4, 0)])
def test_a_run_that_is_cancelled_after_a_silence_says_what_it_waited_for(
    clock, caplog, silence, lines
):
    @dg.agent_endpoint
    async def lookup():
        await asyncio.Queue().get()

    @dg.agent_endpoint
    async def request():
        await asyncio.create_task(lookup())

    async def main():
        call = asyncio.ensure_future(request())
        await auntil(lambda: "lookup" in [state.name for state in dg.snapshot()])
        clock.advance(silence)
        call.cancel()
        await asyncio.wait([call])

    asyncio.run(main())
    found = logged(caplog, "Ended by CancelledError: lookup")
    assert len(found) == lines and all("in lookup" in x and "a queue" in x for x in found)


def test_an_error_that_the_users_code_swallows_says_where(never):
    stuck = dg.agent_endpoint(never.wait, name="research", timeout=0.01)

    @dg.agent_endpoint
    def delegate(swallows):
        try:
            return stuck()
        except Exception:
            if not swallows:
                raise

    with dg.run() as run:
        delegate(True)
        with pytest.raises(dg.StallError):
            delegate(False)
    swallowed, raised = run.incidents
    assert swallowed.caught_at.endswith("in delegate") and "was caught at" in str(swallowed)
    assert raised.caught_at is None and swallowed.action == raised.action == "raised"


def test_a_flood_of_like_incidents_is_summed_up_in_the_log(clock, caplog):
    name, seen = f"outage {uuid.uuid4()}", []
    late = dg.agent_endpoint(
        lambda: clock.advance(0.02), name=name, timeout=0.01, fallback=dg.SKIP, in_place=True
    )
    with dg.run(on_incident=seen.append):
        for _ in range(50):
            late()
    clock.advance(10)
    assert name in until(lambda: logged(caplog, "30 more incidents (skipped)"))[0]
    assert len(logged(caplog, f"Timeout: {name}")) == 20 and until(lambda: len(seen) == 50)


def test_the_thread_that_writes_a_log_line_does_not_stay(clock, caplog, monkeypatch):
    monkeypatch.setattr("deadlockguard._core.workers._IDLE_SECONDS", 3600)
    dg.agent_endpoint(lambda: clock.advance(2), timeout=1, fallback=dg.SKIP, in_place=True)()
    writer = until(lambda: caplog.records)[0].thread
    assert until(lambda: writer not in [thread.ident for thread in threading.enumerate()])


def test_a_learned_timeout_is_ten_minutes_until_enough_calls_are_known(clock):
    @dg.agent_endpoint(timeout="auto", fallback=lambda: "fallback", name=f"auto {uuid.uuid4()}")
    def call(seconds):
        clock.advance(seconds)
        return "done"

    assert (call(601), [call(2) for _ in range(100)]) == ("fallback", ["done"] * 100)
    assert (call(4), call(60)) == ("done", "fallback")


def test_observe_mode_stops_and_moves_nothing_and_says_what_it_would_have_done(clock):
    @dg.agent_endpoint(timeout=5, idle_timeout=3, fallback=lambda: "fallback", mode="observe")
    def slow():
        clock.advance(4), clock.advance(4), clock.advance(4)
        dg.heartbeat()
        return threading.get_ident()

    with dg.run() as run:
        assert slow() == threading.get_ident()
    found = [(each.kind, each.action, each.would_have) for each in run.incidents]
    assert found == [("stall", "observed", "fallback"), ("timeout", "observed", "fallback")]
    assert "would have been stopped, and its fallback run" in str(run.incidents[0])


def test_observe_mode_reports_a_deadlock_once_and_leaves_it(clock):
    lock = dg.Lock("db")

    @dg.agent_endpoint(mode="observe")
    def twice():
        with lock:
            return lock.acquire()

    with dg.run() as run:
        call = spawn(twice)
        until(lambda: run.incidents)
        clock.advance(1), clock.advance(1)
        assert [(each.kind, each.action) for each in run.incidents] == [("deadlock", "observed")]
        lock.release()
        assert call.result(20) is True


@pytest.fixture
def mode(monkeypatch):
    yield lambda value: monkeypatch.setenv("DEADLOCKGUARD_MODE", value)
    monkeypatch.delenv("DEADLOCKGUARD_MODE")
    dg.run()


def test_the_environment_turns_explicit_guards_off_but_locks_still_exclude(clock, mode):
    mode("off")
    lock, gate = dg.Lock("db"), Unwakeable()

    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback", mode="enforce")
    def holder():
        with lock:
            gate.wait()
        return "done"

    with dg.run() as run:
        call = spawn(holder)
        until(lock.locked)
        clock.advance(1000)
        assert not lock.acquire(blocking=False) and "holder" not in str(dg.snapshot())
        gate.set()
        assert call.result(20) == "done" and not run.incidents


def test_a_misspelt_mode_is_an_error_that_names_the_valid_ones(mode):
    mode("of")
    with pytest.raises(ValueError, match=r"DEADLOCKGUARD_MODE='of'.*observe"):
        dg.agent_endpoint(print)
