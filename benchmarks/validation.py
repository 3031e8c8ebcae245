"""Times `validate` against LangGraph's `compile()`, and `check`: python benchmarks/validation.py

Times are CPU time, the best of three. On 10,000 nodes, validation may take half of compiling.
"""

import gc
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TypedDict

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.tools import tool
from langgraph.graph import END, START, StateGraph

from deadlockguard import validate

NODES = 10_000
REQUESTS = 100
TARGET = 0.5


class State(TypedDict):
    n: int


def make_node(index):
    return lambda state: {"n": index}


def make_router(ahead, back, far_back):
    def route(state):
        if state["n"] % 3 == 0:
            return ahead
        return back if state["n"] % 2 else far_back

    return route


def nodes(count):
    builder = StateGraph(State)
    names = [f"n{index}" for index in range(count)]
    for index, name in enumerate(names):
        builder.add_node(name, make_node(index))
    return builder.add_edge(START, names[0]), names


def chain(count):
    builder, names = nodes(count)
    for name, following in zip(names, [*names[1:], END], strict=True):
        builder.add_edge(name, following)
    return builder


def dense_loops(count):
    """Every node has a router of its own, with two ways back."""
    builder, names = nodes(count)
    for index, ahead in enumerate([*names[1:], END]):
        targets = [ahead, names[max(index - 1, 0)], names[index // 2]]
        builder.add_conditional_edges(names[index], make_router(*targets), targets)
    return builder


def many_joins(count):
    builder, names = nodes(count)
    for index in range(0, count - 3, 3):
        fork, left, right, join = names[index : index + 4]
        builder.add_edge(fork, left).add_edge(fork, right).add_edge([left, right], join)
    return builder


def best(work):
    times = []
    for _ in range(3):
        gc.collect()
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times)


def time_check(tasks):
    with tempfile.TemporaryDirectory() as folder:
        entry = "t{0}:\n  description: Do step {0}.\n  expected_output: Text.\n  context: [t{1}]\n"
        text = "".join(entry.format(index, (index - 1) % tasks) for index in range(tasks))
        Path(folder, "tasks.yaml").write_text(text)
        command = [sys.executable, "-m", "deadlockguard", "check", folder]
        times = []
        for _ in range(3):
            began = time.perf_counter()
            assert subprocess.run(command, capture_output=True, check=False).returncode == 1
            times.append(time.perf_counter() - began)
    return min(times)


def time_agent():
    """A graph factory builds and guards an agent for each request."""

    def search(query: str) -> str:
        """Searches."""
        return query

    model, tools = GenericFakeChatModel(messages=iter(())), [tool(search)]
    building = best(lambda: [create_agent(model, tools) for _ in range(REQUESTS)])
    agents = [create_agent(model, tools) for _ in range(REQUESTS)]
    validating = best(lambda: [validate(agent) for agent in agents])
    print(f"an agent: validate takes {validating / building:.2f} of the time of create_agent")


def main():
    ratios = []
    print(f"{'shape':12} {'nodes':>6} {'compile':>10} {'validate':>10}  ratio")
    for shape in (chain, dense_loops, many_joins):
        for count in (NODES // 10, NODES):
            builder = shape(count)
            compiling = best(builder.compile)
            graph = builder.compile()
            assert not validate(graph).findings
            validating = best(lambda graph=graph: validate(graph))
            ratio = validating / compiling
            times = f"{compiling * 1e3:7.0f} ms {validating * 1e3:7.0f} ms"
            print(f"{shape.__name__:12} {count:6} {times}  {ratio:.2f}")
        ratios.append(ratio)
    time_agent()
    for tasks in (10, 1000):
        print(f"check, a ring of {tasks} tasks in YAML: {time_check(tasks):.2f} s on the clock")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
