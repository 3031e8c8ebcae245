import asyncio
import os
import pickle
import threading

import pytest

import deadlockguard as dg
from deadlockguard.redis import SharedLock, SharedSemaphore, _server
from tests.redis.workers import hold, lock, take
from tests.support import Unwakeable, auntil, is_waiting, run_script, spawn, until


def test_shared_locks_are_locks(cluster):
    assert isinstance(lock("db"), SharedLock) and isinstance(lock("db"), dg.Lock)
    assert isinstance(dg.Semaphore("api", 2, shared=True), SharedSemaphore)
    assert pickle.loads(pickle.dumps(dg.Semaphore("api", 2, shared=True))).permits == 2


def test_a_lock_keeps_other_workers_out_and_its_tokens_rise(cluster):
    other = cluster.start(hold, "db").arrived()
    db = lock("db")
    assert db.locked() and not db.acquire(blocking=False) and not db.acquire(timeout=0.05)
    other.say()
    with db as held:
        assert held.valid and db.valid and held.token == db.token > other.hear()
    assert not held.valid and not db.valid and not db.locked()


def test_a_free_lock_is_had_however_short_the_timeout_and_however_new_the_server(fragile):
    db = lock("db")
    for how in ({"blocking": False}, {"timeout": 0}, {"timeout": 1e-6}):
        assert db.acquire(**how)
        db.release()
    with pytest.raises(RuntimeError, match="db is not held"):
        db.release()


def test_a_semaphore_admits_its_permits_across_workers(cluster):
    others = [cluster.start(hold, "api", 3).arrived() for _ in range(2)]
    api = dg.Semaphore("api", 3, shared=True)
    with api:
        assert not api.acquire(blocking=False)
        others[0].say()
        assert api.acquire()
        spawn(api.release).result()  # a permit taken by hand may be given back by any thread
    assert not api.locked()


def test_workers_that_disagree_on_permits_are_told(cluster):
    cluster.start(hold, "api", 3).arrived()
    with pytest.raises(dg.GuardError, match="in use with 3 permits, and was asked for with 2"):
        dg.Semaphore("api", 2, shared=True).acquire()


def count(line, path, rounds):
    def add_one():
        path.write_text(str(int(path.read_text()) + 1))

    def in_thread():
        for _ in range(rounds):
            with lock("counter"):
                add_one()

    async def in_task():
        for _ in range(rounds):
            async with lock("counter"):
                add_one()

    async def main():
        await asyncio.gather(in_task(), in_task(), asyncio.to_thread(in_thread))

    asyncio.run(main())


def test_threads_and_tasks_of_several_workers_lose_no_update(cluster, tmp_path):
    (path := tmp_path / "count").write_text("0")
    others = [cluster.start(count, path, 30) for _ in range(3)]
    assert [other.hear() for other in others] == [None] * 3
    assert path.read_text() == "270"


def test_workers_are_served_by_priority_and_then_in_order(cluster):
    with lock("db"):
        others = []
        for priority in (0, 0, 50, -50):
            others.append(cluster.start(take, "db", priority))
            cluster.await_queue("db", len(others))
    first, second, high, low = (other.hear() for other in others)
    assert high < first < second < low


def relay(line):
    """Holds `outer`, and waits for `inner` at the lowest priority."""

    @dg.agent_endpoint(priority=-50)
    def low():
        with lock("outer"), lock("inner") as held:
            return held.token

    return low()


def test_a_holder_inherits_the_priority_of_waiters_in_other_workers(cluster):
    with lock("inner"):
        low = cluster.start(relay)
        cluster.await_queue("inner")
        (its_place,) = cluster.queue("inner")
        middle = cluster.start(take, "inner", 0)
        until(lambda: cluster.queue("inner")[1:] == [its_place])
        high = cluster.start(take, "outer", 50)
        until(lambda: cluster.queue("inner")[:1] == [its_place])
    assert low.hear() < middle.hear() and high.hear()


def test_an_inherited_priority_goes_when_the_waiter_does(cluster):
    def priority():
        return next(state.priority for state in dg.snapshot() if state.name == "holder")

    @dg.agent_endpoint
    def holder():
        with lock("db"):
            high = cluster.start(take, "db", 7)
            until(lambda: priority() == 7)
            high.kill()
            until(lambda: priority() == 0)

    holder()


def test_a_waiter_is_woken_and_does_not_poll_hard(cluster, monkeypatch):
    other = cluster.start(hold, "db").arrived()
    monkeypatch.setattr("deadlockguard.redis._session._TICK", 3600)
    cluster.configure(lease=3600)  # nothing is repeated now, so only a message can wake it
    until(lambda: len(cluster.server.client.pubsub_channels(f"{cluster.prefix}:*")) == 2)
    waiter = spawn(take, None, "db")
    cluster.await_queue("db")
    other.say()
    assert waiter.result(10) > other.hear()


