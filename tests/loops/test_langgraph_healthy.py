"""Each of these goes round far more than `max_repeats` times, and must reach its end."""

import asyncio
import gc
import random
import threading
import time
import uuid
from typing import Annotated

import pytest
from langchain.agents import AgentState, create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt
from langgraph_supervisor import create_supervisor

import deadlockguard as dg
from deadlockguard._core.runtime import runtime
from deadlockguard._loops import sleepers
from tests.loops.graphs import HI, State, calling, ring, scripted
from tests.loops.talk import REPLIES, outcomes, prose

LAPS = 40
REPORTED = [("livelock", "reported")]


def finish(app, given=HI, **settings):
    with dg.run() as run:
        dg.guard(app, **{"max_repeats": 5, **settings}).invoke(given)
    return outcomes(run)


def agent(function, arguments=lambda n: {}):
    model = scripted(lambda n: calling(function.__name__, arguments(n)) if n < LAPS else "done")
    return create_agent(model, [tool(description="A tool.")(function)])


def test_paging_by_argument():
    def fetch(cursor: str):
        return "more"

    assert finish(agent(fetch, lambda n: {"cursor": str(uuid.uuid4())})) == []


def test_paging_by_result():
    rows = iter(range(LAPS))

    def next_page():
        return {"id": next(rows), "status": "ok"}

    assert finish(agent(next_page)) == REPORTED


def test_one_tool_over_many_ids():
    def close(order_id: int):
        return "ok"

    assert finish(agent(close, lambda n: {"order_id": n})) == []


def test_polling():
    def status():
        time.sleep(0.02)
        return "pending"

    assert finish(agent(status)) == []


def test_polling_in_an_async_node():
    model = scripted()

    async def poll(state):
        await asyncio.sleep(0.01)
        return {"text": (await model.ainvoke("Done yet?")).content}

    app = dg.guard(ring(lambda state: model.calls == LAPS, poll=poll), max_repeats=5)
    assert asyncio.run(app.ainvoke({}))["text"] == "same"


def test_long_polling_is_reported_as_a_stall(clock):
    def status():
        clock.advance(10)
        return "pending"

    assert finish(agent(status)) == [("stall", "reported")]


def test_draining_a_queue_with_no_model_is_only_reported(clock):
    queue = [0] * LAPS
    assert finish(ring(lambda state: not queue, pop=lambda state: {"n": queue.pop()})) == REPORTED


@pytest.mark.parametrize(
    "item",
    [
        prose,
        lambda n: str({"id": str(uuid.uuid4()), "kind": "resize"}),
        lambda n: [("user", [{"type": "image_url", "image_url": {"url": f"data:,{n}"}}])],
    ],
    ids=["text", "job", "picture"],
)
def test_draining_a_queue_through_a_model(item):
    model, queue = scripted(), [item(n) for n in range(LAPS)]
    app = ring(lambda state: not queue, sort=lambda s: {"text": model.invoke(queue.pop()).content})
    assert finish(app) == []


