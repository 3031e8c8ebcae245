"""Finds the coroutine that keeps an event loop from running.

A collection or a busy machine also makes a coroutine stand still, but holds up the watchdog too.
So one is named only after several looks.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from deadlockguard._core.activity import QUIET, Activity, inside
from deadlockguard._core.wait_graph import waits
from deadlockguard._cpython import stacks

#: A coroutine that has not yielded for this long is blocking its event loop.
BLOCKING = 0.05
#: Seconds between the looks at one, and how many it takes.
PACE, _LOOKS = 0.025, 5


@dataclass
class Suspect:
    blocker: Activity
    bystander: Activity
    since: float
    looks: int = 0


suspects: list[Suspect] = []


def blocker_of(activity: Activity, now: float) -> Activity | None:
    """The activity whose coroutine has kept this one's event loop from running."""
    if not isinstance(activity.runs_on, asyncio.Task):
        return None
    running = asyncio.current_task(activity.runs_on.get_loop())
    inner = None if running is None else inside.get(running)
    while inner is not None and inner.resumed is None:
        inner = inner.outer
    resumed = None if inner is None else inner.resumed
    return inner if resumed is not None and now - resumed >= BLOCKING else None


def confirmed(now: float) -> Iterator[Suspect]:
    """Look again at each suspect, and give those that are to blame, once."""
    for suspect in suspects[:]:
        suspect.looks += 1
        if suspect.blocker.resumed != suspect.since or suspect.blocker.fenced:
            suspects.remove(suspect)
        elif suspect.looks >= _LOOKS and _is_to_blame(suspect.blocker, now - suspect.since):
            suspects.remove(suspect)
            yield suspect


def _is_to_blame(blocker: Activity, lasted: float) -> bool:
    """It may only be queueing for our mutex."""
    frames = stacks.frames_of(blocker.runs_on, blocker.thread)
    in_the_guard = not frames or stacks.origin(frames[-1].f_code.co_filename) == "ours"
    return lasted >= QUIET / 2 and (blocker.runs_on in waits or not in_the_guard)
