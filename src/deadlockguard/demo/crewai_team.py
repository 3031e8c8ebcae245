"""The team as a crew: the manager delegates to the analyst, who delegates to the executor."""

from typing import Any

from crewai import Agent, Crew
from crewai.tools import tool
from crewai.tools.agent_tools.agent_tools import AgentTools

import deadlockguard as dg
from deadlockguard.crewai import GuardedCrew
from deadlockguard.demo import ANALYSIS, CACHED_FIGURES, DECISION
from deadlockguard.demo.scripted import agent, task


@tool("buy_figures")
def buy_figures() -> str:
    """Buy this week's figures, once the manager has approved."""
    dg.wait_for("approval", by="manager")
    return "this week's figures"


def delegator(role: str, answer: str, to: Agent) -> Agent:
    delegate = AgentTools(agents=[to]).tools()[0]
    return agent(role, answer, delegate, task="Do your part.", context="", coworker=to.role)


def team() -> list[Agent]:
    executor = agent("executor", uses=buy_figures)
    analyst = delegator("analyst", ANALYSIS, executor)
    return [delegator("manager", DECISION, analyst), analyst, executor]


def broken() -> Any:
    agents = team()
    tasks = list(map(task, ["decision", "analysis", "figures"], agents))
    crew = GuardedCrew(agents=[*agents], tasks=tasks)
    for reader, source in zip(tasks, [*tasks[1:], tasks[0]], strict=True):
        reader.context = [source]
    return crew.kickoff()


def deadlocked() -> str:
    agents = team()
    crew = Crew(agents=[*agents], tasks=[task("decision", agents[0])])
    crew = dg.guard(crew, per={"buy_figures": dg.Policy(fallback=lambda: CACHED_FIGURES)})
    return str(crew.kickoff())
