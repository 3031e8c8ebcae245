"""Random schedules of real locks and semaphores, against a search of all that could follow."""

import asyncio
import random
import time

import pytest

import deadlockguard as dg
from tests.support import spawn


def is_deadlocked(holds, wants, permits):
    """Whether some waiter is left after every agent that can finish, in any order, has."""
    left = set(holds)
    for _ in holds:
        for agent in list(left):
            used = sum(holds[other].count(wants.get(agent)) for other in left)
            if agent not in wants or used < permits[wants[agent]]:
                left.remove(agent)
    return bool(left)


class Schedule:
    """Agents are tasks that do one order at a time, so the test decides every interleaving."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.permits = [self.random.choice([1, 1, 2, 3]) for _ in range(self.random.randint(1, 4))]
        self.locks = [dg.Semaphore(f"s{i}", n) for i, n in enumerate(self.permits)]
        self.holds = {agent: [] for agent in range(self.random.randint(2, 6))}
        self.orders = {agent: asyncio.Queue() for agent in self.holds}
        self.wants, self.victims = {}, []

    async def agent(self, me):
        while True:
            take, lock = await self.orders[me].get()
            if not take:
                self.holds[me].remove(lock)
                await self.locks[lock].__aexit__(None, None, None)
                continue
            try:
                await self.locks[lock].__aenter__()
                self.holds[me].append(lock)
            except dg.DeadlockError:
                self.victims.append(me)
            del self.wants[me]
            assert sum(held.count(lock) for held in self.holds.values()) <= self.permits[lock]

    async def step(self):
        me = self.random.choice([agent for agent in self.holds if agent not in self.wants])
        take = not self.holds[me] or self.random.random() < 0.7
        lock = self.random.choice(range(len(self.locks)) if take else self.holds[me])
        if take:
            self.wants[me] = lock
        expected = is_deadlocked(self.holds, self.wants, self.permits)
        self.victims.clear()
        self.orders[me].put_nowait((take, lock))
        for _ in range(4):
            await asyncio.sleep(0)
        assert len(self.victims) == expected
        assert not is_deadlocked(self.holds, self.wants, self.permits)
        for lock in self.wants.values():
            assert sum(held.count(lock) for held in self.holds.values()) == self.permits[lock]
        return expected

    async def play(self):
        rank = self.random.randint
        agents = [dg.agent_endpoint(self.agent, priority=rank(0, 2))(me) for me in self.holds]
        tasks = [asyncio.create_task(agent) for agent in agents]
        deadlocks = sum([await self.step() for _ in range(40)])
        assert not any(task.done() for task in tasks)
        return deadlocks


@pytest.mark.parametrize("batch", range(4))
def test_no_missed_deadlock_no_false_one_and_no_second_holder(batch, clock):
    found = 0
    for seed in range(batch * 40, batch * 40 + 40):
        with dg.run() as run:
            deadlocks = asyncio.run(Schedule(seed).play())
        assert len(run.incidents) == deadlocks
        found += deadlocks
    assert found > 100


def test_racing_threads_keep_mutual_exclusion_and_all_finish():
    locks = [dg.Semaphore(f"s{i}", 1 + i % 2) for i in range(4)]
    inside = [[] for _ in locks]

    def hold(order):
        if order:
            with locks[order[0]]:
                inside[order[0]].append(None)
                try:
                    assert len(inside[order[0]]) <= locks[order[0]].permits
                    time.sleep(0)  # gives way to another thread
                    hold(order[1:])
                finally:
                    inside[order[0]].pop()

    def agent(seed, arrange):
        rng, guarded = random.Random(seed), dg.agent_endpoint(hold, fallback=dg.SKIP, in_place=True)
        for _ in range(150):
            guarded(arrange(rng.sample(range(4), 3)))

    for arrange in sorted, list:
        with dg.run() as run:
            for call in [spawn(agent, seed, arrange) for seed in range(6)]:
                call.result()
        assert arrange is list or not run.incidents
        assert not any(lock.holders or lock.locked() for lock in locks)
