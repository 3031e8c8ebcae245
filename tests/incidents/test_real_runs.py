"""From a real deadlock to its report."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.incidents.samples import fill, finish, start, stored
from tests.support import until

AGENTS = """
import asyncio, resource, threading
import deadlockguard as dg
from deadlockguard._history import writer

db, api = dg.Lock("db"), dg.Lock("api")

async def work(first, second, prompt):
    async with first:
        while not second.locked():
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        async with second:
            return "done"

async def team(fallback=lambda *_: "cached"):
    analyst = dg.agent_endpoint(name="analyst", priority=1)(work)
    executor = dg.agent_endpoint(name="executor", fallback=fallback)(work)
    prompt = "a private " + "prompt"
    print(*await asyncio.gather(analyst(api, db, prompt), executor(db, api, prompt)))
"""
ONCE = "asyncio.run(team())"


def test_the_deadlocks_of_several_processes_are_one_cause(path, report):
    processes = [start(f"{AGENTS}for _ in range(5): {ONCE}", path) for _ in range(3)]
    assert [finish(process)[0] for process in processes] == ["done cached\n" * 5] * 3
    figures = json.loads(report(path, "--format", "json"))
    (cause,) = figures["causes"]
    assert cause["chain"] == ["analyst", "db", "executor", "api", "analyst"]
    assert cause["actions"] == {"fallback": 15}
    assert "same order" in cause["fix"]
    assert {resource["name"] for resource in figures["resources"]} == {"db", "api"}
    assert b"private prompt" not in path.read_bytes()


def test_an_error_that_ends_the_process_is_stored(path):
    process = start(f"{AGENTS}asyncio.run(team(None))", path)
    assert "DeadlockError" in process.communicate()[1]
    assert [(found.victim, found.action) for found in stored(path)] == [("executor", "raised")]


def test_a_process_that_is_killed_during_recovery_leaves_its_incident(path):
    fill(path, [])
    with start(f"{AGENTS}asyncio.run(team(lambda *_: threading.Event().wait()))", path) as process:
        try:
            until(lambda: stored(path))
        finally:
            process.kill()
    assert [found.victim for found in stored(path)] == ["executor"]


@pytest.mark.parametrize("trouble", ["locked", "full"])
def test_a_store_in_trouble_does_not_harm_the_run(path, trouble):
    fill(path, [])
    code = f"{AGENTS}writer.PATIENCE = 0.3\n"
    with closing(sqlite3.connect(path)) as db:
        if trouble == "locked":
            db.execute("BEGIN EXCLUSIVE")
        else:
            code += "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
        out, err = finish(start(code + ONCE, path))
    assert out == "done cached\n"
    assert "could not be stored" in err
    assert stored(path) == []
