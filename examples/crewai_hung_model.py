"""The provider never answers the first request. That one request is sent again."""

from crewai import LLM, Agent, Crew, Task

import deadlockguard as dg
from deadlockguard.demo.provider import HANG, Provider

with Provider([HANG, "Refunds take five days."]) as provider:
    model = LLM(model="gpt-4o", base_url=provider.url, api_key="none")
    agent = Agent(role="support", goal="Help.", backstory="Brief.", llm=model, tools=[])
    task = Task(description="How do refunds work?", expected_output="A reply", agent=agent)
    print(dg.guard(Crew(agents=[agent], tasks=[task]), model_timeout=2).kickoff())
