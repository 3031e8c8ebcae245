import ctypes
import json
import os
import signal
import subprocess
import sys

import pytest

import deadlockguard as dg
from deadlockguard._cli import main
from tests.redis.workers import Line, hold, lock, take
from tests.support import run_script, until


@pytest.fixture
def look(cluster, capsys):
    """One look by the command. Returns its exit status and what it printed."""

    def look(*options):
        where = [cluster.server.url, "--prefix", cluster.prefix]
        return main(["watch", *where, "--once", *options]), capsys.readouterr().out

    return look


def events(look, *options, **wanted):
    lines = look("--format", "jsonl", *options)[1].splitlines()
    return [event for event in map(json.loads, lines) if wanted.items() <= event.items()]


def test_it_shows_who_waits_for_whom(cluster, look):
    holder = cluster.start(hold, "db").arrived()
    taker = cluster.start(take, "db")
    (wait,) = until(lambda: [w for w in events(look, event="wait") if w["held_by"]])
    assert (wait["name"], wait["worker"], wait["for"]) == ("taker", taker.name, "db")
    assert wait["held_by"] == [{"name": "holder", "worker": holder.name, "status": "alive"}]
    status, text = look("--frozen-after", "30")
    assert status == 0 and f"for db, held by holder [{holder.name}]" in text


def researching(line):
    @dg.agent_endpoint(name="research\x1b[2J")
    def research():
        dg.heartbeat("page 12")
        line.meet()
        ctypes.PyDLL(None).sleep(60)  # keeps the GIL

    research()


@pytest.mark.parametrize(
    ("fault", "status"), [("pause", "frozen"), ("say", "frozen"), ("kill", "dead")]
)
def test_it_reports_a_frozen_or_dead_worker_with_its_last_activities(cluster, look, fault, status):
    other = cluster.start(researching).arrived()
    until(lambda: "page 12" in look()[1])
    getattr(other, fault)()
    (event,) = until(lambda: events(look, "--frozen-after", "1", worker=other.name, status=status))
    assert [activity["heartbeat"] for activity in event["activities"]] == ["page 12"]
    code, text = look("--frozen-after", "1")
    assert code == 1 and f"{other.name} is {status}" in text
    assert "research\\x1b[2J: running for" in text and "\x1b" not in text


def test_top_shows_the_same_facts_of_every_worker(cluster, look, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("DEADLOCKGUARD_TOP_DIR", str(tmp_path / "sockets"))

    def top(*options):
        where = ["--redis", cluster.server.url, "--prefix", cluster.prefix]
        assert main(["top", "--once", *where, *options]) == 0
        return capsys.readouterr().out

    def waiting():
        return [a for a in json.loads(top("--format", "json"))["activities"] if a["waits_for"]]

    cluster.start(hold, "db").arrived()
    taker = cluster.start(take, "db")
    (shown,) = until(waiting)
    assert (shown["name"], shown["worker"], shown["waiting_for"]) == ("taker", taker.name, "db")
    assert f"waits for db   {shown['site']}" in look()[1]
    taker.kill()
    until(lambda: f"{taker.name} does not answer: it has died" in top("--frozen-after", "1"))
    assert shown["id"] in top()


def test_a_dead_worker_is_soon_forgotten_unless_it_had_work(cluster, look):
    idle, busy = cluster.start(Line.meet).arrived(), cluster.start(hold, "db").arrived()
    until(lambda: events(look, worker=idle.name) and "holds db" in look()[1])
    for worker in (idle, busy):
        worker.kill()
    until(lambda: len(events(look, "--frozen-after", "1", status="dead")) == 2)
    client, beats = cluster.server.client, f"{cluster.prefix}:workers"
    for worker in client.zrange(beats, 0, -1):
        client.zincrby(beats, -120_000, worker)
    assert [event["worker"] for event in events(look, status="dead")] == [busy.name]


def test_a_worker_that_ends_in_good_order_is_not_dead(cluster, look):
    other = cluster.start(hold, "db").arrived()
    until(lambda: events(look, worker=other.name))
    other.say()
    other.join()
    assert events(look, worker=other.name) == []


def test_the_url_alone_makes_a_worker_and_its_forks_publish(cluster, look, tmp_path):
    script = f"""
        import os, sys, threading, time, warnings
        os.environ["DEADLOCKGUARD_REDIS_URL"] = {cluster.server.url!r}
        os.environ["DEADLOCKGUARD_REDIS_PREFIX"] = {cluster.prefix!r}
        import deadlockguard as dg
        assert threading.active_count() == 1 and "redis" not in sys.modules
        warnings.simplefilter("ignore")

        def stall(name):
            dg.agent_endpoint(time.sleep, name=name, timeout=0.01, fallback=dg.SKIP)(30)

        stall("parent")
        if child := os.fork():
            os.wait()
        else:
            stall("child")
    """
    run_script(tmp_path, script)
    incidents = events(look, event="incident")
    assert sorted(e["incident"]["victim"] for e in incidents) == ["child", "parent"]
    assert len({event["worker"] for event in incidents}) == 2
    assert "Timeout: parent" in look()[1]


def test_it_follows_changes_and_outlasts_a_restart(fragile):
    command = ["watch", "--format", "jsonl", "--interval", "0.05", "--frozen-after", "1"]
    where = {"DEADLOCKGUARD_REDIS_URL": fragile.server.url}
    where["DEADLOCKGUARD_REDIS_PREFIX"] = fragile.prefix
    with subprocess.Popen(
        [sys.executable, "-m", "deadlockguard", *command],
        stdout=subprocess.PIPE,
        env=os.environ | where,
    ) as watcher:

        def sees(**wanted):
            return next(e for e in map(json.loads, watcher.stdout) if wanted.items() <= e.items())

        try:
            other = fragile.start(hold, "db").arrived()
            sees(worker=other.name, status="alive")
            other.pause()
            sees(worker=other.name, status="frozen")
            other.resume()
            sees(worker=other.name, status="alive")
            with lock("self"), pytest.raises(dg.DeadlockError):
                lock("self").acquire()
            assert sees(event="incident")["incident"]["kind"] == "deadlock"
            fragile.server.kill()
            sees(event="redis", status="down")
            other.kill()
            fragile.server.start()
            sees(event="redis", status="up")
            sees(worker=other.name, status="missing")
        finally:
            watcher.send_signal(signal.SIGINT)
    assert watcher.returncode == 0
