"""Limits that are learned and suggested from real graphs and crews."""

import pytest
from langgraph.graph import START, StateGraph

import deadlockguard as dg
from deadlockguard._core.durations import ENOUGH_CALLS, Durations
from deadlockguard._core.runtime import runtime
from deadlockguard._history import writer
from tests.crewai import kit
from tests.incidents.test_durations import suggested


@pytest.fixture(autouse=True)
def _nothing_is_known(monkeypatch):
    monkeypatch.setattr(runtime, "durations", Durations())


def graph(work, last):
    builder = StateGraph(dict).add_sequence(
        [("work", lambda state: work()), (last, lambda state: {})]
    )
    app = dg.guard(builder.add_edge(START, "work").compile(), timeout="auto")
    return lambda: app.invoke({})


def crew(work, last):
    worker = kit.agent("worker", [lambda: work() or kit.final("done")])
    tasks = kit.task("work", worker), kit.task(last, kit.agent("closer"))
    return dg.guard(kit.crew(*tasks), timeout="auto").kickoff


@pytest.mark.parametrize("make", [graph, crew])
def test_unnamed_applications_do_not_share_the_limit_of_a_name(clock, make):
    takes = []
    fast = make(lambda: clock.advance(sum(takes)), "reply")
    slow = make(lambda: clock.advance(100), "publish")
    for _ in range(ENOUGH_CALLS):
        fast()
    slow()
    takes.append(6)
    with pytest.raises(dg.StallError, match="learned timeout of 5"):
        fast()


@pytest.mark.parametrize("make", [graph, crew])
def test_suggested_keys_are_the_names_that_per_takes(path, report, make):
    dg.store_incidents(path)
    make(lambda: None, "reply")()
    assert writer.current().flush(30)
    assert sorted(suggested(report, path)["per"]) == ["reply", "work"]
