"""Routers and nodes as people write them. What cannot be read never gives an error."""

import enum
import functools
import json
import logging
import runpy
import sys
from getpass import getpass
from typing import ClassVar, Literal

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelCallLimitMiddleware
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, tool
from langgraph import types
from langgraph.graph import END
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Send, interrupt
from langgraph.types import interrupt as pause
from rich.prompt import Prompt

from deadlockguard import RoundRobin, agent_endpoint
from deadlockguard.langgraph._topology import read_graph
from tests.static.findings import found
from tests.static.graphs import build

FIRST = "a"
SWITCHED = "a"
lowercase = "a"
PLAN = ["a"]


class Step(str, enum.Enum):
    A = "a"
    B = "b"
    __str__, __format__ = str.__str__, str.__format__  # as in a StrEnum


def switch():
    global SWITCHED
    SWITCHED = "b"


def pick(state, yes="a", no="b"):
    return yes if state["n"] else no


def passing_through(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def ending_on_error(function):
    @functools.wraps(function)
    def wrapper(state):
        try:
            return function(state)
        except KeyError:
            return END

    return wrapper


@passing_through
def decorated(state):
    return "a" if state["n"] else "b"


async def asynchronous(state):
    async def never_called():
        return END

    return await chosen(state)


async def chosen(state):
    match state["n"]:
        case 0:
            return "a"
        case _:
            return "b"


def by_variable(state):
    target: str = "a"
    if state["n"]:
        target = "b"
    return target


class Router:
    SECOND = "b"
    plan: ClassVar = ["a"]

    def __init__(self):
        self.next = "a"

    def __call__(self, state):
        return self.choose(state)

    def choose(self, state):
        return "a" if state["n"] else self.SECOND

    def remembered(self, state):
        return self.next


def appending(state):
    targets = ["a"]
    if state["n"]:
        targets.append("b")
    return targets


def rebinding():
    target = "a"

    def route(state):
        return target

    def change():
        nonlocal target
        target = "b"

    return route


def recursive(state):
    return recursive(state) if state["n"] else "a"


def walrus(state):
    target = "a"
    if target := state["choice"]:
        pass
    return target


def route_of(router, path_map=None):
    (route,) = read_graph(build("a>E b>E", routers={"S": (router, path_map)})).routes["__start__"]
    return route


ON_ONE_LINE = [lambda s: END, lambda s: "a" if s["n"] else "b", lambda s: (lambda t: END)(s)]


@pytest.mark.parametrize(
    "router",
    [
        pick,
        decorated,
        asynchronous,
        by_variable,
        Router(),
        Router().choose,
        ON_ONE_LINE[1],
        functools.partial(pick, yes="b", no="a"),
        RunnableLambda(pick),
        RunnableLambda(dict) | RunnableLambda(pick).with_config(tags=["x"]),
        lambda s: pick(s, "b", no="a"),
        lambda s: FIRST if s["n"] else Step.B,
        lambda s: Step.A.value if s["n"] else Send(node="b", arg=s),
        (lambda one: lambda s, other="b": one if s["n"] else other)("a"),
    ],
)
def test_readable_routers(router):
    route = route_of(router)
    assert route.read and set(route.options) == {("a",), ("b",)}


@pytest.mark.parametrize(
    "router",
    [
        lambda s: s["choice"],
        lambda s: SWITCHED,
        lambda s: lowercase,
        lambda s: PLAN,
        lambda s: f"{s['n']}",
        lambda s: s.get("choice") or "a",
        lambda s: [*s["log"], "a"],
        lambda s: pick(s, **s["choice"]),
        lambda s: not_defined_yet(s),  # noqa: F821
        functools.partial(lambda s, plan: plan, plan=["a"]),
        eval("lambda s: 'a'"),
        Router().remembered,
        appending,
        rebinding(),
        recursive,
        walrus,
    ],
)
def test_unreadable_routers(router):
    route = route_of(router)
    assert not route.read and route.open


def test_a_decorator_adds_its_own_returns():
    assert set(route_of(ending_on_error(pick)).options) == {("a",), ("b",), ()}


def test_a_comparison_goes_through_the_map():
    route = route_of(lambda s: s["n"] > 1, {True: "a", False: "b"})
    assert route.read and set(route.options) == {("a",), ("b",)}


def test_a_list_built_by_hand_may_start_both_sides_of_a_join():
    assert found(build("a+b>c", routers={"S": (appending, ["a", "b"])})) == []


def test_source_edited_after_import_is_not_believed(tmp_path):
    path = tmp_path / "app.py"
    path.write_text("def route(state):\n    return 'b'\n")
    router = runpy.run_path(str(path))["route"]
    path.write_text("def route(state):\n    return 'nowhere'\n")
    assert not route_of(router).read


def test_equal_code_in_two_files_is_told_apart(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.py").write_text(f"TO = {name!r}\ndef route(state):\n    return TO\n")
        router = runpy.run_path(str(tmp_path / f"{name}.py"))["route"]
        assert route_of(router).options == ((name,),)


def test_plain_nodes_need_no_source():
    nodes = {"a": eval("lambda s: {'n': len(s)}"), "b": eval("lambda s: s")}
    assert found(build("S>a a>b b>a", nodes)) == ["error endless-loop: a b"]
    nodes["b"] = eval("lambda s: s['choice'] if s['n'] else {}")
    assert found(build("S>a a>b b>a", nodes)) == ["warning endless-loop: a b"]


@pytest.mark.parametrize(
    "node", [lambda s: s | {"n": 1}, lambda s: s.copy(), lambda s: dict(s), lambda s: Command()]
)
def test_other_ways_to_return_an_update(node):
    assert found(build("S>a a>a", {"a": node})) == ["error endless-loop: a"]


def ask_user():
    return interrupt("?")


class Assistant:
    def __init__(self):
        self.io = Console()

    def turn(self, state):
        return {"log": [self.listen()]}

    def listen(self):
        return self.io.read()


class Console:
    def read(self):
        return input()


@tool
def approval() -> str:
    """Asks."""
    return ask_user()


@tool
def hand_over() -> Command:
    """Leaves."""
    return Command(goto="elsewhere", graph=Command.PARENT)


class AskTool(BaseTool):
    name: str = "ask"
    description: str = "Asks."

    def _run(self):
        return ask_user()


@tool
def harmless() -> str:
    """Does nothing."""
    return ""


def imports_late(state):
    from langgraph.types import interrupt

    return {"log": [interrupt("?")]}


PAUSING = build("S>x", {"x": lambda s: {"log": [ask_user()]}}).compile()
TEAMS = {"one": PAUSING}


@pytest.mark.parametrize(
    "node",
    [
        lambda s: {"log": [interrupt("?")]},
        lambda s: {"log": [types.interrupt("?")]},
        lambda s: {"log": [pause("?")]},
        lambda s: {"log": [ask_user()]},
        lambda s: {"log": [input()]},
        lambda s: {"log": [approval.invoke({})]},
        lambda s: {"log": [TEAMS[s["choice"]].invoke(s)]},
        lambda s: Command(goto="x", graph=Command.PARENT) if s["n"] else {},
        imports_late,
        passing_through(imports_late),
        functools.partial(imports_late),
        Assistant().turn,
        PAUSING,
        build("S>x").compile(interrupt_before=["x"]),
        ToolNode([approval]),
        ToolNode([AskTool()]),
        ToolNode([harmless], wrap_tool_call=lambda call, run: ask_user() and run(call)),
        ToolNode([hand_over]),
    ],
)
def test_a_loop_that_pauses_or_leaves_is_healthy(node):
    assert found(build("S>a a>b b>a", {"b": node})) == []


def test_calling_a_model_or_a_tool_is_no_way_out():
    model, log = Model(messages=iter(())), logging.getLogger("app")

    def think(state):
        log.info("thinking about %s", json.dumps(state))
        return {"log": [model.bind_tools([harmless]).invoke(state["log"]), harmless.invoke({})]}

    assert found(build("S>a a>a", {"a": think})) == ["error endless-loop: a"]
    with_tools = build("S>a a>b b>a", {"a": think, "b": ToolNode([harmless])})
    assert found(with_tools) == ["warning endless-loop: a b"]


def test_a_pause_before_the_loop_does_not_end_it():
    graph = build("S>ask ask>a a>a", {"ask": imports_late})
    assert found(graph) == ["error endless-loop: a"]


def give_up(state):
    if state["n"] > 3:
        raise RuntimeError("enough")


def raising_router(state):
    give_up(state)
    return "a"


def test_a_loop_that_an_exception_ends_is_a_warning():
    assert found(build("S>a", routers={"a": raising_router})) == ["warning endless-loop: a"]
    assert found(build("S>a a>a", {"a": give_up})) == ["warning endless-loop: a"]
    exiting = {"a": lambda s: {"n": s["n"] or sys.exit()}}
    assert found(build("S>a a>a", exiting)) == ["warning endless-loop: a"]


@tool
def jump() -> Command:
    """Jumps."""
    return Command(goto="b")


def test_tools_may_route():
    graph = build("S>a a>E b>E", {"a": ToolNode([jump])})
    assert found(graph) == []
    assert read_graph(graph).commanding == {"a"}
    assert read_graph(build("S>a a>E", {"a": ToolNode([approval])})).commanding == set()


def test_our_own_decorator_is_looked_through_and_its_fallback_counts():
    def again(state):
        return Command(goto="a")

    def loop(**policy):
        return build("S>a", {"a": agent_endpoint(timeout=5, **policy)(again)})

    assert found(loop()) == ["error endless-loop: a"]
    assert found(loop(fallback=lambda state: Command(goto=END))) == []
    assert found(loop(fallback=RoundRobin(["a"]))) == []


def translating(state):
    label = "FINISH" if state["n"] else "b"
    return END if label == "FINISH" else label


def optional_tools(has_tools):
    def route(state):
        if has_tools and state["n"]:
            return "tools"
        return "b"

    return route


def complete_chain(state):
    if state["n"] == 0:
        return "b"
    elif state["n"] == 1:
        return END


def annotated(state) -> Literal["b"]:
    return "b" if state["n"] else END


def test_a_label_is_an_error_only_if_the_router_can_return_it():
    def check(router, path_map=None):
        return found(build("S>a b>E", routers={"a": (router, path_map)}))

    assert check(annotated) == ["error unknown-target: a"]
    assert check(lambda s: Send(END, s) if s["n"] else "b") == ["error unknown-target: a"]
    assert check(tools_condition, {"call": "b", END: END}) == ["error unknown-target: a"]
    assert check(tools_condition, {"tools": "b", END: END}) == []
    assert check(complete_chain, ["b", END]) == []
    assert check(translating, ["b", END]) == ["warning unknown-target: a"]
    assert check(optional_tools(False), ["b"]) == ["warning unknown-target: a"]
    shared = build("S>a b>E", routers={"a": (pick, ["b"]), "b": (pick, {"a": END, "b": END})})
    assert found(shared) == ["warning unknown-target: a"]


class Model(GenericFakeChatModel):
    def bind_tools(self, *args, **kwargs):
        return self


def agent(name, tools, **options):
    return create_agent(Model(messages=iter(())), tools, name=name, **options)


def test_prebuilt_teams_have_no_findings():
    swarm, supervisor = map(pytest.importorskip, ["langgraph_swarm", "langgraph_supervisor"])
    pair = [agent(a, [swarm.create_handoff_tool(agent_name=b)]) for a, b in ("xy", "yx")]
    assert found(swarm.create_swarm(pair, default_active_agent="x")) == []
    team = supervisor.create_supervisor([agent("w", [])], model=Model(messages=iter(())))
    assert found(team.compile()) == []


def test_an_agent_is_read_by_its_own_tools_and_not_by_an_earlier_agent_s():
    for tools, commands in ([harmless], False), ([jump], True), ([harmless], False):
        assert ("tools" in read_graph(agent("made", tools)).commanding) == commands


def test_a_helper_that_is_defined_again_is_read_again(monkeypatch):
    def route(state):
        return chosen(state)

    assert route_of(route).options == (("a",), ("b",))
    monkeypatch.setitem(globals(), "chosen", lambda state: "b")
    assert route_of(route).options == (("b",),)


def test_prebuilt_agents_have_no_findings():
    middleware = [
        ModelCallLimitMiddleware(run_limit=3),
        HumanInTheLoopMiddleware(interrupt_on={"jump": True}),
    ]
    for app in (
        agent("bare", []),
        agent("tools", [jump]),
        agent("limited", [], middleware=middleware[:1]),
        agent("checked", [jump], middleware=middleware),
    ):
        assert found(app) == []


def asks_with_click(state):
    import click

    return {"log": [click.prompt("You")]}


@pytest.mark.parametrize(
    "node",
    [
        asks_with_click,
        lambda state: {"log": [Prompt.ask("You")]},
        lambda state: {"log": [sys.stdin.readline()]},
        lambda state: {"log": [getpass()]},
        lambda state, read=input: {"log": [read()]},
        lambda state: {"log": [state.input, input()]},
        lambda state: {"log": [state["console"].input()]},
    ],
)
def test_a_loop_that_reads_the_terminal_pauses_for_a_person(node):
    assert found(build("S>a a>b b>a", {"a": node})) == []


def test_a_model_s_prompt_and_the_state_s_input_are_no_pause():
    def ask(state):
        return {"log": [state.prompt, state.input]}

    assert found(build("S>a a>b b>a", {"a": ask})) == ["error endless-loop: a b"]


def test_a_list_that_cannot_be_read_is_not_taken_for_uneven_branches():
    def fan_out(state):
        sends = []
        for item in state["log"]:
            sends.append(Send("work", item))
        if not sends:
            return "finish"
        return sends

    assert found(build("S>plan work>finish", routers={"plan": (fan_out, ["work", "finish"])})) == []
