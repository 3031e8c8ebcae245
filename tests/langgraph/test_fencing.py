"""Abandoned work starts nothing more, and nothing more is heard from it."""

import threading

import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task

import deadlockguard as dg
from tests.langgraph.kit import THREAD, Model, graph


class Latecomer:
    """A graph whose first node is abandoned, and goes on while the second is running."""

    def __init__(self, clock):
        self._clock, self._resumed, self._ended = clock, threading.Event(), threading.Event()
        self.got_through = False

    def stall(self):
        self._clock.advance(61)
        self._resumed.wait()

    def graph(self, work, **compiling):
        def late(state, writer):
            try:
                work(writer)
                self.got_through = True
                return {"log": ["late"]}
            finally:
                self._ended.set()

        def after(state):
            self._resumed.set()
            assert self._ended.wait(20)
            return {"log": ["after"]}

        app = graph("S>late late>after", {"late": late, "after": after}, **compiling)
        return dg.guard(app, per={"late": dg.Policy(timeout=60, fallback=dg.SKIP)})


@pytest.fixture
def late(clock):
    return Latecomer(clock)


def test_its_result_is_dropped(go, late):
    app = late.graph(lambda writer: late.stall(), checkpointer=InMemorySaver())
    assert go(app, {}, THREAD) == app.get_state(THREAD).values == {"log": ["after"]}


def test_its_custom_stream_is_dropped(late):
    app = late.graph(lambda writer: [writer("early"), late.stall(), writer("late")])
    assert list(app.stream({}, stream_mode="custom")) == ["early"]


def test_its_tokens_are_dropped(late):
    def talk(writer):
        tokens = GenericFakeChatModel(messages=iter(["early late"])).stream("hello")
        next(tokens), late.stall(), list(tokens)

    chunks = late.graph(talk).stream({}, stream_mode="messages")
    [(early, _), (removal, _)] = chunks
    assert (early.content, removal.type, removal.id) == ("early", "remove", early.id)


def test_the_answer_to_its_model_call_is_dropped(late):
    app = late.graph(lambda writer: Model(before=late.stall).invoke("hello"))
    assert list(app.stream({}, stream_mode="messages")) == []


@pytest.mark.parametrize("what", ["model", "tool", "task", "graph"])
def test_it_starts_nothing_more(go, late, what):
    started = []

    def note(*input):
        """Notes that it ran."""
        started.append(what)

    starts = {
        "model": lambda: Model(before=note).invoke("hello"),
        "tool": lambda: tool(lambda: note(), description="Notes.").invoke({}),
        "task": lambda: task(note)().result(),
        "graph": lambda: graph("S>x", {"x": note}).invoke({}),
    }
    go(late.graph(lambda writer: [late.stall(), starts[what]()]), {})
    assert (started, late.got_through) == ([], False)


def test_it_is_still_fenced_after_it_has_run_a_graph(go, late):
    started = []
    model = Model(before=lambda: started.append(1))
    go(
        late.graph(lambda writer: [graph("S>x").invoke({}), late.stall(), model.invoke("hello")]),
        {},
    )
    assert not started


@pytest.mark.parametrize("checkpointer", [None, InMemorySaver()])
def test_a_graph_that_it_started_takes_no_further_step(late, checkpointer):
    steps = []
    sub = graph("S>x x>y", {"x": lambda state: late.stall(), "y": steps.append})
    app = late.graph(lambda writer: sub.invoke({}), checkpointer=checkpointer)
    updates = list(app.stream({}, THREAD, subgraphs=True))
    assert (steps, updates) == ([], [((), {"late": None}), ((), {"after": {"log": ["after"]}})])
