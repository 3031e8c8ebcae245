"""Checks public CrewAI config folders: python benchmarks/crews.py DATA

DATA holds crews/labels.tsv and a folder for each crew. No healthy crew may be rejected or get a
prompt warning, an unparseable one must get a message, and each check has half a second.
"""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path


def main(data: Path) -> int:
    with (data / "crews" / "labels.tsv").open(newline="") as table:
        labels = {row["name"]: row["label"] for row in csv.DictReader(table, delimiter="\t")}
    command = [sys.executable, "-m", "deadlockguard", "check", "--format", "json"]
    seconds, wrong, warned = [], 0, 0
    for name, label in labels.items():
        began = time.perf_counter()
        done = subprocess.run([*command, data / "crews" / name], capture_output=True, check=False)
        seconds.append(time.perf_counter() - began)
        result = json.loads(done.stdout)
        rules = sorted({finding["rule"] for finding in result["findings"]})
        if label == "healthy":
            wrong += done.returncode != 0 or "prompt-wait-cycle" in rules
            warned += bool(rules)
        elif label == "unparseable":
            wrong += done.returncode != 2 or not result["problems"]
        if rules or label != "healthy":
            print(f"{name} ({label}): exit {done.returncode}", *rules, *result["problems"])
    seconds.sort()
    print(f"crews: {len(labels)}, wrong: {wrong}, healthy with a warning: {warned}")
    print(f"seconds a check: median {seconds[len(seconds) // 2]:.2f}, most {seconds[-1]:.2f}")
    return int(wrong > 0 or seconds[-1] >= 0.5)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
