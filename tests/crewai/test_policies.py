"""Policies by task, role and tool, given by `per`, by decorator or on a lone agent."""

import asyncio
import json

import pytest
from crewai import Agent, Crew, Task, project
from crewai.flow import Flow
from crewai.tools import tool
from pydantic import BaseModel

import deadlockguard as dg
from deadlockguard.crewai import GuardedCrew, _compat, is_partial
from deadlockguard.crewai._deadlines import deadlines
from tests.crewai.kit import (
    act,
    agent,
    as_tool,
    both_modes,
    crew,
    delegate,
    final,
    last_task,
    llm,
    managed,
    needs_tool_failures,
    outcomes,
    past_deadline,
    prompts,
    task,
    using,
)
from tests.support import spawn, until


def answer(text, timeout=60):
    return dg.Policy(timeout=timeout, fallback=lambda: text)


@pytest.mark.parametrize(
    ("keys", "expected"), [([], "crew"), (["a"], "a"), (["t"], "t"), (["t", "a"], "t")]
)
def test_a_task_wins_over_its_role_and_that_over_the_crew(clock, stuck, keys, expected):
    app = crew(task("t", agent("a", [stuck])))
    dg.guard(app, timeout=60, fallback=lambda: "crew", per={key: answer(key) for key in keys})
    assert past_deadline(clock, stuck, app.kickoff).raw == expected


def test_a_role_may_have_longer_than_the_crew_allows(clock):
    slow = agent("a", [lambda: clock.advance(100) or final("in time")])
    app = dg.guard(crew(task("t", slow)), timeout=60, per={"a": dg.Policy(timeout=300)})
    assert app.kickoff().raw == "in time"


def test_a_key_is_the_template_and_holds_once_that_is_filled_in(clock, stuck):
    who = agent("{topic} expert\n", [stuck])
    app = dg.guard(crew(task("t", who)), per={"{topic} expert": answer("x")})
    for kickoff in app.kickoff, lambda inputs: app.copy().kickoff(inputs):
        assert past_deadline(clock, stuck, lambda: kickoff({"topic": "cats"})).raw == "x"  # noqa: B023


@both_modes
@pytest.mark.parametrize("key", ["Look Up", "look_up", "t/look_up", "a/Look Up"])
def test_a_tools_fallback_is_what_the_model_sees(clock, stuck, native, key):
    if "_" in key and not _compat.find("sanitize_tool_name"):
        pytest.skip("in this release the model writes a tool's name as the user did")
    script = [act("look_up", native, x="cats"), final("done")]
    who = agent("a", script, native, tools=[as_tool(stuck, "Look Up")])
    own = dg.Policy(timeout=60, fallback=lambda x: f"nothing on {x}")
    with dg.run() as run:
        past_deadline(clock, stuck, dg.guard(crew(task("t", who)), per={key: own}).kickoff)
    assert "nothing on cats" in prompts(who)[1]
    assert [(i.victim, i.action) for i in run.incidents] == [("Look Up", "fallback")]


@both_modes
@needs_tool_failures
def test_a_skipped_tool_tells_the_model_and_is_not_the_answer(clock, stuck, native):
    who = using(stuck, native=native)
    who.tools[0].result_as_answer = True
    app = dg.guard(crew(task("t", who)), per={"work": dg.Policy(timeout=60, fallback=dg.SKIP)})
    assert past_deadline(clock, stuck, app.kickoff).raw == "done"
    assert "work was stopped by a timeout" in prompts(who)[1]


@both_modes
def test_a_tools_fallback_is_not_cached(clock, stuck, native):
    results = iter([stuck, lambda: "real"])
    script = [act("work", native, x="1"), final("done")] * 3
    who = agent("a", script, native, tools=[as_tool(lambda: next(results)())])
    app = crew(*(task(name, who, context=[]) for name in "xyz"), cache=True)
    past_deadline(clock, stuck, dg.guard(app, per={"work": answer("stand-in")}).kickoff)
    assert [("stand-in" in p, "real" in p) for p in prompts(who)[3::2]] == [(False, True)] * 2


@both_modes
def test_a_stopped_tool_without_a_fallback_is_not_run_again(clock, stuck, native):
    who = using(stuck, native=native)
    app = dg.guard(crew(task("t", who)), per={"work": dg.Policy(timeout=60)})
    with pytest.raises(dg.StallError):
        past_deadline(clock, stuck, app.kickoff)
    assert (stuck.calls, len(prompts(who))) == (1, 1)


