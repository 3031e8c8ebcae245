"""Flows: policies on methods, hidden waits, dropped work, and crews inside other things."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import pytest
from crewai.flow import Flow, and_, listen, or_, router, start
from pydantic import BaseModel

import deadlockguard as dg
from deadlockguard._core import unwinding
from deadlockguard.crewai import _capabilities
from deadlockguard.crewai._deadlines import deadlines
from tests.crewai.kit import (
    agent,
    crew,
    crossing,
    fail,
    flow,
    last_task,
    outcomes,
    past_deadline,
    prompts,
    recorded_events,
    task,
    using,
)
from tests.support import is_waiting, spawn, until

if not _capabilities.FLOWS.is_on:
    pytest.skip(f"Flows: {_capabilities.FLOWS.fault}", allow_module_level=True)

from deadlockguard.crewai import GuardedFlow


def incidents_of(cls, **settings):
    with dg.run() as run:
        dg.guard(cls(), **settings).kickoff()
    return [incident.headline for incident in run.incidents]


class Count(BaseModel):
    laps: int = 0


def revising(base):
    class Revise(base[Count]):
        _skip_auto_memory = True

        @start()
        def begin(self, crewai_trigger_payload=None):
            return crewai_trigger_payload

        @listen(or_(begin, "again"))
        async def write(self, previous):
            self.state.laps += 1
            return f"{previous} {self.state.laps}"

        @router(write)
        def judge(self):
            return "again" if self.state.laps % 3 else "good"

        @listen("good")
        def left(self): ...

        @listen(left)
        def right(self): ...

        @listen(and_(left, right))
        def publish(self):
            return self.method_outputs

    return Revise


def observe(app):
    with recorded_events() as events:
        results = [app.kickoff({"crewai_trigger_payload": "go"}), asyncio.run(app.akickoff())]
    named = [(e.type, getattr(e, "method_name", "")) for e in events if "_env" not in e.type]
    return results, app.state.laps, named


@pytest.mark.parametrize("settings", [{}, {"timeout": 50, "run_timeout": 55}])
def test_a_healthy_flow_is_unchanged(settings):
    expected = observe(revising(Flow)())
    with dg.run() as run:
        assert observe(dg.guard(revising(Flow)(), **settings)) == expected
        assert observe(revising(GuardedFlow)(**settings)) == expected
    assert (expected[1], run.incidents) == (6, [])


ENTRIES = {
    "kickoff": lambda app: app.kickoff(),
    "akickoff": lambda app: asyncio.run(app.akickoff()),
    "in_a_loop": lambda app: asyncio.run(kickoff_in_a_loop(app)),
    "stream": lambda app: (list(session := app.stream_events()), session.result)[1],
}


async def kickoff_in_a_loop(app):
    return app.kickoff()


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("subclass", [False, True])
def test_a_blocked_method_takes_its_fallback_and_its_listeners_run(clock, stuck, entry, subclass):
    if entry == "stream" and not hasattr(Flow, "stream_events"):
        pytest.skip("this release has no stream_events")

    class Report(GuardedFlow if subclass else Flow):
        _skip_auto_memory = True

        @start()
        def topic(self):
            return "cats"

        @listen(topic)
        def research(self, topic):
            stuck()

        @listen(research)
        def write(self, notes):
            return notes, dg.used_fallback("research")

    settings = {"timeout": 60, "fallback": lambda topic: f"nothing on {topic}"}
    app = Report(**settings) if subclass else dg.guard(Report(), **settings)
    assert past_deadline(clock, stuck, lambda: ENTRIES[entry](app)) == ("nothing on cats", True)


def test_an_async_method_is_cancelled(clock):
    async def hang():
        await dg.await_for("never")

    app = dg.guard(
        flow(s=(start(), hang))(), per={"s": dg.Policy(timeout=60, fallback=lambda: "x")}
    )
    result = spawn(app.kickoff)
    until(lambda: is_waiting("s"))
    clock.advance(100)
    assert result.result(20) == "x"


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("guarded", [False, True])
def test_a_decorated_method(clock, stuck, ours_first, guarded):
    ours = dg.agent_endpoint(timeout=60, fallback=lambda self: type(self).__name__)
    cls = flow(s=(lambda f: ours(start()(f)) if ours_first else start()(ours(f)), stuck))
    with dg.run() as run:
        assert past_deadline(clock, stuck, (dg.guard(cls()) if guarded else cls()).kickoff) == "F"
    assert [incident.chain for incident in run.incidents] == [["F", "s"] if guarded else ["s"]]
    assert deadlines(cls) == {"s": 60}


@pytest.mark.parametrize("blocked", ["s", "r"])
def test_a_fallback_for_the_whole_flow_decides_no_route(clock, stuck, blocked):
    bodies = {"s": "safe", "r": "go", blocked: stuck}
    cls = flow(s=(start(), bodies["s"]), r=(router("s"), bodies["r"]), a=(listen("go"), "sent"))
    with pytest.raises(dg.StallError):
        past_deadline(clock, stuck, dg.guard(cls(), timeout=60, fallback=lambda: "go").kickoff)


def test_a_blocked_sibling_does_not_keep_an_incident_in(clock, stuck):
    cls = flow(a=(start(), stuck), b=(start(), stuck))
    result = spawn(dg.guard(cls(), per={"a": dg.Policy(timeout=60)}).kickoff)
    until(lambda: stuck.calls == 2)
    clock.advance(100)
    assert result.exception(20).incident.victim == "a"


def test_plain_locks_between_methods(clock):
    runs = []
    read, write = crossing(threading.Lock(), threading.Lock(), runs)
    result = spawn(dg.guard(flow(a=(start(), read), b=(start(), write))()).kickoff)
    until(lambda: len(runs) == 2)
    clock.run_until(result.done)
    assert set(result.exception().incident.chain) == {"a", "b", "db", "api"}


def test_the_first_victims_error_ends_a_flow_without_waiting_for_the_second(clock, monkeypatch):
    runs, failures, fail = [], itertools.count(), unwinding._fail
    monkeypatch.setattr(unwinding, "_fail", lambda *args: next(failures) or fail(*args))
    read, write = crossing(threading.Lock(), threading.Lock(), runs)
    result = spawn(dg.guard(flow(a=(start(), read), b=(start(), write))()).kickoff)
    until(lambda: len(runs) == 2)
    clock.run_until(result.done)
    assert isinstance(result.exception(), dg.DeadlockError)


def wait():
    return dg.wait_for("scope", by="b")


async def awaits():
    return await dg.await_for("scope", by="b")


def provide():
    dg.provide("scope", "the scope")


@pytest.mark.parametrize("body", [wait, awaits])
def test_waiting_for_a_later_method_is_a_deadlock(body):
    with pytest.raises(dg.DeadlockError, match="a → scope → method order → a"):
        dg.guard(flow(a=(start(), body), b=(listen("a"), provide))()).kickoff()


def test_waiting_for_a_label_that_crewai_serves_after_the_waiter():
    cls = flow(
        s=(start(), ""), r=(router("s"), "go"), a=(listen("s"), wait), b=(listen("go"), provide)
    )
    with pytest.raises(dg.DeadlockError):
        dg.guard(cls()).kickoff()


@pytest.mark.parametrize("body", [wait, awaits])
def test_waiting_for_a_method_on_another_branch_is_healthy(body):
    def after_the_wait():
        until(lambda: is_waiting("a"))

    cls = flow(
        a=(start(), body),
        s=(start(), after_the_wait),
        m=(listen("s"), ""),
        b=(listen("m"), provide),
    )
    assert incidents_of(cls) == []


def test_waiting_for_a_method_that_has_ended():
    with pytest.raises(dg.StallError, match="will not run again"):
        dg.guard(flow(b=(start(), ""), a=(listen("b"), wait))()).kickoff()


def test_waiting_methods_that_fill_the_thread_pool():
    waiters = {f"w{n}": (start(), wait) for n in range(32)}
    with pytest.raises(dg.DeadlockError, match="a pool thread"):
        dg.guard(flow(**waiters, b=(start(), provide))()).kickoff()


def test_a_larger_pool_is_not_taken_for_a_full_one():
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(40))
        waiters = {f"w{n}": (start(), wait) for n in range(33)}
        await dg.guard(flow(**waiters, b=(start(), provide))()).akickoff()

    with dg.run() as run:
        asyncio.run(main())
    assert run.incidents == []


S = (start(), "")


@pytest.mark.parametrize(
    ("methods", "rule"),
    [
        (
            {"s": S, "a": (listen(and_("s", "b")), ""), "b": (listen(and_("s", "a")), "")},
            "wait-cycle",
        ),
        ({"a": (listen("b"), ""), "b": (listen("a"), "")}, "wait-cycle"),
    ],
)
def test_a_flow_that_cannot_work_is_rejected(methods, rule):
    with pytest.raises(dg.InvalidGraphError, match=rule):
        dg.guard(flow(**methods)())
    app = flow(GuardedFlow, **methods)()
    with pytest.raises(dg.InvalidGraphError, match=rule):
        app.kickoff()


def test_a_router_loop_with_no_exit_is_rejected():
    class Endless(Flow):
        _skip_auto_memory = True

        @start("again")
        def work(self): ...

        @router(work)
        def judge(self):
            return "again"

    with pytest.raises(dg.InvalidGraphError, match="endless-loop"):
        dg.guard(Endless())


def test_a_router_loop_that_cannot_be_read_is_named():
    labels = itertools.repeat("again")
    cls = flow(w=(start("again"), ""), r=(router("w"), lambda: next(labels)))
    with dg.run() as run, pytest.raises(RecursionError):
        dg.guard(cls(max_method_calls=10), max_repeats=3).kickoff()
    assert [(i.kind, i.chain) for i in run.incidents] == [("livelock", ["w", "r", "w"])]


def test_a_join_over_exclusive_branches_is_rejected():
    class Either(Flow):
        _skip_auto_memory = True

        @start()
        def begin(self): ...

        @router(begin)
        def judge(self):
            return "yes" if self.state.get("sure") else "no"

        @listen("yes")
        def accept(self): ...

        @listen("no")
        def decline(self): ...

        @listen(and_(accept, decline))
        def finish(self): ...

    with pytest.raises(dg.InvalidGraphError, match="dead-join"):
        dg.guard(Either())


def test_a_method_that_listens_to_itself_keeps_crewais_error():
    try:
        flow(s=S, a=(listen("a"), ""))()
    except ValueError:
        with pytest.raises(ValueError, match="'a'"):
            flow(GuardedFlow, s=S, a=(listen("a"), ""))()
    else:
        pytest.skip("this release accepts it")


def test_a_declarative_flow_is_guarded():
    do = "do: {call: expression, expr: '1'}"
    text = f"name: f\nmethods:\n  s: {{start: true, {do}}}\n  a: {{listen: s, {do}}}"
    app = GuardedFlow.from_declaration(contents=text, timeout=9)
    assert (app.kickoff(), deadlines(app)) == (1, {"s": 9, "a": 9})


def test_a_mistyped_label():
    class Mistyped(Flow):
        _skip_auto_memory = True

        @start()
        def begin(self): ...

        @router(begin)
        def judge(self):
            return "aproved"

        @listen("approved")
        def publish(self): ...

    [headline] = incidents_of(Mistyped)
    assert headline.endswith("judge, whose label has no listener, while nothing can start publish")


async def slow():
    await asyncio.Event().wait()


def choose(label):
    """A router's body that validation cannot read."""
    labels = iter([label])
    return lambda: next(labels)


