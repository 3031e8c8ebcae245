"""`resume_overdue` on checkpointers as they really behave."""

import asyncio
import random
import sqlite3
import threading
import time
import uuid
from collections import Counter

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command, interrupt

import deadlockguard as dg
from deadlockguard._core.runtime import runtime
from deadlockguard.langgraph import _marks, _parked, aresume_overdue, resume_overdue
from tests.langgraph.kit import HAS_ASYNC_CONFIG, graph
from tests.langgraph.postgres import postgres_server
from tests.support import spawn

HOUR = 3600
# On Python 3.10, LangGraph cannot serve `interrupt()` in an async run.
SYNC_AND_ASYNC = [False, True] if HAS_ASYNC_CONFIG else [False]
NOTE = "__deadlockguard__"


def thread(name):
    return {"configurable": {"thread_id": name}}


def payments(saver, person=None, **settings):
    """Return a graph that asks before it pays, and the answers that it has acted on."""
    paid = []

    def approve(state, config):
        answer = interrupt("Pay?")
        paid.append((config["configurable"]["thread_id"], answer))

    app = graph("S>approve", {"approve": approve}, checkpointer=saver)
    person = person or dg.Person(default="no")
    return dg.guard(app, human_timeout=HOUR, person=person, **settings), paid


class Hooked(InMemorySaver):
    """Calls `before` ahead of each read, and of each write of a note."""

    def __init__(self, last_write_wins):
        super().__init__()
        self.last_write_wins, self.before = last_write_wins, lambda value: None
        self.server = threading.RLock()

    def get_tuple(self, config):
        self.before(None)
        with self.server:
            return super().get_tuple(config)

    def put_writes(self, config, writes, task_id, task_path=""):
        if writes[0][0] == NOTE:
            self.before(writes[0][1])
        at = config["configurable"]
        with self.server:
            if self.last_write_wins:  # The Redis saver sets a write's key unconditionally.
                key = at["thread_id"], at.get("checkpoint_ns", ""), at["checkpoint_id"]
                self.writes[key].pop((task_id, 0), None)
            super().put_writes(config, writes, task_id, task_path)


def interleave(saver, calls, seed):
    """Run the calls on threads, letting one at a time take a step on the saver, in seeded order."""
    rng, changed, waiting, live = random.Random(seed), threading.Condition(), {}, set()
    local = threading.local()

    def step(value):
        if hasattr(local, "number"):
            with changed:
                turn = waiting[local.number] = threading.Event()
                changed.notify()
            assert turn.wait(30)

    def run(number, call):
        local.number = number
        try:
            return call()
        finally:
            with changed:
                live.remove(number)
                changed.notify()

    saver.before = step
    live.update(range(len(calls)))
    running = [spawn(run, *each) for each in enumerate(calls)]
    with changed:
        while changed.wait_for(lambda: waiting.keys() == live, 30) and live:
            waiting.pop(rng.choice(sorted(live))).set()
    return [each.result(30) for each in running]


@pytest.mark.parametrize("last_write_wins", [False, True])
def test_racing_calls_give_a_default_exactly_once(later, monkeypatch, last_write_wins):
    monkeypatch.setattr(_marks, "_POLL_SECONDS", 0)
    saver = Hooked(last_write_wins)
    app, paid = payments(saver)
    names = [str(seed) for seed in range(40)]
    for name in names:
        app.invoke({}, thread(name))
    later(HOUR)
    for name in names:
        interleave(saver, [lambda name=name: resume_overdue(app, thread(name))] * 3, name)
    assert paid == [(name, "no") for name in names]


@pytest.mark.parametrize("last_write_wins", [False, True])
def test_no_default_once_an_answer_has_started_just_before_the_mark(later, last_write_wins):
    saver, answers = Hooked(last_write_wins), []
    busy, done, running = threading.Event(), threading.Event(), []

    def slow(state):
        answers.append(interrupt("Pay?"))
        busy.set()
        assert len(answers) > 1 or done.wait(30)

    def person_answers(value):
        if isinstance(value, str) and not running and value != "person":
            running.append(spawn(app.invoke, Command(resume="yes"), thread("1")))
            assert busy.wait(30)

    plain = graph("S>approve", {"approve": slow}, checkpointer=saver)
    app = dg.guard(plain, human_timeout=HOUR, person=dg.Person(default="no"))
    app.invoke({}, thread("1"))
    later(HOUR)
    saver.before = person_answers
    resume_overdue(app)
    done.set()
    running[0].result(30)
    assert answers == ["yes"]