@both_modes
@pytest.mark.parametrize("guarded", [False, True])
def test_a_decorated_tool_function_is_one_activity(clock, stuck, native, guarded):
    @tool("work")
    @dg.agent_endpoint(timeout=60, fallback=lambda x: f"no {x}")
    def work(x: str) -> str:
        """Works."""
        return stuck()

    who = agent("a", [act("work", native, x="luck"), final("done")], native, tools=[work])
    app = crew(task("t", who))
    with dg.run() as run:
        past_deadline(clock, stuck, (dg.guard(app) if guarded else app).kickoff)
    assert "no luck" in prompts(who)[1]
    assert [incident.chain for incident in run.incidents] == [["work"]]


def test_the_tools_of_an_agent_that_plans_are_guarded(clock, stuck):
    planning = pytest.importorskip("crewai.agent.planning_config")
    step = {"step_number": 1, "description": "Work.", "tool_to_use": "work", "depends_on": []}
    plan = json.dumps({"plan": "Work.", "ready": True, "steps": [step]})
    script = [plan, act("work", True, x="1"), "done"]
    config = planning.PlanningConfig(reasoning_effort="low", max_attempts=1)
    who = agent("a", script, True, tools=[as_tool(stuck)], planning_config=config)
    app = dg.guard(crew(task("t", who)), per={"work": answer("stand-in")})
    past_deadline(clock, stuck, app.kickoff)
    assert who.agent_executor.state.plan == "Work."
    assert any("stand-in" in prompt for prompt in prompts(who))


def stacked(outer, inner):
    return lambda method: outer(inner(method))


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("on", ["agent", "task"])
@pytest.mark.parametrize("cls", [Crew, GuardedCrew])
def test_a_decorated_method_of_a_project_guards_what_it_returns(clock, stuck, ours_first, on, cls):
    ours = dg.agent_endpoint(timeout=60, fallback=lambda task: f"no {task.name}")
    decorators = {"agent": project.agent, "task": project.task}
    theirs = decorators[on]
    decorators[on] = stacked(ours, theirs) if ours_first else stacked(theirs, ours)
    as_agent, as_task, reader = decorators["agent"], decorators["task"], agent("reader")

    @project.CrewBase
    class Project:
        @as_agent
        def researcher(self):
            return agent("Researcher", [stuck])

        @as_task
        def research(self):
            return Task(description="Research.", expected_output="x", agent=self.researcher())

        @project.task
        def report(self):
            return task("report", reader)

        @project.crew
        def crew(self):
            return cls(agents=self.agents, tasks=self.tasks)

    app = Project().crew()
    for kickoff in app.kickoff, lambda: app.kickoff_for_each([{}])[0]:
        first = past_deadline(clock, stuck, kickoff).tasks_output[0]
        assert (first.raw, is_partial(first)) == ("no research", True)
        assert "is partial" in prompts(reader)[-1]
    assert deadlines(app) == {"research": 60, "report": None}


class Score(BaseModel):
    points: int


LONE = {
    "kickoff": lambda who: who.kickoff("Score it.", Score),
    "kickoff_async": lambda who: asyncio.run(who.kickoff_async("Score it.", response_format=Score)),
    "akickoff": lambda who: asyncio.run(who.akickoff(messages="Score it.", response_format=Score)),
    "copy": lambda who: who.copy().kickoff("Score it.", Score),
}


@pytest.mark.parametrize("entry", LONE)
def test_a_lone_agent(clock, stuck, entry):
    if not hasattr(Agent, entry):
        pytest.skip(f"this release has no {entry}")
    told = []
    who = using(stuck)
    fallback = lambda messages: {"points": len(messages)}  # noqa: E731
    assert dg.guard(who, timeout=60, fallback=fallback, on_incident=told.append) is who
    result = past_deadline(clock, stuck, lambda: LONE[entry](who))
    assert (result.pydantic, is_partial(result)) == (Score(points=9), True)
    assert [incident.chain for incident in told] == [["a", "work"]]
    assert who.kickoff("Again.").raw == "done"


def test_a_lone_agents_tools_take_policies(clock, stuck):
    who = dg.guard(using(stuck), per={"work": answer("stand-in")})
    assert past_deadline(clock, stuck, lambda: who.kickoff("Go.")).raw == "done"
    assert "stand-in" in prompts(who)[1]


def test_a_guarded_agent_keeps_its_policy_as_a_delegate_in_an_unguarded_crew(clock, stuck):
    worker = dg.guard(agent("worker", [stuck]), timeout=60, fallback=lambda: "stand-in")
    manager = agent("manager", [delegate("worker"), final("done")])
    assert past_deadline(clock, stuck, managed(manager, [worker]).kickoff).raw == "done"
    assert "stand-in" in prompts(manager)[1]


