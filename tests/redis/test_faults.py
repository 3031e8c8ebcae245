import asyncio
import os
import signal
import threading
import time

import pytest

import deadlockguard as dg
from benchmarks import shared_faults
from deadlockguard.redis import _membership, configure
from tests.redis.workers import hold, lock, take
from tests.support import is_waiting, spawn, until


def test_a_lease_is_renewed_for_as_long_as_it_is_held(cluster):
    cluster.configure(lease=1)
    other = cluster.start(hold, "db").arrived()
    assert not lock("db").acquire(timeout=2.2)
    other.say()
    assert isinstance(other.hear(), int)


def test_a_killed_workers_lock_comes_free(cluster):
    cluster.configure(lease=1)
    cluster.start(hold, "db").arrived().kill()
    assert isinstance(take(None, "db"), int)


def hold_plainly(line):
    with lock("db") as held:
        line.say(held.token)
        line.hear()
        line.say(held.valid)


def test_a_worker_paused_past_its_lease_finds_out_and_releases_nothing(cluster):
    cluster.configure(lease=1)
    other = cluster.start(hold_plainly)
    token = other.hear()
    other.pause()
    with lock("db") as held:
        other.say()
        other.resume()
        assert other.hear() is False
        error = other.hear()
        assert isinstance(error, dg.StallError) and "lease was lost" in str(error)
        assert error.incident.action == "raised"
        other.join()
        assert held.token > token and held.valid and lock("db").locked()


def hold_for_ever(line, is_async):
    def blocked():
        with lock("db"):
            line.say("here")
            threading.Event().wait()

    async def awaiting():
        async with lock("db"):
            line.say("here")
            await asyncio.Event().wait()

    guard = dg.agent_endpoint(fallback=lambda incident: incident.detail)
    return asyncio.run(guard(awaiting)()) if is_async else guard(blocked)()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_lost_lease_stops_its_activity_and_the_fallback_answers(cluster, is_async):
    cluster.configure(lease=1)
    other = cluster.start(hold_for_ever, is_async).arrived()
    other.pause()
    take(None, "db")
    other.resume()
    assert other.hear() == "its lease was lost: it was not renewed in time"


def test_without_redis_shared_locks_fail_closed_and_local_guarding_goes_on(fragile, never):
    other = fragile.start(hold, "db").arrived()
    waiter = spawn(take, None, "db")
    until(lambda: is_waiting("taker", "db"))
    fragile.server.kill()
    assert f"Redis at {fragile.server.socket} cannot be used" in str(waiter.exception(10))

    async def enter():
        async with lock("free"):
            pass

    for attempt in (lambda: asyncio.run(enter()), lambda: lock("free").acquire(blocking=False)):
        with pytest.raises(dg.StallError, match="Redis at"):
            attempt()
    assert dg.agent_endpoint(never.wait, timeout=0.05, fallback=lambda: "local")() == "local"
    other.kill()
    fragile.configure(lease=0.5)
    fragile.server.start()
    assert isinstance(take(None, "db"), int)


def test_a_redis_that_hangs_keeps_nobody_past_a_deadline(fragile):
    fragile.configure(lease=1)
    holding = dg.agent_endpoint(name="holding", fallback=lambda incident: incident.detail)

    def keep():
        with lock("held"):
            os.kill(fragile.server.process.pid, signal.SIGSTOP)
            with pytest.raises(dg.StallError, match="has not answered"):
                lock("db").acquire(timeout=0.1)
            while True:
                dg.heartbeat()
                time.sleep(0.01)

    try:
        assert holding(keep)().startswith("its lease was lost")
    finally:
        os.kill(fragile.server.process.pid, signal.SIGCONT)


def test_a_redis_that_hangs_keeps_no_short_wait_for_long(fragile):
    async def enter():
        async with lock("db"):
            pass

    take(None, "db")
    configure(f"{fragile.server.url}?socket_timeout=50")  # so that only their own limits end them
    with lock("held"):
        os.kill(fragile.server.process.pid, signal.SIGSTOP)
    attempts = [
        spawn(lock("db").acquire, blocking=False),
        spawn(lock("db").acquire, timeout=0),
        spawn(dg.agent_endpoint(lambda: take(None, "db"), timeout=2, in_place=True)),
        spawn(asyncio.run, dg.agent_endpoint(enter, timeout=2)()),
    ]
    for attempt in attempts:
        error = attempt.exception(10)
        assert isinstance(error, dg.StallError)
        assert f"Redis at {fragile.server.socket}" in str(error) and "not answered" in str(error)
    os.kill(fragile.server.process.pid, signal.SIGCONT)
    until(lambda: not lock("db").locked() and not lock("held").locked())


def test_a_request_that_arrives_after_it_was_given_up_takes_nothing(cluster):
    take(None, "db")
    worker = _membership.current()
    share = worker.lock_state("db", 1)
    ticket = worker.ticket(share)
    worker.server.call_all([share.release_of(ticket), share.request(ticket)])
    assert not lock("db").locked()


