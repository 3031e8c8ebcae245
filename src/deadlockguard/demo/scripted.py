"""CrewAI agents whose model follows a script, for the demo, the examples and the notebooks."""

import json
from collections.abc import Callable
from typing import Any

from crewai import Agent, BaseLLM, Task
from crewai.tools import BaseTool


class ScriptedModel(BaseLLM):
    """Takes its action if it has one, and then answers with what that gave."""

    action: str = ""
    answer: Any = "{}"

    def call(self, messages: Any, *args: Any, **kwargs: Any) -> str:
        said = [message["content"] for message in messages if message["role"] == "assistant"]
        if self.action and not said:
            return self.action
        observed = said[0].rpartition("Observation: ")[2] if said else ""
        answer = self.answer() if callable(self.answer) else self.answer.format(observed)
        return f"Final Answer: {answer}"

    def get_input_tokens_count(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def supports_function_calling(self) -> bool:
        return False


def agent(
    role: str, answer: str | Callable[[], object] = "{}", uses: BaseTool | None = None, **given: str
) -> Agent:
    """It calls the tool `uses` with `given`. In `answer`, {} stands for the tool's result."""
    action = f"Action: {uses.name}\nAction Input: {json.dumps(given)}" if uses else ""
    model = ScriptedModel(model="scripted", action=action, answer=answer)
    tools = [uses] if uses else []
    return Agent(role=role, goal="Do your part.", backstory="", llm=model, tools=tools)


def task(name: str, by: Agent | None = None, **fields: Any) -> Task:
    return Task(name=name, description=f"Write: {name}", expected_output="Text", agent=by, **fields)