DROPPED = {
    "a → j, which had a and was still waiting for b": lambda: flow(
        s=S,
        r=(router("s"), choose("yes")),
        a=(listen("yes"), ""),
        b=(listen("s2"), ""),
        r2=(router("a"), choose("other")),
        j=(listen(and_("a", "b")), ""),
    ),
    "a → b, which listens to 'next' and never ran": lambda: flow(
        s=S, a=(listen("s"), "next"), b=(listen("next"), "")
    ),
    "a → b → a, which does not run a second time": lambda: flow(
        s=S, a=(listen(or_("s", "b")), ""), b=(listen("a"), "")
    ),
    "r1 → l, which listens to 'left' and never ran": lambda: flow(
        s=S,
        r1=(router("s"), choose("left")),
        r2=(router("s"), choose("right")),
        l=(router("left"), None),
        r=(router("right"), None),
    ),
    "b, cancelled when another branch reached their or_": lambda: flow(
        s=S, a=(listen("s"), ""), b=(listen("s"), slow), j=(listen(or_("a", "b")), "")
    ),
    "a, which raised ValueError, and the Flow went on": lambda: flow(
        s=S, a=(listen("s"), fail), b=(listen("s"), fail), j=(listen(or_("a", "b")), "")
    ),
}


@pytest.mark.parametrize("headline", DROPPED)
def test_dropped_work(headline):
    assert f"Dropped work: {headline}" in incidents_of(DROPPED[headline]())


