"""A stopped task takes its fallback, and its abandoned work changes nothing afterwards."""

import asyncio
from itertools import product
from pathlib import Path

import pytest
from crewai import Crew, TaskOutput
from crewai.events.types import flow_events
from crewai.tasks.conditional_task import ConditionalTask
from pydantic import BaseModel

import deadlockguard as dg
from deadlockguard.crewai import _capabilities, is_partial
from tests.crewai.kit import (
    act,
    agent,
    as_tool,
    both_entries,
    both_modes,
    crew,
    delegate,
    fail,
    final,
    last_task,
    managed,
    needs,
    needs_akickoff,
    outcomes,
    past_deadline,
    prompts,
    recorded_events,
    task,
    using,
)
from tests.support import run_script, spawn, until


def notes(task):
    return f"notes for {task.name}"


@both_modes
def test_a_blocked_tool_is_named_with_its_chain(clock, stuck, native):
    app = dg.guard(crew(task("t", using(stuck, native=native))), timeout=60)
    with pytest.raises(dg.StallError) as raised:
        past_deadline(clock, stuck, app.kickoff)
    incident = raised.value.incident
    assert (incident.chain, incident.victim) == (["t", "a", "work"], "t")
    assert incident.parties[-1].site.startswith("support.py")


def test_a_blocked_model_is_reported_under_a_bare_guard(clock, stuck):
    with dg.run() as run:
        result = spawn(dg.guard(crew(task("t", agent("a", [stuck])))).kickoff)
        until(lambda: stuck.calls)
        clock.advance(301)
        stuck.release()
        assert result.result(20).raw == "late"
    assert outcomes(run) == [("stall", "reported")]
    assert run.incidents[0].chain == ["a's model"]


@pytest.mark.parametrize("is_async", [False, True])
def test_later_tasks_see_the_fallback_and_that_it_is_partial(clock, stuck, is_async):
    first, second = task("first", agent("a", [stuck]), async_execution=is_async), last_task()
    app = dg.guard(crew(first, second), timeout=60, fallback=notes)
    result = past_deadline(clock, stuck, app.kickoff)
    assert [output.raw for output in result.tasks_output] == ["notes for first", "ok"]
    assert [is_partial(o) for o in (result, *result.tasks_output)] == [True, True, False]
    assert "notes for first\n\n[The result of first is partial" in prompts(second.agent)[0]


def test_only_a_task_that_reads_a_partial_result_is_told(clock, stuck):
    first, other = task("first", agent("a", [stuck])), task("other", agent("b"), context=[])
    reader = task("reader", agent("c"), context=[first])
    bystander = task("bystander", agent("d"), context=[other])
    app = dg.guard(crew(first, other, reader, bystander), timeout=60, fallback=notes)
    past_deadline(clock, stuck, app.kickoff)
    told = [t.name for t in (other, reader, bystander) if "partial" in prompts(t.agent)[0]]
    assert told == ["reader"]


@pytest.mark.parametrize("late", ["returns", "raises"])
@pytest.mark.parametrize(
    ("place", "entry"),
    # Under akickoff a guardrail runs on the event loop, and cannot be left behind.
    [
        *product(["tool", "model", "step_callback"], ["kickoff"]),
        *(
            pytest.param(p, "akickoff", marks=needs_akickoff)
            for p in ("tool", "model", "step_callback")
        ),
        ("guardrail", "kickoff"),
    ],
)
def test_abandoned_work_is_fenced(clock, stuck, place, late, entry):
    tool_runs, heard = [], []

    def block(here):
        if here == place and not stuck.calls:
            stuck()
            if late == "raises":
                fail()

    def script(number):
        if "Do second" in prompts(who)[-1]:
            return final("second result")
        block("model")
        return act("work", x=str(number)) if number < 2 else final("late")

    work = as_tool(lambda: tool_runs.append(block("tool")))
    who = agent("a", script, tools=[work], step_callback=lambda step: block("step_callback"))
    first = task(
        "first",
        who,
        output_file="first.txt",
        callback=lambda output: heard.append(output.raw),
        guardrail=lambda output: (block("guardrail") or True, output),
    )
    app = dg.guard(crew(first, task("second", who)), timeout=60, fallback=notes)
    kickoff = app.kickoff if entry == "kickoff" else lambda: asyncio.run(app.akickoff())
    with recorded_events() as events:
        assert past_deadline(clock, stuck, kickoff).raw == "second result"
    before = len(prompts(who)), len(events), len(tool_runs)
    stuck.release()
    assert (len(prompts(who)), len(events)) == before[:2]
    assert len(tool_runs) <= before[2] + (place == "tool")  # the call that was stuck may end
    assert [first.output.raw, Path("first.txt").read_text(), *heard] == ["notes for first"] * 3
    assert who._times_executed == 0 or not _capabilities.AGENT_RETRIES.is_on


