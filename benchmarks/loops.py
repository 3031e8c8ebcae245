"""Replays recorded runs through a real guarded agent, and scores the loop rule on them.

    python benchmarks/loops.py RUNS

RUNS is a file of JSON lines, or a folder of such files. Each line is one run, with its `messages`
in OpenAI's chat format and a `label`: `loop`, `success`, or anything else for a run that is
neither. The agent is LangChain's `create_agent`. Its model gives the recorded replies in order and
its tools give the recorded results, so it does not react to a correction.
"""

import json
import logging
import sys
from collections import Counter, defaultdict, deque
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool

import deadlockguard as dg
from deadlockguard._loops.results import says_failure

LIMITS = (25, 10)


class Recording(BaseChatModel):
    replies: list
    calls: int = 0

    @property
    def _llm_type(self):
        return "recording"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        self.calls += 1
        return ChatResult(generations=[ChatGeneration(message=self.replies[self.calls - 1])])


def read_runs(path):
    for file in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
        with file.open(encoding="utf-8") as lines:
            yield from map(json.loads, lines)


def laps_of(run):
    """Return each reply that calls tools, as its text and its (name, arguments, result)s."""
    results = {m["tool_call_id"]: m["content"] for m in run["messages"] if m["role"] == "tool"}

    def read(call):
        return call["function"]["name"], call["function"]["arguments"], results[call["id"]]

    replies = (message for message in run["messages"] if message.get("tool_calls"))
    return [(reply["content"] or "", list(map(read, reply["tool_calls"]))) for reply in replies]


def agent_for(laps):
    waiting, replies = defaultdict(deque), []
    for number, (text, calls) in enumerate(laps):
        asked = []
        for name, arguments, result in calls:
            args = json.loads(arguments)
            waiting[name, json.dumps(args, sort_keys=True)].append(result)
            asked.append({"name": name, "args": args, "id": f"call_{number}_{len(asked)}"})
        replies.append(AIMessage(text, tool_calls=asked))

    def tool(name):
        def answer(**args):
            return waiting[name, json.dumps(args, sort_keys=True)].popleft()

        schema = {"type": "object", "properties": {}, "additionalProperties": True}
        return StructuredTool(name=name, description=name, args_schema=schema, func=answer)

    model = Recording(replies=[*replies, AIMessage("Done.")])
    return create_agent(model, [tool(name) for name in {name for name, _ in waiting}]), model


def replay(task, laps, max_repeats):
    """Return whether the run was named, corrected and stopped, and the model calls saved."""
    agent, model = agent_for(laps)
    settings = {} if max_repeats == dg.Policy().max_repeats else {"max_repeats": max_repeats}
    stopped = False
    with dg.run() as run:
        try:
            dg.guard(agent, **settings).invoke({"messages": task}, {"recursion_limit": 10_000})
        except dg.LivelockError:
            stopped = True
    actions = [incident.action for incident in run.incidents if incident.kind == "livelock"]
    saved = len(model.replies) - model.calls
    return Counter(named=bool(actions), told="corrected" in actions, stopped=stopped, saved=saved)


def baseline(laps):
    """Stop as OpenHands' stuck detector does: four equal laps, three equal failures, or ABABAB."""
    seen = []
    for _, calls in laps:
        seen.append(calls)
        asked = [[call[:2] for call in lap] for lap in seen[-3:]]
        failed = [any(says_failure(call[2].lower()) for call in lap) for lap in seen[-3:]]
        if (
            seen[-4:] == [calls] * 4
            or (asked == asked[-1:] * 3 and all(failed))
            or (len(seen) >= 6 and seen[-6:] == seen[-2:] * 3)
        ):
            return Counter(named=1, stopped=1, saved=len(laps) + 1 - len(seen))
    return Counter()


def main(path):
    logging.getLogger("deadlockguard").setLevel(logging.CRITICAL)
    totals = defaultdict(Counter)
    for run in read_runs(path):
        laps, task = laps_of(run), run["messages"][0]["content"]
        outcomes = {f"max_repeats={limit}": replay(task, laps, limit) for limit in LIMITS}
        for detector, outcome in (outcomes | {"baseline": baseline(laps)}).items():
            totals[run["label"], detector].update(outcome, runs=1, calls=len(laps) + 1)
    print("| Runs | Detector | Named | Corrected | Stopped | Model calls saved |")
    print("|---|---|---|---|---|---|")
    for (label, detector), total in sorted(totals.items()):
        shares = [
            f"{total[k]:d} ({total[k] / total['runs']:.1%})" for k in ("named", "told", "stopped")
        ]
        saved = f"{total['saved']} of {total['calls']} ({total['saved'] / total['calls']:.1%})"
        print(f"| {total['runs']} {label} | {detector} | {' | '.join(shares)} | {saved} |")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
