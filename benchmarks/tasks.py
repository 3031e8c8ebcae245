"""What the guard adds to a CrewAI task, a tool call and a Flow method, with an instant model.

    python benchmarks/tasks.py [--rounds 30]

CrewAI's own time varies by more than the guard takes. So each round runs the plain and the
guarded object one after the other, and the figure is the median difference in CPU time.
The plain object also passes through the wrappers on CrewAI's classes, which do nothing for it.
"""

import argparse
import gc
import logging
import os
import statistics
import tempfile
import time
import warnings
from typing import Any

from deadlockguard.demo import OFFLINE

os.environ.update(
    OFFLINE,
    CREWAI_STORAGE_DIR=tempfile.mkdtemp(prefix="deadlockguard-bench-"),
    OTEL_SDK_DISABLED="true",
)

from crewai import Agent, BaseLLM, Crew, Task
from crewai.events.utils.console_formatter import set_suppress_console_output
from crewai.flow import Flow, listen, start
from crewai.tools import tool

import deadlockguard as dg

TARGET = 0.05


class Instant(BaseLLM):
    """Calls the tool so many times, and then answers."""

    tool_calls: int = 0
    answer: str = "done"

    def call(self, messages: Any, *args: Any, **kwargs: Any) -> str:
        made = sum(message["role"] == "assistant" for message in messages)
        if made < self.tool_calls:
            return f'Thought: go\nAction: echo\nAction Input: {{"text": "item {made}"}}'
        return f"Final Answer: {self.answer}"

    def get_context_window_size(self) -> int:
        return 10**9


@tool("echo")
def echo(text: str) -> str:
    """Returns the text."""
    return text


def crew(tasks: int, tool_calls: int = 0, answer: str = "done") -> Crew:
    model = Instant(model="instant", tool_calls=tool_calls, answer=answer)
    agent = Agent(role="r", goal="g", backstory="b", llm=model, tools=[echo][:tool_calls])
    fields = {"expected_output": "text", "agent": agent, "context": []}
    return Crew(
        agents=[agent], tasks=[Task(description=f"Do {n}.", **fields) for n in range(tasks)]
    )


def flow(methods: int, payload: str = "") -> Flow:
    names: dict[str, Any] = {"__module__": __name__}
    for number in range(methods):

        def method(self: Flow) -> None:
            self.state["count"] = self.state.get("count", 0) + 1

        method.__name__ = f"m{number}"
        names[method.__name__] = (listen(f"m{number - 1}") if number else start())(method)
    made = type(Flow)("Chain", (Flow,), names)()
    made.state["payload"] = payload
    return made


CASES = [
    ("task, crew of 1", 1, lambda: crew(1)),
    ("task, crew of 10", 10, lambda: crew(10)),
    ("task with a 100 kB answer", 3, lambda: crew(3, answer="word " * 20_000)),
    ("tool call and model call", 20, lambda: crew(1, tool_calls=20)),
    ("Flow method", 30, lambda: flow(30)),
    ("Flow method, 1 MB state", 30, lambda: flow(30, "x" * 2**20)),
]


def cpu_time(app: Any) -> float:
    gc.collect(0)
    began = time.process_time()
    app.kickoff()
    return time.process_time() - began


def compare(plain: Any, guarded: Any, rounds: int) -> tuple[float, float]:
    """The plain time, and what the guard adds."""
    times = []
    for number in range(rounds + 1):
        order = [plain, guarded][:: 1 if number % 2 else -1]
        taken = {id(app): cpu_time(app) for app in order}
        times.append((taken[id(plain)], taken[id(guarded)] - taken[id(plain)]))
    base, added = zip(*times[1:], strict=True)  # the first round imports and warms up
    return statistics.median(base), statistics.median(added)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    set_suppress_console_output(True)
    print(f"Target: under {TARGET:.0%} a task. The guard has timeout=600 and loop detection on.")
    print(f"{'Each':28}{'CrewAI':>11}{'added':>11}")
    for name, count, build in CASES:
        base, added = compare(build(), dg.guard(build(), timeout=600), rounds)
        print(
            f"{name:28}{base / count * 1e3:8.2f} ms{added / count * 1e3:8.2f} ms{added / base:8.1%}"
        )


if __name__ == "__main__":
    main()
