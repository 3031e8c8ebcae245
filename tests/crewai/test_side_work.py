"""What a kickoff does outside its tasks is named, and bounded by the limits of the whole crew."""

import asyncio
import json
import os
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from crewai.events import CrewKickoffStartedEvent, TaskCompletedEvent, crewai_event_bus
from crewai.knowledge.source.string_knowledge_source import StringKnowledgeSource
from crewai.tasks.conditional_task import ConditionalTask

import deadlockguard as dg
from tests.crewai.kit import (
    agent,
    crew,
    final,
    last_task,
    llm,
    needs_feature,
    outcomes,
    past_deadline,
    task,
    using,
)
from tests.support import run_script, spawn, until

both_limits = pytest.mark.parametrize("limit", ["timeout", "idle_timeout"])


def with_callback(field):
    def build(stuck):
        def fetch(given):
            stuck()

        return crew(last_task(), **{field: [fetch]})

    return build


def with_condition(stuck):
    check = ConditionalTask(
        name="publish",
        description="d",
        expected_output="x",
        agent=agent("b"),
        condition=lambda o: stuck(),
    )
    return crew(last_task(), check)


def with_planning(stuck):
    return crew(last_task(), planning=True, planning_llm=llm([stuck]))


def with_knowledge(stuck):
    class Source(StringKnowledgeSource):
        def add(self):
            stuck()

    return crew(task("t", agent("a", knowledge_sources=[Source(content="Cats purr.")])))


@both_limits
@pytest.mark.parametrize(
    ("build", "name"),
    [
        (with_callback("before_kickoff_callbacks"), "fetch"),
        (with_callback("after_kickoff_callbacks"), "fetch"),
        (with_condition, "publish's condition"),
        (with_planning, "planning"),
        (with_knowledge, "a's knowledge"),
    ],
    ids=["before", "after", "condition", "planning", "knowledge"],
)
def test_what_the_kickoff_waits_for(clock, stuck, build, name, limit):
    app = build(stuck)
    callbacks = [*app.before_kickoff_callbacks, *app.after_kickoff_callbacks]
    with pytest.raises(dg.StallError) as raised:
        past_deadline(clock, stuck, dg.guard(app, fallback=dg.SKIP, **{limit: 60}).kickoff)
    assert raised.value.incident.chain[0] == name
    assert [*app.before_kickoff_callbacks, *app.after_kickoff_callbacks] == callbacks


def test_a_crew_that_a_callback_runs_has_the_limit_for_each_of_its_tasks(clock):
    slow = agent("slow", [lambda: clock.advance(40) or final("ok")])
    inner = crew(task("x", slow), task("y", slow))
    app = crew(last_task(), before_kickoff_callbacks=[lambda inputs: {"n": inner.kickoff().raw}])
    assert dg.guard(app, timeout=60).kickoff().raw == "ok"


@contextmanager
def handling(event, handler):
    with crewai_event_bus.scoped_handlers():
        crewai_event_bus.on(event)(handler)
        yield


@both_limits
@pytest.mark.parametrize("event", [CrewKickoffStartedEvent, TaskCompletedEvent])
def test_a_blocked_event_handler_is_stopped_and_the_crew_goes_on(clock, stuck, event, limit):
    told = []

    def upload(source, event):
        stuck()

    app = dg.guard(crew(last_task()), on_incident=told.append, **{limit: 60})
    with handling(event, upload):
        result = spawn(app.kickoff)
        until(lambda: stuck.calls)
        if event is TaskCompletedEvent or not hasattr(crewai_event_bus, "flush"):
            until(lambda: "last" not in [state.name for state in dg.snapshot()])
            if not hasattr(crewai_event_bus, "flush"):
                result.result(20)  # this release does not wait for its handlers
        clock.advance(100)
        assert result.result(20).raw == "ok"
    until(lambda: told)
    assert [(i.victim, i.action) for i in told] == [("the event handler upload", "skipped")]


@needs_feature(hasattr(crewai_event_bus, "flush"), "wait for event handlers")
def test_a_blocked_async_event_handler_is_cancelled(clock):
    entered, left = threading.Event(), threading.Event()

    async def upload(source, event):
        entered.set()
        try:
            await asyncio.Event().wait()
        finally:
            left.set()

    with handling(CrewKickoffStartedEvent, upload), dg.run() as run:
        result = spawn(dg.guard(crew(last_task()), timeout=60).kickoff)
        until(entered.is_set)
        clock.advance(100)
        assert result.result(20).raw == "ok"
    assert (left.is_set(), outcomes(run)) == (True, [("timeout", "skipped")])


def test_the_handlers_of_a_stopped_task_still_get_its_events(clock, stuck):
    heard = []
    app = dg.guard(crew(task("t", using(stuck))), timeout=60, fallback=lambda: "stand-in")
    with handling(TaskCompletedEvent, lambda source, event: heard.append(event.output.raw)):
        past_deadline(clock, stuck, app.kickoff)
        until(lambda: heard)
    assert heard == ["stand-in"]


def test_a_blocked_memory_save_is_stopped_and_the_crew_keeps_its_result(clock, stuck):
    memories = pytest.importorskip("crewai.memory.unified_memory")

    class Storage:
        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            return lambda *args, **kwargs: []

    def embed(texts):
        if any("Result:" in text for text in texts):  # this is the note of the finished task
            stuck()
        return [[1.0, 0.0] for _ in texts]

    model = llm([json.dumps({"memories": ["Result: cats purr."]})])
    memory = memories.Memory(llm=model, embedder=embed, storage=Storage())
    note = task("t", agent("a"))
    app = dg.guard(crew(note, memory=memory), timeout=60)
    with dg.run() as run:
        result = spawn(app.kickoff)
        until(lambda: stuck.calls and note.output and "t" not in [s.name for s in dg.snapshot()])
        clock.run_until(result.done, step=61)
    assert result.result().raw == "ok"
    assert {incident.victim for incident in run.incidents} == {"a memory save"}


@needs_feature(hasattr(os, "fork"), "fork")
@pytest.mark.timeout(120)
def test_a_crew_in_a_forked_child_does_not_hang(tmp_path):
    script = f"""
        import os, sys
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        from tests.crewai.kit import *

        for _ in range(3):
            crew(task("t", using(str))).kickoff()
        if os.fork() == 0:
            try:
                outcome = dg.guard(crew(last_task()), timeout=8).kickoff().raw
            except dg.StallError as error:
                outcome = error.incident.headline
            os.write(1, f"child: {{outcome}}\\\\n".encode())
            os._exit(0)
        os.wait()
    """
    printed = run_script(tmp_path, script, timeout=110)
    assert "child: ok" in printed or "lost its threads in a fork" in printed
