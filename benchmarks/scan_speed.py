"""Times the whole `deadlockguard scan` command on large runs that end in a loop.

python benchmarks/scan_speed.py [OPTION OF THE COMMAND ...]
"""

import itertools
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time

WORDS = 4000
MEGABYTES = 500
#: Agents, turns of each, and the target in seconds.
SIZES = ((24, 20, 3), (240, 1, 5), (240, 20, 10))


def write_run(file, agents, turns):
    """Turns of made-up words with natural frequencies, then two agents repeating themselves."""
    chance = random.Random(0)
    vocabulary = [
        "".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 9)))
        for _ in range(50_000)
    ]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(vocabulary) + 1)))

    def entry(agent):
        output = " ".join(chance.choices(vocabulary, cum_weights=weights, k=WORDS))
        return json.dumps({"agent_id": f"agent{agent}", "state": "working", "output": output})

    for _, agent in itertools.product(range(turns), range(agents)):
        print(entry(agent), file=file)
    print(*[entry(0), entry(1)] * 3, sep="\n", file=file, flush=True)


def measure(path, options):
    began = time.perf_counter()
    command = [sys.executable, "-m", "deadlockguard", "scan", path, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        verdict = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    return verdict, time.perf_counter() - began, usage


def main(options):
    met = True
    for agents, turns, target in SIZES:
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            write_run(file, agents, turns)
            verdict, seconds, usage = measure(file.name, options)
        megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        found = sorted(verdict["culprit_agents"]) == ["agent0", "agent1"]
        met &= found and seconds <= target and megabytes <= MEGABYTES
        print(
            f"{agents:3} agents × {turns:2} turns  {seconds:4.1f} s (target {target}), "
            f"{usage.ru_utime + usage.ru_stime:4.1f} s CPU, {megabytes:3.0f} MB, "
            f"{verdict['coverage']['detector']}, loop {'found' if found else 'NOT FOUND'}"
        )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
