"""Keeps what a scan's conversations share: the count of entries, the time and the findings."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator

from deadlockguard._loops.turns import Turn, read_turn
from deadlockguard._scan.records import Entry, OutOfTime
from deadlockguard._scan.verdict import Coverage, Sign, Verdict

# This many characters are read at each end of a long turn, before and after time grows short.
_READ, _SKIMMED = 500_000, 2000
_MAX_FINDINGS = 1000
_KINDS_NAMED = 10


class Progress:
    def __init__(self, skim_from: float, deadline: float) -> None:
        self.coverage = Coverage()
        self._skim_from = skim_from
        self._deadline = deadline
        self._findings: list[Sign] = []
        self._findings_left_out = 0
        self._unreadable: Counter[str] = Counter()
        #: An entry with tool calls is turned into a `Turn` only if it stays the agent's latest.
        self._latest: dict[str, Turn | tuple[int, Entry]] = {}

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime

    def count(self, entry: Entry) -> int:
        """Note an entry, shorten its text if need be, and return its number."""
        coverage, message = self.coverage, entry.message
        coverage.entries_read += 1
        coverage.unreadable += len(message.unreadable)
        if len(self._unreadable) < _KINDS_NAMED:
            self._unreadable.update(kind[:60] for kind in message.unreadable)
        kept = _READ if time.monotonic() < self._skim_from else _SKIMMED
        if len(message.text) > 2 * kept:
            message.text = f"{message.text[:kept]} {message.text[-kept:]}"
            coverage.turns_skimmed += 1
        if message.calls:
            self._latest[entry.agent] = coverage.entries_read, entry
        return coverage.entries_read

    def note_turn(self, turn: Turn) -> None:
        self._latest[turn.agent] = turn

    def latest_turns(self) -> list[Turn]:
        return [each if isinstance(each, Turn) else _turn(*each) for each in self._latest.values()]

    def report(self, conversation: str | None, signs: Iterable[Sign]) -> None:
        self.coverage.conversations += 1
        for sign in signs:
            sign.conversation = conversation
            if len(self._findings) < _MAX_FINDINGS:
                self._findings.append(sign)
            else:
                self._findings_left_out += 1

    def verdict(self, matrix: dict[str, float]) -> Verdict:
        self.coverage.notes += self._notes()
        return Verdict(self._findings, matrix, self.coverage)

    def _notes(self) -> Iterator[str]:
        coverage = self.coverage
        if not coverage.read_to_end:
            last = coverage.entries_read
            yield f"The budget ran out: whatever follows entry {last} was left unread."
        if self._unreadable:
            kinds = self._unreadable.most_common(_KINDS_NAMED)
            yield f"These could not be read: {', '.join(f'{kind} ({n})' for kind, n in kinds)}."
        if count := coverage.turns_skimmed:
            yield f"The middle of {count} long turns was left unread."
        if count := coverage.turns_unembedded:
            yield f"{count} turns were left unembedded, and compared by words alone."
        if count := self._findings_left_out:
            yield f"{count} more findings are not listed."


def _turn(number: int, entry: Entry) -> Turn:
    text = "\n".join([entry.message.text, *map(str, entry.message.calls)])
    return read_turn(number, entry.agent, text[:_READ])[0]