@needs(_capabilities.FAILURE_EVENTS)
def test_every_event_that_began_is_ended(clock, stuck, capsys):
    app = dg.guard(crew(task("t", using(stuck))), timeout=60, fallback=notes)
    with recorded_events() as events:
        past_deadline(clock, stuck, app.kickoff)
    begun = {e.event_id for e in events if e.type.endswith("_started") and "logs" not in e.type}
    if not hasattr(flow_events, "FlowFailedEvent"):  # this release cannot end a Flow that failed
        begun -= {e.event_id for e in events if e.type == "flow_started"}
    assert begun == {e.started_event_id for e in events} - {None}
    of_task = [e.type for e in events if e.type.startswith("task_")]
    assert of_task == ["task_started", "task_failed", "task_started", "task_completed"]
    assert "Warning" not in capsys.readouterr().out


def test_a_retry_starts_the_task_afresh(clock, stuck):
    app = dg.guard(crew(task("t", agent("a", [stuck, final("again")]))), timeout=60, retries=1)
    with dg.run() as run:
        result = spawn(app.kickoff)
        until(lambda: stuck.calls)
        clock.advance(61)
        clock.run_until(result.done, step=0.1)
    assert result.result().raw == "again"
    assert not is_partial(result.result())
    assert outcomes(run) == [("timeout", "retried")]


def test_a_stuck_delegate_can_take_its_next_task(clock, stuck):
    worker = agent("worker", [stuck, final("fresh")])
    manager = agent("manager", [delegate("worker"), delegate("worker", "more"), final("done")])
    app = managed(manager, [worker], task("first"), task("second"))
    with dg.run() as run:
        past_deadline(clock, stuck, dg.guard(app, timeout=60, fallback=notes).kickoff)
    assert "Observation: fresh" in prompts(manager)[-1]
    assert [i.chain for i in run.incidents] == [["first", "manager", "worker", "worker's model"]]


class Score(BaseModel):
    points: int


@pytest.mark.parametrize(
    "given",
    [
        Score(points=3),
        {"points": 3},
        '{"points": 3}',
        TaskOutput(description="d", agent="x", raw='{"points": 3}'),
    ],
    ids=["model", "dict", "json", "output"],
)
def test_a_fallback_honours_structured_output(clock, stuck, given):
    who = agent("a", [stuck])
    tasks = task("p", who, output_pydantic=Score), task("j", who, output_json=Score)
    app = dg.guard(crew(*tasks), timeout=60, fallback=lambda: given)
    result = past_deadline(clock, stuck, app.kickoff, times=2)
    assert result.tasks_output[0].pydantic == Score(points=3)
    assert result.json_dict == {"points": 3}
    assert len(prompts(who)) == 2


@pytest.mark.parametrize("has_earlier", [False, True])
def test_a_skipped_last_task_gives_an_empty_result_and_keeps_its_file(clock, stuck, has_earlier):
    Path("out.txt").write_text("yesterday's")
    tasks = [task("t", agent("a", [stuck]), output_file="out.txt")]
    app = dg.guard(crew(*[last_task()][:has_earlier], *tasks), timeout=60, fallback=dg.SKIP)
    result = past_deadline(clock, stuck, app.kickoff)
    assert (result.raw, result.tasks_output[-1].raw, is_partial(result)) == ("", "", True)
    assert Path("out.txt").read_text() == "yesterday's"


def test_a_stuck_callback_is_not_called_again_for_the_fallback(clock, stuck):
    app = dg.guard(crew(task("t", agent("a"), callback=stuck)), timeout=60, fallback=notes)
    assert past_deadline(clock, stuck, app.kickoff).raw == "notes for t"
    assert stuck.calls == 1


def test_a_fallback_for_the_whole_crew_decides_no_condition(clock, stuck):
    def build(**settings):
        publish = ConditionalTask(
            description="Publish.", expected_output="x", agent=agent("b"), condition=lambda o: True
        )
        return dg.guard(crew(task("check", agent("a", [stuck])), publish), timeout=60, **settings)

    with pytest.raises(dg.StallError):
        past_deadline(clock, stuck, build(fallback=notes).kickoff)
    own = build(per={"check": dg.Policy(fallback=notes)})
    assert past_deadline(clock, stuck, own.kickoff).raw == "ok"


def test_a_replay_still_knows_that_a_result_was_partial(clock, stuck):
    second = last_task()
    app = dg.guard(crew(task("first", agent("a", [stuck])), second), timeout=60, fallback=notes)
    past_deadline(clock, stuck, app.kickoff)
    app.replay(str(second.id))
    assert prompts(second.agent)[1].count("is partial") == 1


def test_the_users_own_error_takes_no_fallback():
    who = agent("a", [fail])
    with dg.run() as run, pytest.raises(ValueError, match="user's own"):
        dg.guard(crew(task("t", who)), timeout=60, fallback=notes).kickoff()
    assert (len(prompts(who)), run.incidents) == (3, [])


def test_run_timeout_ends_the_whole_crew(clock, stuck):
    second = last_task()
    app = dg.guard(crew(task("t", agent("a", [stuck])), second), run_timeout=60, fallback=notes)
    with pytest.raises(dg.StallError, match="run_timeout"):
        past_deadline(clock, stuck, app.kickoff)
    stuck.release()
    assert prompts(second.agent) == []


