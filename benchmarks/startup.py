"""What `deadlockguard run` adds to the start of a program, in CPU time.

python benchmarks/startup.py [STATEMENT ...]
"""

import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 11
SETTINGS = '[tool.deadlockguard]\nmodel_timeout = "auto"\nstore = "runs.db"\nper.write.timeout = 60'
LAUNCHER = [Path(sys.executable).with_name("deadlockguard"), "run", "--"]


def cpu_ms(command, folder):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, cwd=folder, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1000


def measure(statement, settings):
    plain = [sys.executable, "-c", statement]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pyproject.toml").write_text(settings)
        pairs = [(cpu_ms(plain, folder), cpu_ms(LAUNCHER + plain, folder)) for _ in range(ROUNDS)]
    alone = statistics.median(alone for alone, _ in pairs)
    added = statistics.median(guarded - alone for alone, guarded in pairs)
    case = f"{statement}, {'with' if settings else 'no'} settings"
    print(f"{case:40} {alone:6.0f} ms + {added:.0f} ms")


if __name__ == "__main__":
    for statement in sys.argv[1:] or ["pass", "import langgraph.graph"]:
        for settings in ("", SETTINGS):
            measure(statement, settings)
