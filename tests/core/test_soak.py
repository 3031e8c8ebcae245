import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import deadlockguard as dg
from tests.support import is_waiting, spawn, until

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


def assert_soak_passes(suite, runs, at_once):
    command = [sys.executable, SOAK, suite, "--runs", str(runs), "--at-once", str(at_once)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=230)
    assert done.returncode == 0 and f"'{suite}': {runs}" in done.stdout, done.stdout + done.stderr


@pytest.mark.timeout(240)
def test_a_short_soak_ends_right_and_returns_to_level():
    assert_soak_passes("core", runs=4000, at_once=400)


@pytest.mark.parametrize("policy", [{}, {"timeout": 600, "fallback": dg.SKIP}])
def test_ctrl_c_passes_through_and_frees_the_locks(policy):
    db, main = dg.Lock("db"), threading.get_ident()

    @dg.agent_endpoint(**policy)
    def analyst():
        with db:
            dg.wait_for("scope")

    def press():
        until(lambda: is_waiting("analyst"))
        while is_waiting("analyst"):  # Python misses one that comes just as a thread is blocking
            signal.pthread_kill(main, signal.SIGINT)
            over.wait(2)

    over = threading.Event()
    pressing = spawn(press)
    with dg.run() as run, pytest.raises(KeyboardInterrupt):
        analyst()
    until(lambda: not db.locked())
    over.set(), pressing.result()
    assert not run.incidents
