"""Applies the live rule for loops to the tool calls of one agent in a recording."""

from __future__ import annotations

from collections import deque

from deadlockguard._loops.rule import NAMED_AT, PROGRESS, Call, CallMemory, StaleCount
from deadlockguard._scan.verdict import TURNS_SHOWN, Sign

#: A recording that ends with this many identical rounds ends in a loop. A live run gets longer,
#: because it may yet recover, and this one did not.
_ROUNDS_AT_END = 3
_LONGEST_ROUND = 3  # A round may be made of this many laps. Longer ones reach the live limit.


class Caller:
    def __init__(self, agent: str, task: str) -> None:
        self._agent = agent
        self._loop: Sign | None = None
        self._start(task)

    def _start(self, task: str) -> None:
        self._memory, self._count = CallMemory(), StaleCount()
        self._memory.set_task(task)
        self._has_answered = False
        #: These are the hashes of the latest laps.
        self._laps: deque[int] = deque(maxlen=(_ROUNDS_AT_END + 1) * _LONGEST_ROUND)
        #: These are the entries of the laps since the count was last at rest.
        self._turns: deque[int] = deque(maxlen=TURNS_SHOWN)

    def add_lap(self, number: int, calls: list[Call]) -> bool:
        """Judge the calls of one entry, and return whether they brought news."""
        if self._has_answered:
            self._count.add(PROGRESS)
            self._laps.clear()
            self._has_answered = False
        judgement = self._memory.judge(calls)
        self._count.add(judgement)
        self._laps.append(hash(frozenset(calls)))
        if self._count.suspect == 1:
            self._turns.clear()
        self._turns.append(number)
        if judgement.kind == "stale" and self._count.stale >= NAMED_AT:
            self._loop = self._sign()
        return judgement.kind == "progress"

    def add_answer(self) -> None:
        """The agent has said something new, so its next call is not simply one more try."""
        self._has_answered = True

    def begin_task(self, task: str) -> None:
        """A live run would end and another start here, knowing nothing of the earlier calls."""
        self._loop = self.loop_at_end()
        self._start(task)

    def loop_at_end(self) -> Sign | None:
        count = self._count
        # Laps that are only suspect, such as silent commands, were work if an answer came of them.
        is_suspect = count.suspect >= NAMED_AT and not self._has_answered
        is_stuck = count.ends_in_loop or is_suspect or self._ends_in_identical_rounds()
        return self._sign() if is_stuck else self._loop

    def _ends_in_identical_rounds(self) -> bool:
        """To try three times, give up and say so is no loop, so an answer allows one more round."""
        rounds, laps = _ROUNDS_AT_END + self._has_answered, list(self._laps)
        return self._count.last == "stale" and any(
            laps[-length * rounds :] == laps[-length:] * rounds
            for length in range(1, _LONGEST_ROUND + 1)
        )

    def _sign(self) -> Sign:
        return Sign("loop", [self._agent], list(self._turns), self._count.describe(self._agent))
