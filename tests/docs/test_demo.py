import re
import subprocess
import sys

import pytest


@pytest.mark.timeout(120)
@pytest.mark.parametrize("framework", ["langgraph", "crewai"])
def test_the_demo_refuses_a_team_then_names_and_breaks_a_deadlock(tmp_path, framework):
    command = [sys.executable, "-m", "deadlockguard", "demo", "--only", framework]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=110)
    assert (done.returncode, done.stderr) == (0, "")
    assert "error [wait-cycle]" in done.stdout
    assert re.search("Deadlock: manager → .*analyst → .*executor → .*manager\n", done.stdout)
    assert re.search("Victim: (executor|buy_figures) .* Its fallback ran", done.stdout)
    assert "Result: Approved. Demand is up 4% on last week's figures." in done.stdout
    assert not list(tmp_path.iterdir())
