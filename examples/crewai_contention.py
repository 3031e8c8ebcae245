"""Two tools take ordinary threading locks in opposite orders. Unguarded, this hangs for ever."""

import threading

from crewai import Crew
from crewai.tools import tool

import deadlockguard as dg
from deadlockguard.demo.scripted import agent, task

db_write, search_api = threading.Lock(), threading.Lock()
unlucky_timing = threading.Barrier(2)


@tool
def analyse() -> str:
    """Analyse the market."""
    with search_api:
        unlucky_timing.wait()
        with db_write:
            return "fresh analysis"


@tool
def execute() -> str:
    """Place the orders."""
    with db_write:
        unlucky_timing.wait()
        with search_api:
            return "fresh orders"


agents = [agent("analyst", uses=analyse), agent("executor", uses=execute), agent("writer", "done")]
tasks = [
    task("analysis", agents[0], async_execution=True),
    task("orders", agents[1], async_execution=True),
    task("summary", agents[2]),
]

crew = dg.guard(Crew(agents=agents, tasks=tasks), fallback=lambda task: f"cached {task.name}")
print([output.raw for output in crew.kickoff().tasks_output])
