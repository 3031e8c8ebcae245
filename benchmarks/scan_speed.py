"""Times the whole `deadlockguard scan` command on recordings that end in a loop.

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


def made_up_text():
    """Return a function that gives made-up words with natural frequencies."""
    chance = random.Random(0)
    vocabulary = [
        "".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 9)))
        for _ in range(50_000)
    ]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(vocabulary) + 1)))
    return lambda words: " ".join(chance.choices(vocabulary, cum_weights=weights, k=words))


def talk(agents, turns):
    text = made_up_text()
    for _, agent in itertools.product(range(turns), range(agents)):
        yield {"agent_id": f"agent{agent}", "state": "working", "output": text(WORDS)}
    yield from [{"agent_id": f"agent{agent}", "output": text(WORDS)} for agent in (0, 1)] * 3


def conversation(text, name, laps, is_stuck):
    yield {"role": "user", "content": text(30)}
    for n in range(laps):
        query, result = ("tea", "Error") if is_stuck and n >= laps - 5 else (text(4), text(150))
        function = {"name": "search", "arguments": json.dumps({"query": query})}
        yield {"role": "assistant", "tool_calls": [{"id": f"{name}-{n}", "function": function}]}
        yield {"role": "tool", "tool_call_id": f"{name}-{n}", "content": result}


def messages(laps):
    return conversation(made_up_text(), 0, laps, is_stuck=True)


def histories(conversations, laps):
    text = made_up_text()
    for name in range(conversations):
        whole = list(conversation(text, name, laps, is_stuck=name == conversations - 1))
        for end in range(1, len(whole) + 1, 2):
            yield name, whole[:end]


def requests(conversations, laps):
    return ({"model": "m", "messages": each} for _, each in histories(conversations, laps))


def spans(conversations, laps):
    for name, history in histories(conversations, laps):
        attributes = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": json.dumps(history)}
        yield {"trace_id": name, "parent_id": "01", "attributes": attributes}


#: Each case has a name, its records, and the target in seconds.
CASES = (
    ("10 tool calls", messages(10), 3),
    ("20,000 tool calls", messages(20_000), 10),
    ("requests, 1 × 300 laps", requests(1, 300), 10),
    ("requests, 1,500 × 8 laps", requests(1500, 8), 10),
    ("spans, 500 × 8 laps", spans(500, 8), 10),
    ("talk, 24 agents × 20 turns", talk(24, 20), 3),
    ("talk, 240 agents × 1 turn", talk(240, 1), 5),
    ("talk, 240 agents × 20 turns", talk(240, 20), 10),
)


def measure(path, options):
    began = time.perf_counter()
    command = [sys.executable, "-m", "deadlockguard", "scan", path, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        verdict = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    return verdict, time.perf_counter() - began, usage


def main(options):
    met = True
    for name, records, target in CASES:
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
            file.flush()
            size = file.tell() / 2**20
            verdict, seconds, usage = measure(file.name, options)
        megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        found = set(verdict["culprit_agents"]) in ({"agent0", "agent1"}, {"assistant"})
        met &= found and seconds <= target and megabytes <= MEGABYTES
        print(
            f"{name:28} {size:4.0f} MB file  {seconds:4.1f} s (target {target}), "
            f"{usage.ru_utime + usage.ru_stime:4.1f} s CPU, {megabytes:3.0f} MB, "
            f"{verdict['coverage']['detector']}, loop {'found' if found else 'NOT FOUND'}"
        )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