def test_tokens_are_progress_and_those_of_abandoned_work_are_dropped(clock, stuck):
    def stream():
        for _ in range(5):
            clock.advance(40)
            who.llm._emit_stream_chunk_event("early")
        stuck()
        who.llm._emit_stream_chunk_event("late")

    who = agent("a", [stream])
    app = dg.guard(crew(task("t", who)), idle_timeout=60, fallback=notes)
    with recorded_events() as events, dg.run() as run:
        past_deadline(clock, stuck, app.kickoff)
    stuck.release()
    assert outcomes(run) == [("stall", "fallback")]
    assert [e.chunk for e in events if e.type == "llm_stream_chunk"] == ["early"] * 5


def test_the_sleep_of_max_rpm_counts_and_no_call_follows_it(clock, stuck, monkeypatch):
    monkeypatch.setattr(
        "crewai.utilities.rpm_controller.RPMController._wait_for_next_minute", stuck
    )
    who = using(lambda: "x", max_rpm=1)
    with pytest.raises(dg.StallError, match="t → a, past its timeout"):
        past_deadline(clock, stuck, dg.guard(crew(task("t", who)), timeout=30).kickoff)
    stuck.release()
    who._rpm_controller.stop_rpm_counter()
    assert len(prompts(who)) == 1


@both_entries
def test_max_execution_time_really_stops_the_agent(stuck, entry):
    who = using(stuck, max_execution_time=1)
    app = dg.guard(crew(task("t", who)))
    with pytest.raises(TimeoutError, match="max_execution_time") as raised:
        app.kickoff() if entry == "kickoff" else asyncio.run(app.akickoff())
    assert raised.value.incident.victim == "a"
    who.max_execution_time = None
    assert app.kickoff().raw == "done"
    stuck.release()
    assert len(prompts(who)) == 2


@pytest.mark.timeout(120)
def test_the_process_exits_with_every_kind_of_work_still_blocked(tmp_path):
    has_akickoff, has_flows = hasattr(Crew, "akickoff"), _capabilities.FLOWS.is_on
    script = f"""
        import asyncio, sys
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        from tests.crewai.kit import *
        from crewai.events import CrewKickoffCompletedEvent
        from crewai.flow import start

        def say(text):  # in one write, since CrewAI's handlers print from their own threads
            print(str(text) + "\\n", end="")

        entered = []

        def forever(*_):
            entered.append(1)
            Unwakeable().wait()

        async def give_up(app, entry):
            before, running = len(entered), asyncio.ensure_future(getattr(dg.guard(app), entry)())
            while len(entered) == before:
                await asyncio.sleep(0.01)
            running.cancel()
            await asyncio.wait([running])
            say("gave up")

        settings = dict(timeout=0.5, fallback=lambda: "went on")
        crew(task("warm up", using(str))).kickoff()
        for who in using(forever), agent("a", [forever]), using(str, step_callback=forever):
            say(dg.guard(crew(task("t", who)), **settings).kickoff())
        asyncio.run(give_up(crew(task("t", agent("a", [forever]))), "kickoff_async"))
        if {has_akickoff}:
            say(asyncio.run(dg.guard(crew(task("t", using(forever))), **settings).akickoff()))
            asyncio.run(give_up(crew(task("t", agent("a", [forever]))), "akickoff"))
            asyncio.run(give_up(crew(task("t", using(str, step_callback=forever))), "akickoff"))
        if {has_flows}:
            Blocked = flow(begin=(start(), forever))
            say(dg.guard(Blocked(), **settings).kickoff())
            asyncio.run(give_up(Blocked(), "kickoff_async"))
        try:
            dg.guard(crew(task("t", using(forever, max_execution_time=1)))).kickoff()
        except TimeoutError:
            say("gave up")
        crewai_event_bus.on(CrewKickoffCompletedEvent)(lambda source, event: forever())
        say(dg.guard(crew(task("t", using(forever))), **settings).kickoff())
    """
    printed, more = run_script(tmp_path, script, timeout=110), has_akickoff + has_flows
    assert (printed.count("went on\n"), printed.count("gave up\n")) == (
        4 + more,
        2 + more + has_akickoff,
    )


@needs(_capabilities.FAILURE_EVENTS)
def test_events_are_ended_when_the_fallback_raises(clock, stuck):
    app = dg.guard(crew(task("t", using(stuck))), timeout=60, fallback=lambda: 1 / 0)
    with recorded_events() as events, pytest.raises(ZeroDivisionError):
        past_deadline(clock, stuck, app.kickoff)
    assert [e.type for e in events if e.type.startswith("task_")] == ["task_started", "task_failed"]


@needs(_capabilities.FAILURE_EVENTS)
def test_events_are_ended_after_an_interrupt():
    def interrupt(output):
        raise KeyboardInterrupt

    with recorded_events() as events, pytest.raises(KeyboardInterrupt):
        dg.guard(crew(task("t", agent("a"), callback=interrupt))).kickoff()
    assert [e.type for e in events[-2:]] == ["task_failed", "crew_kickoff_failed"]
