import asyncio
import contextvars
import inspect
import sqlite3
import threading
from datetime import timedelta
from functools import partial

import anyio
import pytest

import deadlockguard as dg
from deadlockguard._core import workers
from deadlockguard._core.calls import acall
from deadlockguard._core.runtime import runtime
from deadlockguard._core.work import Work
from deadlockguard._cpython import tasks
from tests.support import Unwakeable, auntil, run_script, spawn, until


def test_a_healthy_call_keeps_its_signature_result_and_exceptions():
    def add(a: int, b: int = 2) -> int:
        """Adds."""
        return a + b

    for guarded in dg.agent_endpoint(add), dg.agent_endpoint(timeout=timedelta(minutes=1))(add):
        assert inspect.signature(guarded) == inspect.signature(add)
        assert (guarded.__name__, guarded.__doc__, guarded(1, b=5)) == ("add", "Adds.", 6)
        with pytest.raises(TypeError, match="unsupported operand"):
            guarded(None)


def test_a_blocked_call_times_out_with_its_line(clock, never):
    entered = threading.Event()

    @dg.agent_endpoint(timeout=30)
    def research():
        entered.set()
        never.wait()

    with dg.run() as run:
        call = spawn(research)
        entered.wait()
        clock.advance(29)
        assert not run.incidents
        clock.advance(2)
        error = call.exception()
    assert isinstance(error, dg.StallError) and isinstance(error, TimeoutError)
    assert run.incidents == [error.incident]
    assert (error.incident.kind, error.incident.chain) == ("timeout", ["research"])
    assert error.incident.action == "raised"
    assert "test_endpoint.py" in str(error) and "in research" in str(error)


@pytest.mark.parametrize(
    "fallback, expected",
    [
        (lambda topic, depth: (topic, depth), ("cats", 3)),
        (lambda topic: topic, "cats"),
        (lambda subject, level: (subject, level), ("cats", 3)),
        (lambda: "fixed", "fixed"),
        (lambda *args, **kwargs: (args, kwargs), (("cats",), {"depth": 3})),
        (lambda topic, incident: (topic, incident.kind), ("cats", "timeout")),
        (lambda incident, topic: (topic, incident.kind), ("cats", "timeout")),
        (dg.SKIP, None),
    ],
)
def test_a_fallback_gets_the_input_that_it_asks_for(never, fallback, expected):
    @dg.agent_endpoint(timeout=0.01, fallback=fallback)
    def research(topic, depth):
        never.wait()

    assert research("cats", depth=3) == expected


def test_a_methods_fallback_may_take_self_or_not(never):
    class Analyst:
        def cached(self, topic):
            return self, topic

        @dg.agent_endpoint(timeout=0.01, fallback=cached)
        def first(self, topic):
            never.wait()

        @dg.agent_endpoint(timeout=0.01, fallback=lambda topic: topic)
        def second(self, topic):
            never.wait()

        @dg.agent_endpoint(timeout=60)
        @staticmethod
        def third(topic):
            return topic

    analyst = Analyst()
    assert analyst.first("a") == (analyst, "a")
    assert (analyst.second("b"), analyst.third("c")) == ("b", "c")


def test_sync_and_async_fallbacks_serve_both_kinds_of_call(never):
    async def later():
        return "async"

    for fallback, expected in (later, "async"), (lambda: later(), "async"), (lambda: 1, 1):
        guard = dg.agent_endpoint(timeout=0.01, fallback=fallback)
        assert guard(never.wait)() == expected
        assert asyncio.run(guard(partial(asyncio.sleep, 99))()) == expected


def test_a_fallback_does_not_answer_the_users_own_timeout():
    @dg.agent_endpoint(timeout=60, retries=2, fallback=lambda: "fallback")
    def fetch():
        raise TimeoutError("mine")

    with dg.run() as run, pytest.raises(TimeoutError, match="mine"):
        fetch()
    assert not run.incidents


def test_a_stuck_fallback_has_a_deadline_too(clock, never):
    stuck = dg.agent_endpoint(timeout=5, fallback=lambda: never.wait())(never.wait)
    call = spawn(stuck)
    clock.run_until(call.done, step=3)
    assert "its fallback is past" in str(call.exception())


def test_retries_come_before_the_fallback(never):
    attempts = []

    @dg.agent_endpoint(timeout=0.05, retries=2, fallback=lambda: "fallback")
    def flaky():
        never.wait()

    assert dg.agent_endpoint(lambda: (flaky(), dg.used_fallback("flaky")))() == ("fallback", True)
    with dg.run(on_incident=lambda incident: attempts.append(incident.action)):
        flaky()
    assert attempts == ["retried", "retried", "fallback"]


