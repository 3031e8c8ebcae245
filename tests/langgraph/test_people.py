"""`interrupt()` is a wait for a person."""

import asyncio
import sqlite3
import threading

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.types import Command, interrupt

import deadlockguard as dg
from deadlockguard.langgraph import aresume_overdue, resume_overdue
from tests.langgraph.kit import THREAD, Model, graph, seen
from tests.support import spawn

HOUR = 3600
EDITOR = dg.Person("editor", default="reject")


def asks(state):
    return {"log": [interrupt("ok?")]}


def thread(name):
    return {"configurable": {"thread_id": name}}


def approval(saver=None, edges="S>approve approve>send", nodes=None, **settings):
    app = graph(edges, nodes or {"approve": asks}, checkpointer=saver or InMemorySaver())
    return dg.guard(app, **{"human_timeout": HOUR, "person": EDITOR, **settings})


def test_a_chat_loop_paused_by_interrupt_is_healthy(go, run):
    nodes = {"bot": lambda state: {"n": len(Model().invoke("hello").content)}, "user": asks}
    app = approval(None, "S>bot bot>user user>bot", nodes, timeout=60, max_repeats=3)
    go(app, {}, THREAD)
    for _ in range(8):
        state = go(app, Command(resume="again"), THREAD)
    assert (len(state["log"]), run.incidents) == (8, [])


BEHIND = "S>approve S>research research>draft"


def needing(edges, **person):
    policy = dg.Policy(person=dg.Person("editor", needs="draft", **person))
    app = graph(edges, {"approve": asks}, checkpointer=InMemorySaver())
    return dg.guard(app, per={"approve": policy})


def test_a_cycle_through_a_person(go):
    with pytest.raises(dg.DeadlockError) as raised:
        go(needing(BEHIND), {}, THREAD)
    assert raised.value.incident.chain == ["approve", "editor", "draft", "step barrier", "approve"]


def test_their_default_breaks_it_and_marks_the_run(go, run):
    assert go(needing(BEHIND, default="reject"), {}, THREAD)["log"] == [
        "reject",
        "research",
        "draft",
    ]
    assert (seen(run), run.needs_review) == ([("deadlock", "approve", "default")], True)


@pytest.mark.parametrize("edges", ["S>draft draft>approve", "S>draft S>approve"])
def test_a_person_who_will_have_what_they_need_is_asked(go, run, edges):
    app = needing(edges)
    assert "__interrupt__" in go(app, {}, THREAD)
    assert "yes" in go(app, Command(resume="yes"), THREAD)["log"]
    assert not run.incidents


def test_what_they_saw_in_an_earlier_invocation_counts(go, run):
    app = needing("S>draft draft>approve approve>draft")
    go(
        app,
        {},
        THREAD,
    )
    assert "__interrupt__" in go(app, None, THREAD)
    assert not run.incidents


def test_overdue_threads_are_resumed_once_after_a_restart(tmp_path, later, run):
    def restarted():
        return approval(SqliteSaver(sqlite3.connect(tmp_path / "db", check_same_thread=False)))

    first = restarted()
    for name in "old", "answered":
        first.invoke({}, thread(name))
    first.invoke(Command(resume="yes"), thread("answered"))
    assert resume_overdue(first) == []
    later(HOUR)
    first.invoke({}, thread("new"))

    app = restarted()
    [item] = resume_overdue(app)
    assert (item.thread_id, item.node, item.interrupt.value) == ("old", "approve", "ok?")
    assert (item.resumed, item.result) == (True, {"log": ["reject", "send"]})
    assert (seen(run), run.needs_review) == ([("timeout", "approve", "default")], True)
    assert app.get_state(thread("old")).metadata["needs_review"] is True
    assert resume_overdue(restarted()) == []


def test_the_same_with_an_async_checkpointer(later):
    async def main():
        async with AsyncSqliteSaver.from_conn_string(":memory:") as saver:
            app = approval(saver)
            await app.ainvoke({}, THREAD)
            later(HOUR)
            return await aresume_overdue(app), await aresume_overdue(app)

    [item], again = asyncio.run(main())
    assert (item.result, again) == ({"log": ["reject", "send"]}, [])


def test_nothing_is_approved_without_a_default(later, run):
    app = approval(person=dg.Person("editor"))
    app.invoke({}, THREAD)
    later(HOUR)
    assert [item.resumed for _ in range(2) for item in resume_overdue(app)] == [False, False]
    assert (seen(run), run.needs_review) == ([("timeout", None, "reported")], False)
    assert app.invoke(Command(resume="yes"), THREAD)["log"] == ["yes", "send"]


