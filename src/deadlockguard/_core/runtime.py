"""The one object that owns the state that all guarded calls in a process share.

Guarantees:
- A healthy call takes no lock. It relies on single dict and list operations being atomic, and on
  readers taking copies. The tables are never replaced, so a module may bind one to a name.
- The mutex guards the wait-for graph and every stop. No code of the user's runs under it.
- A forked child starts with no activities, waits or threads, because those are its parent's.
"""

from __future__ import annotations

import itertools
import os
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from deadlockguard._core.delivery import Delivery
from deadlockguard._core.durations import Durations
from deadlockguard._core.watchdog import Watchdog
from deadlockguard._core.workers import Workers
from deadlockguard._cpython import collector
from deadlockguard._cpython.thread_or_task import ThreadOrTask
from deadlockguard._model.policy import Mode, checked_mode

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity
    from deadlockguard._core.runs import Run
    from deadlockguard._core.settings import Settings
    from deadlockguard._core.wait_graph import Wait
    from deadlockguard._model.incident import Incident

MODE_VARIABLE = "DEADLOCKGUARD_MODE"

Part = TypeVar("Part")


def _nothing(*arguments: object) -> Any:
    return None


@dataclass
class Hooks:
    """How the core calls the features above it. `_api/wiring.py` fills these in."""

    #: This is called whenever something is guarded, with its settings if it has any.
    guarding: Callable[[Settings | None], None] = _nothing
    #: This is called as each outermost run opens, so it must be quick.
    run_opens: Callable[[], None] = _nothing
    #: This is told of each new state of an incident, under the mutex, and must not block.
    incident_changed: Callable[[Incident], None] = _nothing
    #: This returns a function to tell of an incident at once, in its activity's context, if any.
    on_detection: Callable[[], Callable[[Incident], object] | None] = _nothing
    #: This returns the functions to tell of an incident's outcome, each on a thread of its own.
    on_outcome: Callable[[], list[Callable[[Incident], object]]] = list
    #: This returns the names of the locks that an activity holds, and of one that it is blocked on.
    locks_of: Callable[[Activity, list[FrameType]], tuple[list[str], str | None]] = _nothing
    #: This returns the class that `Lock(shared=True)` or `Semaphore(shared=True)` makes.
    shared_lock_class: Callable[[str], type] = _nothing
    #: These are called in a forked child, once the runtime has been reset.
    in_child: list[Callable[[], object]] = field(default_factory=list)


class Runtime:
    def __init__(self) -> None:
        #: It is reentrant, because the garbage collector may release a lock at any point.
        self.mutex = threading.RLock()
        self.workers = Workers()
        self.delivery = Delivery(self.workers)
        self.watchdog = Watchdog(self.mutex, self.delivery)
        self.durations = Durations()
        self.hooks = Hooks()
        #: These are the activities whose clocks are running.
        self.live: dict[Activity, None] = {}
        #: This is the innermost activity that each thread or task is running or waiting for.
        self.innermost: dict[ThreadOrTask, Activity] = {}
        #: These are the guarded waits in progress, by thread or task and by activity.
        self.waits: dict[ThreadOrTask, Wait] = {}
        self.waits_of: dict[Activity | None, dict[Wait, None]] = {}
        #: In these runs an activity has ended, so their `expecting` waits are due for review.
        self.runs_to_review: dict[Run, float] = {}
        #: These are the main thread's open `run()` blocks, each with the threads older than it.
        self.main_blocks: list[tuple[Activity, frozenset[threading.Thread]]] = []
        #: These are the settings that `install` gave to everything in the process.
        self.installed: Settings | None = None
        #: This is the mode that the environment gives, which wins over all code.
        self.forced_mode: Mode | None = None
        self._queue_class = queue.SimpleQueue
        self.serials = itertools.count(1)
        self._parts: dict[type, Any] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork,
                after_in_parent=self._after_fork,
                after_in_child=self._in_child,
            )

    def part(self, kind: type[Part]) -> Part:
        """Return the state of one feature, which is made by calling `kind` when first needed.

        It may have the methods `before_fork`, `after_fork` and `in_child`. After a fork,
        `after_fork` is called in both processes, and then `in_child` in the child.
        """
        found: Part | None = self._parts.get(kind)
        return self._parts.setdefault(kind, kind()) if found is None else found

    def read_environment(self) -> None:
        given = os.environ.get(MODE_VARIABLE, "").strip().lower()
        self.forced_mode = checked_mode(MODE_VARIABLE, given) if given else None

    def mode(self, given: Mode | None = None) -> Mode:
        """Return the mode of work that was given this one, or none, by its code."""
        installed = self.installed
        return self.forced_mode or given or (installed.policy.mode if installed else "enforce")

    def follow_gevent(self) -> None:
        """Replace our threads once gevent has patched, since they cannot wake its greenlets."""
        if self._queue_class is not queue.SimpleQueue:
            self._queue_class = queue.SimpleQueue
            self.workers.end_idle()
            self.watchdog.restart()

    def must_not_wait(self) -> bool:
        """Tell whether this is the watchdog or holds the mutex, as a finalizer may."""
        is_held: bool = self.mutex._is_owned()  # type: ignore[attr-defined]
        return is_held or self.watchdog.is_current_thread()

    def _before_fork(self) -> None:
        parts = list(self._parts.values())
        _tell(parts, "before_fork")
        self.mutex.acquire()
        collector.lock.acquire()
        self._forking = parts

    def _after_fork(self) -> None:
        parts = self._forking
        collector.lock.release()
        self.mutex.release()
        _tell(parts, "after_fork")

    def _in_child(self) -> None:
        for table in (self.live, self.innermost, self.waits, self.waits_of):
            table.clear()
        self.workers.forget()
        self.delivery.forget()
        self.watchdog.forget()
        self.durations.take_unsaved()  # The parent will store these.
        self._after_fork()
        _tell(list(self._parts.values()), "in_child")
        for hook in self.hooks.in_child:
            hook()


def _tell(parts: list[object], method: str) -> None:
    for part in parts:
        getattr(part, method, _nothing)()


runtime = Runtime()
mutex = runtime.mutex


def stuck_threads() -> int:
    """Return how many threads are still running a call that was abandoned."""
    return len(runtime.workers.stuck)
