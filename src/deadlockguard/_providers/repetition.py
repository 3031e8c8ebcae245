"""Notices a streamed reply that has begun to go round and round.

Only exact repetition counts. Data may rightly repeat itself for a while, as a table of zeros or a
list of equal labels does, so it is given far more room than prose.
"""

from __future__ import annotations

import re

# The text is examined each time that this many characters have come.
_STEP = 200
# This bounds the length of one lap.
_KEPT = 8_000
_FEWEST_LAPS = 4
# After the first number of characters a repetition is no progress. After the second it is a loop.
_PROSE, _DATA = (600, 2_000), (10_000, 30_000)

_WORDS = re.compile(r"[^\W\d] [^\W\d]|[^\W\d\x00-\x7f]{2}")
_SYNTAX = re.compile(r'[|{}\[\]<>=;"\t]')


class Repetition:
    def __init__(self) -> None:
        self._tail = ""
        self._unread = 0
        self._period = self._length = 0
        self._limits = _PROSE
        #: The text has repeated itself for so long that more of it is no progress.
        self.is_stale = False

    @property
    def laps(self) -> int:
        return self._length // self._period if self._period else 0

    def is_loop(self, max_repeats: int) -> bool:
        return self._length >= self._limits[1] and self.laps >= max_repeats

    def add(self, text: str) -> None:
        self._tail += text
        self._unread += len(text)
        if self._unread >= _STEP:
            self._examine(self._tail, self._unread)
            self._tail, self._unread = self._tail[-_KEPT:], 0
            self.is_stale = self._length >= self._limits[0] and self.laps >= _FEWEST_LAPS

    def _examine(self, tail: str, new: int) -> None:
        if self._period and _goes_on(tail, new, self._period):
            self._length += new
            return
        earlier = tail.rfind(tail[-_STEP:], 0, len(tail) - 1)
        self._period = 0 if earlier < 0 else len(tail) - _STEP - earlier
        self._length = self._period + _STEP if self._period else 0
        if self._period:
            lap = tail[-self._period :]
            is_prose = _WORDS.search(lap * 2) and not _SYNTAX.search(lap)
            self._limits = _PROSE if is_prose else _DATA


def _goes_on(tail: str, new: int, period: int) -> bool:
    return tail[-new:] == tail[-new - period : -period]
