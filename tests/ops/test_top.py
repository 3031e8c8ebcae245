import json
import os
import signal
import socket
import stat
import sys
from pathlib import Path

import pytest

import deadlockguard as dg
from deadlockguard._api import snapshots, sockets
from tests.support import is_waiting, spawn, until

SERVICE = """
    import threading
    import deadlockguard as dg

    @dg.agent_endpoint(fallback=lambda: "cached")
    def search():
        threading.Event().wait()

    @dg.agent_endpoint
    def research():
        return search()

    with dg.run(labels={"order": "17"}) as run:
        print(research(), *(f"{i.kind} {i.action}" for i in run.incidents))
"""


@pytest.fixture
def start(project, monkeypatch):
    """Starts a script that only the environment makes reachable."""

    def start(text, **variables):
        script = project.write(f"app{len(project.started)}.py", text)
        environment = os.environ | {"DEADLOCKGUARD_TOP": "1"} | variables
        return project.start(sys.executable, script, env=environment)

    return start


def blocked(top, name):
    return until(lambda: [found for found in top(name) if found["waiting_for"]])[0]


def socket_files():
    return list(Path(os.environ["DEADLOCKGUARD_TOP_DIR"]).iterdir())


def test_an_activity_is_shown_and_stopped_and_its_fallback_runs(start, top, command):
    app = start(SERVICE)
    search = blocked(top, "search")
    assert (search["site"], search["pid"]) == ("app0.py:7 in search", app.pid)
    assert search["labels"]["order"] == "17" and search["parent_id"] == top("research")[0]["id"]
    table = command("top", "--once")[1]
    assert all(text in table for text in (search["id"], "└ search", "order=17", "app0.py:7"))

    assert command("stop", search["id"]) == (0, "Stopped search.\n", "")
    assert app.communicate()[0] == "cached timeout fallback\n"
    assert socket_files() == []


def test_it_answers_while_the_event_loop_is_blocked(start, top):
    start("""
        import asyncio, time
        import deadlockguard as dg

        @dg.agent_endpoint
        async def parse():
            time.sleep(60)

        asyncio.run(parse())
    """)
    assert blocked(top, "parse")["site"] == "app0.py:7 in parse"


def test_each_side_of_a_fork_answers_for_itself(start, top):
    app = start("""
        import os, sys, threading
        import deadlockguard as dg

        dg.agent_endpoint(input, name="warm up")()
        name = "parent" if os.fork() else "child"
        dg.agent_endpoint(lambda: threading.Event().wait(), name=name)()
    """)
    until(lambda: top("warm up"))
    print(file=app.stdin, flush=True)
    assert blocked(top, "parent")["pid"] == app.pid != blocked(top, "child")["pid"]
    assert [found["name"] for found in top(None, app.pid)] == ["parent"]
    app.kill()
    app.wait()
    assert [found["name"] for found in top()] == ["child"] and len(socket_files()) == 1


def test_the_longest_wait_comes_first_and_names_stay_text(start, top, command):
    start(SERVICE)
    blocked(top, "search")
    start(r"""
        import threading
        import deadlockguard as dg

        with dg.run(labels={"who": "[/bold]\x1b]0;x\x07\n", "when": object()}):
            dg.agent_endpoint(threading.Event().wait, name="[red]:smile:\x1b[2J\ud83d")()
    """)
    assert [a["name"][:5] for a in until(lambda: top()[2:] and top())] == [
        "resea",
        "searc",
        "[red]",
    ]
    table = command("top", "--once")[1]
    assert r"[red]:smile:\x1b[2J\ud83d" in table and r"who=[/bold]\x1b]0;x\x07\n" in table


def test_a_process_that_does_not_answer_is_listed_with_the_rest(start, top, command, monkeypatch):
    paused, running = start(SERVICE), start(SERVICE)
    until(lambda: len(top("search")) == 2)
    paused.send_signal(signal.SIGSTOP)
    os.waitpid(paused.pid, os.WUNTRACED)
    monkeypatch.setattr("deadlockguard._cli.top._PATIENCE_ONCE", 0.2)

    def statuses():
        processes = json.loads(command("top", "--once", "--format", "json")[1])["processes"]
        return {process["pid"]: process["status"] for process in processes}

    until(lambda: statuses() == {paused.pid: "frozen", running.pid: "alive"})
    assert f":{paused.pid} does not answer" in command("top", "--once")[1]


def test_a_process_that_did_not_ask_for_it_has_no_socket(start):
    script = """
        import threading
        import deadlockguard as dg
        from deadlockguard._core.runtime import runtime

        dg.agent_endpoint(runtime.watchdog.do_round)()
        print([thread.name for thread in threading.enumerate() if "top" in thread.name])
    """
    assert start(script, DEADLOCKGUARD_TOP="").communicate()[0] == "[]\n"
    assert start(script).communicate()[0] == "['deadlockguard-top']\n"
    assert socket_files() == []


def test_stop_says_why_it_stopped_nothing(start, top, command):
    app = start(SERVICE, DEADLOCKGUARD_MODE="observe")
    search = blocked(top, "search")
    for wanted, status, said in [
        (search["id"], 1, "observe mode"),
        (f"{app.pid}-999", 1, "No live activity"),
        (f"{os.getpid()}-1", 1, "no guarded process"),
        ("search", 2, "not an ID"),
    ]:
        result = command("stop", wanted)
        assert result[:2] == (status, "") and said in result[2]
    assert top("search")[0]["id"] == search["id"]


def test_stop_does_not_guess_between_processes_with_one_pid(start, top, command):
    app = start(SERVICE)
    search = blocked(top, "search")
    with sockets.listen(sockets.private_folder() / f"{app.pid}-elsewhere.sock"):
        status, _, errors = command("stop", search["id"])
    assert status == 1 and "Several containers" in errors and top("search")


def test_only_the_owner_can_reach_a_process(start, top, command):
    start(SERVICE)
    blocked(top, "search")
    (path,) = socket_files()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.parent.chmod(0o755)
    status, _, errors = command("top", "--once")
    assert status == 2 and "not a folder that only you can use" in errors


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names the peer")
def test_a_peer_of_another_user_is_not_the_owner(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert sockets.is_owner(ours)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert not sockets.is_owner(ours)


def test_top_with_nothing_to_show(command):
    status, output, _ = command("top", "--once")
    assert status == 0 and "DEADLOCKGUARD_TOP=1" in output
    assert command("top", "--once", os.getpid())[0] == 2


def test_a_crowded_process_shows_the_activities_that_have_waited_longest(clock):
    database = dg.Lock("database")

    def query():
        with database:
            pass

    with database:
        calls = []
        for name in ("first", "second", "third"):
            calls.append(spawn(dg.agent_endpoint(query, name=name)))
            until(lambda name=name: is_waiting(name, "database"))
            clock.advance(1)
        shown = snapshots.process_state(2)["activities"]
        assert shown == [state.to_dict() for state in dg.snapshot(2)]
    assert [(a["name"], a["waiting_for"], round(a["waited"])) for a in shown] == [
        ("first", "database", 3),
        ("second", "database", 2),
    ]
    assert [call.result() for call in calls] == [None] * 3


def test_an_id_is_not_used_again():
    own_id = dg.agent_endpoint(lambda: dg.snapshot()[-1].id, name="short")
    assert len({own_id() for _ in range(50)}) == 50
