import asyncio

import pytest

import deadlockguard as dg


def test_a_function_that_calls_itself_with_the_same_input_is_stopped():
    @dg.agent_endpoint
    def ask(question):
        return ask(question)

    with pytest.raises(dg.LivelockError, match="ask → ask, nested in itself"):
        ask("why?")


def test_two_coroutines_that_ask_each_other_take_the_fallback():
    asked = []

    @dg.agent_endpoint(max_repeats=5, fallback=lambda: "no idea")
    async def sales(question):
        asked.append(question)
        return await billing(question)

    @dg.agent_endpoint
    async def billing(question):
        return await sales(question)

    with dg.run() as run:
        assert asyncio.run(sales("refund?")) == "no idea"
    assert len(asked) in (5, 6)
    assert [(i.kind, set(i.chain), i.action) for i in run.incidents] == [
        ("livelock", {"sales", "billing"}, "fallback")
    ]


def test_recursion_that_makes_progress_is_reported_once_and_goes_on():
    @dg.agent_endpoint(max_repeats=3)
    def drain(queue):
        return [queue.pop(), *drain(queue)] if queue else []

    with dg.run() as run:
        assert len(drain(list(range(60)))) == 60
        assert not run.incidents
        assert len(drain([0] * 105)) == 105
    assert [incident.action for incident in run.incidents] == ["reported"]


def test_recursion_with_the_same_argument_may_be_draining_a_queue():
    queue = [0] * 120

    @dg.agent_endpoint
    def drain(name):
        return [queue.pop(), *drain(name)] if queue else []

    with dg.run() as run:
        assert len(drain("jobs")) == 120
    assert [incident.action for incident in run.incidents] == ["reported"]


def test_a_method_may_be_making_progress_in_its_object():
    class Reader:
        left = 20

        @dg.agent_endpoint(max_repeats=3)
        def read(self):
            self.left -= 1
            return self.read() if self.left else "done"

    assert Reader().read() == "done"


def test_calls_one_after_another_are_not_nested():
    same = dg.agent_endpoint(lambda: "same", max_repeats=2)
    with dg.run() as run:
        assert [same() for _ in range(50)] == ["same"] * 50
    assert not run.incidents


def test_a_call_that_schedules_its_successor_is_not_nested():
    async def main():
        left, finished, tasks = iter(range(300)), asyncio.Event(), []

        @dg.agent_endpoint
        async def tick():
            if next(left, None) is None:
                return finished.set()
            tasks.append(asyncio.create_task(tick()))

        async with dg.run() as run:
            await tick()
            await asyncio.wait_for(finished.wait(), 20)
        return run.incidents

    assert asyncio.run(main()) == []
