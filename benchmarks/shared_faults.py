"""Workers take shared locks in random orders while they, and Redis, are killed and paused.

Every step goes to a file as it happens, on the machine's one monotonic clock. The history is then
checked by code that shares nothing with the guard.

    python -m benchmarks.shared_faults [--acquisitions 100000]
"""

import argparse
import asyncio
import itertools
import json
import logging
import math
import multiprocessing
import os
import random
import signal
import statistics
import threading
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager
from dataclasses import dataclass, field

import deadlockguard as dg
from deadlockguard.redis import configure
from tests.redis.servers import RedisServer

WORKERS, LEASE = 8, 1.5
PERMITS = {f"lock{n}": 1 for n in range(40)} | {"pool0": 2, "pool1": 3}
FAULTS = ["kill", "long pause", "restart", "short pause", "kill", "long pause"]
#: A wait this long is a hang. A chain of faults can keep one for several leases.
HANG = 20


@dataclass
class Take:
    lock: str
    asked: float
    got: float | None = None
    token: int | None = None
    #: The latest time at which the guard vouched for the holding.
    valid_at: float | None = None


@dataclass
class Job:
    name: str
    takes: list[Take] = field(default_factory=list)
    ended: float | None = None
    #: The parties of the deadlock whose victim it was.
    members: list[str] = field(default_factory=list)
    error: str = ""


@dataclass
class Result:
    acquisitions: int
    seconds: float
    faults: dict[str, int]
    deadlocks: int
    time_to_break: dict[str, float]
    longest_wait: float
    errors: dict[str, int]
    problems: list[str]


class Player:
    """One thread or task of a worker."""

    def __init__(self, name, history, counts, slot):
        self.name, self.history, self.counts, self.slot = name, history, counts, slot
        self.random = random.Random(name)
        self.locks = {lock: dg.Semaphore(lock, n, shared=True) for lock, n in PERMITS.items()}

    def log(self, job, *event):
        os.write(self.history, json.dumps([job, *event]).encode() + b"\n")

    def plan(self):
        pause = 0.3 if self.random.random() < 0.001 else 0
        return self.random.sample(sorted(PERMITS), self.random.randint(1, 3)), pause

    def vouch(self, job, leases):
        now = time.monotonic()
        self.log(job, "valid", now, [i for i, lease in enumerate(leases) if lease.valid])

    def got(self, job, leases):
        self.log(job, "got", time.monotonic(), leases[-1].token)
        self.counts[self.slot] += 1
        self.vouch(job, leases)

    def work(self, job):
        (names, pause), leases = self.plan(), []
        with ExitStack() as stack:
            for name in names:
                self.log(job, "ask", time.monotonic(), name)
                leases.append(stack.enter_context(self.locks[name]))
                self.got(job, leases)
            time.sleep(pause)
            self.vouch(job, leases)

    async def awork(self, job):
        (names, pause), leases = self.plan(), []
        async with AsyncExitStack() as stack:
            for name in names:
                self.log(job, "ask", time.monotonic(), name)
                leases.append(await stack.enter_async_context(self.locks[name]))
                self.got(job, leases)
            await asyncio.sleep(pause)
            self.vouch(job, leases)

    @contextmanager
    def outcome(self, job):
        members, error = [], ""
        try:
            yield
        except dg.DeadlockError as deadlock:
            members = [party.name for party in deadlock.incident.parties]
        except dg.StallError as stall:
            error = "lease lost" if "lease was lost" in str(stall) else "failed closed"
            error = error if "lease" in error or "Redis at" in str(stall) else repr(stall)
        except Exception as unexpected:
            error = repr(unexpected)
        self.log(job, "end", time.monotonic(), members, error)
        if error:
            time.sleep(0.02)

    def play(self, over, is_async):
        with closing(asyncio.new_event_loop()) as loop:
            for number in itertools.takewhile(lambda _: not over.value, itertools.count()):
                job = f"{self.name}.{number}"
                guard = dg.agent_endpoint(name=job, priority=self.random.randrange(3))
                with self.outcome(job):
                    if is_async:
                        loop.run_until_complete(guard(self.awork)(job))
                    else:
                        guard(self.work)(job)


