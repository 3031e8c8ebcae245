"""An urgent task needs a lock whose lowly holder is queuing for an API behind routine work.

The holder inherits the urgent task's priority and goes first. The long wait is also reported.
"""

import threading
import time

from crewai import Crew

import deadlockguard as dg
from deadlockguard.demo.scripted import agent, task

db, api = dg.Lock("db"), dg.Lock("api")
served = []
all_started = threading.Barrier(4)


def crawler():
    with api:
        all_started.wait()
        time.sleep(6.5)


def routine():
    all_started.wait()
    with api:
        served.append("routine")


def archiver():
    with db:
        all_started.wait()
        time.sleep(0.2)
        with api:
            served.append("archiver")


def urgent():
    all_started.wait()
    with db:
        pass


agents = [agent(work.__name__, work) for work in (crawler, routine, archiver, urgent)]
tasks = [task(member.role, member, async_execution=True) for member in agents]
writer = agent("writer", "done")
crew = Crew(agents=[*agents, writer], tasks=[*tasks, task("summary", writer)])

ranks = {"urgent": 9, "routine": 5, "crawler": 5}
dg.guard(crew, per={name: dg.Policy(priority=rank) for name, rank in ranks.items()}).kickoff()
print("The API served:", served)
