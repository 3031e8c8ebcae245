"""The team as a crew: the manager delegates to the analyst, who delegates to the executor."""

import json
from typing import Any

from crewai import Agent, BaseLLM, Crew, Task
from crewai.tools import BaseTool, tool
from crewai.tools.agent_tools.agent_tools import AgentTools

import deadlockguard as dg
from deadlockguard.crewai import GuardedCrew
from deadlockguard.demo import ANALYSIS, CACHED_FIGURES, DECISION


class ScriptedModel(BaseLLM):
    """Uses one tool, and puts what that gave into its answer."""

    action: str = ""
    answer: str = "{}"

    def call(self, messages: Any, *args: Any, **kwargs: Any) -> str:
        if messages[-1]["role"] == "user" and len(messages) <= 2:
            return self.action
        observed = next(m["content"] for m in messages if m["role"] == "assistant")
        return f"Final Answer: {self.answer.format(observed.rpartition('Observation: ')[2])}"

    def get_input_tokens_count(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def supports_function_calling(self) -> bool:
        return False


def member(role: str, uses: BaseTool, answer: str = "{}", **arguments: str) -> Agent:
    action = f"Action: {uses.name}\nAction Input: {json.dumps(arguments)}"
    model = ScriptedModel(model="scripted", action=action, answer=answer)
    return Agent(role=role, goal="Do your part.", backstory="", llm=model, tools=[uses])


def delegator(role: str, to: Agent, answer: str) -> Agent:
    delegate = AgentTools(agents=[to]).tools()[0]
    return member(role, delegate, answer, task="Do your part.", context="", coworker=to.role)


@tool("buy_figures")
def buy_figures() -> str:
    """Buy this week's figures, once the manager has approved."""
    dg.wait_for("approval", by="manager")
    return "this week's figures"


def team() -> list[Agent]:
    executor = member("executor", buy_figures)
    analyst = delegator("analyst", executor, ANALYSIS)
    return [delegator("manager", analyst, DECISION), analyst, executor]


def task(name: str, agent: Agent) -> Task:
    return Task(name=name, description=f"Write the {name}.", expected_output="Text", agent=agent)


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
