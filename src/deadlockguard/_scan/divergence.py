"""Finds an agent that worked on the run's objective, left it, and has stayed away.

An agent that never spoke of the objective is taken for a specialist, and so is one whose later
turns still connect to what was said about the objective.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from deadlockguard._loops.circling import Likeness
from deadlockguard._loops.turns import Turn, read_turn

_STAY = 3  # An agent has left when this many of its last turns are on something else.
_PROSE = 4  # A turn needs this many distinct words to have a subject.
_CONNECTED = 0.15  # A turn is on the subject if it shares this much of its words with it.
_RELATED = 0.2  # It is also on the subject if it has this cosine to it.
_SUBJECT_WORDS = 2000


@dataclass(slots=True)
class _Course:
    #: This is the agent's latest turn on the objective.
    anchor: Turn
    away: deque[Turn] = field(default_factory=lambda: deque(maxlen=_STAY + 2))


class Divergence:
    def __init__(self, objective: str | None, likeness: Likeness | None) -> None:
        self._likeness = likeness
        self._objective: Turn | None = None
        self._goal: set[bytes] = set()
        #: These are the objective's words, and those that were used along with them.
        self._subject: set[bytes] = set()
        self._courses: dict[str, _Course] = {}
        self._is_taken_up = bool(objective)
        if objective:
            self._aim(read_turn(0, "", objective)[0])

    def feed(self, turn: Turn) -> None:
        if self._objective is None:
            self._aim(turn)
        if turn.is_call or turn.refuses:
            return
        stems = _stems(turn)
        course = self._courses.get(turn.agent)
        smaller = min(len(stems), len(self._goal))
        if len(stems & self._goal) >= max(min(2, smaller // 4 + 1), _CONNECTED * smaller):
            self._courses[turn.agent] = _Course(turn)
            self._is_taken_up |= turn is not self._objective
        elif len(stems & self._subject) <= max(1, _CONNECTED * len(stems)):
            if course is not None and len(stems) >= _PROSE:
                course.away.append(turn)
            return
        elif course is not None:
            course.away.clear()
        if len(self._subject) < _SUBJECT_WORDS:
            self._subject |= stems

    def strays(self) -> Iterator[tuple[str, list[Turn]]]:
        """Yield each agent that has left, with its turns away."""
        if not self._is_taken_up and self._likeness is None:
            return  # By words alone, a first turn that nobody takes up may be no objective.
        for agent, course in self._courses.items():
            away = list(course.away)
            if len(away) >= _STAY and not any(self._relates(t, course) for t in away[-_STAY:]):
                yield agent, away

    def _aim(self, objective: Turn) -> None:
        self._objective = objective
        self._goal = _stems(objective)
        self._subject = set(self._goal)

    def _relates(self, turn: Turn, course: _Course) -> bool:
        if self._likeness is None or self._objective is None:
            return False
        cosines = (self._likeness(turn, other) for other in (self._objective, course.anchor))
        return any(cosine is None or cosine >= _RELATED for cosine in cosines)


def _stems(turn: Turn) -> set[bytes]:
    words = read_turn(0, "", turn.opening)[1] if turn.is_document else turn.terms
    return {word[:5] for word in words if len(word) > 2 and not word.isdigit()}
