"""A manager's model hangs twice. The workers take turns until it answers again."""

import threading

from crewai import Crew, Process

import deadlockguard as dg
from deadlockguard.demo.scripted import agent, task

outages = [threading.Event(), threading.Event()]


def manage():
    if outages:
        outages.pop().wait()
    return "signed off"


crew = Crew(
    agents=[agent("researcher", "research"), agent("writer", "draft")],
    tasks=[task("sources"), task("article"), task("sign-off")],
    process=Process.hierarchical,
    manager_agent=agent("manager", manage),
)

stand_in = dg.RoundRobin(["researcher", "writer"], timeout=30)
crew = dg.guard(crew, per={"manager": dg.Policy(timeout=3, fallback=stand_in)})
print([output.raw for output in crew.kickoff().tasks_output])
