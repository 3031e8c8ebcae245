"""The ladder's own rules. The adapters' tests climb it through real graphs and crews."""

import threading

import pytest

import deadlockguard as dg
from deadlockguard._core.calls import call
from deadlockguard._core.settings import Settings
from deadlockguard._core.work import Work
from tests.support import is_waiting, spawn, until


class System:
    def __init__(self, level=0, **settings):
        self.ladder = dg.Degrade()
        self.settings = Settings(degrade=self.ladder, **settings)
        while self.ladder.level < level:
            with dg.run():
                spawn(self.fail).exception()

    def run(self, name, function, **work):
        return call(Work(name, "node", settings=self.settings, **work), function, (), {})

    def fail(self, **work):
        return self.run("failing", lambda: dg.wait_for("nothing", timeout=0), **work)


def test_repeated_incidents_climb_to_a_person_who_must_confirm(clock):
    system = System()
    with dg.run() as run:
        levels = [(system.fail(), system.ladder.level) for _ in range(6)]
        assert levels == [(None, level) for level in (1, 1, 1, 2, 2, 2)]
        with pytest.raises(dg.StallError):
            system.fail()
        clock.advance(10_000)
        with pytest.raises(dg.StallError, match="confirm_all"):
            system.run("healthy", lambda: "fine")
        dg.Degrade.confirm_all()
        assert system.run("healthy", lambda: "fine") == "fine"
    steps = [[step.action for step in incident.steps] for incident in run.incidents]
    assert steps[3] == ["stopped", "serialized", "skipped"]
    assert steps[6] == ["stopped", "handed_over"]


def test_with_a_human_timeout_work_waits_for_the_person(clock):
    system = System(level=3, human_timeout=600)
    with dg.run():
        waiting = spawn(dg.agent_endpoint(system.run, name="run"), "healthy", lambda: "fine")
        until(lambda: is_waiting("run", "its turn"))
        system.ladder.confirm()
        assert waiting.result() == "fine"


def test_work_that_decides_a_route_is_never_skipped():
    with dg.run(), pytest.raises(dg.StallError):
        System().fail(routes=True)


def test_one_at_a_time_ends_after_ten_minutes(clock):
    system, go_on, started = System(level=2), threading.Event(), []
    run = dg.agent_endpoint(system.run, name="run")
    first = spawn(run, "first", lambda: (started.append(1), go_on.wait()))
    until(lambda: started)
    second = spawn(run, "second", lambda: started.append(2))
    until(lambda: is_waiting("run", "its turn"))
    assert started == [1]
    go_on.set()
    first.result(), second.result()
    clock.advance(601)
    assert system.ladder.level == 0


@pytest.mark.parametrize("plain", [False, True])
def test_one_at_a_time_does_not_deadlock_nested_or_dependent_work(clock, plain):
    system, ready, started = System(level=2), threading.Event(), threading.Event()
    wait = ready.wait if plain else lambda: dg.wait_for("ready")

    def producer():
        system.run("nested", lambda: (dg.provide("ready"), ready.set()))

    with dg.run() as run:
        calls = [spawn(system.run, "consumer", lambda: (started.set(), wait()))]
        started.wait()
        calls.append(spawn(system.run, "producer", producer))
        clock.run_until(lambda: all(call.done() for call in calls))
    assert [call.exception() for call in calls] == [None, None] and not run.incidents