def test_sync_code_stays_on_its_thread_unless_it_has_a_reason_to_move():
    here = threading.get_ident()
    assert dg.agent_endpoint(priority=3)(threading.get_ident)() == here
    assert dg.agent_endpoint(timeout=60, in_place=True)(threading.get_ident)() == here
    moved = dg.agent_endpoint(timeout=60)(threading.get_ident)
    assert moved() == moved() != here


def test_code_that_a_move_breaks_is_pointed_to_in_place():
    connection = sqlite3.connect(":memory:")
    with pytest.raises(sqlite3.ProgrammingError, match="in_place=True"):
        dg.agent_endpoint(timeout=60)(lambda: connection.execute("select 1"))()
    connection.close()


def test_context_variables_go_into_a_moved_call_and_come_back():
    user = contextvars.ContextVar("user")
    user.set("before")
    dg.agent_endpoint(timeout=60)(lambda: user.set(user.get() + " and after"))()
    assert user.get() == "before and after"


def test_in_place_code_is_stopped_at_its_next_guarded_call(clock):
    reached = []

    @dg.agent_endpoint(timeout=5, in_place=True, fallback=lambda: "fallback")
    def slow():
        clock.advance(6)
        try:
            dg.agent_endpoint(reached.append)("child")
        except Exception:
            reached.append("swallowed")

    assert (slow(), reached) == ("fallback", [])


def test_abandoned_work_starts_no_more_guarded_calls(clock):
    go_on, ended, reached = threading.Event(), threading.Event(), []

    @dg.agent_endpoint(timeout=5, fallback=dg.SKIP)
    def slow():
        clock.advance(6)
        go_on.wait()
        try:
            dg.agent_endpoint(reached.append)("child")
        finally:
            ended.set()

    slow()
    go_on.set()
    ended.wait()
    assert reached == []


def test_calls_never_queue_behind_stuck_ones_until_the_limit(clock, monkeypatch):
    release = Unwakeable()
    stuck = dg.agent_endpoint(
        lambda: (clock.advance(6), release.wait()), timeout=5, fallback=dg.SKIP
    )
    healthy = dg.agent_endpoint(timeout=60)(lambda: "fine")
    for _ in range(40):
        stuck()
    assert healthy() == "fine"
    count = dg.stuck_threads()
    assert count >= 40
    monkeypatch.setattr(workers, "MOST_STUCK", 40)
    with pytest.raises(dg.StallError, match="threads are stuck"):
        healthy()
    assert dg.agent_endpoint(print, timeout=60, fallback=lambda: "fallback")() == "fallback"
    assert dg.agent_endpoint(lambda: "no deadline", retries=1)() == "no deadline"
    release.set()
    until(lambda: dg.stuck_threads() <= count - 40)


def test_an_async_call_runs_in_its_callers_task_and_unwinds_on_timeout(clock):
    cleaned = []

    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback")
    async def stuck():
        try:
            clock.advance(6)
            await asyncio.Event().wait()
        finally:
            cleaned.append(asyncio.current_task())

    async def main():
        assert await stuck() == "fallback"
        assert cleaned == [asyncio.current_task()]
        assert not tasks.cancellations(asyncio.current_task())

    asyncio.run(main())


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("in_task", [False, True])
def test_a_coroutine_that_ignores_cancellation_is_left_behind(clock, nested, in_task):
    over = []

    async def stubborn():
        clock.advance(6)
        while not over:
            try:  # noqa: SIM105
                await asyncio.sleep(0.01)
            except asyncio.CancelledError:
                pass

    inner = dg.agent_endpoint(stubborn) if nested else stubborn

    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback")
    async def stuck():
        await (asyncio.create_task(inner()) if in_task else inner())

    async def main():
        result = await stuck()
        over.append(True)
        return result, await dg.agent_endpoint(partial(asyncio.sleep, 0.02, "next"))()

    assert asyncio.run(main()) == ("fallback", "next")


