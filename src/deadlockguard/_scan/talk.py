"""Finds loops and divergence in what the agents of one conversation say to each other."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from deadlockguard._loops.circling import Circling, Likeness
from deadlockguard._loops.turns import Turn, read_turn
from deadlockguard._scan.divergence import Divergence
from deadlockguard._scan.heartbeats import is_heartbeat
from deadlockguard._scan.progress import Progress
from deadlockguard._scan.records import Entry
from deadlockguard._scan.verdict import TURNS_SHOWN, Sign

_REQUEST = 4  # A message needs this many distinct words to set a new objective.


class Talk:
    def __init__(
        self, progress: Progress, objective: str | None, likeness: Likeness | None
    ) -> None:
        self._progress = progress
        self._objective = objective
        self._likeness = likeness
        self._circling = Circling(likeness)
        self._divergence = Divergence(objective, likeness)
        #: These recent entries are calls that were not refused, and their results.
        self._granted: deque[int] = deque(maxlen=100)
        self._loops: dict[frozenset[str], Sign] = {}

    def add(self, number: int, entry: Entry) -> None:
        message = entry.message
        turn, words = read_turn(number, entry.agent, message.text)
        self._progress.note_turn(turn)
        # A person may change the subject. Agents that speak in the user's role have names.
        is_request = message.role == "user" and not message.name and len(words) >= _REQUEST
        if is_request and not self._objective:
            self._divergence = Divergence(None, self._likeness)
        if words:
            self._divergence.feed(turn)
        if not is_heartbeat(entry):
            self._hear(turn, words)

    def add_call(self, request: tuple[int, Entry], answer: tuple[int, Entry]) -> None:
        """Take a call whose answer may be a speaker's. It shows a loop only if it is refused."""
        turns = [read_turn(n, entry.agent, entry.message.text) for n, entry in (request, answer)]
        if not turns[1][0].refuses:
            self._granted += request[0], answer[0]
        for turn, words in turns:
            self._progress.note_turn(turn)
            self._hear(turn, words)

    def note_news(self) -> None:
        """Something else has brought news, so to say the same thing again is not to repeat it."""
        self._circling = Circling(self._likeness)

    def findings(self) -> Iterator[Sign]:
        yield from self._loops.values()
        for agent, away in self._divergence.strays():
            message = f"{agent} has left the objective and stayed away"
            yield Sign("divergence", [agent], [turn.number for turn in away], message)

    def _hear(self, turn: Turn, words: set[bytes]) -> None:
        loop = self._circling.feed(turn, words)
        if loop is None or any(each.number in self._granted for each in loop.turns):
            return
        verb = "goes" if len(loop.agents) == 1 else "go"
        message = f"{' and '.join(loop.agents)} {verb} round in circles, and nothing new arrives"
        sign = self._loops.setdefault(
            frozenset(loop.agents), Sign("loop", loop.agents, [], message)
        )
        sign.turns = sorted({*sign.turns, *(each.number for each in loop.turns)})[:TURNS_SHOWN]
