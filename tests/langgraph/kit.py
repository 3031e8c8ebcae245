"""Small graphs and scripted models."""

import asyncio
import itertools
import operator
import sys
from typing import Annotated, TypedDict

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import END, START, StateGraph
from langgraph.version import __version__

#: A limit for work that is blocked for ever. Healthy work in the same test gets a long one.
SOON = 0.15
#: A limit that binds healthy work too.
ROOMY = 1.0
THREAD = {"configurable": {"thread_id": "1"}}
HELLO = {"messages": [("user", "hello")]}

_ids = itertools.count()

VERSION = tuple(map(int, __version__.split(".")[:2]))
#: Before Python 3.11, LangGraph cannot give async code its config, which `interrupt`, `@task`,
#: subgraphs and token streams all need.
HAS_ASYNC_CONFIG = sys.version_info >= (3, 11)
needs_async_config = pytest.mark.skipif(not HAS_ASYNC_CONFIG, reason="needs Python 3.11")


def since(*version):
    return pytest.mark.skipif(version > VERSION, reason=f"needs LangGraph {version}")


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    n: int


def says(word):
    return lambda state: {"log": [word]}


def blocks(event):
    return lambda state: event.wait() and None


async def hangs(state):
    await asyncio.Event().wait()


def build(edges, nodes=(), options=(), builder=None):
    """From "S>a a>b a+b>c c>E". A node that is not given logs its name."""
    builder, nodes, options = builder or StateGraph(State), dict(nodes), dict(options)
    pairs = [edge.split(">") for edge in edges.split()]
    names = [name for sources, target in pairs for name in (*sources.split("+"), target)]
    for name in dict.fromkeys([*names, *nodes]):
        if name not in ("S", "E"):
            builder.add_node(name, nodes.get(name) or says(name), **options.get(name, {}))
    for source, target in pairs:
        sources = source.split("+") if "+" in source else START if source == "S" else source
        builder.add_edge(sources, END if target == "E" else target)
    return builder


def graph(edges, nodes=(), options=(), **compiling):
    return build(edges, nodes, options).compile(**compiling)


async def _last(chunks):
    return [chunk async for chunk in chunks][-1]


async def _events(app, input, config):
    return (await _last(app.astream_events(input, config)))["data"]["output"]


#: Every way to run a graph. Each returns the final state.
WAYS = {
    "invoke": lambda app, input, config=None: app.invoke(input, config),
    "ainvoke": lambda app, input, config=None: asyncio.run(app.ainvoke(input, config)),
    "stream": lambda app, input, config=None: [*app.stream(input, config, stream_mode="values")][
        -1
    ],
    "astream": lambda app, input, config=None: asyncio.run(
        _last(app.astream(input, config, stream_mode="values"))
    ),
    "events": lambda app, input, config=None: asyncio.run(_events(app, input, config)),
    "batch": lambda app, input, config=None: app.batch([input, input], config)[1],
    "abatch": lambda app, input, config=None: asyncio.run(app.abatch([input, input], config))[1],
}


class Model(BaseChatModel):
    """Calls `tools` at its first turn, or at every turn if it is `stubborn`. Then it is done."""

    tools: list = []  # noqa: RUF012
    stubborn: bool = False
    before: object = None

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        if self.before:
            self.before()
        answered = any(isinstance(message, ToolMessage) for message in messages)
        wanted = self.tools if self.stubborn or not answered else []
        pairs = [(tool, {}) if isinstance(tool, str) else tool for tool in wanted]
        calls = [{"name": name, "args": args, "id": f"c{next(_ids)}"} for name, args in pairs]
        message = AIMessage("" if calls else "done", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


def tool_results(state):
    return {m.name: m for m in state["messages"] if isinstance(m, ToolMessage)}


def seen(run):
    return [(incident.kind, incident.victim, incident.action) for incident in run.incidents]