@pytest.mark.parametrize("default", [None, False, {"decisions": []}])
def test_any_value_can_be_the_default(later, default):
    app = approval(person=dg.Person(default=default))
    app.invoke({}, THREAD)
    later(HOUR)
    assert resume_overdue(app)[0].result["log"] == [default, "send"]


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("first", ["person", "default"])
def test_a_second_question_gets_its_own_time(later, first, durability):
    app = approval(nodes={"approve": lambda state: {"log": [interrupt(1), interrupt(2)]}})
    app.invoke({}, THREAD, durability=durability)
    later(HOUR)
    if first == "person":
        app.invoke(Command(resume="reject"), THREAD, durability=durability)
    else:
        assert resume_overdue(app, durability=durability)[0].interrupt.value == 1
    assert resume_overdue(app) == []
    later(HOUR)
    assert resume_overdue(app)[0].result["log"] == ["reject", "reject", "send"]


@pytest.mark.parametrize("first", ["person", "default"])
def test_a_question_that_is_being_answered_is_not_answered_again(later, first):
    answers, busy, done = [], threading.Event(), threading.Event()

    def slow(state):
        answers.append(interrupt("ok?"))
        busy.set()
        done.wait(20)

    app = approval(nodes={"approve": slow})
    app.invoke({}, THREAD)
    later(HOUR)
    by_person = lambda app: app.invoke(Command(resume="yes"), THREAD)  # noqa: E731
    running = spawn(by_person if first == "person" else resume_overdue, app)
    assert busy.wait(10), running.result(0)
    assert resume_overdue(app) == []
    done.set()
    running.result(20)
    assert len(answers) == 1


def test_each_question_follows_the_policy_of_its_own_node(later):
    sub = graph("S>legal", {"legal": asks})
    per = {
        "sub/legal": dg.Policy(person=dg.Person("lawyer", default="no")),
        "patient": dg.Policy(human_timeout=3 * HOUR),
    }
    app = approval(None, "S>sub S>patient", {"sub": sub, "patient": asks}, per=per)
    app.invoke({}, THREAD)
    later(HOUR)
    assert [item.node for item in resume_overdue(app)] == ["sub/legal"]
    later(2 * HOUR)
    [item] = resume_overdue(app)
    assert (item.node, item.result["log"]) == ("patient", ["reject", "no"])


def test_a_tools_own_policy_is_used_for_its_question(later):
    @tool
    def pay():
        """Asks first."""
        return interrupt("pay?")

    agent = create_agent(Model(tools=["pay"]), [pay], checkpointer=InMemorySaver())
    policy = dg.Policy(human_timeout=HOUR, person=dg.Person(default="refuse"))
    app = dg.guard(agent, person=dg.Person(default="go on"), per={"pay": policy})
    app.invoke({"messages": "hello"}, THREAD)
    later(HOUR)
    [item] = resume_overdue(app)
    assert (item.node, item.result["messages"][2].content) == ("tools/pay", "refuse")


def test_a_question_in_a_task(later):
    @task
    def review():
        return interrupt("ok?")

    flow = entrypoint(checkpointer=InMemorySaver())(lambda input: review().result())
    app = dg.guard(flow, per={"review": dg.Policy(human_timeout=HOUR, person=EDITOR)})
    app.invoke(1, THREAD)
    later(HOUR)
    assert [item.result for item in resume_overdue(app)] == ["reject"]


def test_a_thread_that_was_parked_unguarded(later):
    saver = InMemorySaver()
    graph("S>approve approve>send", {"approve": asks}, checkpointer=saver).invoke({}, THREAD)
    later(HOUR + 1)
    assert resume_overdue(approval(saver), thread("other")) == []
    assert resume_overdue(approval(saver), THREAD)[0].resumed


def test_one_threads_error_does_not_hold_up_the_rest(later):
    app = approval(nodes={"approve": lambda state: {"log": [interrupt("ok?"), 1 / state["n"]]}})
    for n in 0, 1:
        app.invoke({"n": n}, thread(str(n)))
    later(HOUR)
    errors = {item.thread_id: type(item.error) for item in resume_overdue(app)}
    assert errors == {"0": ZeroDivisionError, "1": type(None)}
    assert resume_overdue(app) == []


def test_it_needs_a_guard_and_a_checkpointer():
    for app in graph("S>a", checkpointer=InMemorySaver()), dg.guard(graph("S>a")):
        with pytest.raises(TypeError, match="guarded graph that has a checkpointer"):
            resume_overdue(app)