def test_a_label_that_only_an_or_hears_from_a_method_that_is_no_router():
    class Essay(Flow):
        _skip_auto_memory = True

        @start()
        def draft(self): ...

        @router(or_(draft, "revised"))
        def check(self):
            return "weak"

        @listen("weak")
        def revise(self):
            return "revised"

    [headline] = incidents_of(Essay)
    assert headline.endswith("revise → check, which listens to 'revised' and never heard it")


def test_branches_that_end_as_meant_drop_nothing():
    ended = []

    def loses_the_race():
        until(lambda: ended)
        ended.append("b")

    cls = flow(
        s=S,
        a=(listen("s"), "no"),
        b=(listen("s"), loses_the_race),
        c=(listen("s"), fail),
        j=(listen(or_("a", "b", "c")), lambda: ended.append("j")),
        r=(router("j"), choose("done")),
        other=(listen("no"), ""),
    )
    assert (incidents_of(cls), ended) == ([], ["j", "b"])


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_methods_runtime_error_is_not_masked_in_an_event_loop():
    def broken():
        raise RuntimeError("the real cause")

    with pytest.raises(RuntimeError, match="the real cause"):
        asyncio.run(kickoff_in_a_loop(dg.guard(flow(s=(start(), broken))())))


def test_bad_arguments():
    with pytest.raises(ValueError, match="Valid keys: 's'"):
        dg.guard(flow(s=S)(), per={"t": dg.Policy()})
    with pytest.raises(ValueError, match="timeout=-1"):
        flow(GuardedFlow, s=S)(timeout=-1)


