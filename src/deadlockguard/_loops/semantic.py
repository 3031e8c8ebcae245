"""`semantic=`: finds reworded loops and settled revisions in a live run.

Steps only hand over their text. It is compared on a background thread, and what that finds is
picked up when a later lap ends, so a slow model delays the finding and never the agents.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from deadlockguard._core.runtime import runtime
from deadlockguard._loops import embeddings, stamps
from deadlockguard._loops.circling import Circling
from deadlockguard._loops.embeddings import Embed, Model
from deadlockguard._loops.entries import as_text, spoken
from deadlockguard._loops.fingerprint import new_items
from deadlockguard._loops.laps import Lap, Step, is_agents_call
from deadlockguard._loops.shapes import fields_of, is_message, shape_of
from deadlockguard._loops.turns import Turn, read_turn
from deadlockguard._loops.verdict import REFOCUS
from deadlockguard._loops.worker import Worker

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity

_BACKLOG = 64  # laps that may wait to be compared
_RECOVERED = 16  # laps without circling after which a correction has worked
_SETTLED = 3  # revisions running that must have changed little
_DRAFT = 30  # words
_ITEMS = 32  # read of one list or one fan-out
_FINISH = "The revisions no longer change much. Take the latest version as final, and proceed."

_worker = Worker()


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


@dataclass(slots=True)
class Trouble:
    detail: str
    message: str
    latest: str
    #: 1 earns a correction, and more a stop.
    strikes: int = 0


class Conversation:
    """The turns of one branch."""

    def __init__(self, setting: Any) -> None:
        self._setting = Semantic.of(setting)
        self._listener = _Listener(self._setting)
        self._strikes = 0
        self._messages: dict[str, str] = {}

    def hear(self, activity: Activity, step: Step, outputs: tuple[Any, ...], lap: Lap) -> None:
        """Note what a step said. A tool call is its caller's turn, and the result the tool's."""
        name, caller = activity.name, activity.parent
        try:
            if is_agents_call(activity) and caller is not None:
                lap.said.setdefault(caller.name, []).append(f"{name}({as_text(step.arguments)})")
                lap.speakers.add(caller.name)
            elif step.model_calls:
                lap.speakers.add(name)
            said = lap.said.setdefault(name, [])
            if len(said) < _ITEMS:
                said += (text for output in outputs for text in _texts(output, step.state or {}))
        except Exception:  # the user's objects may raise when they are read
            lap.said.clear()

    def tell(self, lap: Lap) -> Trouble | None:
        """Hand over a finished lap, and return what was found in earlier ones."""
        said = {name: "\n".join(texts) for name, texts in lap.said.items()}
        lap.said = {}
        listener = self._listener
        if (trouble := listener.trouble) is None:
            if listener.given - listener.heard < _BACKLOG:
                listener.given += 1
                _worker.submit(partial(listener.listen, said))
            return None
        recovered = listener.heard > _RECOVERED and self._strikes == 1
        trouble.strikes = self._strikes = 1 if recovered else self._strikes + 1
        trouble.latest = said.get(listener.agent, trouble.latest)
        self._messages = dict.fromkeys(lap.speakers, trouble.message)
        self.start_afresh()  # what was said before the correction must not count against it
        return trouble

    def start_afresh(self) -> None:
        if self._listener.given:
            self._listener.dismissed = True
            self._listener = _Listener(self._setting)

    def message_for(self, name: str) -> str | None:
        return self._messages.pop(name, None)


class _Listener:
    """The half that runs on the background thread."""

    def __init__(self, setting: Semantic) -> None:
        self._setting = setting
        self._circling = Circling(self._likeness)
        self._drafts: dict[str, Counter[str]] = {}
        self._settled = 0
        self._has_model = True
        self.given = self.heard = 0
        self.dismissed = False
        self.agent = ""
        self.trouble: Trouble | None = None

    def listen(self, said: dict[str, str]) -> None:
        if self.dismissed or self.trouble is not None:
            return
        for agent, text in said.items():
            if text and (loop := self._circling.feed(*read_turn(self.heard, agent, text))):
                return self._find(loop.agents[0], "going round in circles", REFOCUS, said)
        self.heard += 1
        if (writer := self._converged(said)) is not None:
            self._find(writer, "revisions that no longer change much", _FINISH, said)

    def _find(self, agent: str, detail: str, message: str, said: dict[str, str]) -> None:
        self.agent = agent
        self.trouble = Trouble(detail, message, said.get(agent, ""))

    def _converged(self, said: dict[str, str]) -> str | None:
        """The writer of the lap's longest text, if its last revisions have all been slight."""
        threshold = self._setting.convergence
        if threshold is None or not said:
            return None
        writer = max(said, key=lambda agent: len(said[agent]))
        draft = Counter(stamps.words_in(stamps.without_counters(said[writer])))
        before, self._drafts = self._drafts.get(writer, Counter()), {writer: draft}
        size, added = draft.total(), draft - before
        is_slight = (
            size >= _DRAFT
            and size - before.total() < 5  # a draft that grows is not done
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
            runtime.delivery.log(
                logging.WARNING, "Embedding failed, so only words are compared.", error
            )
            return None
        return embeddings.cosine(one.vector, other.vector)


def _texts(output: Any, state: Mapping[Any, Any]) -> Iterator[str]:
    """What is new in an output, as text."""
    kind: type = type(output)
    if is_message(output):
        yield spoken(output)
    elif shape_of(kind) == "command":
        yield from _texts(output.update, state)
    elif isinstance(output, list | tuple):
        for item in output[-_ITEMS:]:
            yield from _texts(item, state)
    elif (fields := fields_of(output)) is not None:
        for key, value in fields.items():
            before = state.get(key)
            if isinstance(value, list):
                value = new_items(value, before, {}, key)
            if stamps.role_of(str(key)) == "data" and (value is not before or len(fields) == 1):
                yield from _texts(value, {})
    elif output is not None:
        yield str(output)
