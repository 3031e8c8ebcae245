"""A guarded program keeps its threads and its classes, and its incidents hold none of its data."""

import asyncio
import copy
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from crewai import Agent, Crew, Task
from crewai.flow import Flow, start
from crewai.tools import tool

import deadlockguard as dg
from tests.crewai.kit import (
    act,
    agent,
    as_tool,
    both_modes,
    crew,
    delegate,
    final,
    flow,
    llm,
    managed,
    needs_flows,
    outcomes,
    past_deadline,
    task,
    using,
)
from tests.support import spawn, until


def where():
    thread = threading.current_thread()
    return thread.name.rstrip("0123456789"), thread.daemon


@both_modes
def test_a_bare_guard_moves_no_task_model_call_or_tool(native):
    def places(guard):
        seen = []
        replies = [act("work", native, x="1"), final("done")]
        script = lambda number: seen.append(where()) or replies[number]  # noqa: E731
        who = agent("a", script, native, tools=[as_tool(lambda: seen.append(where()))])
        guard(crew(task("t", who, callback=lambda output: seen.append(where())))).kickoff()
        return seen

    assert places(dg.guard) == places(lambda app: app)


@needs_flows
@pytest.mark.parametrize("settings", [{}, {"timeout": 50}])
def test_the_bound_of_the_event_loops_executor_holds_for_flow_methods(settings):
    inside, most = [], []

    def work():
        inside.append(1)
        threading.Event().wait(0.01)
        most.append(len(inside))
        inside.pop()

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        app = flow(**{f"m{n}": (start(), work) for n in range(6)})()
        await dg.guard(app, **settings).kickoff_async()

    asyncio.run(main())
    assert most == [1] * 6


@needs_flows
def test_a_guarded_flow_can_make_another_of_its_class():
    class Dig(Flow):
        _skip_auto_memory = True

        @start()
        def dig(self):
            depth = self.state.get("depth", 0)
            return "bottom" if depth == 2 else type(self)().kickoff({"depth": depth + 1})

    app = dg.guard(Dig())
    assert (type(app), app.kickoff()) == (Dig, "bottom")


def test_every_object_keeps_its_class_through_a_run_a_copy_and_a_pickle():
    work = task("t", using(str))
    app = dg.guard(crew(work))
    app.kickoff()
    twin = app.copy()
    assert [type(x) for x in (app, twin, copy.copy(app))] == [Crew] * 3
    assert [type(x) for x in (work, twin.tasks[0], work.agent)] == [Task, Task, Agent]
    work.agent, work.tools = None, []
    assert type(pickle.loads(pickle.dumps(work))) is Task


def test_an_override_that_calls_super_is_guarded_once(clock, stuck):
    class Mine(Agent):
        def execute_task(self, *args, **kwargs):
            return super().execute_task(*args, **kwargs)

    who = Mine(role="a", goal="g", backstory="b", llm=llm([stuck]))
    with pytest.raises(dg.StallError) as raised:
        past_deadline(clock, stuck, dg.guard(crew(task("t", who)), timeout=60).kickoff)
    assert raised.value.incident.chain == ["t", "a", "a's model"]


@needs_flows
def test_a_stopped_method_overwrites_no_state(clock, stuck):
    class Report(Flow):
        _skip_auto_memory = True

        @start()
        def research(self):
            self.state["notes"] = []
            try:
                stuck()
            finally:
                self.state["notes"].append("late")
                self.state["draft"] = "late"

    app = dg.guard(Report(), timeout=60, fallback=lambda self: self.state.update(draft="stand-in"))
    past_deadline(clock, stuck, app.kickoff)
    stuck.release()
    assert (app.state["draft"], app.state["notes"]) == ("stand-in", [])


@both_modes
def test_a_stopped_async_tool_is_cancelled(clock, native):
    entered, left = threading.Event(), threading.Event()

    @tool("work")
    async def work(x: str) -> str:
        """Hangs."""
        entered.set()
        try:
            await asyncio.Event().wait()
        finally:
            left.set()

    who = agent(
        "a", [act("work", native, x="1"), "done" if native else final("done")], native, tools=[work]
    )
    result = spawn(dg.guard(crew(task("t", who)), tool_timeout=60).kickoff)
    until(entered.is_set)
    clock.advance(61)
    assert result.result(20).raw == "done"
    clock.run_until(left.is_set)


@pytest.mark.parametrize("entry", ["kickoff", "a copy of a crew that has run"])
def test_names_are_templates_and_never_inputs(clock, stuck, entry):
    who = agent("Advisor to {who}", [final("ok"), stuck])
    work = Task(description="Write to {who} about it", expected_output="x", agent=who)
    app = dg.guard(crew(work), timeout=60)
    app.kickoff({"who": "swordfish"})
    kickoff = app.kickoff if entry == "kickoff" else lambda inputs: app.copy().kickoff()
    with pytest.raises(dg.StallError) as raised:
        past_deadline(clock, stuck, lambda: kickoff({"who": "swordfish"}))
    incident = raised.value.incident
    assert incident.chain[:2] == ["Write to {who} about it", "Advisor to {who}"]
    assert "swordfish" not in json.dumps(incident.to_dict())


def test_what_a_model_writes_in_a_delegation_is_in_no_incident():
    script = [delegate("swordfish"), delegate("w", "swordfish"), final("done")]
    worker = agent("w", lambda n: act("work", x=str(n)), tools=[as_tool(str)], max_iter=1)
    with dg.run() as run:
        dg.guard(managed(agent("manager", script), [worker])).kickoff()
    assert outcomes(run) == [("dropped_work", "reported")] * 2
    assert "swordfish" not in json.dumps([incident.to_dict() for incident in run.incidents])
