import random
import threading
import time

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

import deadlockguard as dg
from deadlockguard._loops import semantic
from tests.loops.graphs import HI, calling, ring, scripted
from tests.loops.talk import ASKS, REPLIES, outcomes, prose

CORRECTED, STOPPED = ("livelock", "corrected"), ("livelock", "raised")


@pytest.fixture(autouse=True)
def still_clock(clock):
    """No step seems to sleep, however busy the machine is."""


@pytest.fixture
def model(model, monkeypatch):
    """The comparing keeps up with the agents, as it does beside a real model."""
    add = semantic._Comparer.add

    def add_and_wait(comparer, said):
        add(comparer, said)
        while comparer._backlog:
            time.sleep(0.001)

    monkeypatch.setattr(semantic._Comparer, "add", add_and_wait)
    return model


def speaker(model):
    return lambda state: {"messages": [model.invoke(state["messages"])]}


def was_corrected(model):
    return sum("state an assumption" in prompt[-1].content for prompt in model.prompts)


def debate(gives_in):
    pick = random.Random(0).choice
    asks = scripted(lambda n: "Done." if gives_in and was_corrected(asks) else pick(ASKS))
    replies = scripted(lambda n: pick(REPLIES))
    app = ring(
        lambda state: state["messages"][-1].content == "Done.",
        reviewer=speaker(replies),
        researcher=speaker(asks),
    )
    return app, asks, replies


def test_agents_that_heed_the_correction_finish(model):
    app, asks, replies = debate(gives_in=True)
    with dg.run() as run:
        dg.guard(app, semantic=True).invoke(HI)
    assert outcomes(run) == [CORRECTED]
    assert (was_corrected(asks), was_corrected(replies)) == (1, 1)
    assert 12 <= asks.calls <= 15


def test_agents_that_go_on_circling_are_stopped(model):
    app, asks, _ = debate(gives_in=False)
    with dg.run() as run, pytest.raises(dg.LivelockError, match="25 laps going round in circles"):
        dg.guard(app, semantic=model).invoke(HI)
    assert outcomes(run) == [CORRECTED, STOPPED]
    assert 25 <= asks.calls <= 30


def test_the_fallback_gets_the_latest_result_which_is_not_recorded(model):
    latest = []
    own = dg.Policy(
        fallback=lambda incident: latest.append(incident.latest) or {"messages": ["Done."]}
    )
    with dg.run() as run:
        dg.guard(debate(gives_in=False)[0], semantic=True, per={"researcher": own}).invoke(HI)
    assert latest[0] in ASKS + REPLIES
    assert latest[0] not in str(run.incidents[-1].to_dict())


def test_an_agent_that_uses_tools_is_judged_by_its_calls_alone(model):
    @tool
    def close(ticket: int):
        """Close a ticket."""
        return "ok"

    def script(n):
        return calling("close", {"ticket": n}, text=ASKS[n % 8]) if n < 40 else "done"

    with dg.run() as run:
        dg.guard(create_agent(scripted(script), [close]), semantic=True).invoke(HI)
    assert outcomes(run) == []


def test_a_batch_whose_answers_are_alike_is_left_alone(model):
    judge = scripted(lambda n: REPLIES[n % 8])
    app = ring(
        lambda state: judge.calls == 40,
        sort=lambda state: {"text": judge.invoke(prose(judge.calls)).content},
    )
    with dg.run() as run:
        dg.guard(app, semantic=True).invoke(HI)
    assert outcomes(run) == []


def revisions(draft, **settings):
    writer = scripted(draft)
    app = ring(
        lambda state: writer.calls == 40,
        writer=lambda state: {"text": writer.invoke("Revise.").content},
    )
    with dg.run() as run:
        dg.guard(app, semantic=dg.Semantic(**settings)).invoke({})
    return outcomes(run)


def fiddling(n):
    return f"{prose(0, 100)} {prose(n + 1, 2)}"


def test_revisions_that_no_longer_change_much_are_ended(model):
    with pytest.raises(dg.LivelockError, match="no longer change much"):
        revisions(fiddling)
    assert revisions(fiddling, convergence=0.99) == [("livelock", "reported")]
    assert revisions(fiddling, convergence=None) == [("livelock", "reported")]


@pytest.mark.parametrize(
    "draft",
    [
        lambda n: prose(0, 300 + 10 * n),
        lambda n: f"{prose(0, 100)} {prose(n + 1, 20)}",
        lambda n: f"Invoice {1000 + n}. {prose(0, 100)}",
        lambda n: f"Here is page {n} of the results.",
    ],
    ids=["growing", "rewriting", "template", "paging"],
)
def test_work_that_progresses_is_left_alone(model, draft):
    assert revisions(draft) == []


def test_polling_is_left_alone(model, clock):
    agent = scripted(lambda n: calling("status") if n < 30 else "done")

    @tool
    def status():
        """Wait, then look."""
        clock.advance(2)
        return "pending"

    with dg.run() as run:
        dg.guard(create_agent(agent, [status]), semantic=True).invoke(HI)
    assert outcomes(run) == []


def test_embedding_is_off_the_agents_path(never):
    threads = set()

    class Stuck:
        def embed_documents(self, texts):
            threads.add(threading.current_thread().name)
            never.wait()
            return [[1.0]]

    model = scripted(lambda n: f"{ASKS[n % 8]} {prose(n, 1)}")
    app = ring(lambda state: model.calls == 100, talk=speaker(model))
    assert isinstance(dg.guard(app, semantic=Stuck()).invoke(HI)["messages"][-1], AIMessage)
    assert threads <= {"deadlockguard-worker"}


def test_a_model_that_fails_does_not_fail_the_run(caplog):
    class Broken:
        def embed_documents(self, texts):
            raise ConnectionError

    model = scripted(lambda n: ASKS[n])
    dg.guard(ring(lambda s: model.calls == 5, talk=speaker(model)), semantic=Broken()).invoke(HI)
    assert model.calls == 5


def test_a_bad_setting_is_refused_by_guard(tmp_path):
    app = ring(a=lambda state: {})
    with pytest.raises(TypeError, match="semantic must be"):
        dg.guard(app, semantic=3)
    with pytest.raises(dg.GuardError, match="Cannot load"):
        dg.guard(app, semantic=tmp_path)
    with pytest.raises(ValueError, match="convergence=2"):
        dg.Semantic(convergence=2)