def test_a_new_servers_first_second_is_not_counted_against_a_timeout(fragile):
    @dg.agent_endpoint(timeout=0.7)
    def work():
        with lock("db"):
            granted.append(True)
            threading.Event().wait(30)

    granted = []
    with pytest.raises(dg.StallError, match="past its timeout"):
        work()
    assert granted


def test_a_release_that_had_to_be_repeated_fails_nobody(fragile):
    configure(f"{fragile.server.url}?socket_timeout=1.2")
    pid = fragile.server.process.pid
    with dg.run() as run, lock("db"):
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(1.6, os.kill, (pid, signal.SIGCONT)).start()
    until(lambda: not lock("db").locked())
    assert not run.incidents


def test_an_event_loop_runs_on_while_redis_hangs(fragile):
    async def enter():
        async with lock("db") as held:
            return held.token

    async def main():
        first = [await enter() for _ in range(3)][-1]
        os.kill(fragile.server.process.pid, signal.SIGSTOP)
        task = asyncio.create_task(enter())
        await asyncio.sleep(0.1)
        assert not task.done()  # it would have failed, had it kept the loop until it gave up
        os.kill(fragile.server.process.pid, signal.SIGCONT)
        assert await task > first
        fragile.server.client.client_kill_filter(_type="normal")
        assert await enter() > first

    asyncio.run(main())


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_after_a_restart_nothing_is_granted_until_old_leases_have_run_out(fragile, from_snapshot):
    fragile.configure(lease=4)
    take(None, "db")
    if from_snapshot:
        fragile.server.client.save()
    other = fragile.start(hold_plainly)
    token = other.hear()
    other.pause()
    restarted = time.monotonic()
    fragile.server.restart()
    until(lambda: fragile.keys("worker:*") and not _membership.current().trouble)
    with pytest.raises(dg.StallError, match="has restarted"):
        lock("db").acquire(timeout=0.1)
    with pytest.raises(dg.StallError, match="has restarted"):
        dg.agent_endpoint(take, timeout=0.4)(None, "db")
    assert take(None, "db") > token
    assert time.monotonic() - restarted >= 4
    other.say()
    other.resume()
    assert other.hear() is False and isinstance(other.hear(), dg.StallError)


def test_a_holder_is_not_valid_after_a_restart_that_no_running_worker_saw(fragile):
    fragile.configure(lease=60)
    other = fragile.start(hold_plainly)
    token = other.hear()
    other.pause()
    fragile.configure(lease=59)
    fragile.server.kill()
    fragile.configure(lease=60)  # as a new worker, which knew no earlier server
    fragile.server.start()
    with lock("db") as held:
        other.say()
        other.resume()
        assert other.hear() is False and isinstance(other.hear(), dg.StallError)
        assert held.token > token


def test_connections_that_are_cut_cost_no_lease_and_no_wait(fragile):
    other = fragile.start(hold, "db").arrived()
    waiter = spawn(take, None, "db")
    fragile.await_queue("db")
    for kind in ("normal", "pubsub"):
        fragile.server.client.client_kill_filter(_type=kind)
    other.say()
    assert waiter.result(10) > other.hear()


def test_a_holder_finds_out_when_the_keys_are_deleted(fragile):
    with pytest.raises(dg.StallError, match="Redis no longer has it"), lock("db") as held:
        fragile.server.client.flushall()
        fragile.server.client.script_flush()
    assert take(None, "db") > held.token


def test_the_short_form_of_the_fault_test():
    result = shared_faults.run(acquisitions=2500, faults=6, limit=50)
    assert result.problems == []
    assert result.acquisitions >= 2500 and result.deadlocks > 0
    assert set(result.faults) == {"kill", "short pause", "long pause", "restart"}


def test_the_fault_tests_checker_sees_each_kind_of_fault():
    def job(name, *steps, **more):
        return shared_faults.Job(name, [shared_faults.Take(*step) for step in steps], **more)

    def problems(*jobs):
        return " ".join(shared_faults.check(list(jobs), []))

    a, b = job("a", ("x", 0, 1, 7, 5), ended=5), job("b", ("x", 0, 2, 8, 6), ended=6)
    assert "too many valid holders" in problems(a, b)
    assert "token" in problems(a, job("b", ("x", 0, 6, 6, 7), ended=7))
    assert "never ended" in problems(job("b", ("x", 0)))
    a = job("a", ("x", 0, 1, 1, 2), ("y", 2), ended=4, members=["a", "b"])
    assert problems(a, job("b", ("y", 0, 1, 2, 2), ("x", 3, 5, 3, 6), ended=6)) == ""
    assert "false" in problems(a, job("b", ("y", 0, 1, 2, 2), ("x", 4.5, 5, 3, 6), ended=6))
    b = job("b", ("y", 0, 1, 2, 2), ("x", 3), ended=4, members=["a", "b"])
    assert "two victims" in problems(a, b)
