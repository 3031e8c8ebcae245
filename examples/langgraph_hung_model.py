"""The provider never answers the first request. That one request is sent again."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

import deadlockguard as dg
from deadlockguard.demo.provider import HANG, Provider

with Provider([HANG, "Refunds take five days."]) as provider:
    model = ChatOpenAI(model="gpt-4o", base_url=provider.url, api_key="none")
    agent = dg.guard(create_agent(model, [], name="support"), model_timeout=2)
    print(agent.invoke({"messages": "How do refunds work?"})["messages"][-1].text)
