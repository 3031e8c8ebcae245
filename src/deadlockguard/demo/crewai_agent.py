"""The support agent, on CrewAI and its OpenAI client."""

from typing import Any

from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool

import deadlockguard as dg
from deadlockguard.demo.support import QUESTION, search


def ask(url: str, **settings: Any) -> str:
    model = LLM(model="gpt-4o", base_url=url, api_key="none")
    tools = [tool("search")(search)]
    agent = Agent(role="support", goal="Help.", backstory="Brief.", llm=model, tools=tools)
    task = Task(name="answer", description=QUESTION, expected_output="A reply", agent=agent)
    return str(dg.guard(Crew(agents=[agent], tasks=[task]), **settings).kickoff())
