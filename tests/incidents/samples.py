"""Incidents made by hand, and ways to put them in a store and get them back."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from deadlockguard._history import database
from deadlockguard._model.incident import Incident, Party, Step

NOON = 1_780_315_200.0  # 2026-06-01 12:00:00 UTC
ROOT = Path(__file__).parents[2]


def deadlock(agents=("analyst", "executor"), locks=("db", "api"), *, at=NOON, detect=0.5):
    """Each agent waits for its lock, which the next agent holds. Recovery takes a second."""
    return Incident(
        "deadlock",
        [name for pair in zip(agents, locks, strict=True) for name in pair] + [agents[0]],
        victim=agents[-1],
        parties=[
            Party(agent, [locks[i - 1]], locks[i], 0.4, f"agents.py:{41 + i} in work")
            for i, agent in enumerate(agents)
        ],
        resources=list(locks),
        fix="take the locks in the same order everywhere.",
        steps=[Step("stopped", at), Step("fallback", at + 1)],
        time_to_detect=detect,
        at=at,
    )


def ring(size):
    return deadlock([f"agent_{i}" for i in range(size)], [f"lock_{i}" for i in range(size)])


def stall(name="research", *, at=NOON, detect=300.0):
    return Incident("stall", [name], time_to_detect=detect, at=at)


def everywhere(text):
    """An incident with `text` in every field that comes from a user."""
    incident = deadlock([f"{text}a", f"{text}b"], [f"{text}c", f"{text}d"])
    incident.detail = incident.reason = incident.fix = incident.run = text
    incident.parties.append(Party(text, [text], f"{text}e", 1.0, text, text, text, [text, text]))
    return incident


def fill(path, incidents):
    database.write(str(path), incidents, 2**30)
    return str(path)


def stored(path):
    ids = [row.id for row in database.read_rows(str(path))]
    found = database.read_incidents(str(path), ids)
    return [found[id] for id in ids]


def start(code, store=None):
    """Start a Python process whose environment names `store`."""
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | ({"DEADLOCKGUARD_STORE": str(store)} if store else {}),
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Wait for a clean exit, and return what the process wrote to stdout and to stderr."""
    try:
        out, err = process.communicate(timeout=45)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out, err