def test_dead_and_frozen_waiters_do_not_hold_up_the_queue(cluster):
    with lock("db"):
        dead, frozen = cluster.start(take, "db"), cluster.start(take, "db")
        cluster.await_queue("db", 2)
        dead.kill()
        frozen.pause()
        cluster.server.client.ping()  # by when Redis has refused their last requests
    assert lock("db").acquire(timeout=10)  # well within the lease of 15 s
    lock("db").release()
    frozen.resume()
    assert isinstance(frozen.hear(), int)


def test_a_cancelled_waiter_takes_nothing_with_it(cluster):
    async def enter():
        async with lock("db"):
            await asyncio.sleep(0)

    async def main():
        for steps in range(60):
            await enter()
            task = asyncio.create_task(enter())
            for _ in range(steps % 12):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        await auntil(lambda: not cluster.keys("lock:*") and not cluster.queue("db"))

    asyncio.run(main())


def test_async_code_and_the_watchdog_make_no_blocking_request(cluster, monkeypatch):
    threads, call_all = set(), _server.Server.call_all

    def spy(self, operations):
        threads.add(threading.current_thread().name)
        return call_all(self, operations)

    @dg.agent_endpoint(timeout=0.2, fallback=lambda: "late")
    async def waiter():
        async with lock("db"):
            pass

    async def main():
        async with lock("db") as held:
            assert held.valid
            return await asyncio.create_task(waiter())

    monkeypatch.setattr(_server.Server, "call_all", spy)
    assert asyncio.run(main()) == "late"
    assert threads == {"deadlockguard-worker"}


def abandon(line):
    @dg.agent_endpoint(timeout=0.3, fallback=lambda: None)
    def stuck():
        with lock("db"):
            Unwakeable().wait()

    take(line, "db")  # connected, so that the timeout is not spent on that
    stuck()
    line.meet()


def test_the_waiters_of_an_abandoned_holder_are_told_and_it_keeps_the_lock(cluster):
    cluster.configure(lease=1)
    other = cluster.start(abandon).arrived()
    with pytest.raises(dg.StallError) as raised:
        take(None, "db")
    incident = raised.value.incident
    assert incident.chain == ["taker", "db", "stuck"] and "abandoned" in incident.detail
    assert incident.parties[1].worker == other.name and "in wait" in incident.parties[1].site
    assert not lock("db").acquire(timeout=1.3)


def test_a_timeout_names_the_holder_in_another_worker(cluster):
    other = cluster.start(hold, "db").arrived()
    until(lambda: cluster.keys("holder:*"))
    with pytest.raises(dg.StallError) as raised:
        dg.agent_endpoint(lambda: lock("db").acquire(), name="late", timeout=1)()
    incident = raised.value.incident
    assert incident.chain == ["late", "db", "holder"]
    assert (incident.parties[1].holds, incident.parties[1].worker) == (["db"], other.name)


def test_an_inversion_across_workers_is_reported(cluster, monkeypatch):
    monkeypatch.setattr("deadlockguard._waits.locks.INVERSION", 0.1)
    other = cluster.start(hold, "db").arrived()
    with dg.run() as run:
        waiter = spawn(take, None, "db", 5)
        until(lambda: run.incidents)
        assert is_waiting("taker", "db")
        other.say()
        waiter.result(10)
    assert [(i.kind, i.chain) for i in run.incidents] == [
        ("priority_inversion", ["taker", "db", "holder"])
    ]


@pytest.mark.parametrize("name", ["a b", "x:queue:y", "{*}", "线", "\ud800", "new\nline", "p{"])
def test_any_name_is_only_a_name(cluster, name):
    other = cluster.start(hold, name).arrived()
    waiter = spawn(take, None, name)
    until(lambda: is_waiting("taker", name))
    assert lock(name + "!").acquire(blocking=False)
    other.say()
    assert waiter.result(10) > other.hear()


def test_every_key_has_the_prefix_and_expires(fragile):
    with lock("db"):
        fragile.start(take, "db")
        with lock("self"), pytest.raises(dg.DeadlockError):
            lock("self").acquire()
        kinds = {"server", "lock", "holder", "queue", "wants", "workers", "worker", "incidents"}
        until(lambda: {key.split(":")[1] for key in fragile.keys("*")} >= kinds)
        client = fragile.server.client
        for key in client.keys("*"):
            assert key.startswith(f"{fragile.prefix}:") and client.pttl(key) != -1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_a_worker_of_its_own(cluster, tmp_path):
    script = f"""
        import os, warnings, deadlockguard as dg
        from deadlockguard.redis import configure

        warnings.simplefilter("ignore")
        configure({cluster.server.url!r}, prefix={cluster.prefix!r})
        db, other = dg.Lock("db", shared=True), dg.Lock("other", shared=True)
        reader, writer = os.pipe()
        with db as held:
            if child := os.fork():
                os.read(reader, 1)
                print("parent still holds it:", db.locked() and held.valid, flush=True)
        if not child:
            print("child got it:", db.acquire(timeout=0.1), other.acquire(), flush=True)
            os.write(writer, b".")
            with db as mine:
                print("child is next:", mine.token > held.token, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_script(tmp_path, script).splitlines() == [
        "child got it: False True",
        "parent still holds it: True",
        "child is next: True",
    ]
