"""Time the store and `deadlockguard report`: python benchmarks/report.py [INCIDENTS]

Incidents are seeded. In the second store, every incident has a cause and resources of its own.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from deadlockguard._history import writer
from deadlockguard._history.store import save, store_incidents
from deadlockguard._model.incident import Incident, Party, Step

WEEK = 7 * 86400
BURST = 10_000


def incident(cause, rng):
    at = time.time() - rng.uniform(0, WEEK)
    size = 100 if cause == 7 else 2 + cause % 2
    agents = [f"agent_{cause}_{i}" for i in range(size)]
    locks = [f"lock_{cause}_{i}" for i in range(size)]
    parties = [
        Party(agent, [locks[i - 1]], locks[i], rng.random(), f"agents.py:{40 + i} in work")
        for i, agent in enumerate(agents)
    ]
    return Incident(
        ("timeout", "deadlock", "stall")[cause % 3],
        [name for pair in zip(agents, locks, strict=True) for name in pair] + agents[:1],
        victim=agents[0],
        parties=parties,
        resources=locks,
        fix="take the locks in the same order everywhere.",
        steps=[Step("stopped", at), Step("fallback", at + rng.expovariate(2))],
        time_to_detect=rng.expovariate(0.2),
        at=at,
    )


def fill(path, causes):
    """Store an incident for each cause. Return the CPU seconds of the caller and the writer."""
    rng = random.Random(1)
    store_incidents(path)
    caller = total = 0.0
    for start in range(0, len(causes), BURST):
        burst = [incident(cause, rng) for cause in causes[start : start + BURST]]
        began, began_here = time.process_time(), time.thread_time()
        for one in burst:
            save(one)
        caller += time.thread_time() - began_here
        assert writer.current().flush(120)
        total += time.process_time() - began
    return caller, total - caller


def report(*words):
    """Run the command, and return its CPU seconds."""
    before = os.times()
    command = [sys.executable, "-m", "deadlockguard", "report", *map(str, words)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])


def measure(title, causes, folder):
    store, page = folder / f"{title}.db", folder / "report.html"
    caller, written = (seconds / len(causes) * 1e6 for seconds in fill(store, causes))
    print(f"{len(causes):,} incidents, {title}: {store.stat().st_size / 1e6:.1f} MB")
    print(f"  CPU per incident: {caller:.1f} µs for the agent, {written:.0f} µs for the writer")
    print(f"  report          {report(store):.2f} s")
    print(f"  report as JSON  {report(store, '--format', 'json', '--top', 50):.2f} s")
    print(f"  report --html   {report(store, '--html', page):.2f} s", end="")
    print(f", {page.stat().st_size / 1e3:.0f} kB")


def main():
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    with tempfile.TemporaryDirectory() as name:
        measure("10 causes", [i % 10 for i in range(100)], Path(name))
        measure("200 causes", [i % 200 for i in range(count)], Path(name))
        measure("all different", list(range(count)), Path(name))


if __name__ == "__main__":
    main()
