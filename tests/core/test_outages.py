"""While like calls time out in a flood, new ones start in turn, and stopping comes first."""

import gc
import threading
import weakref

import pytest

import deadlockguard as dg
from deadlockguard._core import outages
from deadlockguard._core.runtime import runtime
from tests.support import spawn, until


class Flood:
    """A guarded function of which `calls` have just timed out together."""

    def __init__(self, clock, never, calls=outages._FLOOD + 1):
        self.began = []

        @dg.agent_endpoint(timeout=60, fallback=lambda incident: incident)
        def ask(event):
            self.began.append(event)
            return event.wait()

        self.ask = ask
        hung = [spawn(lambda: ask(never)) for _ in range(calls)]
        until(lambda: len(self.began) == calls)
        clock.advance(61)
        assert all(each.result(20).kind == "timeout" for each in hung)
        self.began.clear()

    def waiting(self):
        return sum(
            len(each.waiting) for each in list(runtime.part(outages.Outages).by_name.values())
        )


@pytest.fixture(autouse=True)
def no_outage_is_left():
    yield
    runtime.part(outages.Outages).by_name.clear()


@pytest.fixture
def no_time_left_over(monkeypatch):
    monkeypatch.setattr(outages, "_TURN", 0)


def ready():
    event = threading.Event()
    event.set()
    return event


def test_calls_that_follow_a_flood_all_start(clock, never):
    flood = Flood(clock, never)
    for _ in range(30):
        spawn(lambda: flood.ask(never))
    until(lambda: len(flood.began) == 30)
    clock.advance(2)
    assert not runtime.part(outages.Outages).by_name


def test_call_that_never_gets_its_turn_has_its_fallback_on_time(clock, never, no_time_left_over):
    flood = Flood(clock, never)
    call = spawn(lambda: flood.ask(never))
    until(flood.waiting)
    clock.advance(61)
    assert "has not started, because the process is overloaded" in str(call.result(20))
    assert not flood.began and not flood.waiting()


def test_one_success_lets_all_the_others_start(clock, never, no_time_left_over):
    flood = Flood(clock, never)
    for _ in range(5):
        spawn(lambda: flood.ask(never))
    until(lambda: flood.waiting() == 5)
    newest = spawn(lambda: flood.ask(ready()))
    until(lambda: flood.waiting() == 6)
    [outage] = runtime.part(outages.Outages).by_name.values()
    with runtime.watchdog._one_round:
        outage.start_newest()
    assert newest.result(20) is True
    until(lambda: len(flood.began) == 6)


def test_other_functions_do_not_wait(clock, never, no_time_left_over):
    Flood(clock, never)
    assert dg.agent_endpoint(timeout=60)(lambda: "other")() == "other"


def test_a_few_timeouts_are_no_outage(clock, never, no_time_left_over):
    assert Flood(clock, never, calls=outages._FLOOD).ask(ready()) is True


def test_stopped_call_is_freed_without_a_collection(clock):
    """Otherwise an outage would spend a quarter of its time in full collections."""
    references = []

    @dg.agent_endpoint(timeout=60, fallback=lambda: "fallback")
    def ask(event):
        references.append(weakref.ref(event))
        event.wait()

    gc.disable()
    try:
        call = spawn(lambda: ask(threading.Event()))
        until(lambda: references)
        clock.advance(61)
        assert call.result(20) == "fallback"
        clock.run_until(lambda: references[0]() is None, step=0.05)
    finally:
        gc.enable()


@pytest.mark.parametrize("has_started", [False, True])
def test_one_success_gives_the_others_back_the_time_that_they_waited(
    clock, never, no_time_left_over, has_started
):
    flood, answers = Flood(clock, never), [threading.Event(), threading.Event()]
    [outage] = runtime.part(outages.Outages).by_name.values()
    slow = spawn(lambda: flood.ask(answers[0]))
    until(flood.waiting)
    clock.advance(40)
    quick = spawn(lambda: flood.ask(answers[1]))
    until(lambda: flood.waiting() == 2)
    for _ in range(1 + has_started):
        outage.start_newest()
    clock.advance(5)
    answers[1].set()
    assert quick.result(20) is True
    until(lambda: len(flood.began) == 2)
    clock.advance(50)
    answers[0].set()
    assert slow.result(20) is True
