"""Limits that are learned and suggested from real graphs and crews."""

import json

import pytest
from langgraph.graph import START, StateGraph

import deadlockguard as dg
from deadlockguard._core.durations import ENOUGH_CALLS, Durations
from deadlockguard._core.runtime import runtime
from deadlockguard._history import writer
from tests.crewai import kit
from tests.incidents.test_durations import suggested
from tests.support import run_script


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


def graph_with_one_node(work, last):
    """These have the same node, and differ only in the function that it runs."""

    def reply(state):
        work()

    def publish(state):
        work()

    builder = StateGraph(dict).add_node("work", locals()[last]).add_edge(START, "work")
    return lambda: dg.guard(builder.compile(), timeout="auto").invoke({})


@pytest.mark.parametrize("make", [graph, crew, graph_with_one_node])
def test_a_report_keeps_unnamed_applications_apart(clock, path, report, make):
    dg.store_incidents(path)
    for last in "reply", "publish", "reply":
        make(lambda: None, last)()
        with pytest.raises(dg.StallError):
            make(lambda: clock.advance(601), last)()
    assert writer.current().flush(30)
    found = json.loads(report(path, "--format", "json"))["causes"]
    twice, once = causes = [cause for cause in found if cause["kind"] == "timeout"]
    assert (twice["count"], once["count"], twice["chain"]) == (2, 1, once["chain"])
    if make is not graph_with_one_node:
        assert twice["graph"].endswith("[reply, work]") and once["graph"].endswith(
            "[publish, work]"
        )
    for cause in causes:
        assert f"(in {cause['graph']})" in report(path)
        assert f"in {cause['graph']}, the longest" in report(path, "--suggest")


def test_an_unnamed_graph_keeps_its_label_however_and_wherever_it_is_started(tmp_path):
    script = """
        import deadlockguard as dg
        from langgraph.graph import START, StateGraph

        def label(state):
            return {"graph": dg.snapshot()[0].labels["graph"]}

        builder = StateGraph(dict).add_edge(START, "a")
        for name in {"a", "b", "c"}:
            builder.add_node(name, label)
        print(ascii(dg.guard(builder.add_edge("a", "b").add_edge("b", "c").compile()).invoke({})))
    """
    (other := tmp_path / "other").mkdir()
    as_a_script = run_script(tmp_path, script)
    (tmp_path / "script.py").rename(other / "script.py")
    importing = f"import sys; sys.path.insert(0, {str(other)!r}); import script"
    assert run_script(tmp_path, importing) == as_a_script and "[a, b, c]" in as_a_script
