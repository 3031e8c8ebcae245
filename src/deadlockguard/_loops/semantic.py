"""`semantic=`: finds talk that circles in new words, and revisions that have settled.

Laps only hand over their replies. Those are compared on a background thread, and what that finds
makes later laps stale, so a slow model delays the finding and never the agents.
"""

from __future__ import annotations

import logging
import threading
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from deadlockguard._core.runtime import runtime
from deadlockguard._loops import embeddings, stamps
from deadlockguard._loops.circling import Circling
from deadlockguard._loops.embeddings import Embed, Model
from deadlockguard._loops.judging import REFOCUS
from deadlockguard._loops.turns import Turn, read_turn

_BACKLOG = 64  # This many laps may wait to be compared.
_SETTLED = 3  # A draft has settled when this many revisions running have changed little.
_LASTS = 3  # A finding holds for this many laps after it was last confirmed.
_DRAFT = 30  # A text of this many words is a draft.
_FINISH = "The revisions no longer change much. Take the latest version as final, and proceed."


@dataclass(frozen=True)
class Semantic:
    """The long form of `semantic=`.

    `model` is True, a model's name or folder, or a LangChain `Embeddings`. Revisions have
    converged when each keeps `convergence` of the words of the last; None turns that off.
    """

    model: Model = True
    convergence: float | None = 0.95

    def __post_init__(self) -> None:
        if self.convergence is not None and not 0 < self.convergence <= 1:
            raise ValueError(
                f"convergence={self.convergence!r} is not valid: give a share up to 1, or None."
            )

    @classmethod
    def of(cls, setting: Any) -> Semantic:
        return setting if isinstance(setting, Semantic) else cls(setting)

    def load(self) -> Embed:
        return embeddings.load(self.model)


@dataclass(frozen=True, slots=True)
class Circle:
    """What is wrong with the talk, as a report and an agent are told it."""

    agent: str
    detail: str
    advice: str
    #: The finding rests on this many laps.
    laps: int


class Replies:
    """The replies of one branch, as far as they have been compared."""

    def __init__(self, setting: Any) -> None:
        self._setting = Semantic.of(setting)
        self._comparer: _Comparer | None = None
        self.finding: Circle | None = None

    def hear(self, replies: dict[str, tuple[str, ...]]) -> int:
        """Take a lap's replies by speaker. Return how many laps are known to have circled."""
        comparer = self._comparer = self._comparer or _Comparer(self._setting)
        comparer.add({speaker: "\n".join(texts) for speaker, texts in replies.items()})
        self.finding = comparer.finding
        return 0 if self.finding is None else self.finding.laps

    def interrupt(self) -> None:
        """Something other than talk has happened, so what was said before no longer counts."""
        self._comparer = self.finding = None


class _Comparer:
    """Compares the laps of one stretch of talk in order, on a worker thread."""

    def __init__(self, setting: Semantic) -> None:
        self._setting = setting
        self._circling = Circling(self._likeness)
        self._drafts: dict[str, Counter[str]] = {}
        self._settled = self._laps = self._confirmed_at = 0
        self._has_model = True
        self._mutex = threading.Lock()
        self._backlog: deque[dict[str, str]] = deque()
        self.finding: Circle | None = None

    def add(self, said: dict[str, str]) -> None:
        with self._mutex:
            if len(self._backlog) < _BACKLOG:
                self._backlog.append(said)
                if len(self._backlog) == 1:
                    runtime.workers.start(self._work)

    def _work(self) -> None:
        while True:
            self._compare(self._backlog[0])
            with self._mutex:
                self._backlog.popleft()
                if not self._backlog:
                    return

    def _compare(self, said: dict[str, str]) -> None:
        self._laps += 1
        found = None
        for agent, text in said.items():
            if text and (loop := self._circling.feed(*read_turn(self._laps, agent, text))):
                laps = self._laps - loop.turns[0].number + 1
                found = Circle(loop.agents[0], "going round in circles", REFOCUS, laps)
        if (writer := self._converged(said)) is not None:
            found = Circle(writer, "of revisions that no longer change much", _FINISH, _SETTLED)
        if found is not None:
            self.finding, self._confirmed_at = found, self._laps
        elif self._laps - self._confirmed_at >= _LASTS:
            self.finding = None

    def _converged(self, said: dict[str, str]) -> str | None:
        """Return the writer of the longest text, if its last revisions have all been slight."""
        threshold = self._setting.convergence
        if threshold is None or not said:
            return None
        writer = max(said, key=lambda agent: len(said[agent]))
        draft = Counter(stamps.words_in(stamps.without_counters(said[writer])))
        before, self._drafts = self._drafts.get(writer, Counter()), {writer: draft}
        size, added = draft.total(), draft - before
        is_slight = (
            size >= _DRAFT
            and size - before.total() < 5  # A draft that grows is not done.
            and threshold <= (draft & before).total() / max(size, before.total()) < 1
            # A new name or number in the same words is the next item, not a revision.
            and all(word.isalpha() and word.islower() for word in added if word not in before)
        )
        self._settled = self._settled + 1 if is_slight else 0
        return writer if self._settled >= _SETTLED else None

    def _likeness(self, one: Turn, other: Turn) -> float | None:
        if not self._has_model:
            return None
        try:
            embed = self._setting.load()
            one.vector = one.vector or embed(one.opening)
            other.vector = other.vector or embed(other.opening)
        except Exception as error:
            self._has_model = False
            message = "Embedding failed, so only words are compared."
            runtime.delivery.log(logging.WARNING, message, error)
            return None
        return embeddings.cosine(one.vector, other.vector)
