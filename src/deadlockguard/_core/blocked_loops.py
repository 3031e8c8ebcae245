"""Finds the code that keeps an event loop from running, and spares the coroutines that it holds up.

A coroutine whose loop is blocked by other code gets that time back, for one blockage only, so that
a loop that is always slow cannot put off a deadline for ever. A collection or a busy machine also
makes a loop stand still, but holds up the watchdog too. So a blocker is named only after several
looks.
"""

from __future__ import annotations

import asyncio
import threading
import time
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from deadlockguard._core import clock, contexts, diagnosis, reporting
from deadlockguard._core.activity import Activity, within
from deadlockguard._core.contexts import BLOCKING
from deadlockguard._core.runtime import runtime
from deadlockguard._core.timer import QUIET
from deadlockguard._cpython import blocking, stacks
from deadlockguard._model.durations import NEVER
from deadlockguard._model.incident import Incident, Party

#: These are the seconds between the looks at a blocker, and how many looks it takes.
_PACE, _LOOKS = 0.025, 5
#: Code outside the guard is named once it has been seen to block for this many seconds.
_UNGUARDED = 1.0
_SLOW_CALLS = (blocking.SLEEP, blocking.SOCKET, blocking.SUBPROCESS)


@dataclass(eq=False)
class _Blockage:
    since: float
    thread: int
    #: This is the activity that the blocking code belongs to, if it is guarded.
    owner: Activity | None
    #: If no guarded coroutine is running, this is the task that was, and when it was first seen.
    task: asyncio.Task[Any] | None = None
    seen_at: float | None = None
    until: float = NEVER
    #: This is the first activity whose limit passed meanwhile.
    bystander: Activity | None = None
    looks: int = 0


class _Loop:
    """What is known of one event loop. A callback that it has yet to run shows it to be blocked."""

    def __init__(self) -> None:
        #: This is when the callback was sent, by the real clock.
        self.asked_at: float | None = None
        self.answered_at = 0.0
        self.blockage: _Blockage | None = None

    def ask(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.asked_at is None:
            self.asked_at = time.monotonic()
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._answer, context=Context())

    def _answer(self) -> None:
        self.asked_at, self.answered_at = None, clock.now()
        if self.blockage is not None:
            self.blockage.until = min(self.blockage.until, self.answered_at)

    def look(self, loop: asyncio.AbstractEventLoop, activity: Activity, now: float) -> None:
        """Note a blockage that has begun since the last look."""
        lasting = self.blockage if self.blockage and self.blockage.until == NEVER else None
        blocker = contexts.blocker_of(activity, now)
        if blocker is not None and (lasting is None or lasting.owner is not blocker):
            self.blockage = _Blockage(blocker.timer.resumed or now, activity.thread, blocker)
        elif lasting is None and self._is_blocked(loop, activity.thread):
            running = asyncio.current_task(loop)
            owner = None if running is None else contexts.task_activity(running)
            self.blockage = _Blockage(self.answered_at, activity.thread, owner, running, now)
        self.ask(loop)

    def _is_blocked(self, loop: asyncio.AbstractEventLoop, thread: int) -> bool:
        if thread == threading.get_ident() or not loop.is_running():
            return False
        asked_at = self.asked_at
        if asked_at is not None and time.monotonic() - asked_at >= BLOCKING:
            return True
        is_in_task = asyncio.current_task(loop) is not None
        return is_in_task and blocking.blocked_in(stacks.frames_of(thread)) in _SLOW_CALLS


class BlockedLoops:
    def __init__(self) -> None:
        self.in_child()

    def in_child(self) -> None:
        self._loops: dict[asyncio.AbstractEventLoop, _Loop] = {}
        self._suspects: list[_Blockage] = []

    def look_at(self, activity: Activity, now: float) -> _Blockage | None:
        """Look at an activity's event loop, and return its latest blockage."""
        if isinstance(activity.runs_on, int):
            return None
        loop = activity.runs_on.get_loop()
        known = self._loops.get(loop) or self._loops.setdefault(loop, _Loop())
        known.look(loop, activity, now)
        return known.blockage

    def excuse(self, activity: Activity, now: float) -> bool:
        """Give an overdue activity the time for which other code blocked its loop, if any."""
        blockage, timer = self.look_at(activity, now), activity.timer
        if blockage is None or (blockage.owner and within(blockage.owner, activity)):
            return False
        if timer.seen("blocked since") not in (None, blockage.since):
            return False
        since = max(timer.seen("excused until") or blockage.since, timer.started)
        until = min(blockage.until, now)
        if until <= since and blockage.until != NEVER:
            return False
        timer.first_time("blocked since", blockage.since)
        timer.first_time("excused until", until)
        timer.excuse(until - since, until)
        if blockage.bystander is None and blockage.until == NEVER:
            blockage.bystander = activity
            self._suspects.append(blockage)
        return True

    def __call__(self, now: float) -> float:
        """Look again at each blocker that has held up an activity, and name it once it is sure."""
        self._loops = {
            loop: known
            for loop, known in self._loops.items()
            if runtime.live and not loop.is_closed()
        }
        for blockage in self._suspects[:]:
            blockage.looks += 1
            if _has_passed(blockage, now):
                self._suspects.remove(blockage)
            elif blockage.looks >= _LOOKS and _is_to_blame(blockage, now):
                self._suspects.remove(blockage)
                _report(blockage, now)
        return now + _PACE if self._suspects else NEVER


def _has_passed(blockage: _Blockage, now: float) -> bool:
    """Tell whether it is over, or its blocker has an incident of its own."""
    owner, task = blockage.owner, blockage.task
    if blockage.until != NEVER:
        return True
    if blockage.seen_at is not None and (not task or asyncio.current_task(task.get_loop()) != task):
        return True  # The loop is busy with many callbacks, and no one of them is to blame.
    return owner is not None and (owner.fenced or owner.timer.deadline <= now + QUIET)


def _is_to_blame(blockage: _Blockage, now: float) -> bool:
    """Code that is in the guard, and in none of its waits, may only be queueing for our mutex."""
    frames = stacks.frames_of(blockage.thread)
    in_the_guard = not frames or stacks.origin(frames[-1].f_code.co_filename) == "ours"
    is_waiting = blockage.owner is not None and blockage.owner.runs_on in runtime.waits
    if blockage.seen_at is None:
        is_long = now - blockage.since >= QUIET / 2
    else:
        is_long = now - blockage.seen_at >= _UNGUARDED
    return is_long and (is_waiting or not in_the_guard)


def _report(blockage: _Blockage, now: float) -> None:
    bystander, owner = blockage.bystander, blockage.owner
    assert bystander is not None
    detail = f"it keeps {bystander.name} from running"
    lasted = now - max(blockage.since, bystander.timer.started)
    if owner is not None and owner.timer.resumed is not None:
        incident = diagnosis.describe("stall", owner, detail, lasted, now)
    else:
        frames = stacks.frames_of(blockage.thread)
        found = diagnosis.explain(frames)
        name = owner.name if owner and owner.work.kind != "block" else "unguarded code"
        note, fix = diagnosis.blocks_loop(frames)
        party = Party(name, site=found.site, note=note)
        incident = Incident(
            "stall", [name], detail=detail, parties=[party], fix=fix, time_to_detect=lasted
        )
    reporting.report(incident, owner or bystander, bystander)
