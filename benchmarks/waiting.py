"""The CPU that the guard adds while many healthy runs wait for their models.

python benchmarks/waiting.py [--runs 5000] [--seconds 20]
"""

import argparse
import asyncio
import time

from langgraph.graph import START, MessagesState, StateGraph

import deadlockguard as dg


async def share_of_a_core(settings, args):
    answer, waiting = asyncio.Event(), []

    async def model(state):
        waiting.append(None)
        await answer.wait()

    app = StateGraph(MessagesState).add_node(model).add_edge(START, "model").compile()
    app = app if settings is None else dg.guard(app, **settings)
    runs = asyncio.gather(*(app.ainvoke({"messages": []}) for _ in range(args.runs)))
    while len(waiting) < args.runs:
        await asyncio.sleep(0.1)
    began = time.process_time()
    await asyncio.sleep(args.seconds)
    spent = time.process_time() - began
    answer.set()
    await runs
    return spent / args.seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=20)
    args = parser.parse_args()
    for name, settings in {"unguarded": None, "bare": {}, "timeout=600": {"timeout": 600}}.items():
        print(f"{name:12} {asyncio.run(share_of_a_core(settings, args)):.2%} of a core")
