"""Notices one streamed reply that says the same thing round and round.

The test is exact repetition of the latest text. Tables, code and lists are regular, but their
rows differ, so they never pass it. Some honest output does repeat for a while, such as a matrix
of zeros or a ruled line, so text without words is given far longer.
"""

from __future__ import annotations

import re

_WINDOW = 16_000  # This many of the latest characters are kept.
_CHECK_EVERY = 250  # The text is searched once in this many characters.
_PROBE = 200  # An earlier copy of this many final characters gives the length of a round.
_ROUNDS = 8
_LEAST_PROSE = 3_000
_STRUCTURE = re.compile(r"[|{}\[\]<>=;\t]")
_has_words = re.compile(r"[^\W\d_]{2}").search


class Repetition:
    """Follows the text of one reply, in constant memory and time for each character."""

    def __init__(self) -> None:
        self._latest = ""
        self._unread: list[str] = []
        self._unread_size = 0
        self._goes_round = False

    def feed(self, text: str) -> bool:
        """Take the next piece of the reply, and return whether the reply is going round."""
        self._unread.append(text)
        self._unread_size += len(text)
        if self._unread_size >= _CHECK_EVERY:
            self._latest = "".join([self._latest, *self._unread])[-_WINDOW:]
            self._unread, self._unread_size = [], 0
            self._goes_round = _ends_in_rounds(self._latest)
        return self._goes_round


def _ends_in_rounds(text: str) -> bool:
    probe, end = text[-_PROBE:], len(text) - 1
    # A round may hold the probe several times, so the nearest copy need not give its length.
    for _ in range(_ROUNDS):
        start = text.rfind(probe, 0, end)
        if start < 0:
            break
        period = len(text) - len(probe) - start
        span = _span_needed(text[-period:])
        if span <= len(text) and text[-span:-period] == text[period - span :]:
            return True
        end = start + len(probe) - 1
    return False


def _span_needed(one_round: str) -> int:
    is_prose = _has_words(one_round * 2) and not _STRUCTURE.search(one_round)
    return max(_ROUNDS * len(one_round), _LEAST_PROSE if is_prose else _WINDOW)
