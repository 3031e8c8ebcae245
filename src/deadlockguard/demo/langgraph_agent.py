"""The support agent, on LangChain's `create_agent` and its OpenAI client."""

from typing import Any

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

import deadlockguard as dg
from deadlockguard.demo.support import QUESTION, search


def ask(url: str, **settings: Any) -> str:
    model = ChatOpenAI(model="gpt-4o", base_url=url, api_key=SecretStr("none"))
    agent = dg.guard(create_agent(model, [search], name="support"), **settings)
    return str(
        agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["messages"][-1].text
    )
