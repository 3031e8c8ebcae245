"""What a crew drops while it reports success."""

import logging
import threading

import pytest

import deadlockguard as dg
from tests.crewai.kit import (
    act,
    agent,
    as_tool,
    both_modes,
    crew,
    delegate,
    fail,
    final,
    last_task,
    managed,
    needs_native,
    prompts,
    task,
    together,
    using,
)
from tests.support import until


def dropped(app):
    with dg.run() as run:
        dg.guard(app).kickoff()
    assert {(i.kind, i.action) for i in run.incidents} <= {("dropped_work", "reported")}
    return [incident.headline.removeprefix("Dropped work: ") for incident in run.incidents]


@both_modes
def test_delegation_to_an_unknown_coworker(native):
    manager = agent("manager", [delegate("Nobody", native=native), final("done")], native)
    [headline] = dropped(managed(manager, [agent("w")]))
    assert headline == "manager, who delegated to someone who is not a coworker"


@pytest.mark.parametrize("name", ["W", '"w"', "[w]"])
def test_a_coworker_that_crewai_recognises_is_not_unknown(name):
    assert dropped(managed(agent("manager", [delegate(name), final("done")]), [agent("w")])) == []


def test_a_delegate_that_fails():
    manager = agent("manager", [delegate("w"), final("done")])
    [headline] = dropped(managed(manager, [agent("w", [fail])]))
    assert headline == "manager → w, who failed with ValueError, so the delegation was lost"


@needs_native
def test_parallel_delegations_to_one_worker_are_both_done_or_one_is_reported():
    over = threading.Event()

    def work():
        until(lambda: over.is_set() or len(prompts(worker)) == 2)
        return final("worked")

    calls = [("delegate_work_to_coworker", dict(task=t, context="", coworker="w")) for t in "xy"]  # noqa: C408
    worker, manager = agent("w", [work]), agent("manager", [together(*calls), "done"], True)
    with dg.run(on_incident=lambda incident: over.set()):
        lost = dropped(managed(manager, [worker]))
    expected = ["manager → w, who was busy, so the delegation was lost"]
    assert lost == (expected if len(prompts(worker)) == 1 else [])


@both_modes
def test_an_answer_that_is_forced_while_the_work_gets_on(native):
    pages = iter(["apples", "pears", "plums"])

    def script(number):
        is_forced = "absolute best final answer" in prompts(who)[-1]
        return final("forced") if is_forced else act("work", native, x=str(number))

    who = agent("a", script, native, tools=[as_tool(lambda: next(pages))], max_iter=3)
    assert dropped(crew(task("t", who))) == ["t → a, made to answer at max_iter=3"]


def test_a_manager_that_never_finishes():
    manager = agent("manager", lambda n: delegate("w", f"redo {n}"), max_iter=3)
    assert dropped(managed(manager, [agent("w")])) == [
        "job → manager, made to answer at max_iter=3"
    ]


def test_unguarded_crews_that_start_each_other_without_end():
    def nest():
        return crew(task("t", using(nest))).kickoff().raw

    with pytest.raises(dg.LivelockError, match="nested in itself 3 times"):
        dg.guard(crew(task("t", using(nest))), max_repeats=3).kickoff()


def test_a_guardrail_that_never_passes_keeps_crewais_error():
    who = agent("a")
    with pytest.raises(Exception, match="after 3 retries"):
        dg.guard(crew(task("t", who, guardrail=lambda output: (False, "no")))).kickoff()
    assert len(prompts(who)) == 4


def test_agents_that_are_both_allowed_to_delegate():
    a, b = (
        agent(role, lambda n, to=to: delegate(to, f"job {n}"), allow_delegation=True, max_iter=2)
        for role, to in ("ab", "ba")
    )
    assert dropped(crew(task("t", a), others=[b]))[-1] == "t → a, made to answer at max_iter=2"


@pytest.mark.parametrize("is_managed", [False, True])
def test_async_tasks_that_must_collide_get_a_warning_before_any_model_call(caplog, is_managed):
    who = agent(f"busy {is_managed}")
    tasks = [
        *(task(f"{name} {is_managed}", who, async_execution=True) for name in "xy"),
        last_task(),
    ]
    with caplog.at_level(logging.WARNING, "deadlockguard"):
        dg.guard(managed(agent("manager"), [who], *tasks) if is_managed else crew(*tasks))
    assert "agent-collision" in caplog.text
    assert prompts(who) == []
