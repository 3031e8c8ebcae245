import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import deadlockguard as dg
from tests.support import is_waiting, spawn, until

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


@pytest.mark.timeout(180)
def test_a_short_soak_ends_right_and_returns_to_level():
    command = [sys.executable, SOAK, "--runs", "4000", "--at-once", "400"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0 and ", 0 wrong" in done.stdout, done.stdout + done.stderr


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
