"""Guarding every kickoff of the process, and the modes that change nothing."""

import asyncio
import inspect
from functools import partial

import pytest
from crewai import Crew
from crewai.flow import start

import deadlockguard as dg
from deadlockguard._core.calls import to_its_end
from deadlockguard._core.settings import Settings
from deadlockguard.crewai._install import install
from tests.crewai.kit import (
    agent,
    crew,
    fail,
    flow,
    needs_flows,
    outcomes,
    past_deadline,
    prompts,
    task,
    using,
)
from tests.crewai.test_deadlocks import ring
from tests.crewai.test_loops import looping
from tests.support import spawn, until


@pytest.fixture
def installed():
    def put(**fields):
        settings = Settings(**fields)
        install(lambda: settings)

    yield put
    install(lambda: None)


APPS = {
    "crew": lambda stuck: crew(task("t", using(stuck))).kickoff,
    "for_each": lambda stuck: lambda: crew(task("t", using(stuck))).kickoff_for_each([{}])[0],
    "async": lambda stuck: lambda: asyncio.run(crew(task("t", using(stuck))).kickoff_async()),
    "agent": lambda stuck: (lambda who: lambda: who.kickoff("Go."))(using(stuck)),
    "flow": lambda stuck: flow(s=(start(), stuck))().kickoff,
}


@pytest.mark.parametrize("kind", [*list(APPS)[:-1], pytest.param("flow", marks=needs_flows)])
def test_what_was_built_earlier_is_guarded(clock, stuck, installed, kind):
    kickoff, told = APPS[kind](stuck), []
    per = {"no such task": dg.Policy(timeout=1)}
    installed(timeout=60, fallback=lambda: "stand-in", per=per, on_incident=told.append)
    assert str(past_deadline(clock, stuck, kickoff)) == "stand-in"
    assert len(told) == 1


def test_a_kickoff_that_was_looked_up_before_its_class_was_wrapped(clock, stuck, installed):
    installed(timeout=60, fallback=lambda: "stand-in")
    kickoff = partial(inspect.unwrap(Crew.kickoff), crew(task("t", using(stuck))))
    assert past_deadline(clock, stuck, kickoff).raw == "stand-in"


@pytest.mark.parametrize("how", ["guard", "install"])
@pytest.mark.parametrize(
    "method", ["Agent.kickoff", "Agent.kickoff_async", pytest.param("Flow", marks=needs_flows)]
)
def test_a_kickoff_that_cannot_be_caught_is_not_unguarded_in_silence(
    installed, caplog, method, how
):
    if method == "Flow":
        app, name, args = flow(s=(start(), str))(), "kickoff_async", ()
    else:
        app, name, args = agent("writer"), method.partition(".")[2], ("Go.",)
    dg.guard(app) if how == "guard" else installed()
    earlier = partial(inspect.unwrap(getattr(type(app), name)), app)

    def warnings_after(kickoff):
        to_its_end(kickoff, *args)
        return caplog.text.count("is running without its guard")

    assert [*map(warnings_after, (getattr(app, name), earlier, earlier))] == [0, 1, 1]


def test_an_objects_own_guard_wins_field_by_field(clock, stuck, installed):
    app = dg.guard(crew(task("t", using(stuck))), fallback=lambda: "own")
    installed(timeout=60, fallback=lambda: "installed")
    assert past_deadline(clock, stuck, app.kickoff).raw == "own"


def test_a_nested_crew_takes_the_installed_keys_and_starts_no_second_budget(
    clock, stuck, installed
):
    inner, told = crew(task("inner", agent("b", [stuck]))), []
    own = dg.Policy(timeout=60, fallback=lambda: "stand-in")
    installed(per={"inner": own}, max_model_calls=2, on_incident=told.append)
    with pytest.raises(dg.BudgetError):
        past_deadline(clock, stuck, crew(task("t", using(lambda: inner.kickoff().raw))).kickoff)
    assert [incident.kind for incident in told] == ["timeout", "budget"]


def test_without_settings_nothing_is_guarded(installed):
    installed(timeout=60)
    install(lambda: None)
    who = using(lambda: f"seen: {'work' in [state.name for state in dg.snapshot()]}")
    crew(task("t", who)).kickoff()
    assert "seen: False" in prompts(who)[1]


def test_mode_off_opens_no_activity(installed):
    installed(timeout=60, mode="off")
    who = using(lambda: f"seen: {'work' in [state.name for state in dg.snapshot()]}")
    crew(task("t", who)).kickoff()
    assert "seen: False" in prompts(who)[1]


def test_an_invalid_crew_is_rejected_and_in_observe_mode_only_logged(installed, caplog):
    app = crew(task("reader of an orphan", agent("b"), context=[task("orphan", agent("a"))]))
    installed()
    with pytest.raises(dg.InvalidGraphError):
        app.kickoff()
    installed(mode="observe")
    assert app.kickoff().raw == "ok"
    assert "missing-context" in caplog.text


def test_observe_mode_says_what_would_have_been_stopped(clock, stuck):
    app = dg.guard(crew(task("t", using(stuck))), timeout=60, fallback=fail, mode="observe")
    with dg.run() as run:
        result = spawn(app.kickoff)
        until(lambda: stuck.calls)
        clock.advance(100)
        stuck.release()
        assert result.result(20).raw == "done"
    assert outcomes(run) == [("timeout", "observed")]


@pytest.mark.parametrize("build", [lambda: [looping(max_iter=14)], lambda: ring("a", "b")])
def test_observe_mode_sends_the_prompts_of_an_unguarded_crew(build):
    plain, observed = build(), build()
    expected = crew(task("t", plain[0])).kickoff().raw
    with dg.run() as run:
        app = dg.guard(crew(task("t", observed[0])), max_repeats=4, mode="observe")
        assert app.kickoff().raw == expected
    assert list(map(prompts, observed)) == list(map(prompts, plain))
    assert "observed" in {action for _, action in outcomes(run)} <= {"observed", "reported"}