def test_guarding_twice_wraps_once(clock, stuck):
    app = dg.guard(crew(task("t", agent("a", [stuck]))), per={"t": dg.Policy(timeout=60)})
    dg.guard(app, fallback=lambda: "x", per={"t": dg.Policy(priority=1)})
    with dg.run() as run:
        result = spawn(app.kickoff)
        until(lambda: stuck.calls)
        assert [state.name for state in dg.snapshot()].count("t") == 1
        clock.advance(100)
        assert result.result(20).raw == "x"
    assert outcomes(run) == [("timeout", "fallback")]


def test_a_crew_is_validated_at_guard_and_at_every_kickoff():
    first, second = task("first", agent("a")), last_task()
    app, later = dg.guard(crew(first, second)), crew(first, second, cls=GuardedCrew)
    app.kickoff()
    first.context = [second]
    for attempt in (
        app.kickoff,
        later.kickoff,
        lambda: asyncio.run(getattr(app, "akickoff", app.kickoff_async)()),
        lambda: dg.guard(app),
    ):
        with pytest.raises(dg.InvalidGraphError, match="wait-cycle"):
            attempt()
    assert len(prompts(first.agent)) == 1


@pytest.mark.parametrize(
    ("attempt", "error", "says"),
    [
        (lambda app: dg.guard(app, per={"tpyo": dg.Policy()}), ValueError, "'a', .*'t', .*'work'"),
        (lambda app: dg.guard(app, per={last_task(): dg.Policy()}), ValueError, "'last'"),
        (lambda app: dg.guard(app, fallback=dg.RoundRobin(["b"])), ValueError, "Roles: 'a'"),
        (lambda app: dg.guard(app.tasks[0]), TypeError, "a Task.*guard its crew"),
        (lambda app: dg.guard(Flow), TypeError, "the class Flow.*instance"),
        (lambda app: crew(*app.tasks, cls=GuardedCrew, timout=1), TypeError, "'timout'.*timeout"),
        (lambda app: crew(*app.tasks, cls=GuardedCrew, timeout=-1), ValueError, "timeout=-1"),
        (lambda app: crew(*app.tasks, cls=GuardedCrew, allow=["x"]), ValueError, "wait-cycle"),
    ],
)
def test_a_bad_argument_says_what_is_valid(attempt, error, says):
    with pytest.raises(error, match=says):
        attempt(crew(task("t", using(str))))


def test_deadlines():
    def build():
        return crew(task("x", agent("a")), task("y", agent("b", max_execution_time=9)), last_task())

    assert deadlines(build()) == {"x": None, "y": 9, "last": None}
    app = dg.guard(build(), run_timeout=99, per={"a": dg.Policy(idle_timeout=5)})
    assert deadlines(app) == {"x": 5, "y": 99, "last": 99}
    led = Crew(agents=[agent("a")], tasks=[task("t")], process="hierarchical", manager_llm=llm())
    assert deadlines(dg.guard(led, per={"Crew Manager": dg.Policy(timeout=7)})) == {"t": 7}
    assert deadlines(dg.guard(Agent(role="r", goal="g", backstory="b", llm=llm()), timeout=3)) == {
        "r": 3
    }


@both_modes
@pytest.mark.parametrize("where", ["crew", "task", "agent"])
def test_tool_timeout_tells_the_model_and_the_run_goes_on(clock, stuck, native, where):
    who, limit = using(stuck, native=native), dg.Policy(tool_timeout=60)
    settings = {"crew": vars(limit), "task": {"per": {"t": limit}}, "agent": {"per": {"a": limit}}}
    app = dg.guard(crew(task("t", who)), **settings[where])
    with dg.run() as run:
        assert past_deadline(clock, stuck, app.kickoff).raw == "done"
    assert "work was stopped by a timeout" in prompts(who)[1]
    assert (stuck.calls, outcomes(run)) == (1, [("timeout", "skipped")])
    assert "past its tool_timeout of 60" in run.incidents[0].headline


def test_a_tools_own_policy_wins_over_tool_timeout(clock):
    who = using(lambda: clock.advance(100) or "in time")
    dg.guard(crew(task("t", who)), tool_timeout=60, per={"work": dg.Policy(timeout=300)}).kickoff()
    assert "in time" in prompts(who)[1]


def test_tool_timeout_does_not_cap_a_delegation(clock):
    manager = agent("manager", [delegate("worker"), final("done")])
    worker = agent("worker", [lambda: clock.advance(100) or final("in time")])
    dg.guard(managed(manager, [worker]), tool_timeout=60).kickoff()
    assert "in time" in prompts(manager)[1]
