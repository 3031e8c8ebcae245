"""An agent that loops is named, told once, and then stopped. One that gets on is left alone."""

import itertools
import json

import pytest
from crewai.events import crewai_event_bus
from crewai.events.types.a2a_events import A2ADelegationCompletedEvent
from crewai.utilities import agent_utils

import deadlockguard as dg
from deadlockguard.crewai import _compat, is_partial
from tests.crewai.kit import (
    act,
    agent,
    as_tool,
    both_modes,
    crew,
    delegate,
    final,
    managed,
    needs_tool_failures,
    outcomes,
    prompts,
    task,
    using,
)


def broken():
    raise ConnectionError("the index is offline")


def looping(native=False, gives_up_if=None, work=broken, **fields):
    """An agent that rewords its call each time, which evades CrewAI's own check."""

    def script(number):
        last = prompts(who)[-1]
        if "absolute best final answer" in last or (gives_up_if and gives_up_if(last)):
            return "I gave up." if native else final("I gave up.")
        return act("work", native, x=f"try {number}")

    who = agent("a", script, native, tools=[as_tool(work)], **{"max_iter": 60, **fields})
    return who


def corrections(who):
    """Return the numbers of the prompts that have a last line which the next prompt lacks."""
    pairs = enumerate(itertools.pairwise(prompts(who)))
    return [number for number, (prompt, later) in pairs if not later.startswith(prompt)]


@both_modes
def test_it_is_told_once_and_then_stopped(native):
    who = looping(native, work=lambda: "Error: the index is offline")
    with dg.run() as run, pytest.raises(dg.LivelockError, match="called work"):
        dg.guard(crew(task("t", who)), max_repeats=8).kickoff()
    assert len(corrections(who)) == 1
    assert run.incidents[-1].action == "raised" and len(prompts(who)) < 12
    assert "offline" not in json.dumps([incident.to_dict() for incident in run.incidents])


@both_modes
def test_an_agent_that_heeds_the_correction_ends_well_and_does_not_store_it(native):
    def is_told(prompt):
        return "work" in prompt.splitlines()[-1] and "times" in prompt.splitlines()[-1]

    who = looping(native, is_told)
    with dg.run() as run:
        [output] = dg.guard(crew(task("t", who)), max_repeats=8).kickoff().tasks_output
    assert (output.raw, is_partial(output)) == ("I gave up.", False)
    assert outcomes(run) == [("livelock", "corrected")]
    assert prompts(who)[-1].splitlines()[-1] not in [m["content"] for m in output.messages]


def test_a_loop_that_would_be_stopped_can_wrap_up():
    who = looping(gives_up_if=lambda prompt: "no more tools" in prompt.lower())
    result = dg.guard(crew(task("t", who)), max_repeats=8, wrap_up=True).kickoff()
    assert (result.raw, is_partial(result)) == ("I gave up.", True)


@both_modes
def test_where_max_iter_comes_first_the_loop_is_still_named(native):
    with dg.run() as run:
        dg.guard(crew(task("t", looping(native, max_iter=6)))).kickoff()
    [incident] = run.incidents
    assert (incident.kind, "called work" in str(incident)) == ("livelock", True)
    assert "raise max_iter" not in str(incident)


@needs_tool_failures
def test_where_crewai_raises_for_identical_calls_the_loop_is_still_named():
    if not hasattr(agent_utils, "MAX_REPEATED_TOOL_CALLS"):
        pytest.skip("this release does not count identical calls")
    tools = [as_tool(lambda: "Error: the index is offline")]
    who = agent("a", [act("work", True, x="1")], True, tools=tools, tool_failure_policy="raise")
    with dg.run() as run, pytest.raises(_compat.need("ToolExecutionFailedError")):
        dg.guard(crew(task("t", who))).kickoff()
    assert [(i.kind, "called work" in str(i)) for i in run.incidents] == [("livelock", True)]


def test_the_answer_that_crewai_forces_on_the_last_lap_is_not_stopped():
    with dg.run() as run:
        app = dg.guard(crew(task("t", looping(max_iter=8))), max_repeats=8)
        assert app.kickoff().raw == "I gave up."
    assert {incident.kind for incident in run.incidents} == {"livelock"}


@both_modes
def test_bulk_writes_are_left_alone(native):
    def script(number):
        return act("work", native, x=f"row {number}") if number < 30 else final("done")

    who = agent("a", script, native, tools=[as_tool(lambda: "OK")], max_iter=60)
    with dg.run() as run:
        dg.guard(crew(task("t", who)), max_repeats=8).kickoff()
    assert (len(prompts(who)), corrections(who), run.incidents) == (31, [], [])


def test_a_delegation_that_brings_nothing_new_names_the_coworker():
    answer = final("The editors that I know of are Alder, Birch, Cedar and Damson. " * 4)
    manager = agent("manager", lambda n: delegate("researcher", ("List them", "Name them")[n % 2]))
    app = managed(manager, [agent("researcher", [answer])], cache=False)
    manager.tools_handler.cache = None  # earlier releases would answer from an agent's own cache
    with pytest.raises(dg.LivelockError, match=r"manager.*researcher"):
        dg.guard(app, max_repeats=6).kickoff()
    assert len(prompts(manager)) < 12


@pytest.mark.parametrize("is_revised", [False, True])
def test_a_guardrail_that_rejects_the_same_answer_is_a_loop(is_revised):
    drafts = ["Cats purr.", "Dogs bark loudly.", "Owls hunt mice at night.", "Bees make honey."]
    who = agent("a", [final(draft) for draft in (drafts if is_revised else drafts[:1])])
    with dg.run() as run, pytest.raises(Exception, match="after 3 retries"):
        dg.guard(crew(task("t", who, guardrail=lambda output: (False, "no")))).kickoff()
    assert ["guardrail" in str(i) for i in run.incidents] == ([] if is_revised else [True])


@pytest.mark.parametrize("status", ["failed", "completed"])
def test_a_remote_task_that_failed_is_dropped_work(status):
    def delegate_remotely():
        crewai_event_bus.emit(None, A2ADelegationCompletedEvent(status=status, error="swordfish"))

    with dg.run() as run:
        dg.guard(crew(task("t", using(delegate_remotely)))).kickoff()
    assert ["A2A task failed" in str(i) for i in run.incidents] == [True] * (status == "failed")
    assert "swordfish" not in str([incident.to_dict() for incident in run.incidents])
