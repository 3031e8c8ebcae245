"""A healthy guarded crew does what it did unguarded, by every entry point."""

import asyncio
import copy
import pickle
import threading
from contextvars import ContextVar

import pytest
from crewai import Agent, Crew, Process, Task
from crewai.llms.providers.openai.completion import OpenAICompletion
from crewai.tasks.conditional_task import ConditionalTask
from crewai.tools import BaseTool
from pydantic import BaseModel

import deadlockguard as dg
from deadlockguard.crewai import GuardedCrew, _compat
from tests.crewai.kit import (
    act,
    agent,
    as_tool,
    crew,
    delegate,
    fail,
    final,
    last_task,
    llm,
    managed,
    needs_akickoff,
    needs_native,
    past_deadline,
    prompts,
    recorded_events,
    task,
    together,
    using,
)
from tests.support import spawn


class Score(BaseModel):
    points: int


class Doubler(BaseTool):
    name: str = "Double It"
    description: str = "Doubles a number."

    async def _run(self, number: int) -> int:
        return number * 2


def sequential():
    verdicts = iter([False, True] * 2)
    writer = agent("writer", [act("double_it", number=2), final("four")], tools=[Doubler()])
    skipped = ConditionalTask(
        description="No.", expected_output="x", agent=writer, condition=lambda output: False
    )
    return crew(
        task("draft {topic}", writer, guardrail=lambda output: (next(verdicts), output.raw)),
        skipped,
        task("score", agent("judge", [final('{"points": 3}')]), output_pydantic=Score),
    )


def native_tools():
    calls = together(("double_it", {"number": "2"}), ("work", {"x": "1"}))
    return crew(task("t", agent("a", [calls, "done"], True, tools=[Doubler(), as_tool(fail)])))


def failing_tool():
    return crew(task("t", using(fail)))


def async_tasks():
    tasks = [task(name, using(str, name), async_execution=True) for name in "ab"]
    return crew(*tasks, last_task())


def hierarchical():
    manager = llm([delegate("worker"), final("all done")])
    workers = [using(str, "worker")]
    return Crew(agents=workers, tasks=[task("t")], process="hierarchical", manager_llm=manager)


def delegating():
    lead = agent("lead", [delegate("worker", native=True), "done"], True, allow_delegation=True)
    return crew(task("t", lead), others=[agent("worker")])


def observe(app, entry):
    with recorded_events() as events:
        times = 1 if app.manager_llm else 2  # earlier releases can run such a crew only once
        results = [getattr(app, entry)({"topic": "cats"}) for _ in range(times)]
        results = [asyncio.run(r) if asyncio.iscoroutine(r) else r for r in results]
    agents = [*app.agents, *filter(None, [app.manager_agent])]
    without_ids = {"tasks_output": {"__all__": {"tool_failures": {"__all__": {"task_id"}}}}}
    events = [event for event in events if not event.type.endswith("_env")]  # once a process
    begun = {
        getattr(event, "event_id", ""): event.type for event in events if hasattr(event, "event_id")
    }
    links = ("parent_event_id", "started_event_id")
    return (
        [prompts(who) for who in agents],
        [result.model_dump(exclude=without_ids) for result in results],
        [(e.type, *(begun.get(getattr(e, link, ""), "") for link in links)) for e in events],
    )


@pytest.mark.parametrize(
    ("entry", "settings"),
    [
        ("kickoff", {}),
        ("kickoff", {"timeout": 50, "run_timeout": 55, "fallback": dg.SKIP}),
        pytest.param("akickoff", {"timeout": 50, "degrade": True}, marks=needs_akickoff),
    ],
    ids=["bare", "limits", "async"],
)
@pytest.mark.parametrize(
    "build",
    [
        *(sequential, failing_tool, async_tasks, hierarchical),
        *(pytest.param(build, marks=needs_native) for build in (native_tools, delegating)),
    ],
)
def test_prompts_outputs_tokens_and_events_are_the_same(build, entry, settings):
    if build is async_tasks and _compat.RELEASE < (1, 14):
        pytest.skip("unguarded, this release gives an async task no context to record in")
    expected = observe(build(), entry)
    with dg.run() as run:
        found = observe(dg.guard(build(), **settings), entry)
    assert found[:2] == expected[:2]
    assert expected[1][0]["token_usage"]["total_tokens"] > 0
    in_order = sorted if build in (native_tools, async_tasks) else list
    assert in_order(found[2]) == in_order(expected[2])
    assert run.incidents == []