@pytest.mark.parametrize("is_cancelled_at_once", [False, True])
def test_a_coroutine_that_was_left_behind_cleans_up_when_its_own_scope_is_cancelled(
    clock, is_cancelled_at_once
):
    scopes, cleaned = [], []

    async def fall_back():
        if is_cancelled_at_once:  # This is before the task that finishes it has taken a step.
            scopes[0].cancel()
        return "fallback"

    @dg.agent_endpoint(timeout=5, fallback=fall_back)
    async def slow_to_unwind():
        try:
            with anyio.CancelScope() as scope:
                scopes.append(scope)
                try:
                    await asyncio.to_thread(clock.advance, 6)
                    await asyncio.Event().wait()
                finally:
                    await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    async def main():
        result = await slow_to_unwind()
        await asyncio.sleep(0)
        scopes[0].cancel()
        await auntil(lambda: cleaned)
        return result

    assert asyncio.run(main()) == "fallback"


def test_a_result_that_is_ready_in_time_is_not_lost_to_a_busy_event_loop(clock):
    go_on = threading.Event()

    async def main():
        work = Work("step", own=dg.Policy(timeout=5))
        call = asyncio.create_task(acall(work, go_on.wait, (), {}, sync=True))
        await asyncio.sleep(0)
        (activity,) = [activity for activity in runtime.live if activity.work is work]
        go_on.set()
        until(lambda: activity.wake is None)
        clock.advance(6)
        return await call

    assert asyncio.run(main()) is True


def test_the_callers_own_cancellation_passes_through():
    stuck = dg.agent_endpoint(timeout=60, fallback=lambda: "no")(partial(asyncio.sleep, 99))

    async def main():
        async with dg.run() as run:
            task = asyncio.create_task(stuck())
            await auntil(dg.snapshot)
            task.cancel()
            await asyncio.wait([task])
        assert task.cancelled() and not run.incidents

    asyncio.run(main())


def test_an_outer_timeout_is_not_answered_by_an_inner_fallback(clock):
    @dg.agent_endpoint(timeout=60, fallback=lambda: "inner")
    async def inner():
        clock.advance(6)
        await asyncio.Event().wait()

    @dg.agent_endpoint(timeout=5, fallback=lambda incident: incident.chain)
    async def outer():
        await inner()

    assert asyncio.run(outer()) == ["outer", "inner"]


def test_the_process_exits_with_work_still_blocked(tmp_path):
    output = run_script(
        tmp_path,
        """
        import asyncio, threading
        from concurrent.futures import ThreadPoolExecutor
        import deadlockguard as dg

        forever = threading.Event().wait
        guard = dg.agent_endpoint(timeout=0.5, fallback=lambda: "fallback")

        @guard
        async def to_thread():
            await asyncio.to_thread(forever)

        @guard
        async def in_executor():
            await asyncio.get_running_loop().run_in_executor(None, forever)

        @guard
        def in_own_pool():
            with ThreadPoolExecutor() as pool:
                pool.submit(forever).result()

        print(guard(forever)(), in_own_pool(), asyncio.run(to_thread()), asyncio.run(in_executor()))
        """,
    )
    assert output.split() == ["fallback"] * 4


def test_guarding_twice_wraps_once(never):
    inner = dg.agent_endpoint(name="job", timeout=0.01)(lambda: never.wait())
    with dg.run() as run:
        assert dg.agent_endpoint(fallback=lambda: "fallback")(inner)() == "fallback"
    assert [incident.chain for incident in run.incidents] == [["job"]]


@pytest.mark.parametrize(
    "make, says",
    [
        (lambda: dg.agent_endpoint(timeout=-1), "seconds or a timedelta, above zero"),
        (lambda: dg.agent_endpoint(timeout="3"), "seconds or a timedelta"),
        (lambda: dg.agent_endpoint(timeout=float("nan")), "above zero"),
        (lambda: dg.agent_endpoint(timout=3), "Valid settings: timeout, model_timeout"),
        (lambda: dg.agent_endpoint(30), "by keyword"),
        (lambda: dg.Policy(fallback="text"), "give a function"),
        (lambda: dg.Policy(retries=-1), "0 or more"),
        (lambda: dg.Semaphore("api", 0), "1 or more"),
        (lambda: dg.guard(object()), "compiled LangGraph graph"),
        (lambda: dg.guard(object(), per={"a": 3}), "Policy"),
    ],
)
def test_a_bad_argument_is_told_what_is_valid(make, says):
    with pytest.raises((TypeError, ValueError), match=says):
        make()


def test_importing_starts_no_thread_and_loads_no_framework(tmp_path):
    output = run_script(
        tmp_path,
        """
        import sys, threading
        import deadlockguard
        heavy = {"langgraph", "langchain_core", "crewai", "networkx", "redis", "numpy"}
        print(threading.active_count(), heavy & set(sys.modules))
        """,
    )
    assert output.strip() == "1 set()"