def test_the_claim_of_a_call_that_died_expires(later):
    saver = Hooked(last_write_wins=True)
    app, paid = payments(saver)
    app.invoke({}, thread("1"))
    later(HOUR)

    def connection_is_lost(value):
        if value is not None and not isinstance(value, dict):
            raise ConnectionError

    saver.before = connection_is_lost
    with pytest.raises(ConnectionError):
        resume_overdue(app)
    saver.before = lambda value: None
    assert [item.resumed for item in resume_overdue(app)] == [False]
    later(_marks.CLAIM_SECONDS)
    resume_overdue(app)
    assert paid == [("1", "no")]


def test_a_question_that_stays_open_gathers_no_more_notes(later):
    saver = InMemorySaver()
    app, _ = payments(saver, dg.Person())
    app.invoke({}, thread("1"))
    later(HOUR)
    sizes = set()
    for _ in range(3):
        resume_overdue(app)
        sizes.add(len(saver.get_tuple(thread("1")).pending_writes))
    assert len(sizes) == 1


def test_the_incident_names_its_thread(later):
    app, _ = payments(InMemorySaver())
    app.invoke({}, thread("4711"))
    later(HOUR)
    assert resume_overdue(app)[0].incident.labels["thread_id"] == "4711"


def test_observing_reports_once_and_leaves_the_default_for_later(later):
    saver = InMemorySaver()
    app, paid = payments(saver, mode="observe")
    app.invoke({}, thread("1"))
    later(HOUR)
    [first], [second] = resume_overdue(app), resume_overdue(app)
    assert (first.incident.action, first.incident.would_have) == ("observed", "default")
    assert (first.resumed, second.incident, paid) == (False, None, [])
    assert resume_overdue(payments(saver)[0])[0].resumed


def test_with_the_mode_off_nothing_is_done(later, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("DEADLOCKGUARD_MODE", "off")
        patch.setattr(runtime, "forced_mode", None)
        app, paid = payments(InMemorySaver())
        app.invoke({}, thread("1"))
        later(HOUR)
        assert (resume_overdue(app), asyncio.run(aresume_overdue(app)), paid) == ([], [], [])


def test_a_graph_whose_guard_is_off_has_nothing_overdue_and_one_with_none_is_refused(later):
    app, paid = payments(InMemorySaver(), mode="off")
    app.invoke({}, thread("1"))
    later(HOUR)
    copy = app.with_config(tags=["nightly"])
    assert (resume_overdue(app), asyncio.run(aresume_overdue(copy)), paid) == ([], [], [])
    with pytest.raises(TypeError, match="guarded graph"):
        resume_overdue(graph("S>a", checkpointer=InMemorySaver()))


def test_each_of_a_subgraphs_questions_gets_one_default(later):
    def ask(state):
        return {"log": [interrupt(number) for number in range(3)]}

    nodes = {"sub": graph("S>ask", {"ask": ask})}
    plain = graph("S>sub", nodes, checkpointer=InMemorySaver())
    app = dg.guard(plain, human_timeout=HOUR, person=dg.Person(default="no"))
    app.invoke({}, thread("1"))
    for number in range(3):
        assert resume_overdue(app) == []
        later(HOUR)
        [item] = resume_overdue(app)
        assert (item.interrupt.value, item.resumed) == (number, True)
    assert item.result == {"log": ["no"] * 3}


def released_note(saver, name, subject, value):
    """Park a thread, and leave a note on it as the first release wrote them."""
    plain = graph("S>approve", {"approve": lambda state: interrupt("Pay?")}, checkpointer=saver)
    [asked] = plain.invoke({}, thread(name))["__interrupt__"]
    key = str(uuid.uuid5(uuid.NAMESPACE_OID, f"__deadlockguard__{subject}{asked.id}"))
    saver.put_writes(saver.get_tuple(thread(name)).config, [(NOTE, value)], key)


def test_notes_of_the_first_release_are_honoured(later):
    saver = InMemorySaver()
    released_note(saver, "defaulted", "answered", uuid.uuid4().hex)
    released_note(saver, "answered", "answered", "person")
    released_note(saver, "recent", "asked", [time.time() + HOUR, "approve"])
    released_note(saver, "reported", "reported", uuid.uuid4().hex)
    later(HOUR + 1)
    [item] = resume_overdue(payments(saver, dg.Person())[0])
    assert (item.thread_id, item.incident) == ("reported", None)
    app, paid = payments(saver)
    resume_overdue(app)
    assert paid == [("reported", "no")]


class Capped(InMemorySaver):
    """Lists the five newest checkpoints, unless it is given a limit that it accepts."""

    def __init__(self, knows_before, highest_limit):
        super().__init__()
        self.knows_before, self.highest_limit = knows_before, highest_limit

    def list(self, config, *, filter=None, before=None, limit=None):
        if (limit or 0) > self.highest_limit:
            raise ValueError("LIMIT exceeds maximum")
        found = super().list(config, before=before if self.knows_before else None)
        yield from sorted(found, key=lambda each: each.checkpoint["id"], reverse=True)[: limit or 5]


def park_some(app, count=14):
    """Start threads, answer every other one, and return the names of the rest."""
    for number in range(count):
        app.invoke({}, thread(f"t{number}"))
        if number % 2:
            app.invoke(Command(resume="yes"), thread(f"t{number}"))
    return {f"t{number}" for number in range(0, count, 2)}


def resumed(found):
    return {item.thread_id for item in found if item.resumed and not item.error}


@pytest.mark.parametrize("cap", [(True, 5), (False, 1000)], ids=["before", "limit"])
@pytest.mark.parametrize("is_async", SYNC_AND_ASYNC)
def test_old_threads_are_found_past_a_cap(later, cap, is_async):
    saver = Capped(*cap)
    sweep = (lambda app: asyncio.run(aresume_overdue(app))) if is_async else resume_overdue
    app, _ = payments(saver)
    parked = park_some(app)
    later(HOUR)
    assert resumed(sweep(app)) == parked


def test_a_cap_that_cannot_be_passed_is_reported(later, caplog):
    app, _ = payments(Capped(False, 5))
    park_some(app)
    later(HOUR)
    assert resumed(resume_overdue(app)) == {"t12"}
    assert "Capped refused to list more than 5 checkpoints" in caplog.text


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("langgraph.checkpoint.postgres")
    with postgres_server() as address:
        yield address


@pytest.fixture
def database(server):
    import psycopg

    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server} dbname={name}"


