"""A person is a party: the other clocks stop for them, and their wait has a limit of its own."""

import asyncio
import os
import sys
from pathlib import Path

import pytest

import deadlockguard as dg
from deadlockguard.crewai import _capabilities
from tests.crewai.kit import (
    agent,
    both_entries,
    crew,
    final,
    flow,
    is_nobody_reading,
    last_task,
    llm,
    needs_flows,
    needs_revisions,
    outcomes,
    prompts,
    task,
)
from tests.support import is_waiting, run_script, spawn, until

if not _capabilities.REVIEWS.is_on:
    pytest.skip(f"human_input: {_capabilities.REVIEWS.fault}", allow_module_level=True)

from crewai.core.providers.human_input import SyncHumanInputProvider, reset_provider, set_provider
from crewai.flow import HumanFeedbackPending, human_feedback, listen, start


@pytest.fixture
def keyboard(monkeypatch):
    """Standard input is a pipe that stays open."""
    read, write = os.pipe()
    with open(read) as stdin, open(write, "w", buffering=1) as typed:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield typed
        until(is_nobody_reading)


def started(app, entry="kickoff"):
    return spawn(app.kickoff if entry == "kickoff" else lambda: asyncio.run(app.akickoff()))


def after_waiting(clock, result, name):
    until(lambda: result.done() or is_waiting(name, "editor"))
    clock.advance(1000)
    return result.result(20)


def editor(**fields):
    return {"human_timeout": 600, "person": dg.Person("editor", **fields)}


def reviewed():
    return crew(task("t", agent("a", [final("draft"), final("revised")]), human_input=True))


@both_entries
@pytest.mark.parametrize("settings", [{}, {"timeout": 60, **editor()}])
@needs_revisions
def test_rounds_of_feedback_work_as_they_do_unguarded(keyboard, capsys, entry, settings):
    keyboard.write("shorter\n\n")
    app = dg.guard(reviewed(), **settings)
    with dg.run() as run:
        assert started(app, entry).result(20).raw == "revised"
    assert "shorter" in prompts(app.agents[0])[1]
    assert capsys.readouterr().out.count("Human Feedback Required") == 2
    assert (run.incidents, run.needs_review) == ([], False)


def test_the_other_clocks_stop_for_a_person(clock, keyboard):
    result = started(dg.guard(reviewed(), timeout=60, run_timeout=60, **editor()))
    until(lambda: is_waiting("a", "editor"))
    clock.advance(500)
    keyboard.write("\n")
    assert result.result(20).raw == "draft"


@both_entries
@pytest.mark.parametrize(
    ("default", "expected"),
    [("", "draft"), pytest.param("be careful", "revised", marks=needs_revisions)],
)
def test_a_default_answers_once_and_marks_the_run(clock, keyboard, entry, default, expected):
    with dg.run() as run:
        result = started(dg.guard(reviewed(), **editor(default=default)), entry)
        assert after_waiting(clock, result, "a").raw == expected
    assert (outcomes(run), run.needs_review) == ([("timeout", "default")], True)
    until(is_nobody_reading)
    keyboard.write("for whoever asks next\n")
    assert sys.stdin.readline() == "for whoever asks next\n"


def test_nothing_is_approved_without_a_default(clock, keyboard):
    app = dg.guard(reviewed(), **editor())
    with pytest.raises(dg.StallError, match="a → editor"):
        after_waiting(clock, started(app), "a")
    assert (app.tasks[0].output, len(prompts(app.agents[0]))) == (None, 1)


def test_a_closed_stdin_does_not_have_the_task_done_three_times(keyboard):
    keyboard.close()
    app = dg.guard(reviewed())
    with pytest.raises(dg.StallError, match="stdin is closed"):
        app.kickoff()
    assert len(prompts(app.agents[0])) == 1
    assert dg.guard(reviewed(), **editor(default="")).kickoff().raw == "draft"


@both_entries
def test_a_cycle_through_a_person(keyboard, entry):
    app = crew(*reviewed().tasks, last_task())
    dg.guard(app, per={"t": dg.Policy(person=dg.Person("editor", needs="last"))})
    with pytest.raises(dg.DeadlockError, match="t → a → editor → task order → t"):
        started(app, entry).result(20)


