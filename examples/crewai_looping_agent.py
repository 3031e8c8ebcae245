"""The model repeats a search that keeps failing. It is told so, and then made to wrap up."""

from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool

import deadlockguard as dg
from deadlockguard.demo.provider import Provider, Reply


@tool
def search(query: str) -> str:
    """Search the handbook."""
    return "Error: the index is unavailable."


def stubborn(request):
    if not request.tools:
        return "The handbook is unavailable."
    query = f"refunds, try {request.number}"
    return Reply("Sorry, let me try again.", calls=[("search", {"query": query})])


with Provider(stubborn) as provider:
    model = LLM(model="gpt-4o", base_url=provider.url, api_key="none")
    agent = Agent(role="support", goal="Help.", backstory="Brief.", llm=model, tools=[search])
    task = Task(description="How do refunds work?", expected_output="A reply", agent=agent)
    print(dg.guard(Crew(agents=[agent], tasks=[task]), max_repeats=10, wrap_up=True).kickoff())