def test_a_flows_own_field_is_not_taken_for_a_setting():
    class Ticket(GuardedFlow):
        _skip_auto_memory = True
        priority: str = "low"

        @start()
        def begin(self):
            return self.priority

    app = Ticket(priority="high", timeout=9)
    assert (app.kickoff(), deadlines(app)) == ("high", {"begin": 9})


class Empty(TypedDict, total=False):
    result: str


def in_a_flow(body, **settings):
    return dg.guard(flow(outer=(start(), body))(), **settings).kickoff


def in_a_tool(body, **settings):
    return dg.guard(crew(task("job", using(body, "boss", "outer"))), **settings).kickoff


def in_a_node(body, **settings):
    langgraph = pytest.importorskip("langgraph.graph")  # the rest must pass without it
    graph = langgraph.StateGraph(Empty).add_node("outer", lambda state: {"result": body()})
    return lambda: dg.guard(graph.add_edge(langgraph.START, "outer").compile(), **settings).invoke(
        {}
    )


def in_a_function(body, **settings):
    return dg.agent_endpoint(body, name="outer", **settings)


HOSTS = [in_a_flow, in_a_tool, in_a_node]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_crew_shares_one_graph_with_what_it_runs_in(host, guarded, is_async):
    db = dg.Lock("db")
    inner = crew(task("t", using(db.acquire), async_execution=is_async))

    def outer():
        with db:
            return (dg.guard(inner) if guarded else inner).kickoff().raw

    with pytest.raises(dg.DeadlockError, match="outer → t → a → work → db → outer"):
        host(outer)()


@pytest.mark.parametrize("host", HOSTS)
def test_a_timeout_is_passed_on_to_a_hidden_crews_tasks(clock, stuck, host):
    slow = agent("slow", [lambda: clock.advance(40) or "Final Answer: ok"])
    inner = crew(task("x", slow), task("y", slow), task("z", agent("a", [stuck])), last_task())
    with dg.run() as run, pytest.raises(dg.StallError):
        past_deadline(clock, stuck, host(lambda: inner.kickoff().raw, timeout=60))
    stuck.release()
    assert (outcomes(run), run.incidents[0].victim) == ([("timeout", "raised")], "z")
    assert prompts(inner.agents[-1]) == []


@pytest.mark.parametrize("host", [in_a_flow, in_a_function])
@pytest.mark.parametrize("is_alone", [False, True])
def test_a_hidden_agent_is_fenced(clock, stuck, host, is_alone):
    who = using(stuck)
    body = (lambda: who.kickoff("Go.")) if is_alone else crew(task("t", who)).kickoff
    kickoff = host(lambda: body(), timeout=60, fallback=lambda: "stand-in")
    assert past_deadline(clock, stuck, kickoff) == "stand-in"
    stuck.release()
    assert len(prompts(who)) == 1
