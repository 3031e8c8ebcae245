"""`with run():`, which gathers guarded calls into one run, and questions about the current run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

from typing_extensions import Unpack

from deadlockguard._core import reporting
from deadlockguard._core.activity import Activity, active, current
from deadlockguard._core.runs import Run
from deadlockguard._core.runtime import runtime
from deadlockguard._core.settings import callback
from deadlockguard._core.work import Work
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import BudgetFields, Policy, reject_unknown
from deadlockguard.errors import Abandoned


class Block:
    """The context manager that `run()` returns. It serves `with` and `async with`."""

    def __init__(
        self, work: Work, on_incident: Callable[[Incident], object] | None, labels: dict[str, Any]
    ) -> None:
        self._work, self._on_incident, self._labels = work, on_incident, labels

    def __enter__(self) -> Run:
        root = self._root = Activity(self._work)
        root.run.on_incident, root.run.labels = self._on_incident, self._labels
        root.open_untimed()
        self._token = active.set(root)
        if root.parent is None or root.parent.work.kind == "block":
            self._adopt_new_threads()
        return root.run

    def _adopt_new_threads(self) -> None:
        # Elsewhere the block is probably one request among many, and new threads are not its own.
        if self._root.caller == threading.main_thread().ident:
            runtime.main_blocks.append((self._root, frozenset(threading.enumerate())))

    def _close(self, error: BaseException | None) -> None:
        """End the block. If a spent budget or a loop stopped it, raise the error for that."""
        active.reset(self._token)
        for block in [block for block in runtime.main_blocks if block[0] is self._root]:
            runtime.main_blocks.remove(block)
        try:
            self._root.__exit__(None, error, None)
        except Abandoned:
            pass  # Its caller was stopped, and unwinds at its next step.
        finally:
            self._root.close()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._close(error)
        finally:
            reporting.see_delivered(self._root)

    async def __aenter__(self) -> Run:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._close(error)
        finally:
            await reporting.asee_delivered(self._root)


def run(
    name: str = "run",
    *,
    on_incident: Callable[[Incident], object] | None = None,
    labels: Mapping[str, Any] | None = None,
    **budgets: Unpack[BudgetFields],
) -> Block:
    """Collect the incidents of everything started inside, and let it share provided values.

    `labels` are copied into each incident. `max_model_calls`, `max_tokens` and `max_cost`, with
    `prices` and `wrap_up`, cap what the whole block may spend.
    """
    reject_unknown(budgets, ("on_incident", "labels", *BudgetFields.__annotations__))
    runtime.read_environment()
    return Block(Work(name, "block", Policy(**budgets)), callback(on_incident), _labels(labels))


def _labels(given: object) -> dict[str, Any]:
    """Labels go into JSON, so a value that is no plain one, such as a UUID, becomes its text."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError('labels is not valid: give a dict such as {"order": "17"}.')
    plain = (str, int, float, bool, type(None))
    return {name: value if type(value) in plain else str(value) for name, value in given.items()}


def used_fallback(name: str | None = None) -> bool:
    """Tell whether the latest result of `name`, or of anything in this run, was a fallback's."""
    activity = current()
    if activity is None:
        return False
    runs = list(activity.run.lineage())
    # A block around a graph also holds other runs, whose fallbacks are not this one's input.
    for scope in [run for run in runs if not run.is_block] or runs[:1]:
        if scope.fallbacks and (name is None or name in scope.fallbacks):
            return True
    return False
