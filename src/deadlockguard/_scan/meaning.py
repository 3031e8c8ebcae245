"""Embeds a scan's turns on demand, for as long as its budget allows."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from deadlockguard._loops import embeddings
from deadlockguard._loops.embeddings import Embed, Model, ModelError
from deadlockguard._loops.turns import Turn
from deadlockguard._scan.background import within
from deadlockguard._scan.records import OutOfTime
from deadlockguard._scan.verdict import Coverage

T = TypeVar("T")


class Meaning:
    """Calls the model on another thread, so that a slow one cannot overrun the budget."""

    def __init__(self, model: Model, coverage: Coverage, allowance: float, deadline: float) -> None:
        self._coverage = coverage
        self._allowance = allowance
        self._deadline = deadline
        self._unembedded: set[int] = set()
        self._embed: Embed | None = self._in_time(lambda: embeddings.load(model))
        if self._embed is None:
            coverage.notes.append("The model did not load in time, so only words were compared.")
        else:
            coverage.detector, coverage.model = "semantic", embeddings.name_of(model)

    def likeness(self, one: Turn, other: Turn) -> float | None:
        for turn in (one, other):
            if turn.vector is None:
                self._give_vector(turn)
        if one.vector is None or other.vector is None:
            return None
        return embeddings.cosine(one.vector, other.vector)

    def _give_vector(self, turn: Turn) -> None:
        embed = self._embed
        try:
            turn.vector = self._in_time(lambda: embed(turn.opening)) if embed else None
        except Exception as error:
            raise ModelError(f"The model failed on entry {turn.number}: {error}") from error
        if turn.vector is None:
            self._unembedded.add(turn.number)
            self._coverage.turns_unembedded = len(self._unembedded)
        else:
            self._coverage.turns_embedded += 1

    def _in_time(self, job: Callable[[], T]) -> T | None:
        began = time.monotonic()
        patience = min(self._allowance, self._deadline - began, 3600.0)
        try:
            return within(patience, job)
        except OutOfTime:
            return None
        finally:
            self._allowance -= time.monotonic() - began