def worker(url, folder, name, counts, slot, over):
    logging.disable(logging.CRITICAL)
    configure(url, lease=LEASE)
    history = os.open(folder / f"{name}.history", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    players = [Player(f"{name}.{n}", history, counts, 2 * slot + n) for n in (0, 1)]
    thread = threading.Thread(target=players[0].play, args=(over, False))
    thread.start()
    players[1].play(over, True)
    thread.join()


def run(acquisitions, faults, limit, seed=0):
    """Faults come evenly over the acquisitions. It stops after `limit` seconds whatever happens."""
    context, chance = multiprocessing.get_context("forkserver"), random.Random(seed)
    context.set_forkserver_preload(["deadlockguard.redis"])
    counts, over = context.RawArray("q", 2 * WORKERS), context.RawValue("b")
    names, done, killed = (f"s{seed}w{n}" for n in itertools.count()), Counter(), []

    def start(slot):
        name = next(names)
        arguments = server.url, server.folder, name, counts, slot, over
        process = context.Process(target=worker, args=arguments, name=name, daemon=True)
        process.start()
        return process

    def reach(count):
        while sum(counts) < count and time.monotonic() < began + limit:
            time.sleep(0.02)

    def inflict(fault, slot):
        if fault == "restart":
            server.restart()
        elif fault == "kill":
            workers[slot].kill()
            workers[slot].join()
            killed.append((workers[slot].name, time.monotonic()))
            workers[slot] = start(slot)
        else:
            os.kill(workers[slot].pid, signal.SIGSTOP)
            time.sleep(LEASE * (1.3 if fault == "long pause" else 0.3))
            os.kill(workers[slot].pid, signal.SIGCONT)

    with RedisServer() as server:
        began, workers = time.monotonic(), [start(slot) for slot in range(WORKERS)]
        try:
            for number, fault in zip(range(1, faults + 1), itertools.cycle(FAULTS)):
                reach(acquisitions * number / (faults + 1))
                if time.monotonic() < began + limit:
                    inflict(fault, chance.randrange(WORKERS))
                    done[fault] += 1
            reach(acquisitions)
            over.value, last = 1, time.monotonic() + HANG
            for process in workers:
                process.join(max(last - time.monotonic(), 0))
        finally:
            for process in workers:
                process.kill()
        return summarize(read(server.folder), killed, done, time.monotonic() - began)


def read(folder):
    jobs = {}
    for path in folder.glob("*.history"):
        for name, what, at, *rest in map(json.loads, path.read_text().splitlines()):
            job = jobs.setdefault(name, Job(name))
            if what == "ask":
                job.takes.append(Take(rest[0], at))
            elif what == "got":
                job.takes[-1].got, job.takes[-1].token = at, rest[0]
            elif what == "valid":
                for index in rest[0]:
                    job.takes[index].valid_at = at
            else:
                job.ended, (job.members, job.error) = at, rest
    return list(jobs.values())


def check(jobs, killed):
    deaths = dict(killed)
    for job in jobs:
        job.ended = job.ended or deaths.get(job.name.partition(".")[0])
        if job.ended is None:
            yield f"{job.name} never ended"
            job.ended = math.inf
        elif longest_wait(job) > HANG:
            yield f"{job.name} hung"
        if job.error not in ("", "lease lost", "failed closed"):
            yield f"{job.name} raised {job.error}"
    yield from check_exclusion(jobs)
    by_name = {job.name: job for job in jobs}
    for victim in (job for job in jobs if job.members):
        members = [by_name[name] for name in victim.members]
        if closed_at(victim, members) is None:
            yield f"a false deadlock among {victim.members}"
        if any(victim.name in other.members for other in members if other is not victim):
            yield f"two victims among {victim.members}"


def longest_wait(job):
    return max(((take.got or job.ended) - take.asked for take in job.takes), default=0)


def check_exclusion(jobs):
    by_lock = defaultdict(list)
    for take in (take for job in jobs for take in job.takes if take.valid_at):
        by_lock[take.lock].append(take)
    for lock, takes in by_lock.items():
        holding, highest_ended = [], 0
        if len({take.token for take in takes}) < len(takes):
            yield f"{lock} gave a token twice"
        for take in sorted(takes, key=lambda take: take.got):
            holding = [other for other in holding if other.valid_at > take.got] + [take]
            if len(holding) > PERMITS.get(lock, 1):
                yield f"{lock} had too many valid holders at {take.got}"
            if PERMITS.get(lock, 1) == 1 and take.token <= highest_ended:
                yield f"{lock}'s token fell at {take.got}"
            highest_ended = max(highest_ended, take.token)


def closed_at(victim, members):
    """When the members all waited for locks whose every permit they held, if they ever did."""
    moments = sorted(take.asked for member in members for take in member.takes)
    for moment in (moment for moment in moments if moment >= victim.takes[-1].asked):
        held = Counter(t.lock for m in members for t in m.takes if t.got and t.got <= moment)
        wanted = [
            next((t.lock for t in m.takes if t.asked <= moment < (t.got or m.ended)), None)
            for m in members
        ]
        if all(lock and held[lock] >= PERMITS.get(lock, 1) for lock in wanted):
            return moment
    return None


def summarize(jobs, killed, faults, seconds):
    problems, by_name = list(check(jobs, killed)), {job.name: job for job in jobs}
    victims = [job for job in jobs if job.members]
    closed = [(job, closed_at(job, [by_name[name] for name in job.members])) for job in victims]
    times = sorted(job.ended - moment for job, moment in closed if moment) or [0]
    spread = {"median": statistics.median(times), "99%": times[len(times) * 99 // 100]}
    return Result(
        acquisitions=sum(take.got is not None for job in jobs for take in job.takes),
        seconds=round(seconds, 1),
        faults=dict(faults),
        deadlocks=len(victims),
        time_to_break={k: round(v, 3) for k, v in (spread | {"longest": times[-1]}).items()},
        longest_wait=round(max(map(longest_wait, jobs)), 2),
        errors=dict(Counter(job.error for job in jobs if job.error)),
        problems=problems,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--acquisitions", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--limit", type=float, default=900, help="seconds")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    result = run(**vars(options))
    print(json.dumps(vars(result), indent=2))
    raise SystemExit(bool(result.problems) or result.acquisitions < options.acquisitions)
