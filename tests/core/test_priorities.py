import asyncio

import deadlockguard as dg


class Queue:
    """Tasks that take locks in a known order, and note when they get the last of them."""

    def __init__(self):
        self.served, self.tasks = [], {}

    async def add(self, name, priority, *locks):
        async def take(locks):
            if not locks:
                return self.served.append(name)
            async with locks[0]:
                await take(locks[1:])

        guarded = dg.agent_endpoint(take, name=name, priority=priority)
        self.tasks[name] = asyncio.create_task(guarded(locks))
        await asyncio.sleep(0)

    async def order(self):
        await asyncio.wait(self.tasks.values())
        return self.served


def test_the_highest_is_served_first_and_equals_in_order(clock):
    async def main():
        lock, queue = dg.Lock("db"), Queue()
        async with lock:
            for name, priority in ("a", 0), ("b", 2), ("c", 0), ("d", 2), ("e", -1), ("f", 1):
                await queue.add(name, priority, lock)
        return await queue.order()

    assert asyncio.run(main()) == list("bdface")


def test_a_holder_inherits_transitively_and_loses_it_when_the_waiter_leaves(clock):
    async def main(leaves):
        db, api, cache, queue = dg.Lock("db"), dg.Lock("api"), dg.Lock("cache"), Queue()
        async with db:
            await queue.add("middle", 5, db)
            await queue.add("low", 0, api, db)
            await queue.add("link", 0, cache, api)
            await queue.add("high", 9, cache)
            assert {s.name: s.priority for s in dg.snapshot()}["low"] == 9
            if leaves:
                queue.tasks["high"].cancel()
                await asyncio.sleep(0)
        return (await queue.order())[0]

    assert asyncio.run(main(leaves=False)) == "low"
    assert asyncio.run(main(leaves=True)) == "middle"


def test_a_waiter_gains_priority_as_it_waits(clock):
    async def main():
        lock, queue = dg.Lock("db"), Queue()
        async with lock:
            await queue.add("old", 0, lock)
            clock.advance(16)
            await queue.add("new", 3, lock)
            await queue.add("urgent", 4, lock)
        return await queue.order()

    assert asyncio.run(main()) == ["urgent", "old", "new"]


def test_an_inversion_of_over_five_seconds_is_reported_once(clock):
    @dg.agent_endpoint
    async def low(run):
        lock, queue = dg.Lock("db"), Queue()
        async with lock:
            await queue.add("equal", 0, lock)
            await queue.add("high", 5, lock)
            clock.advance(4)
            assert not run.incidents
            clock.advance(2), clock.advance(6)
        return await queue.order()

    with dg.run() as run:
        assert asyncio.run(low(run)) == ["high", "equal"]
    assert [(i.kind, i.chain) for i in run.incidents] == [
        ("priority_inversion", ["high", "db", "low"])
    ]
