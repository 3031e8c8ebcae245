"""Small LangGraph apps with a scripted model."""

import operator
import uuid
from typing import Annotated, Any, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import END, START, StateGraph, add_messages

HI = {"messages": [("user", "hi")]}


class Scripted(BaseChatModel):
    """Answers with `script(number of the call)`, and keeps its prompts."""

    script: Any = lambda n: "same"
    prompts: Any = None

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, *args, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        self.prompts.append(messages)
        reply = self.script(len(self.prompts) - 1)
        message = AIMessage(reply) if isinstance(reply, str) else reply
        return ChatResult(generations=[ChatGeneration(message=message)])

    @property
    def calls(self):
        return len(self.prompts)


def scripted(script=lambda n: "same"):
    return Scripted(script=script, prompts=[])


def calling(name, *arguments, text=""):
    calls = [{"name": name, "args": args, "id": uuid.uuid4().hex} for args in arguments or [{}]]
    return AIMessage(text, tool_calls=calls)


class State(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    total: Annotated[int, operator.add]
    n: int
    text: str
    items: list
    thing: Any


def ring(is_done=lambda state: False, **nodes):
    """The nodes in a circle, which is left after the last of them once `is_done`."""
    builder = StateGraph(State).add_sequence(list(nodes.items()))
    first, *_, last = [*nodes, list(nodes)[-1]]
    builder.add_edge(START, first)
    builder.add_conditional_edges(last, lambda s: END if is_done(s) else first, [first, END])
    return builder.compile()
