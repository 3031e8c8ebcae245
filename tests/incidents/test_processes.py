"""The store across exits, forks, kills and other processes."""

import sqlite3
import textwrap
from contextlib import closing

import pytest

from deadlockguard._history import database
from tests.incidents.samples import fill, finish, stall, start, stored
from tests.support import until

PRELUDE = """
import atexit, multiprocessing, os, sys, threading
from deadlockguard._history import writer
from deadlockguard._model.incident import Incident
from deadlockguard._history.store import save

def happen(name="agent"):
    save(Incident("stall", [name]))
"""


def program(code, store=None):
    return start(PRELUDE + textwrap.dedent(code), store)


def names(path):
    return sorted(incident.chain[0] for incident in stored(path))


def test_without_a_store_nothing_is_imported_started_or_written(tmp_path):
    code = f"""
        os.chdir({str(tmp_path)!r})
        happen()
        print("sqlite3" in sys.modules, threading.active_count())
    """
    assert finish(program(code)) == ("False 1\n", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "code",
    [
        "happen()",
        "happen(); sys.exit()",
        "atexit.register(happen)",
        "threading.Thread(target=lambda: (threading.main_thread().join(), happen())).start()",
        "multiprocessing.get_context('fork').Process(target=happen).start()",
    ],
)
def test_an_incident_just_before_exit_is_stored(path, code):
    assert finish(program(code, path)) == ("", "")
    assert names(path) == ["agent"]


def test_children_forked_while_the_parent_writes_store_their_own(path):
    code = """
        for _ in range(8):
            for _ in range(200):
                happen("parent")
            if not os.fork():
                happen("child")
                sys.exit()
            assert os.wait()[1] == 0
    """
    finish(program(code, path))
    assert names(path) == ["child"] * 8 + ["parent"] * 1600


def test_processes_that_create_and_fill_one_store_at_once_lose_nothing(path):
    code = """
        print(flush=True)
        input()
        for _ in range(20):
            happen()
            assert writer.current().flush(30)
    """
    processes = [program(code, path) for _ in range(5)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    for process in processes:
        finish(process)
    assert len(stored(path)) == 100


def test_a_kill_in_mid_write_loses_only_that_write(path):
    fill(path, [stall("before")])
    # The batch outgrows SQLite's cache, so the file is already changed when the kill comes.
    code = """
        from deadlockguard._history import database
        import contextlib
        transaction = database._transaction

        @contextlib.contextmanager
        def never_commit(*arguments):
            with transaction(*arguments) as db:
                yield db
                print(flush=True)
                threading.Event().wait()

        database._transaction = never_commit
        happen("x" * 5_000_000)
        input()
    """
    with program(code, path) as process:
        process.stdout.readline()
        process.kill()
    assert path.stat().st_size > 1_000_000
    assert names(path) == ["before"]
    finish(program("happen('after')", path))
    assert names(path) == ["after", "before"]
    assert list(path.parent.iterdir()) == [path]


def test_a_file_that_stays_locked_does_not_keep_the_process_alive(path):
    fill(path, [])
    with closing(sqlite3.connect(path)) as db:
        db.execute("BEGIN EXCLUSIVE")
        _, err = finish(program("writer.PATIENCE = 0.3; atexit.register(happen); happen()", path))
    assert err.count("could not be stored") == 1


@pytest.mark.parametrize("room", [0, 50_000])
def test_a_full_disk_is_reported_once_and_writing_resumes(path, room):
    fill(path, [stall("before")])
    code = f"""
        import resource
        plenty = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, plenty[1]))
        for _ in range(3):
            for _ in range(400):
                happen()
            assert not writer.current().flush(30)
        resource.setrlimit(resource.RLIMIT_FSIZE, plenty)
    """
    _, err = finish(program(code, path))
    assert err.count("cannot be stored") == 1
    assert names(path) == ["agent"] * 1200 + ["before"]


LEARNING = """
import deadlockguard as dg
from deadlockguard._core.runtime import runtime
from tests.support import until

work = dg.agent_endpoint(name="work", timeout="auto")(lambda: None)

def limit():
    return runtime.durations.limit("function", "work")

def serve(calls):
    for _ in range(calls):
        work()
"""


def calls(path):
    return {name: sketch.calls for (_, name), sketch in database.read_durations(str(path)).items()}


def test_learned_limits_survive_a_restart(path):
    assert finish(program(LEARNING + "print(limit()); serve(40)", path)) == ("600.0\n", "")
    assert finish(program(LEARNING + "print(limit())", path)) == ("5.0\n", "")
    chosen = f"dg.store_incidents({str(path)!r}); print(limit())"
    assert finish(program(LEARNING + chosen)) == ("5.0\n", "")
    assert calls(path) == {"work": 40}


def test_live_workers_share_what_they_learn(path):
    code = LEARNING + "writer._READ_EVERY = 0; serve(15); until(lambda: limit() == 5); input()"
    workers = [program(code, path) for _ in range(2)]
    until(lambda: path.exists() and calls(path) == {"work": 30})
    for worker in workers:
        print(file=worker.stdin, flush=True)
    for worker in workers:
        finish(worker)
    assert calls(path) == {"work": 30}


def test_a_forked_child_stores_its_own_calls_and_not_its_parents(path):
    code = "serve(7); multiprocessing.get_context('fork').Process(target=serve, args=[4]).start()"
    finish(program(LEARNING + code, path))
    assert calls(path) == {"work": 11}
