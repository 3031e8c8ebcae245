"""Scores `scan` on labelled runs, and cross-validates its thresholds.

    python benchmarks/scan_accuracy.py FOLDER

FOLDER holds the runs and `labels.tsv` (file, label: loop or healthy). With a `provenance.tsv`
(file, task_group), runs of one task are kept in one fold.
"""

import csv
import itertools
import json
import random
import statistics
import sys
from functools import cache
from pathlib import Path

from deadlockguard._loops import embeddings
from deadlockguard._loops.circling import Circling, Rule
from deadlockguard._loops.turns import read_turn
from deadlockguard._scan.scan import scan

FOLDS, SHUFFLES = 4, 10
GRID = {
    "shared": (0.3, 0.4, 0.5, 0.6),
    "cosine": (0.5, 0.55, 0.65, 0.75),
    "novelty": (0.2, 0.35, 0.5),
    "bar": (9, 10, 11, 12, 13),
}


def column(path, name):
    with path.open(encoding="utf-8-sig") as file:
        return {row["file"]: row[name] for row in csv.DictReader(file, delimiter="\t")}


def score(alarms, loops, names):
    """F1, and the share of healthy runs that raise an alarm."""
    alarms, loops = alarms & names, loops & names
    return 2 * len(alarms & loops) / (len(alarms) + len(loops)), len(alarms - loops) / len(
        names - loops
    )


def model_likeness():
    embed = cache(embeddings.load(True))
    cosine = cache(lambda one, other: embeddings.cosine(embed(one), embed(other)))
    return lambda one, other: cosine(one.opening, other.opening)


def alarms_by_rule(runs, likeness):
    turns = {
        name: [read_turn(n, entry["agent_id"], entry["output"]) for n, entry in enumerate(run, 1)]
        for name, run in runs.items()
    }
    grid = GRID if likeness else {**GRID, "cosine": (1.0,)}
    for values in itertools.product(*grid.values()):
        rule = Rule(**dict(zip(grid, values, strict=True)))
        yield {
            name
            for name in runs
            if any(itertools.starmap(Circling(likeness, rule).feed, turns[name]))
        }


def cross_validate(candidates, loops, groups, seed):
    """Each fold is judged by the thresholds that did best on the other folds."""
    shuffler, names, alarms = random.Random(seed), set(groups), set()
    order = sorted(set(groups.values()))
    shuffler.shuffle(order)
    candidates = shuffler.sample(candidates, len(candidates))
    for fold in range(FOLDS):
        held_out = {name for name in names if groups[name] in order[fold::FOLDS]}
        seen = names - held_out
        alarms |= max(candidates, key=lambda found: score(found, loops, seen)[0]) & held_out
    return score(alarms, loops, names)


def main(folder):
    labels = column(folder / "labels.tsv", "label")
    provenance = folder / "provenance.tsv"
    groups = column(provenance, "task_group") if provenance.exists() else {n: n for n in labels}
    runs = {name: json.loads((folder / name).read_bytes()) for name in labels}
    loops = {name for name, label in labels.items() if label == "loop"}
    print(f"{len(runs)} runs, {len(loops)} with a loop")
    for detector, semantic in (("lexical", False), ("semantic", True)):
        alarms = {n for n, run in runs.items() if scan(run, semantic=semantic, budget=60).findings}
        f1, false = score(alarms, loops, set(runs))
        print(f"{detector:8}  as shipped       F1 {f1:.2f}  false alarms {false:.1%}")
        candidates = list(alarms_by_rule(runs, model_likeness() if semantic else None))
        scores = [cross_validate(candidates, loops, groups, seed) for seed in range(SHUFFLES)]
        f1, false = map(statistics.mean, zip(*scores, strict=True))
        print(f"{detector:8}  cross-validated  F1 {f1:.2f}  false alarms {false:.1%}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
