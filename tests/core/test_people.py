import asyncio
import threading

import pytest

import deadlockguard as dg
from deadlockguard._waits import people
from tests.support import is_waiting, spawn, until


def approval(question, **policy):
    return dg.agent_endpoint(lambda: people.ask(question), name="approve", **policy)


def test_the_other_clocks_stop_for_a_person(clock):
    def question(still_wanted):
        clock.advance(1000)
        return "yes"

    for policy in {}, {"human_timeout": 2000}:
        with dg.run() as run:
            ask = approval(question, timeout=5, idle_timeout=5, **policy)
            assert dg.agent_endpoint(lambda ask=ask: ask(), timeout=5)() == "yes"
        assert not run.incidents and not run.needs_review


def test_a_default_answers_in_time_and_marks_the_run(never):
    editor = dg.Person("editor", default="reject")

    @dg.agent_endpoint(human_timeout=0.01, person=editor)
    async def approve():
        return await people.aask(lambda _: never.wait())

    with dg.run() as run:
        assert asyncio.run(approve()) == "reject"
    assert run.needs_review
    assert [(i.chain, i.action) for i in run.incidents] == [(["approve", "editor"], "default")]


def test_nothing_is_approved_without_a_default(never):
    with dg.run() as run, pytest.raises(dg.StallError, match="human_timeout"):
        approval(lambda _: never.wait(), human_timeout=0.01)()
    assert not run.needs_review


def test_a_cycle_through_a_person_is_found(never):
    writer = dg.agent_endpoint(lambda: dg.wait_for("approval", by="approve"), name="writer")
    approve = approval(lambda _: never.wait(), person=dg.Person("editor", needs="writer"))
    with dg.run() as run:
        writing = spawn(writer)
        until(lambda: is_waiting("writer"))
        assert isinstance(spawn(approve).exception(), dg.DeadlockError)
        assert isinstance(writing.exception(), dg.StallError)
    assert run.incidents[0].chain == ["writer", "approval", "approve", "editor", "writer"]


def test_a_person_who_has_what_they_need_is_no_deadlock():
    answered = threading.Event()

    @dg.agent_endpoint
    def writer():
        dg.provide("draft")
        return dg.wait_for("approval", by="approve")

    @dg.agent_endpoint(person=dg.Person("editor", needs="draft"))
    def approve():
        dg.provide("approval", people.ask(lambda _: answered.wait()))

    with dg.run() as run:
        writing = spawn(writer)
        until(lambda: is_waiting("writer"))
        spawn(approve)
        until(lambda: is_waiting("approve", "editor"))
        answered.set()
        assert writing.result() is True
    assert not run.incidents
