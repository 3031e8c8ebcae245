"""Waits between a crew's tools, tasks and agents."""

import asyncio
import sys
import threading

import pytest
from crewai.events import crewai_event_bus
from crewai.events.types.task_events import TaskStartedEvent
from crewai.tools import tool
from crewai.tools.agent_tools.agent_tools import AgentTools

import deadlockguard as dg
from deadlockguard.crewai import _capabilities, _compat
from tests.crewai.kit import (
    act,
    agent,
    as_tool,
    both_entries,
    both_modes,
    crew,
    crossing,
    delegate,
    fail,
    final,
    last_task,
    managed,
    needs,
    needs_feature,
    needs_native,
    outcomes,
    past_deadline,
    prompts,
    task,
    together,
    using,
)
from tests.support import is_waiting, spawn, until


def kick_off(app, entry):
    return app.kickoff() if entry == "kickoff" else asyncio.run(app.akickoff())


def side_by_side(functions, native=False):
    agents = [using(f, f"{f.__name__}er", f.__name__, native) for f in functions]
    return crew(*(task(f"{a.role}'s task", a, async_execution=True) for a in agents), last_task())


@both_modes
@both_entries
def test_a_victims_tool_is_neither_swallowed_nor_run_again(native, entry):
    runs = []
    app = side_by_side(crossing(dg.Lock("db"), dg.Lock("api"), runs), native)
    dg.guard(app, fallback=lambda: "stand-in", per={"reader": dg.Policy(priority=1)})
    with dg.run() as run:
        result = kick_off(app, entry)
    assert [output.raw for output in result.tasks_output] == ["done", "stand-in", "ok"]
    assert (sorted(runs), len(prompts(app.agents[1]))) == (["read", "write"], 1)
    assert outcomes(run) == [("deadlock", "fallback")]
    assert (set(run.incidents[0].chain), run.incidents[0].victim) == ({*runs, "db", "api"}, "write")


@both_modes
def test_plain_locks_are_named_under_a_bare_guard(clock, native):
    runs = []
    app = dg.guard(side_by_side(crossing(threading.Lock(), threading.Lock(), runs), native))
    result = spawn(app.kickoff)
    until(lambda: len(runs) == 2)
    clock.run_until(result.done)
    with pytest.raises(dg.DeadlockError, match=r"holds db.*kit.py:\d+ in read") as raised:
        result.result()
    assert set(raised.value.incident.chain) == {"read", "write", "db", "api"}
    assert len(runs) == 2


@needs_native
def test_plain_locks_between_the_parallel_tools_of_one_agent(clock):
    runs = []
    tools = [as_tool(f, f.__name__) for f in crossing(threading.Lock(), threading.Lock(), runs)]
    who = agent("a", [together(("read", {}), ("write", {}))], True, tools=tools)
    with dg.run() as run:
        result = spawn(dg.guard(crew(task("t", who)), fallback=lambda: "stand-in").kickoff)
        until(lambda: len(runs) == 2)
        clock.run_until(result.done)
    assert (result.result().raw, outcomes(run)) == ("stand-in", [("deadlock", "fallback")])


@both_entries
@pytest.mark.parametrize("by", ["review", "reviewer", "approve"])
@pytest.mark.parametrize("is_async", [False, True])
def test_waiting_for_a_later_task_is_a_deadlock(entry, by, is_async):
    first = task("draft", using(lambda: dg.wait_for("scope", by=by)), async_execution=is_async)
    second = task("review", using(lambda: dg.provide("scope"), "reviewer", "approve"))
    with pytest.raises(dg.DeadlockError, match="before the one that waits") as raised:
        kick_off(dg.guard(crew(first, second)), entry)
    assert raised.value.incident.chain == ["draft", "a", "work", "scope", "task order", "draft"]


@both_modes
def test_an_async_tool_that_waits_for_a_later_task(clock, native):
    @tool("work")
    async def work(x: str) -> str:
        """Waits."""
        return await dg.await_for("scope", by="last")

    who = agent("a", [act("work", native, x="1")], native, tools=[work])
    result = spawn(dg.guard(crew(task("draft", who), last_task())).kickoff)
    until(lambda: result.done() or is_waiting("work"))
    clock.run_until(result.done)
    assert isinstance(result.exception(), dg.DeadlockError)


def test_waiting_for_a_task_that_has_ended_gives_the_default():
    who = using(lambda: dg.wait_for("scope", by="last", default="no scope"))
    dg.guard(crew(last_task(), task("t", who))).kickoff()
    assert "no scope" in prompts(who)[1]


@both_entries
@pytest.mark.parametrize("by", ["provider's task", "provider", "provid"])
def test_waiting_for_a_task_that_runs_alongside_is_healthy(entry, by):
    def wait():
        return dg.wait_for("scope", by=by)

    def provid():
        until(lambda: is_waiting("wait"))
        dg.provide("scope", "the scope")

    app = dg.guard(side_by_side([wait, provid]))
    with dg.run() as run:
        kick_off(app, entry)
    assert ("the scope" in prompts(app.agents[0])[1], run.incidents) == (True, [])


def test_async_tasks_that_wait_for_each_other():
    def left():
        return dg.wait_for("x", by="righter")

    def right():
        return dg.wait_for("y", by="lefter")

    with dg.run() as run:
        dg.guard(side_by_side([left, right]), fallback=dg.SKIP).kickoff()
    assert outcomes(run)[0] == ("deadlock", "skipped")


