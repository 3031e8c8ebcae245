"""Reads a file one record at a time, so that memory does not grow with it."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from deadlockguard._scan.formats import SUPPORTED, crewai
from deadlockguard._scan.records import BadInput, OutOfTime

MAX_ENTRY = 50_000_000  # One record may have this many characters.
_LONGEST_TUPLE = 10  # LangGraph's StateSnapshot has eight items.

_decode = json.JSONDecoder().raw_decode
_find_token = re.compile(r"\S").search


def read_values(read: Callable[[], bytes]) -> Iterator[Any]:
    """Yield each record. `read` returns b"" at the end, and may raise `OutOfTime`."""
    source = _Source(read)
    if not source.peek():
        raise BadInput("the input is empty")
    if source.peek().isdigit():
        yield from _log_records(source)
    elif source.take("["):
        yield from _first_array(source)
    while source.peek():
        yield source.value()


def _first_array(source: _Source) -> Iterator[Any]:
    """A long array is the whole file, and is streamed. A short one may be a tuple on one line."""
    items = _items(source)
    head: list[Any] = []
    try:
        head.extend(islice(items, _LONGEST_TUPLE + 1))
    except OutOfTime:
        yield from head
        raise
    yield from [head] if len(head) <= _LONGEST_TUPLE else chain(head, items)


def _log_records(source: _Source) -> Iterator[Any]:
    """CrewAI's text log is the one format that is not JSON. Its records may span lines."""
    lines = source.lines()
    record = [next(lines)]
    if not crewai.begins_record(record[0]):
        raise BadInput(f"line 1 is neither JSON nor a line of a CrewAI log. {SUPPORTED}")
    size = 0
    for line in lines:
        if crewai.begins_record(line):
            yield crewai.parse_record("".join(record))
            record, size = [], 0
        record.append(line)
        size += len(line)
        if size > MAX_ENTRY:
            raise source.error(f"it is longer than {MAX_ENTRY:,} characters")
    yield crewai.parse_record("".join(record))


def _items(source: _Source) -> Iterator[Any]:
    if source.take("]"):
        return
    while True:
        yield source.value()
        if source.take("]"):
            return
        if not source.take(","):
            raise source.error("Expecting ',' or ']'" if source.peek() else "the array never ends")


class _Source:
    def __init__(self, read: Callable[[], bytes]) -> None:
        self._read = read
        self._decoder: codecs.IncrementalDecoder | None = None
        self._text = ""
        self._at = 0
        self._lines_before = 0
        self._values = 0

    def peek(self) -> str:
        """Return the next character that is not a space, or "" at the end."""
        while not (token := _find_token(self._text, self._at)):
            self._at = len(self._text)
            if not self._extend():
                return ""
        self._at = token.start()
        return token[0]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def lines(self) -> Iterator[str]:
        while True:
            end = self._text.find("\n", self._at) + 1
            if end:
                line, self._at = self._text[self._at : end], end
                yield line
            elif not self._extend():
                line, self._at = self._text[self._at :], len(self._text)
                yield line
                return

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                offset = error.pos - self._at
                if not (cut_off and self._extend()):
                    advice = "" if self._values else f". {SUPPORTED}"
                    raise self.error(f"not valid JSON: {error.msg}{advice}", offset) from None
            except (RecursionError, ValueError) as error:
                raise self.error(str(error)) from None
            else:
                self._values += 1
                return value

    def error(self, cause: str, offset: int = 0) -> BadInput:
        line = self._lines_before + self._text.count("\n", 0, self._at + offset) + 1
        return BadInput(f"entry {self._values + 1}, line {line}: {cause}")

    def _extend(self) -> bool:
        """Double what is held, so that a long entry is not parsed over and over."""
        held = len(self._text) - self._at
        if held > MAX_ENTRY:
            raise self.error(f"it is longer than {MAX_ENTRY:,} characters")
        more: list[str] = []
        size = 0
        try:
            while size <= held and (text := self._next_text()) is not None:
                more.append(text)
                size += len(text)
        except OutOfTime:
            if not size:
                raise
        self._lines_before += self._text.count("\n", 0, self._at)
        self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return size > 0

    def _next_text(self) -> str | None:
        data = self._read()
        if self._decoder is None:
            self._decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
        try:
            text = self._decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            raise BadInput(
                f"the input is not {error.encoding.upper()} text: {error.reason}"
            ) from None
        return text if data else None
