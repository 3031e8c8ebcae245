"""Accuracy and speed of the offline prompt lint.

    python benchmarks/prompts.py TEAMS.jsonl [--crews FOLDER]

Each line of TEAMS.jsonl has `agents` (name to prompt), `cycle` (names in order, or null) and
`style`. FOLDER holds one healthy crew a subfolder, as `agents.yaml` and `tasks.yaml`.
"""

import argparse
import json
import statistics
import time
import timeit
from collections import Counter
from pathlib import Path

import yaml

from deadlockguard._static.prompts import lint_prompts


def milliseconds(prompts):
    runs = timeit.repeat(lambda: lint_prompts(prompts), timer=time.process_time, number=1, repeat=3)
    return 1000 * min(runs)


def score_teams(path):
    counts, wrong = Counter(), Counter()
    for line in path.read_text(encoding="utf-8-sig").splitlines():
        team = json.loads(line)
        rings = [finding.nodes for finding in lint_prompts(team["agents"]).findings]
        cycle = team["cycle"] or []
        counts[bool(cycle), bool(rings)] += 1
        counts["exact"] += any(cycle[n:] + cycle[:n] in rings for n in range(len(cycle)))
        wrong[team["style"]] += bool(cycle) != bool(rings)
    found, missed, false = counts[True, True], counts[True, False], counts[False, True]
    print(f"F1 {2 * found / max(1, 2 * found + missed + false):.2f}")
    print(f"found {found} of {found + missed} rings, {counts['exact']} with the exact agents")
    print(f"false alarms on {false} of {false + counts[False, False]} healthy teams")
    print(f"mistakes by style: {dict(+wrong)}")


def crew_prompts(folder):
    agents = yaml.safe_load((folder / "agents.yaml").read_bytes())
    tasks = yaml.safe_load((folder / "tasks.yaml").read_bytes()).values()
    prompts = {}
    for key, agent in agents.items():
        parts = [agent.get(field) for field in ("role", "goal", "backstory")]
        for task in tasks:
            if task.get("agent") == key:
                parts += [task.get("description"), task.get("expected_output")]
        prompts[str(agent.get("role", key)).strip()] = "\n\n".join(map(str, filter(None, parts)))
    return prompts


def score_crews(root):
    crews = {}
    for path in sorted(root.glob("*/agents.yaml")):
        try:
            crews[path.parent.name] = crew_prompts(path.parent)
        except yaml.YAMLError:
            print(f"skipped {path.parent.name}: not YAML")
    flagged = [name for name, prompts in crews.items() if lint_prompts(prompts).findings]
    times = [milliseconds(prompts) for prompts in crews.values()]
    print(f"false alarms on {len(flagged)} of {len(crews)} crews", *flagged)
    print(f"a crew takes {statistics.median(times):.2f} ms (median), {max(times):.0f} ms (most)")


def time_sizes():
    for size in (2_000, 100_000, 1_000_000):
        prose = "Write clear prose for a general reader. " * (size // 80)
        plain = milliseconds({"north": prose, "south": prose})
        ring = milliseconds({"north": prose + "Await south.", "south": prose + "Await north."})
        print(f"{size:>9,} characters: {plain:.2f} ms with no wait, {ring:.0f} ms with a ring")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Accuracy and speed of the offline prompt lint.")
    parser.add_argument("teams", type=Path)
    parser.add_argument("--crews", type=Path)
    arguments = parser.parse_args()
    score_teams(arguments.teams)
    if arguments.crews:
        score_crews(arguments.crews)
    time_sizes()