def test_a_delegate_that_waits_for_its_manager_closes_a_named_cycle():
    worker = using(lambda: dg.wait_for("budget", by="manager"), "researcher")
    manager = agent("manager", [delegate("researcher"), final("done")])
    with pytest.raises(dg.DeadlockError, match="manager → researcher → work → budget"):
        dg.guard(managed(manager, [worker])).kickoff()
    assert len(prompts(manager)) == 1


def ring(*roles):
    agents = [
        agent(role, [delegate(roles[(i + 1) % len(roles)]), final(f"{role} done")])
        for i, role in enumerate(roles)
    ]
    for who, coworker in zip(agents, [*agents[1:], agents[0]], strict=True):
        who.tools = AgentTools(agents=[coworker]).tools()
    return agents


@both_entries
@pytest.mark.parametrize("roles", ["a", "ab", "abc"])
def test_the_delegation_that_would_close_a_cycle_is_refused(roles, entry):
    agents = ring(*roles)
    work = task("t", agents[0])
    with dg.run() as run:
        assert kick_off(dg.guard(crew(work)), entry).raw == "a done"
    assert "Refused: a is waiting for your answer" in prompts(agents[-1])[1]
    assert outcomes(run) == [("deadlock", "refused")]
    assert (run.incidents[0].chain, run.incidents[0].victim) == ([*roles, "a"], roles[-1])
    assert (agents[0].agent_executor.task, agents[0]._times_executed) == (work, 0)


def test_delegating_to_another_agent_of_the_same_role_is_no_cycle():
    twin = agent("a")
    who = agent("a", [delegate("a"), final("done")], tools=AgentTools(agents=[twin]).tools())
    with dg.run() as run:
        dg.guard(crew(task("t", who))).kickoff()
    assert (len(prompts(twin)), run.incidents) == (1, [])


@pytest.mark.parametrize(
    ("fallback", "seen"),
    [(lambda task: f"could not {task.description}", "could not help"), (dg.SKIP, "was stopped")],
)
def test_a_delegates_fallback_is_its_answer(clock, stuck, fallback, seen):
    manager = agent("manager", [delegate("worker"), final("done")])
    app = managed(manager, [agent("worker", [stuck])])
    dg.guard(app, per={"worker": dg.Policy(timeout=60, fallback=fallback)})
    assert past_deadline(clock, stuck, app.kickoff).raw == "done"
    assert seen in prompts(manager)[1]


def test_a_delegates_timeout_is_not_turned_into_text(clock, stuck):
    manager = agent("manager", [delegate("worker"), final("done")])
    app = dg.guard(
        managed(manager, [agent("worker", [stuck])]), per={"worker": dg.Policy(timeout=60)}
    )
    with pytest.raises(dg.StallError):
        past_deadline(clock, stuck, app.kickoff)
    assert len(prompts(manager)) == 1


@needs_native
def test_a_stuck_delegate_does_not_hold_up_a_victim_that_runs_beside_it(stuck):
    def victim():
        until(lambda: stuck.calls)
        dg.wait_for("x", timeout=0)

    order = {"task": "help", "context": "", "coworker": "w"}
    calls = together(("delegate_work_to_coworker", order), ("work", {}))
    lead = agent("lead", [calls], True, tools=[as_tool(victim)], allow_delegation=True)
    with pytest.raises(dg.StallError):
        dg.guard(crew(task("t", lead), others=[agent("w", [stuck])])).kickoff()


@needs(_capabilities.AGENT_RETRIES)
def test_a_victim_in_a_step_callback_is_not_retried():
    who = using(str, step_callback=lambda step: dg.wait_for("x", timeout=0))
    with pytest.raises(dg.StallError):
        dg.guard(crew(task("t", who))).kickoff()
    assert len(prompts(who)) == 1


@both_entries
def test_an_error_is_not_hidden_by_a_blocked_sibling(stuck, entry):
    def failing():
        until(lambda: stuck.calls)
        fail()

    blocked = task("blocked", agent("a", [stuck]), async_execution=True)
    app = crew(blocked, task("b", agent("b", [failing]), async_execution=True), last_task())
    with dg.run() as run, pytest.raises(ValueError, match="user's own"):
        kick_off(dg.guard(app), entry)
    stuck.release()
    assert ([(i.kind, i.chain[-1]) for i in run.incidents], blocked.output) == (
        [("dropped_work", "blocked")],
        None,
    )


def test_an_exit_in_an_async_task_reaches_the_caller():
    exits = task("t", agent("a"), async_execution=True, callback=lambda output: sys.exit(3))
    with pytest.raises(SystemExit):
        dg.guard(crew(exits, last_task())).kickoff()


@needs_feature(_compat.waits_for_handlers(), "wait for event handlers")
def test_a_blocked_event_handler_is_named(never, monkeypatch):
    monkeypatch.setattr(type(crewai_event_bus).flush, "__defaults__", (0.2,))

    def handler(source, event):
        never.wait()

    crewai_event_bus.on(TaskStartedEvent)(handler)
    try:
        with dg.run() as run:
            dg.guard(crew(last_task())).kickoff()
    finally:
        crewai_event_bus.off(TaskStartedEvent, handler)
    assert outcomes(run) == [("stall", "reported")]
    assert "in handler" in str(run.incidents[0])