@both_entries
def test_the_users_own_provider_is_bounded_and_then_fenced(clock, stuck, entry):
    class Slow(SyncHumanInputProvider):
        def _prompt_input(self, crew):
            return stuck()

        async def _prompt_input_async(self, crew):
            await asyncio.Event().wait()

    app, token = dg.guard(reviewed(), **editor(default="")), set_provider(Slow())
    try:
        assert after_waiting(clock, started(app, entry), "a").raw == "draft"
    finally:
        reset_provider(token)
    stuck.release()
    assert len(prompts(app.agents[0])) == 1


def approval(**fields):
    model = llm(['{"outcome": "approve"}'])
    ask = human_feedback(message="Publish?", emit=["approve", "reject"], llm=model, **fields)
    return flow(
        draft=(lambda f: start()(ask(f)), "text"),
        publish=(listen("approve"), "published"),
        shelve=(listen("reject"), "shelved"),
    )()


@needs_flows
def test_flow_feedback_is_read_and_routed(keyboard):
    keyboard.write("fine by me\n")
    app = dg.guard(approval(), timeout=50, **editor(default="reject"))
    assert (app.kickoff(), app.last_human_feedback.feedback) == ("published", "fine by me")


@needs_flows
def test_a_default_outcome_is_not_left_to_a_model(clock, keyboard):
    with dg.run() as run:
        result = started(dg.guard(approval(), timeout=60, **editor(default="reject")))
        assert after_waiting(clock, result, "draft") == "shelved"
    assert run.needs_review


@needs_flows
def test_flow_feedback_without_a_default_raises(clock, keyboard):
    with pytest.raises(dg.StallError, match="draft → editor"):
        after_waiting(clock, started(dg.guard(approval(), fallback=dg.SKIP, **editor())), "draft")
    keyboard.close()
    with pytest.raises(dg.StallError, match="stdin is closed"):
        dg.guard(approval()).kickoff()


@needs_flows
def test_a_cycle_through_a_flows_reviewer(keyboard):
    with pytest.raises(dg.DeadlockError, match="draft → editor → method order"):
        dg.guard(approval(), person=dg.Person("editor", needs="publish")).kickoff()


@needs_flows
def test_a_paused_flow_is_no_incident_and_resumes_guarded(clock, stuck):
    class Later:
        def request_feedback(self, context, flow):
            raise HumanFeedbackPending(context=context)

    ask = human_feedback(message="Publish?", provider=Later())
    cls = flow(draft=(lambda f: start()(ask(f)), "text"), publish=(listen("draft"), stuck))
    app = dg.guard(cls())
    with dg.run() as run:
        assert isinstance(app.kickoff(), HumanFeedbackPending)
    assert run.incidents == []
    resumed = dg.guard(cls.from_pending(app.flow_id), timeout=60, fallback=lambda: "stand-in")
    result = spawn(resumed.resume, "yes")
    until(lambda: stuck.calls)
    clock.advance(100)
    assert result.result(20) == "stand-in"


@needs_flows
def test_ask(clock, keyboard):
    answers = []
    app = flow(s=(start(), lambda: answers.extend(map(app.ask, ["Name?", "Town?"]))))()
    keyboard.write("Ada\n")
    with dg.run() as run:
        result = started(dg.guard(app, **editor(default="nowhere")))
        until(lambda: answers)
        after_waiting(clock, result, "s")
    assert (answers, run.needs_review) == (["Ada", "nowhere"], True)


@needs_flows
@needs_revisions
def test_the_process_exits_although_nobody_has_answered(tmp_path):
    script = f"""
        import os, sys
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        os.dup2(os.pipe()[0], 0)
        from tests.crewai.test_people import *

        class Silent:
            def request_input(self, message, flow, metadata=None):
                __import__("threading").Event().wait()

        settings = dict(human_timeout=0.2, person=dg.Person(default="reject"))
        results = [dg.guard(reviewed(), **settings).kickoff().raw]
        results.append(dg.guard(approval(), **settings).kickoff())
        for provider in None, Silent():
            app = flow(s=(start(), lambda: app.ask("Name?", timeout=0.2)))(input_provider=provider)
            results.append(dg.guard(app).kickoff())
        print(results)
    """
    assert "['revised', 'shelved', None, None]" in run_script(tmp_path, script)