@pytest.mark.parametrize("size", [LAPS, 300])
def test_a_list_that_is_worked_through_in_place(size):
    model = scripted()

    def work(state):
        model.invoke("Next.")
        state["items"][size // 2 - LAPS // 2 + model.calls - 1] = "done"
        return state

    app = ring(lambda state: model.calls == LAPS, work=work)
    assert finish(app, {"items": ["open"] * size}) == []


def test_an_opaque_object_is_never_proof():
    model, thing = scripted(), object()
    app = ring(lambda s: model.calls == LAPS, a=lambda s: model.invoke("Go.") and {"thing": thing})
    assert finish(app) == []


def test_a_heartbeat_with_a_new_note_is_progress():
    model = scripted()

    def work(state):
        model.invoke("Go.")
        dg.heartbeat(f"file {model.calls}")

    assert finish(ring(lambda state: model.calls == LAPS, work=work)) == []


@pytest.mark.parametrize(
    "update",
    [lambda n: {"n": n}, lambda n: {"total": 1}, lambda n: {"text": f"Round {n}: no news"}],
    ids=["field", "reducer", "text"],
)
def test_a_round_counter_is_only_reported(update, clock):
    model = scripted()
    app = ring(
        lambda s: model.calls == LAPS, a=lambda s: model.invoke("Go.") and update(model.calls)
    )
    assert finish(app) == REPORTED


def test_counting_with_no_model_is_not_even_reported():
    assert finish(ring(lambda s: s["n"] == LAPS, a=lambda s: {"n": s["n"] + 1}), {"n": 0}) == []


def test_refinement_beside_a_critic_that_repeats_itself():
    model = scripted(prose)
    app = ring(
        lambda state: model.calls == LAPS,
        critic=lambda state: {"messages": [("ai", "Go on.")]},
        writer=lambda state: {"text": model.invoke("Write.").content},
    )
    assert finish(app) == []


@pytest.mark.parametrize("config", [{}, {"max_concurrency": 1}])
def test_wide_fan_out(config):
    model = scripted()
    builder = StateGraph(State).add_node(
        "vote", lambda state: model.invoke("Vote.") and {"total": 1}
    )
    builder.add_conditional_edges(START, lambda state: [Send("vote", {})] * 200, ["vote"])
    with dg.run() as run:
        assert dg.guard(builder.compile(), max_repeats=5).invoke({}, config)["total"] == 200
    assert outcomes(run) == []


def test_many_identical_tool_calls_in_one_reply():
    @tool
    def roll():
        """Roll."""
        return "six"

    model = scripted(lambda n: "done" if n else calling("roll", *[{}] * LAPS))
    assert finish(create_agent(model, [roll]).with_config(max_concurrency=1)) == []


def test_a_fan_out_of_tasks(request):
    # LangGraph copies a dict of tasks that other threads change. Before Python 3.12, a collection
    # that runs Python code, such as Hypothesis's callback, can fail that copy, even unguarded.
    gc.disable()
    request.addfinalizer(gc.enable)
    model = scripted()
    vote = task(lambda: model.invoke("Vote.").content, name="vote")
    app = entrypoint()(lambda _: [future.result() for future in [vote() for _ in range(200)]])
    assert finish(app.with_config(max_concurrency=2)) == []


def test_a_subgraph_that_one_node_invokes_again_and_again():
    inner = create_agent(scripted(), [])
    app = ring(lambda s: True, sample=lambda s: {"items": [inner.invoke(HI) for _ in range(LAPS)]})
    assert finish(app) == []


@pytest.mark.filterwarnings("ignore:create_react_agent")
def test_a_worker_whose_progress_the_supervisor_does_not_see():
    @tool
    def save(row: int):
        """Save."""
        return "ok"

    worker = scripted(lambda n: "done" if n % 2 else calling("save", {"row": n}))
    boss = scripted(lambda n: calling("transfer_to_w") if n < 12 else "done")
    team = create_supervisor([create_agent(worker, [save], name="w")], model=boss).compile()
    assert finish(team) == []


@pytest.mark.parametrize(
    "prompt",
    [
        lambda n: [("system", "Sort."), ("user", "eg"), ("ai", "a"), ("user", f"mail {n}"), "Go."],
        lambda n: [("system", "Moderate."), ("ai", f"reply {n}")],
        lambda n: f"Which is better?\n{n % 7}\nor {n // 7}",
        lambda n: ["Grade it.", calling("f"), ("ai", "It is done."), f"Rule {n}"],
    ],
    ids=["in the middle", "as the assistant", "known parts", "after a tool call"],
)
def test_a_batch_whose_answers_are_all_the_same(prompt):
    model = scripted()
    app = ring(lambda s: model.calls == LAPS, a=lambda s: model.invoke(prompt(model.calls)) and {})
    assert finish(app) == []


def test_a_batch_of_agents_that_each_look_up_the_same_policy():
    def policy():
        return "Thirty days."

    model = scripted(lambda n: "safe" if n % 4 == 3 else calling("policy"))
    inner = create_agent(model, [tool(description="A tool.")(policy)])
    app = ring(
        lambda state: model.calls == 4 * LAPS,
        sort=lambda state: inner.invoke({"messages": f"mail {model.calls}"}) and {},
    )
    assert finish(app, max_repeats=10) == []


def test_votes_that_the_code_collects_are_only_reported():
    model = scripted()
    app = ring(
        lambda state: len(state["items"]) == LAPS,
        vote=lambda state: {"items": [*state["items"], model.invoke("Safe?").content]},
    )
    assert finish(app, {"items": []}) == REPORTED


def test_votes_that_the_code_adds_to_the_messages_as_text_are_only_reported():
    model = scripted()
    app = ring(
        lambda state: len(state["messages"]) == LAPS,
        vote=lambda state: {"messages": [model.invoke("Safe?").content]},
    )
    assert finish(app) == REPORTED


def test_votes_in_a_for_loop_of_tasks_are_only_reported():
    model = scripted()
    vote = task(lambda: model.invoke("Vote.").content, name="vote")
    assert finish(entrypoint()(lambda _: [vote().result() for _ in range(LAPS)])) == REPORTED


def test_a_draft_that_is_only_reworded_is_only_reported():
    model = scripted(lambda n: f"{prose(0, 100)} {prose(n + 1, 2)}")
    app = ring(
        lambda state: model.calls == LAPS,
        revise=lambda state: {"text": model.invoke(f"Revise {state.get('text')}").content},
    )
    assert finish(app) == REPORTED


def test_talk_in_a_few_stock_phrases_is_only_reported():
    pick = random.Random(0).choice
    model = scripted(lambda n: pick(REPLIES[:4]))
    app = ring(
        lambda state: model.calls == 200,
        talk=lambda state: {"messages": [model.invoke(state["messages"])]},
    )
    assert finish(app, max_repeats=25) == REPORTED


def test_a_draft_that_gains_matter():
    model = scripted(lambda n: prose(0, 300 + 5 * n))
    app = ring(
        lambda state: model.calls == LAPS,
        revise=lambda state: {"text": model.invoke(f"Revise {state.get('text')}").content},
    )
    assert finish(app) == []


def test_a_tool_that_moves_on_in_the_state():
    pages = iter(range(LAPS))

    @tool
    def turn(call: Annotated[str, InjectedToolCallId]):
        """Turn the page."""
        answer = ToolMessage("ok", tool_call_id=call)
        return Command(update={"page": next(pages), "messages": [answer]})

    class Reading(AgentState):
        page: int

    model = scripted(lambda n: calling("turn") if n < LAPS else "done")
    assert finish(create_agent(model, [turn], state_schema=Reading)) == []


def test_a_tool_that_is_seen_asleep_is_polling(clock, monkeypatch):
    was_seen = threading.Event()
    is_asleep = sleepers._is_asleep
    monkeypatch.setattr(sleepers, "_is_asleep", lambda a: is_asleep(a) and not was_seen.set())

    def inbox():
        was_seen.clear()
        while runtime.part(sleepers.Sleepers)._watches and not was_seen.is_set():
            runtime.watchdog.wake_by(0)
            time.sleep(0.005)
        clock.advance(1)
        return []

    monkeypatch.setattr(sleepers, "_FIRST_LOOK", 0)
    assert finish(agent(inbox), max_repeats=25) == []


def test_runs_count_apart():
    model = scripted()
    app = dg.guard(ring(lambda s: True, a=lambda s: {"text": model.invoke("Go.").content}))
    with dg.run() as run:
        app.batch([{}] * LAPS)
        for _ in range(LAPS):
            app.invoke({})
    assert outcomes(run) == []


def test_a_persons_input_starts_the_count_again():
    model = scripted()
    app = ring(a=lambda s: model.invoke("Go.") and {}, ask=lambda s: {"text": interrupt("more?")})
    app.checkpointer = InMemorySaver()
    app, thread = dg.guard(app, max_repeats=3), {"configurable": {"thread_id": "1"}}
    with dg.run() as run:
        app.invoke({}, thread)
        for _ in range(12):
            app.invoke(Command(resume="yes"), thread)
    assert (model.calls, outcomes(run)) == (13, [])


@pytest.mark.parametrize(
    "settings", [{"max_repeats": None}, {"per": {"same": dg.Policy(max_repeats=None)}}]
)
def test_no_limit(settings):
    def same():
        return "same"

    assert finish(agent(same), **settings) == []


def test_a_loop_that_leaves_on_its_last_lap():
    model = scripted()
    assert (
        finish(
            ring(lambda s: model.calls == 5, a=lambda s: model.invoke("Go.") and {}), correct=False
        )
        == REPORTED
    )


def test_a_run_of_exactly_max_steps():
    app = ring(lambda state: state["n"] == 10, a=lambda state: {"n": state["n"] + 1})
    assert finish(app, {"n": 0}, max_steps=10) == []


def test_progress_that_only_a_subgraph_without_loops_shows():
    def work(state):
        model.invoke("next")
        return {"text": prose(model.calls)}

    model = scripted()
    inner = StateGraph(State).add_node(work).add_edge(START, "work").compile()
    app = ring(lambda state: model.calls >= LAPS, step=lambda state: inner.invoke({}) and None)
    assert finish(app) == []
