"""The model repeats a search that keeps failing. It is told so, and then made to wrap up."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

import deadlockguard as dg
from deadlockguard.demo.provider import Provider, Reply


def search(query: str) -> str:
    """Search the handbook."""
    return "Error: the index is unavailable."


def stubborn(request):
    if not request.tools:
        return "The handbook is unavailable."
    query = f"refunds, try {request.number}"
    return Reply("Sorry, let me try again.", calls=[("search", {"query": query})])


with Provider(stubborn) as provider:
    model = ChatOpenAI(model="gpt-4o", base_url=provider.url, api_key="none")
    agent = dg.guard(create_agent(model, [search], name="support"), max_repeats=10, wrap_up=True)
    print(agent.invoke({"messages": "How do refunds work?"})["messages"][-1].text)