def read(stream):
    list(stream)
    return stream.result


async def aread(opening):
    stream = await opening
    async for _ in stream:
        pass
    return stream.result


def streaming(app):
    app.stream = True
    return app


ENTRIES = {
    "kickoff_async": lambda app: asyncio.run(app.kickoff_async()),
    "akickoff": lambda app: asyncio.run(app.akickoff()),
    "for_each": lambda app: app.kickoff_for_each([{}])[0],
    "for_each_async": lambda app: asyncio.run(app.kickoff_for_each_async([{}]))[0],
    "akickoff_for_each": lambda app: asyncio.run(app.akickoff_for_each([{}]))[0],
    "stream": lambda app: read(streaming(app).kickoff()),
    "stream_async": lambda app: asyncio.run(aread(streaming(app).kickoff_async())),
    "astream": lambda app: asyncio.run(aread(streaming(app).akickoff())),
    "copy": lambda app: app.copy().copy().kickoff(),
    "shallow_copy": lambda app: copy.copy(app).kickoff(),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("subclass", [False, True], ids=["guard", "GuardedCrew"])
def test_the_guard_holds_on_every_entry_point(clock, stuck, entry, subclass):
    if entry.startswith(("akickoff", "astream")) and not hasattr(Crew, "akickoff"):
        pytest.skip("this release has no akickoff")
    work, told = task("t", agent("a", [stuck])), []
    own = dg.Policy(timeout=60, fallback=lambda: "stand-in")
    settings = {"per": {work: own}, "on_incident": told.append}
    app = crew(work, cls=GuardedCrew, **settings) if subclass else dg.guard(crew(work), **settings)
    assert past_deadline(clock, stuck, lambda: ENTRIES[entry](app)).raw == "stand-in"
    assert [incident.victim for incident in told] == ["t"]


def test_the_guard_holds_in_a_replay(clock, stuck):
    work = task("t", agent("a", [final("ok"), stuck]))
    app = dg.guard(crew(work), timeout=60, fallback=lambda: "stand-in")
    app.kickoff()
    assert past_deadline(clock, stuck, lambda: app.replay(str(work.id))).raw == "stand-in"


def test_the_guard_holds_in_training(clock, stuck):
    app = dg.guard(crew(task("t", agent("a", [stuck]))), timeout=60)
    with pytest.raises(dg.StallError):
        past_deadline(clock, stuck, lambda: app.train(1, "trained.json"))


def test_the_guard_holds_from_a_checkpoint(tmp_path, monkeypatch):
    config = pytest.importorskip("crewai.state.checkpoint_config").CheckpointConfig
    seen = []

    def reply(*args, **kwargs):
        seen.append({state.name for state in dg.snapshot()})
        return final("ok")

    # A checkpoint restores only CrewAI's own models, so the script replaces the calls of one.
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setattr(OpenAICompletion, "call", reply)
    monkeypatch.setattr(
        OpenAICompletion, "get_input_tokens_count", lambda *args, **kwargs: 1, raising=False
    )
    who = Agent(role="a", goal="g", backstory="b", llm="gpt-4o")
    saving = config(location=str(tmp_path / "saved"))
    app = dg.guard(crew(task("first", who), task("second", who), checkpoint=saving))
    app.kickoff()
    earliest = min((tmp_path / "saved").rglob("*.json"), key=lambda path: path.stat().st_mtime_ns)
    seen.clear()
    restoring = config(location=str(tmp_path / "again"), restore_from=str(earliest))
    assert app.kickoff(from_checkpoint=restoring).raw == "ok"
    assert all("second" in names for names in seen)


def test_the_guard_holds_in_a_test(clock, stuck):
    app = dg.guard(crew(task("t", agent("a", [stuck]))), timeout=60)
    with pytest.raises(dg.StallError):
        past_deadline(clock, stuck, lambda: app.test(1, llm()))


@needs_akickoff
def test_concurrent_kickoffs_keep_their_values_apart():
    together_now = threading.Barrier(4, timeout=20)

    def exchange():
        dg.provide("mine", mine := object())
        together_now.wait()
        return str(dg.wait_for("mine") is mine)

    def script(number):
        return act("work", x="1") if number < 4 else final("done")

    who = agent("a", script, tools=[as_tool(exchange)])
    with dg.run() as run:
        asyncio.run(dg.guard(crew(task("t", who)), timeout=50).akickoff_for_each([{}] * 4))
    assert all("Observation: True" in prompt for prompt in prompts(who)[4:])
    assert (len(prompts(who)), run.incidents) == (8, [])


def test_a_task_shared_with_an_unguarded_crew_is_unguarded_there():
    seen = []
    who = agent("a", lambda n: final("done") if n % 2 else act("work", x="1"))
    who.tools = [as_tool(lambda: seen.append([state.name for state in dg.snapshot()]))]
    shared = task("t", who)
    guarded, plain = dg.guard(crew(shared), timeout=50), crew(shared)
    guarded.kickoff()
    plain.kickoff()
    with dg.run():
        plain.kickoff()
    assert [("work" in names) for names in seen] == [True, False, False]


def test_two_guards_on_a_shared_task_each_keep_their_policy(clock, stuck):
    shared = task("t", agent("a", [stuck]))
    apps = [dg.guard(crew(shared), timeout=60, fallback=name.upper) for name in "xy"]
    assert [past_deadline(clock, stuck, app.kickoff).raw for app in apps] == ["X", "Y"]


def test_an_agent_left_stuck_by_a_guarded_crew_works_in_an_unguarded_one(clock, stuck):
    who = agent("a", [stuck, final("fresh")])
    past_deadline(
        clock, stuck, dg.guard(crew(task("t", who)), timeout=60, fallback=dg.SKIP).kickoff
    )
    assert crew(task("u", who)).kickoff().raw == "fresh"


def test_tools_see_the_callers_context_variables():
    tenant = ContextVar("tenant")
    who = using(tenant.get)
    tenant.set("acme")
    spawn(dg.guard(crew(task("t", who)), timeout=50).kickoff).result(20)
    assert "Observation: acme" in prompts(who)[1]


def test_objects_keep_their_class_and_their_dump():
    class Mine(Crew):
        note: str = "kept"

        def kickoff(self, *args, **kwargs):
            return f"{self.note}: {super().kickoff(*args, **kwargs)}"

    app = crew(task("t", agent("a")), cls=Mine)
    before = app.model_dump()
    assert dg.guard(app) is app
    assert (app.model_dump(), type(app).__name__) == (before, "Mine")
    assert app.kickoff() == "kept: ok"
    assert type(crew(task("t", agent("a")))) is Crew
    assert isinstance(crew(last_task(), cls=GuardedCrew).copy(), GuardedCrew)


def test_a_task_that_has_run_can_still_be_pickled():
    work = task("t")
    dg.guard(managed(agent("manager"), [agent("worker")], work)).kickoff()
    work.agent = None
    copied = pickle.loads(pickle.dumps(work))
    assert (isinstance(copied, Task), copied.output.raw) == (True, "ok")


def test_a_hierarchical_crew_can_be_copied_after_it_has_run():
    app = dg.guard(hierarchical(), per={"worker": dg.Policy(timeout=50)})
    app.kickoff()
    assert app.copy().process is Process.hierarchical


@needs_native
def test_a_sync_kickoff_in_an_event_loop_keeps_crewais_clear_error():
    async def main():
        dg.guard(crew(last_task())).kickoff()

    with pytest.raises(RuntimeError, match="kickoff_async"):
        asyncio.run(main())


def test_a_crew_may_be_guarded_before_the_crew_that_it_reads_has_run():
    source = task("source", agent("a"))
    first, second = crew(source), dg.guard(crew(task("reader", agent("b"), context=[source])))
    with pytest.raises(dg.InvalidGraphError, match="missing-context"):
        second.kickoff()
    first.kickoff()
    assert second.kickoff().raw == "ok"


def test_a_context_that_is_in_no_crew_is_rejected_before_any_model_call():
    reader = agent("b")
    app = dg.guard(crew(task("reader", reader, context=[task("orphan", agent("a"))])))
    with pytest.raises(dg.InvalidGraphError, match="missing-context"):
        app.kickoff()
    assert prompts(reader) == []
