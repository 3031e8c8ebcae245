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
_RECOVERED = 5  # An agent has got out of a loop of refused calls once this many have brought news.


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
        #: For each loop of refused calls, this counts the calls that have brought news since.
        self._news_since: dict[frozenset[str], int] = {}
        self._loops_of_calls: dict[frozenset[str], Sign] = {}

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
            self._hear(turn, words, self._loops)

    def add_call(
        self,
        request: tuple[int, Entry],
        answer: tuple[int, Entry],
        may_be_refused: bool,
        has_news: bool,
    ) -> None:
        """Take a call whose answer may be a speaker's. It shows a loop only if it is refused.

        A few refused calls are part of much work that succeeds, so such a loop is forgotten
        if the agent gets out of it. A long one is found by the live rule in any case.
        """
        turns = [read_turn(n, entry.agent, entry.message.text) for n, entry in (request, answer)]
        if not (may_be_refused and turns[1][0].refuses):
            self._granted += request[0], answer[0]
            if has_news:
                self._note_success(request[1].agent)
        for turn, words in turns:
            self._progress.note_turn(turn)
            if agents := self._hear(turn, words, self._loops_of_calls):
                self._news_since[agents] = 0

    def note_news(self) -> None:
        """Something else has brought news, so to say the same thing again is not to repeat it."""
        self._circling = Circling(self._likeness)

    def findings(self) -> Iterator[Sign]:
        yield from (self._loops_of_calls | self._loops).values()
        for agent, away in self._divergence.strays():
            message = f"{agent} has left the objective and stayed away"
            yield Sign("divergence", [agent], [turn.number for turn in away], message)

    def _note_success(self, agent: str) -> None:
        for agents in [each for each in self._news_since if agent in each or len(each) == 1]:
            self._news_since[agents] += 1
            if self._news_since[agents] == _RECOVERED:
                del self._news_since[agents], self._loops_of_calls[agents]

    def _hear(
        self, turn: Turn, words: set[bytes], loops: dict[frozenset[str], Sign]
    ) -> frozenset[str] | None:
        """File the loop that a turn shows under its agents, and return those."""
        loop = self._circling.feed(turn, words)
        if loop is None or any(each.number in self._granted for each in loop.turns):
            return None
        verb = "goes" if len(loop.agents) == 1 else "go"
        message = f"{' and '.join(loop.agents)} {verb} round in circles, and nothing new arrives"
        agents = frozenset(loop.agents)
        sign = loops.setdefault(agents, Sign("loop", loop.agents, [], message))
        sign.turns = sorted({*sign.turns, *(each.number for each in loop.turns)})[:TURNS_SHOWN]
        return agents
