import asyncio
from typing import TypedDict

import pytest

import deadlockguard as dg
from tests.redis.test_deadlocks import agent
from tests.redis.workers import lock


class State(TypedDict):
    answer: str


@pytest.mark.parametrize("is_async", [False, True])
def test_a_node_in_a_cycle_with_another_worker_takes_its_fallback(cluster, is_async):
    graph = pytest.importorskip("langgraph.graph")

    def analyst(state):
        with lock("search_api"):
            executor.say()
            with lock("db_write"):
                return {"answer": "fresh"}

    builder = graph.StateGraph(State).add_node(analyst).add_edge(graph.START, "analyst")
    app = dg.guard(builder.compile(), fallback=lambda: {"answer": "cached"})
    executor = cluster.start(agent, "executor", "db_write", "search_api").arrived()
    with dg.run() as run:
        state = asyncio.run(app.ainvoke({})) if is_async else app.invoke({})
    assert state == {"answer": "cached"} and executor.hear() == "done"
    (incident,) = run.incidents
    assert incident.chain == ["executor", "search_api", "analyst", "db_write", "executor"]
    assert incident.action == "fallback"


def test_a_crews_tool_in_a_cycle_with_another_worker_takes_its_fallback(cluster):
    pytest.importorskip("crewai")
    from tests.crewai import kit

    def search():
        with lock("search_api"):
            executor.say()
            with lock("db_write"):
                return "fresh"

    analyst = kit.using(search, "analyst", "search")
    policy = dg.Policy(fallback=lambda: "from the cache")
    crew = dg.guard(kit.crew(kit.task("study", analyst)), per={"search": policy})
    executor = cluster.start(agent, "executor", "db_write", "search_api").arrived()
    with dg.run() as run:
        assert crew.kickoff().raw == "done"
    assert "from the cache" in kit.prompts(analyst)[-1] and executor.hear() == "done"
    (incident,) = run.incidents
    assert (incident.kind, incident.victim, incident.action) == ("deadlock", "search", "fallback")
