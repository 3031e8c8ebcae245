"""Finds an agent that keeps saying the same thing and gets nothing for it.

Likeness alone proves nothing: "page 3" and "page 4" are closer than most paraphrases. So a turn
is an *echo* only if it is like the agent's recent turns and names no new number or identifier,
and an echo is *fruitless* only if the answer to it refuses or brings nothing new. An agent is
circling when its recent turns hold enough of both. One turn is fed at a time, and only a window
of each agent's turns is kept, so live runs and recorded ones use the same code.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from deadlockguard._loops.turns import Turn, has_digit, jaccard

#: This gives the cosine of two turns, or None where there is no time left to embed them.
Likeness = Callable[[Turn, Turn], float | None]

_WINDOW = 8  # This many turns of each agent are scored.
_MEMORY = 4  # A new turn is compared with this many.
_WORDS_REMEMBERED = 200_000
_SUBSTANTIAL = 12  # Nobody repeats this many distinct words three times by chance.
_VERBATIM = 0.95  # Such a repeat has at least this Jaccard index.
_DRAFT = 25  # From this many distinct words on, a copy with new words is a revision.
_LIST = 6  # A request with this many distinct words may hold a list.
_REWORDING = 8  # Saying the same thing in another way may take this many new words.


@dataclass(frozen=True, slots=True)
class Rule:
    """The thresholds that `benchmarks/scan_accuracy.py` cross-validates."""

    #: An echo has this share of its words from the agent's recent turns, or this cosine to one.
    shared: float = 0.4
    cosine: float = 0.55
    #: A turn brings nothing if no more than this share of its words is new to the run.
    novelty: float = 0.35
    #: A turn is a copy from this Jaccard index on.
    copy: float = 0.7
    #: A loop has this score. A fruitless echo adds 3, another echo 1, and any other turn takes 1.
    bar: int = 11


@dataclass(slots=True)
class CirclingTurns:
    #: These agents take part, and the one that circles comes first.
    agents: list[str]
    turns: list[Turn]


@dataclass(slots=True)
class _Said:
    """A turn, and how it stands to those around it."""

    turn: Turn
    #: It has this many numbers and identifiers that are new to the run.
    facts: int
    #: It has words that its agent has not used lately.
    varies: bool
    #: It brings the run nothing new.
    stale: bool = False
    echo: bool = False
    refused: bool = False
    fruitless: bool = False
    #: It refuses a request that had no new facts in it.
    rebuffs: bool = False
    #: This agent is on the other side of a fruitless echo or a rebuff.
    partner: str | None = None


class Circling:
    def __init__(self, likeness: Likeness | None = None, rule: Rule | None = None) -> None:
        self._likeness = likeness
        self._rule = rule or Rule()
        self._recent: dict[str, deque[_Said]] = {}
        self._last: _Said | None = None
        self._seen: set[bytes] = set()
        self._seen_earlier: set[bytes] = set()

    def feed(self, turn: Turn, words: set[bytes]) -> CirclingTurns | None:
        """Take the next turn, and return the loop that it shows, if any."""
        recent = self._recent.setdefault(turn.agent, deque(maxlen=_WINDOW))
        earlier = list(recent)[-_MEMORY:]
        copies = [said for said in earlier if self._is_copy(turn, said.turn)]
        said = self._weigh(turn, words, earlier, bool(copies))
        asked, self._last = self._last, said
        loop = None
        if asked is not None:
            _pair(asked, said)
            loop = self._echoing(self._recent[asked.turn.agent])
        recent.append(said)
        return loop or _copying(said, copies) or self._rebuffing(recent)

    def _weigh(self, turn: Turn, words: set[bytes], earlier: list[_Said], is_copy: bool) -> _Said:
        new = self._take_in(words)
        own = turn.terms.difference(*(said.turn.terms for said in earlier))
        said = _Said(turn, facts=sum(1 for word in new if has_digit(word)), varies=bool(own))
        if said.facts or (is_copy and len(words) >= _DRAFT and len(new) >= 2):
            return said
        familiar = len(own) <= (1 - self._rule.shared) * len(turn.terms)
        if turn.is_document:
            said.stale, said.echo = familiar, is_copy
            return said
        said.stale = len(new) <= self._rule.novelty * len(words)
        if not earlier or not words or any(map(has_digit, own)):
            return said
        before, reworded = earlier[-1], len(new) <= _REWORDING
        if turn.terms < before.turn.terms and len(words) >= _LIST and not before.refused:
            said.stale = False  # A request with less left in it is working down a list.
        elif familiar and said.stale:
            said.echo = True
        elif (said.stale or reworded) and self._means_the_same(turn, earlier):
            said.echo = True
            said.stale = said.stale or self._last is not before
        else:
            said.echo = familiar and reworded
        return said

    def _take_in(self, words: set[bytes]) -> set[bytes]:
        """Remember these words, and return those that are new to the run."""
        unmet = words - self._seen
        new = unmet - self._seen_earlier
        self._seen |= unmet
        if len(self._seen) > _WORDS_REMEMBERED:
            self._seen, self._seen_earlier = set(), self._seen
        return new

    def _is_copy(self, turn: Turn, other: Turn) -> bool:
        return jaccard(turn.terms, other.terms) >= self._rule.copy

    def _means_the_same(self, turn: Turn, earlier: list[_Said]) -> bool:
        likeness = self._likeness
        return likeness is not None and any(
            (likeness(turn, said.turn) or 0.0) >= self._rule.cosine
            for said in reversed(earlier)
            if not said.turn.is_document
        )

    def _echoing(self, recent: deque[_Said]) -> CirclingTurns | None:
        score = 0
        stretch: list[_Said] = []
        for said in recent:
            score = max(0, score + (3 if said.fruitless else 1 if said.echo else -1))
            if not score:
                stretch.clear()
            elif said.echo:
                stretch.append(said)
        return _loop(stretch) if score >= self._rule.bar else None

    def _rebuffing(self, recent: deque[_Said]) -> CirclingTurns | None:
        """Find the same refusal for the third time, with no news from its agent in between."""
        last = recent[-1]
        if not last.rebuffs or last.facts:
            return None
        same: list[_Said] = []
        for said in reversed(recent):
            if said.rebuffs and self._is_copy(said.turn, last.turn):
                same.insert(0, said)
            elif not said.stale and len(said.turn.terms) > 2:
                break
        return _loop(same) if len(same) >= 3 else None


def _pair(asked: _Said, answer: _Said) -> None:
    """Judge a turn by the one that follows it."""
    refused = asked.refused = answer.turn.refuses and answer.facts <= 3
    if asked.turn.is_call and asked.varies and not refused:
        asked.echo = False  # One tool is being called for many names.
    acted = answer.turn.is_call and answer.varies
    if asked.echo and (refused or (answer.stale and not acted)):
        asked.fruitless, asked.partner = True, answer.turn.agent
    answer.rebuffs = refused and not asked.facts
    if answer.rebuffs and asked.echo:
        answer.partner = asked.turn.agent


def _copying(said: _Said, copies: list[_Said]) -> CirclingTurns | None:
    """Find the third copy of a turn, if the second led nowhere or it is too long for chance."""
    if len(copies) < 2 or not said.echo or (said.varies and not said.turn.is_document):
        return None
    terms = said.turn.terms
    verbatim = copies  # Documents do not share most of their pairs of words by chance.
    if not said.turn.is_document:
        verbatim = [copy for copy in copies if jaccard(terms, copy.turn.terms) >= _VERBATIM]
    if (copies[-1].fruitless and verbatim) or (len(verbatim) >= 2 and len(terms) >= _SUBSTANTIAL):
        return _loop([*copies, said])
    return None


def _loop(stretch: list[_Said]) -> CirclingTurns:
    partners = [said.partner for said in stretch if said.partner is not None]
    agents = dict.fromkeys([stretch[0].turn.agent, *partners])
    return CirclingTurns(list(agents), [said.turn for said in stretch])
