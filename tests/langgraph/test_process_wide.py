"""Settings that are installed for every graph, and the modes."""

import threading

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.func import entrypoint

import deadlockguard as dg
from deadlockguard._core.runtime import runtime
from deadlockguard._core.settings import Settings
from deadlockguard.langgraph import _install
from tests.langgraph.kit import HELLO, SOON, Model, blocks, graph, says, seen


@pytest.fixture
def install():
    def install(**fields):
        settings = Settings(**fields)
        _install.install(lambda: settings)

    yield install
    _install.install(lambda: None)


def test_a_graph_that_was_built_earlier_is_guarded_and_unchanged(install, any_way, never):
    app = graph("S>a a>b", {"a": blocks(never)})
    before = dict(vars(app))
    install(per={"a": dg.Policy(timeout=SOON, fallback=dg.SKIP), "elsewhere": dg.Policy()})
    assert any_way(app.with_config(tags=["copy"]), {})["log"] == ["b"]
    assert vars(app) == before


def test_an_entrypoint(install, never):
    install(timeout=SOON)
    with pytest.raises(dg.StallError):
        entrypoint()(lambda input: never.wait()).invoke(1)


def test_its_own_guard_wins_field_by_field(install, go, never):
    app = dg.guard(graph("S>a", {"a": blocks(never)}), timeout=SOON)
    install(timeout=600, fallback=says("installed"))
    assert go(app, {})["log"] == ["installed"]


def test_a_subgraph_is_part_of_its_parents_run(install, go, never):
    heard = []
    install(timeout=600, on_incident=heard.append)
    app = graph("S>sub", {"sub": graph("S>x", {"x": blocks(never)})})
    go(dg.guard(app, per={"x": dg.Policy(timeout=SOON, fallback=dg.SKIP)}), {})
    assert [incident.victim for incident in heard] == ["x"]


def test_a_graph_that_cannot_finish_is_rejected_at_each_run(install):
    app = graph("S>a a>b b>a")
    install()
    for _ in range(2):
        with pytest.raises(dg.InvalidGraphError):
            app.invoke({})


def test_observing_rejects_nothing(caplog):
    app = dg.guard(graph("S>a a+never>c", {"never": None}), mode="observe")
    assert app.invoke({})["log"] == ["a"]
    assert "never" in caplog.text


def test_observing_stops_and_moves_nothing(clock, run):
    def slow(state):
        clock.advance(61)
        return {"log": [threading.current_thread()]}

    app = dg.guard(graph("S>a", {"a": slow}), timeout=60, fallback=dg.SKIP, mode="observe")
    assert app.invoke({})["log"] == [threading.current_thread()]
    assert [(kind, action) for kind, _, action in seen(run)] == [("timeout", "observed")]


def test_observing_neither_corrects_nor_stops_a_loop(go, run):
    prompts = []

    class Looping(Model):
        def _generate(self, messages, *args, **options):
            prompts.append(messages)
            self.stubborn = len(prompts) < 12
            return super()._generate(messages, *args, **options)

    search = tool("search", description="Searches.")(lambda: "nothing")
    agent = create_agent(Looping(tools=["search"]), [search])
    state = go(dg.guard(agent, max_repeats=4, mode="observe"), HELLO)
    assert prompts[-1] == state["messages"][:-1]
    assert [len(prompt) for prompt in prompts] == list(range(1, 24, 2))
    assert {(kind, action) for kind, _, action in seen(run)} == {("livelock", "observed")}


@pytest.mark.parametrize("by", ["code", "environment"])
def test_off_does_nothing(monkeypatch, go, by):
    if by == "environment":
        monkeypatch.setattr(runtime, "forced_mode", None)  # This restores it afterwards.
        monkeypatch.setenv("DEADLOCKGUARD_MODE", "off")
    look = lambda state: {"log": [activity.name for activity in dg.snapshot()]}  # noqa: E731
    app = graph("S>a a+never>c", {"a": look, "never": None})
    settings = {"mode": "off" if by == "code" else "enforce", "per": {"typo": dg.Policy()}}
    assert "a" not in go(dg.guard(app, **settings), {})["log"]
