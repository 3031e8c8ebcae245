"""What the soak's scenarios are made of: their register, and the faults that they inject."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import NamedTuple

import deadlockguard as dg

#: The limit on healthy work, and the limit on work that is blocked for ever.
LONG, SHORT = 600, 0.05
#: Contended by the healthy runs, which take them in one order.
API, DB = dg.Semaphore("api", 8), dg.Lock("db")


class Scenario(NamedTuple):
    name: str
    play: Callable
    weight: float
    #: What it returns, or the class of what it raises.
    result: object
    #: Each as "kind: victim".
    incidents: list[str]


SCENARIOS: list[Scenario] = []


def scenario(weight, result, *incidents, ways=()):
    """Register a function. If there are `ways` to run its subject, it is called with each."""

    def register(function):
        name = f"{function.__module__.removeprefix('soak_')}.{function.__name__}"
        plays = {f"{name}.{way.__name__}": partial(function, way) for way in ways}
        for label, play in (plays or {name: function}).items():
            SCENARIOS.append(Scenario(label, play, weight / (len(ways) or 1), result, [*incidents]))

    return register


def guard(app, **per):
    return dg.guard(app, timeout=LONG, per=per)


class Trial:
    """What belongs to one run, for code that many runs share."""

    def __init__(self, number: int, pool: ThreadPoolExecutor):
        self.number, self.pool = number, pool
        self.locks = dg.Lock("x"), dg.Lock("y")
        self.holding = threading.Event(), threading.Event()
        self.loop, self.hanging = asyncio.get_running_loop(), asyncio.Event()
        #: Lets the threads that were left behind end afterwards.
        self.over = threading.Event()


TRIAL: ContextVar[Trial] = ContextVar("trial")


async def on_thread(function, *args):
    """Call sync code as a server does. A KeyboardInterrupt is kept out of the event loop."""

    def call():
        try:
            return function(*args)
        except KeyboardInterrupt:
            return KeyboardInterrupt

    return await asyncio.wrap_future(TRIAL.get().pool.submit(copy_context().run, call))


def hang(*ignored):
    trial = TRIAL.get()
    if not trial.over.is_set():
        trial.loop.call_soon_threadsafe(trial.hanging.set)
    trial.over.wait()


async def ahang(*ignored):
    TRIAL.get().hanging.set()
    await asyncio.Event().wait()


def stuck_listener():
    over = TRIAL.get().over
    return lambda incident: over.wait()


def cross(side):
    """Sides 0 and 1 take the run's two locks in opposite orders. A second attempt gets through."""
    trial = TRIAL.get()
    with trial.locks[side]:
        trial.holding[side].set()
        trial.holding[1 - side].wait()
        with trial.locks[1 - side]:
            return "done"


def fail(error):
    with API, DB:
        raise error


async def cancel_when_hanging(work):
    """Returns whether the cancellation came through."""
    task = asyncio.ensure_future(work)
    await TRIAL.get().hanging.wait()
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled()
