"""A loop is named, its agent is told once, and then it is stopped."""

import asyncio
import json

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt
from langchain_core.tools import tool
from langgraph.errors import GraphRecursionError

import deadlockguard as dg
from tests.loops.graphs import HI, calling, ring, scripted
from tests.loops.talk import outcomes, prose

CORRECTED, REPORTED = ("livelock", "corrected"), ("livelock", "reported")
STOPPED, OBSERVED = ("livelock", "raised"), ("livelock", "observed")


@tool
def search(query: str):
    """Search."""
    return f"Error: no index for {query}"


def stubborn(laps=100, name="search"):
    return scripted(
        lambda n: calling(name, {"query": "swordfish"}, text=prose(n)) if n < laps else "done"
    )


def told(model):
    return [n for n, prompt in enumerate(model.prompts) if "You called" in str(prompt)]


def test_the_agent_is_told_once_and_then_stopped():
    model = stubborn()
    with dg.run() as run, pytest.raises(dg.LivelockError):
        dg.guard(create_agent(model, [search], name="billing_agent")).invoke(HI)
    assert outcomes(run) == [CORRECTED, STOPPED]
    assert (told(model), model.calls) == ([12], 25)
    report = str(run.incidents[0])
    assert "billing_agent called search 12 times and got the same error" in report
    assert "spent 11 model calls" in report
    assert "swordfish" not in json.dumps([incident.to_dict() for incident in run.incidents])


def test_an_agent_that_heeds_it_finishes_with_a_clean_history():
    model = scripted(
        lambda n: "I assume not." if told(model) else calling("search", {"query": "a"})
    )
    with dg.run() as run:
        result = asyncio.run(dg.guard(create_agent(model, [search])).ainvoke(HI))
    assert outcomes(run) == [CORRECTED]
    assert result["messages"][-1].content == "I assume not."
    assert "You called" not in str(result)


def test_correct_false_names_the_loop_and_tells_nobody():
    model = stubborn()
    with dg.run() as run, pytest.raises(dg.LivelockError):
        dg.guard(create_agent(model, [search]), correct=False).invoke(HI)
    assert (outcomes(run), told(model)) == ([REPORTED, STOPPED], [])


def test_observe_mode_neither_corrects_nor_stops():
    model = stubborn(40)
    with dg.run() as run:
        dg.guard(create_agent(model, [search]), mode="observe", max_steps=60).invoke(HI)
    assert (outcomes(run), told(model), model.calls) == ([OBSERVED] * 3, [], 41)
    assert [incident.would_have for incident in run.incidents] == ["corrected", "raised", "raised"]


def test_wrap_up_gives_the_agent_a_last_word():
    def script(n):
        is_last = "call no more tools" in str(model.prompts[-1][-1])
        return "Nothing found." if is_last else calling("search", {"query": "a"})

    model = scripted(script)
    with dg.run() as run:
        result = dg.guard(create_agent(model, [search]), wrap_up=True).invoke(HI)
    assert result["messages"][-1].content == "Nothing found."
    assert (outcomes(run), model.calls) == ([CORRECTED, ("livelock", "fallback")], 26)


def test_a_subagent_is_named_and_its_caller_is_not_told():
    inner_model = stubborn(15)
    inner = create_agent(inner_model, [search], name="researcher")
    ask = tool("ask", description="Ask.")(lambda: str(inner.invoke(HI, {"recursion_limit": 99})))
    outer_model = scripted(lambda n: "done" if n else calling("ask"))
    with dg.run() as run:
        dg.guard(create_agent(outer_model, [ask], name="lead")).invoke(HI)
    assert outcomes(run) == [CORRECTED]
    assert "researcher called search" in run.incidents[0].detail
    assert (told(inner_model), told(outer_model)) == ([12], [])


def test_the_recursion_limit_comes_first():
    with dg.run() as run, pytest.raises(GraphRecursionError):
        dg.guard(create_agent(stubborn(), [search])).invoke(HI, {"recursion_limit": 10})
    assert outcomes(run) == [REPORTED]
    assert "called search" in run.incidents[0].detail
    assert "raise" not in str(run.incidents[0])


def test_the_recursion_limit_ends_a_run_that_was_no_loop():
    app = ring(count=lambda state: {"text": prose(len(state.get("text", "")), 1) + state["text"]})
    with dg.run() as run, pytest.raises(GraphRecursionError):
        dg.guard(app).invoke({"text": ""}, {"recursion_limit": 10})
    assert outcomes(run) == []


@pytest.mark.parametrize(("laps", "expected"), [(7, []), (8, [REPORTED])])
def test_an_agent_that_gives_up_in_the_middle_of_a_loop(laps, expected):
    with dg.run() as run:
        dg.guard(create_agent(stubborn(laps), [search])).invoke(HI)
    assert outcomes(run) == expected


def test_an_agent_that_retries_ten_times_and_succeeds_is_left_alone():
    answers = iter(["Error: busy"] * 10 + ["Thirty days."])
    flaky = tool("search", description="Search.")(lambda query: next(answers))
    with dg.run() as run:
        dg.guard(create_agent(stubborn(11), [flaky])).invoke(HI)
    assert outcomes(run) == []


def test_a_tool_that_the_model_made_up_is_not_named():
    with pytest.raises(dg.LivelockError, match="called an unknown tool") as raised:
        dg.guard(create_agent(stubborn(name="swordfish"), [search]), max_repeats=4).invoke(HI)
    assert "swordfish" not in json.dumps(raised.value.incident.to_dict())


def test_a_slow_tool_is_no_excuse(clock):
    slow = tool("search", description="Search.")(lambda query: clock.advance(30) or "At six.")
    with pytest.raises(dg.LivelockError, match="got the same result"):
        dg.guard(create_agent(stubborn(), [slow]), max_repeats=4).invoke(HI)


@pytest.mark.parametrize(
    ("system", "expected"),
    [("It is 10:00:{:02}.", [CORRECTED]), ("You have used {} steps.", [REPORTED])],
)
def test_a_system_prompt_that_changes_does_not_hide_a_loop(system, expected):
    model = stubborn(20)
    prompt = dynamic_prompt(lambda request: system.format(model.calls))
    with dg.run() as run:
        dg.guard(create_agent(model, [search], middleware=[prompt])).invoke(HI)
    assert outcomes(run) == expected


def test_a_count_of_calls_in_the_state_does_not_hide_a_loop():
    model = stubborn()
    app = ring(
        think=lambda s: {"messages": [model.invoke(s["messages"])], "n": s.get("n", 0) + 1},
        act=lambda s: {"messages": [search.invoke(s["messages"][-1].tool_calls[0])]},
    )
    with pytest.raises(dg.LivelockError, match="think called search"):
        dg.guard(app, max_repeats=6).invoke(HI)
    assert model.calls <= 7
