"""Reads a JSON array or JSON Lines one value at a time, so that memory does not grow with it."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from deadlockguard._scan.entries import BadInput, OutOfTime

MAX_ENTRY = 50_000_000  # characters

_decode = json.JSONDecoder().raw_decode
_find_token = re.compile(r"\S").search


def read_values(read: Callable[[], bytes]) -> Iterator[Any]:
    """Yield each entry. `read` returns b"" at the end, and may raise `OutOfTime`."""
    source = _Source(read)
    if not source.peek():
        raise BadInput("the input is empty")
    while source.peek():
        if source.take("["):
            yield from _items(source)
        else:
            yield source.value()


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
        """The next character that is not a space, or "" at the end."""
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

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                offset = error.pos - self._at
                if not (cut_off and self._extend()):
                    raise self.error(f"not valid JSON: {error.msg}", offset) from None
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