@pytest.fixture
def loads(monkeypatch):
    """Makes pages small, and counts by thread the checkpoints that a saver loads."""
    monkeypatch.setattr(_parked, "PAGE", 3)

    def watch(saver):
        counts = Counter()

        def counted(read):
            def get(config):
                counts[config["configurable"]["thread_id"]] += 1
                return read(config)

            return get

        saver.get_tuple, saver.aget_tuple = counted(saver.get_tuple), counted(saver.aget_tuple)
        saver.list = saver.alist = None
        return counts

    return watch


def check_only_parked_threads_are_loaded(saver, later, loads, sweep=resume_overdue):
    app, _ = payments(saver)
    parked = park_some(app)
    later(HOUR)
    counts = loads(saver)
    assert resumed(sweep(app)) == parked
    assert sweep(app) == []
    assert counts.keys() - {""} == parked


def check_an_async_saver(opened, later, loads, is_async):
    async def main():
        async with opened as saver:
            await saver.setup()

            def on_its_loop(app):
                return asyncio.run_coroutine_threadsafe(aresume_overdue(app), saver.loop).result()

            sweep = on_its_loop if is_async else resume_overdue
            await asyncio.to_thread(
                check_only_parked_threads_are_loaded, saver, later, loads, sweep
            )

    asyncio.run(main())


def test_sqlite(later, loads):
    saver = SqliteSaver(sqlite3.connect(":memory:", check_same_thread=False))
    check_only_parked_threads_are_loaded(saver, later, loads)


@pytest.mark.parametrize("is_async", SYNC_AND_ASYNC)
def test_async_sqlite(later, loads, is_async):
    check_an_async_saver(AsyncSqliteSaver.from_conn_string(":memory:"), later, loads, is_async)


@pytest.mark.parametrize("pipeline", [False, True])
def test_postgres(database, later, loads, pipeline):
    from langgraph.checkpoint.postgres import PostgresSaver

    with PostgresSaver.from_conn_string(database) as saver:
        saver.setup()
    with PostgresSaver.from_conn_string(database, pipeline=pipeline) as saver:
        check_only_parked_threads_are_loaded(saver, later, loads)


@pytest.mark.parametrize("is_async", SYNC_AND_ASYNC)
def test_async_postgres(database, later, loads, is_async):
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

    check_an_async_saver(AsyncPostgresSaver.from_conn_string(database), later, loads, is_async)


def test_schedulers_with_pools_of_their_own_give_each_default_once(database, later):
    from langgraph.checkpoint.postgres import PostgresSaver
    from psycopg_pool import ConnectionPool

    def pool():
        return ConnectionPool(database, min_size=2, kwargs={"autocommit": True}, open=True)

    with pool() as one, pool() as other:
        PostgresSaver(one).setup()
        workers = [payments(PostgresSaver(each)) for each in (one, other)]
        parked = park_some(workers[0][0])
        later(HOUR)
        for running in [spawn(resume_overdue, app) for app, _ in workers]:
            running.result(50)
    defaults = [name for _, paid in workers for name, answer in paid if answer == "no"]
    assert sorted(defaults) == sorted(parked)
