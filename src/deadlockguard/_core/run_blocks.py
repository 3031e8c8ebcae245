"""`with run():`, which gathers guarded calls into one run, and questions about the current run."""

from __future__ import annotations

import threading
from collections.abc import Callable

from deadlockguard._core import reporting
from deadlockguard._core.activity import Activity, active, current, main_blocks
from deadlockguard._core.runs import Run
from deadlockguard._core.settings import callback
from deadlockguard._core.work import Work
from deadlockguard._cpython.thread_or_task import current_thread_or_task
from deadlockguard._model.incident import Incident


class Block:
    """The context manager that `run()` returns. It serves `with` and `async with`."""

    def __init__(self, name: str, on_incident: Callable[[Incident], object] | None) -> None:
        self._work, self._on_incident = Work(name, "block"), on_incident

    def __enter__(self) -> Run:
        root = self._root = Activity(self._work)
        root.run.is_block, root.run.on_incident = True, self._on_incident
        root.caller = current_thread_or_task()
        root.join()
        root.fenced = root.parent is not None and root.parent.fenced
        self._token = active.set(root)
        if root.parent is None or root.parent.work.kind == "block":
            self._adopt_new_threads()
        return root.run

    def _adopt_new_threads(self) -> None:
        # Elsewhere the block is probably one request among many, and new threads are not its own.
        if self._root.caller == threading.main_thread().ident:
            main_blocks.append((self._root, frozenset(threading.enumerate())))

    def _close(self) -> None:
        active.reset(self._token)
        for block in [block for block in main_blocks if block[0] is self._root]:
            main_blocks.remove(block)
        self._root.over = True
        self._root.close()

    def __exit__(self, *exception: object) -> None:
        self._close()
        reporting.see_delivered(self._root)

    async def __aenter__(self) -> Run:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self._close()
        await reporting.asee_delivered(self._root)


def run(name: str = "run", *, on_incident: Callable[[Incident], object] | None = None) -> Block:
    """Collect the incidents of everything started inside, and let it share provided values."""
    return Block(name, callback(on_incident))


def used_fallback(name: str | None = None) -> bool:
    """Whether the latest result of `name`, or of anything in this run, came from a fallback."""
    activity = current()
    if activity is None:
        return False
    runs = list(activity.run.lineage())
    # A block around a graph also holds other runs, whose fallbacks are not this one's input.
    for scope in [run for run in runs if not run.is_block] or runs[:1]:
        if scope.fallbacks and (name is None or name in scope.fallbacks):
            return True
    return False
