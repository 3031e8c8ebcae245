import re
import subprocess
import sys

import pytest

from deadlockguard.demo import support


@pytest.mark.timeout(120)
@pytest.mark.parametrize("framework", ["langgraph", "crewai"])
def test_the_demo_mends_a_hung_call_a_loop_and_a_deadlock(tmp_path, framework):
    command = [sys.executable, "-m", "deadlockguard", "demo", "--only", framework]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=110)
    assert (done.returncode, done.stderr) == (0, "")
    assert "past its model_timeout of 2" in done.stdout and support.ANSWER in done.stdout
    assert "called search 12 times" in done.stdout and support.APOLOGY in done.stdout
    assert "error [wait-cycle]" in done.stdout
    assert re.search("Deadlock: manager → .*analyst → .*executor → .*manager\n", done.stdout)
    assert re.search("Victim: (executor|buy_figures) .* Its fallback ran", done.stdout)
    assert "Result: Approved. Demand is up 4% on last week's figures." in done.stdout
    assert not list(tmp_path.iterdir())
