"""What `deadlockguard run` adds to the start of a program and to its first run, in CPU time.

python benchmarks/startup.py [ROUNDS]

Importing a framework takes seconds, and varies by more than all that we add. So the parts are
timed apart: the launcher by a whole empty program, the rest inside a program that does its work.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from deadlockguard.demo import OFFLINE

SETTINGS = '[tool.deadlockguard]\nmodel_timeout = "auto"\nstore = "runs.db"\nper.write.timeout = 60'
LAUNCHER = [Path(sys.executable).with_name("deadlockguard"), "run", "--"]

GRAPH = """
from langgraph.graph import START, StateGraph
graph = StateGraph(dict).add_node("write", lambda state: state).add_edge(START, "write").compile()
run = lambda: graph.invoke({})
"""
AGENT = """
from langchain.agents import create_agent
from langchain_core.language_models import FakeListChatModel
agent = create_agent(FakeListChatModel(responses=["Done."]))
run = lambda: agent.invoke({"messages": ["Go."]})
"""
CREW = """
from crewai import Agent, BaseLLM, Crew, Task
class Model(BaseLLM):
    def call(self, *args, **kwargs):
        return "Final Answer: Done."
writer = Agent(role="writer", goal="Write.", backstory="None.", llm=Model(model="scripted"))
task = Task(name="write", description="Write.", expected_output="Text.", agent=writer)
run = Crew(agents=[writer], tasks=[task]).kickoff
"""
TIMED = """
import sys, time
hooks = [0.0]
def timed(function):
    def call():
        began = time.process_time()
        function()
        hooks.append(time.process_time() - began)
    return call
for finder in sys.meta_path:
    if type(finder).__name__ == "ImportWatcher":
        finder.callback = timed(finder.callback)
{program}
began = time.process_time()
run()
print([sum(hooks) * 1000, (time.process_time() - began) * 1000])
"""


def execute(command, folder):
    """Return a command's CPU time in milliseconds, and its output."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1000, done.stdout


def pairs(program, folder, rounds):
    plain = [sys.executable, "-c", program]
    return [(execute(plain, folder), execute(LAUNCHER + plain, folder)) for _ in range(rounds)]


def measure(folder, rounds):
    empty = pairs("pass", folder, 5 * rounds)
    launcher = statistics.median(guarded[0] - alone[0] for alone, guarded in empty)
    print(f"  {'An empty program':18} start +{launcher:.0f} ms")
    for name, program in {"A graph": GRAPH, "An agent": AGENT, "A crew": CREW}.items():
        runs = pairs(TIMED.format(program=program), folder, rounds)
        times = [[json.loads(output.splitlines()[-1]) for _, output in pair] for pair in runs]
        start = launcher + statistics.median(guarded[0] for _, guarded in times)
        first = statistics.median(guarded[1] - alone[1] for alone, guarded in times)
        print(f"  {name:18} start +{start:.0f} ms, first run +{first:.0f} ms")


if __name__ == "__main__":
    os.environ.update(OFFLINE)
    for title, settings in ("No settings", ""), ("With settings and a store", SETTINGS):
        print(title)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "pyproject.toml").write_text(settings)
            measure(folder, int(sys.argv[1]) if sys.argv[1:] else 5)
