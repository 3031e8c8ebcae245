"""Degradation, and a stand-in for a stuck manager."""

import asyncio

import pytest

import deadlockguard as dg
from deadlockguard._core.runtime import runtime
from deadlockguard.crewai import is_partial
from tests.crewai.kit import (
    agent,
    both_entries,
    crew,
    final,
    last_task,
    managed,
    past_deadline,
    prompts,
    task,
)
from tests.support import spawn, until


def test_degradation_skips_then_hands_over_until_a_person_confirms(clock, stuck):
    degrade = dg.Degrade(escalate_after=1, recover_after=10_000)
    who = agent("a", [stuck, stuck, stuck, final("well again")])
    app = dg.guard(crew(task("t", who), last_task()), timeout=60, degrade=degrade)
    for level in 1, 2:
        result = past_deadline(clock, stuck, app.copy().kickoff)
        assert (result.raw, is_partial(result), degrade.level) == ("ok", True, level)
    with pytest.raises(dg.StallError, match="handed to a person"):
        past_deadline(clock, stuck, app.kickoff)
    with pytest.raises(dg.StallError, match="suspended"):
        app.kickoff()
    degrade.confirm()
    assert app.kickoff().tasks_output[0].raw == "well again"


def test_async_tasks_run_one_at_a_time_at_level_two(clock, stuck):
    degrade = dg.Degrade(escalate_after=1, recover_after=10_000)
    failing = dg.guard(crew(task("t", agent("a", [stuck]))), timeout=60, degrade=degrade)
    for _ in range(2):
        past_deadline(clock, stuck, failing.kickoff)
    turns = []

    def work():
        turns.append("begin")
        if len(turns) == 1:
            until(lambda: any(wait.label == "its turn" for wait in list(runtime.waits.values())))
        turns.append("end")
        return final("ok")

    tasks = [task(name, agent(name * 2, [work]), async_execution=True) for name in "xy"]
    spawn(dg.guard(crew(*tasks, last_task()), degrade=degrade).kickoff).result(20)
    assert turns == ["begin", "end"] * 2


@both_entries
def test_workers_take_turns_until_the_manager_answers_again(clock, stuck, entry):
    manager = agent("manager", [stuck, stuck, stuck, final("managed"), stuck])
    workers = [agent(role, [final(f"by {role}")]) for role in "xy"]
    app = managed(manager, workers, *(task(f"t{n}") for n in range(5)))
    dg.guard(app, per={"manager": dg.Policy(timeout=60, fallback=dg.RoundRobin(["x", "y"]))})
    kickoff = app.kickoff if entry == "kickoff" else lambda: asyncio.run(app.akickoff())
    done = past_deadline(clock, stuck, kickoff, times=4).tasks_output
    assert [output.raw for output in done] == ["by x", "by y", "by x", "managed", "by x"]
    assert [output.agent for output in done] == ["x", "y", "x", "manager", "x"]
    assert [is_partial(output) for output in done] == [True, True, True, False, True]
    assert "Do t1" in prompts(workers[1])[0]


def test_a_stuck_worker_loses_its_turn(clock, stuck):
    app = managed(agent("manager", [stuck]), [agent("x", [stuck]), agent("y", [final("by y")])])
    rota = dg.RoundRobin(["x", "y"], timeout=90)
    dg.guard(app, per={"manager": dg.Policy(timeout=60, fallback=rota)})
    assert past_deadline(clock, stuck, app.kickoff, times=2).raw == "by y"
