"""Scores `scan` on recorded runs of agents that use tools.

    python benchmarks/scan_runs.py FILE

FILE is JSON Lines. Each run has a `label` (loop, no_loop or success) and OpenAI-style `messages`.
The runs are scanned as recorded, and again in the forms that other agents write.
"""

import json
import sys
from collections import Counter

import deadlockguard as dg

LOOPS_NAMED, SUCCESSES_NAMED = 0.9, 0.01


def results_from_the_user(messages):
    return [{**m, "role": "user"} if m["role"] == "tool" else m for m in messages]


def written_out(message):
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [f"{function['name']}({function['arguments']})" for function in functions]
    return "\n".join([message["content"] or "", *calls])


def calls_as_text(messages):
    return [{"role": m["role"], "content": written_out(m)} for m in results_from_the_user(messages)]


def agent_id_entries(messages):
    return [{"agent_id": m["role"], "output": written_out(m)} for m in messages]


FORMS = {
    "as recorded": list,
    "results in the user role": results_from_the_user,
    "calls written as text": calls_as_text,
    "agent_id entries": agent_id_entries,
}


def main(path):
    runs, named = Counter(), Counter()
    with open(path, encoding="utf-8") as file:
        for run in map(json.loads, file):
            runs[run["label"]] += 1
            for name, form in FORMS.items():
                verdict = dg.scan(form(run["messages"]), semantic=False, budget=60)
                named[name, run["label"]] += bool(verdict.findings)
    for name in FORMS:
        scores = (f"{label} {named[name, label]}/{count}" for label, count in sorted(runs.items()))
        print(f"{name:26}", *scores, sep="  ")
    loops, successes = (named["as recorded", label] / runs[label] for label in ("loop", "success"))
    return 0 if loops >= LOOPS_NAMED and successes <= SUCCESSES_NAMED else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
