"""Reduces a step's output to two numbers, at a cost that does not grow with the state.

Two things keep it cheap. A list that has only grown, such as the message history, is read from
where it ended before. And a large value is at first only sampled, which is often enough to show
that it changed. A sample is never proof, so when one comes round again the value is read in full.
If that shows a change after all, the next laps are taken to be progress without being read, and
their number grows with the size of the value.
"""

from __future__ import annotations

import itertools
import marshal
from collections import deque
from collections.abc import Collection, Mapping
from datetime import date, datetime, time, timedelta
from enum import Enum
from numbers import Number
from os import PathLike
from typing import Any
from uuid import UUID

from typing_extensions import Self

from deadlockguard._loops import stamps
from deadlockguard._loops.rule import RecentSet
from deadlockguard._loops.shapes import fields_of, is_command, is_message, is_tool_call, shape_of

#: This holds the length and the last item of each list that a step returned last time.
Ends = dict[Any, tuple[int, Any]]

_SAMPLE = 48  # At first, this many items are read of a new value.
_CARRIED_SAMPLE = 4  # This many are read of a value that the step took over from its input.
_IN_FULL = 1_000_000
_ITEMS_A_LAP = 200  # Reading in full may cost this many items for each lap, on average.
_MAX_DEPTH = 32
_SPELLED_OUT = (Number, date, time, timedelta, UUID, PathLike, Enum, range)
_BOOKKEEPING = ("tool_call_id", "remaining_steps")  # These fields are the frameworks' own.
_NO_STATE: Mapping[Any, Any] = {}

unique = itertools.count(1).__next__


class StepReader:
    """Reads the outputs of one step, lap after lap."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._ends: Ends = {}
        self._seen = RecentSet(256)
        self._changes = self._laps_to_skip = 0

    def read(
        self, arguments: Any, outputs: tuple[Any, ...], state: Mapping[Any, Any] | None
    ) -> Fingerprint:
        ended = self._ends.copy()
        try:
            sample = Fingerprint(self._name).read(arguments, outputs, state, self._ends)
            if not sample.unread or not self._seen.repeats(sample.alike):
                return sample
            if self._laps_to_skip:
                self._laps_to_skip -= 1
                return _unlike_any()
            whole = Fingerprint(self._name, in_full=True).read(arguments, outputs, state, ended)
        except Exception:  # The user's objects may raise, or be changed by another thread.
            return _unlike_any()
        self._changes = 0 if self._seen.repeats((whole.alike,)) else self._changes + 1
        if self._changes >= 2:
            self._changes, self._laps_to_skip = 0, sample.unread // _ITEMS_A_LAP
        return whole


def fingerprint_of_input(given: Any) -> int:
    """Read the input of a call that is nested in itself. What cannot be read is unlike any."""
    try:
        return Fingerprint("", in_full=True).read(given, (), None, {}).exact
    except Exception:
        return unique()


def _unlike_any() -> Fingerprint:
    return Fingerprint(str(unique())).read(None, (), None, {})


class Fingerprint:
    """Reads values. `alike` leaves round counters out, and `exact` takes them in."""

    __slots__ = (
        "_counters",
        "_in_full",
        "_left",
        "_parts",
        "_verbatim",
        "alike",
        "counts_in_words",
        "exact",
        "unread",
    )

    def __init__(self, name: str, *, in_full: bool = False) -> None:
        self._parts: list[object] = [name]
        self._counters: list[object] = []
        self._in_full = in_full
        self._left = _IN_FULL
        self._verbatim = False
        #: This many items of large values were left unread.
        self.unread = 0
        #: A round counter was met in a text.
        self.counts_in_words = False

    def read(
        self, arguments: Any, outputs: tuple[Any, ...], state: Mapping[Any, Any] | None, ends: Ends
    ) -> Self:
        """Read a step, given the state that it began with. This sets `exact` and `alike`."""
        if arguments is not None:
            self._read_arguments(arguments)
        for output in outputs:
            self._read_output(output, state, ends)
        alike = self.alike = hash(tuple(self._parts))
        self.exact = hash((alike, *self._counters)) if self._counters else alike
        return self

    def _read_arguments(self, arguments: object) -> None:
        """Read what a call was asked to do. Ids and times are data here: somebody chose them."""
        self._verbatim = True
        self._allow(_SAMPLE)
        self._read(arguments, 0)
        self._verbatim = False

    def _read_output(self, output: Any, state: Mapping[Any, Any] | None, ends: Ends) -> None:
        fields = output if type(output) is dict else fields_of(output)
        if fields is not None and len(fields) <= _SAMPLE and not is_message(output):
            self._read_update(fields, state or _NO_STATE, ends)
        elif is_command(output):
            self._read_output(output.update, state, ends)
            self._read_arguments(output.goto)
        elif type(output) in (list, tuple) and output and is_command(output[0]):
            for command in output:
                self._read_output(command, state, ends)
        else:
            self._allow(_SAMPLE)
            self._read(_new_items(output, state, ends, None) if type(output) is list else output, 0)

    def _read_update(self, update: Mapping[Any, Any], state: Mapping[Any, Any], ends: Ends) -> None:
        for key, value in update.items():
            before = state.get(key)
            kind = type(value)
            if kind is list:
                # The code may be filling it with votes. A text after a message is only a nudge.
                if value and not any(map(is_message, value[-2:])):
                    self._counters += len(value), len(before) if type(before) is list else 0
                value = _new_items(value, before, ends, key)
            elif kind is int and type(before) is int and before and key not in _BOOKKEEPING:
                self._counters.append(before)  # A reducer may be adding the same number up.
            self._allow(_CARRIED_SAMPLE if value is before else _SAMPLE)
            self._read_field(key, value, update, 0)

    def _allow(self, items: int) -> None:
        if not self._in_full:
            self._left = items

    def _read_field(self, key: object, value: Any, fields: Mapping[Any, Any], depth: int) -> None:
        if type(key) is not str:
            self._read(key, depth)
        else:
            self._parts.append(key)
            role = stamps.role_of(key)
            if role == "counter" and type(value) is int:
                self._counters.append(hex(value))
                return
            if role != "data" and self._is_aside(key, role, value, fields):
                return
        self._read(value, depth)

    def _is_aside(self, key: str, role: stamps.Role, value: Any, fields: Mapping[Any, Any]) -> bool:
        if key in ("id", "call_id") and (is_message(fields) or is_tool_call(fields)):
            return True
        if key in _BOOKKEEPING:
            return True
        return not self._verbatim and len(fields) > 1 and stamps.is_stamp(role, value)

    def _read(self, value: Any, depth: int) -> None:
        kind: type = type(value)
        if kind is str:
            self._read_text(value)
        elif value is None or kind is bytes:
            self._parts.append(value)
        elif kind is int:
            self._parts.append(hex(value))  # As numbers, -1 and -2 hash alike.
        elif depth > _MAX_DEPTH:
            self._read_opaque()
        elif kind in (list, dict) and self._in_full and (packed := _packed(value)):
            self._parts.append(packed)
        elif kind is list or kind is tuple:
            self._read_items(value, depth + 1)
        elif kind is dict:
            self._read_fields(value, depth + 1)
        else:
            self._read_object(value, kind, depth + 1)

    def _read_text(self, text: str) -> None:
        words, counters = stamps.read_text(text)
        self._parts.append(words)
        if counters:
            self.counts_in_words = True
            self._counters.append(text if self._verbatim else counters)
        elif self._verbatim:
            self._parts.append(text)

    def _read_items(self, items: Any, depth: int) -> None:
        if self._verbatim and len(items) > 1 and is_message(items[-1]):
            items = (items[0], items[-1])  # This is a history that is handed on.
        if not self._fits(items):
            items = (items[0], items[-1]) if self._left > 0 else ()
            self._left -= 2
        for item in items:
            self._read(item, depth)

    def _read_fields(self, fields: Mapping[Any, Any], depth: int) -> None:
        self._parts.append("{")
        if not self._fits(fields):
            return
        verbatim = self._verbatim
        self._verbatim = verbatim or is_tool_call(fields)
        for key, value in fields.items():
            self._read_field(key, value, fields, depth)
        self._verbatim = verbatim

    def _fits(self, items: Collection[Any]) -> bool:
        size = len(items)
        self._parts.append(-2 - size)  # A size of 0 would hash like an empty text.
        if size <= self._left or not size:
            self._left -= size
            return True
        if self._in_full:
            self._read_opaque()
        self.unread += size
        return False

    def _read_object(self, value: Any, kind: type, depth: int) -> None:
        shape = shape_of(kind)
        if shape == "message":
            self._read_message(value, depth)
        elif shape == "send":
            self._read_items((value.node, value.arg), depth)
        elif shape == "command":
            self._read_items((value.goto, value.update), depth)
        elif shape != "other":
            self._parts.append(kind.__name__)
            self._read_fields(fields_of(value) or {}, depth)
        elif isinstance(value, float | datetime) and not self._verbatim and stamps.is_now(value):
            pass
        elif isinstance(value, _SPELLED_OUT):
            self._parts.append(repr(value))
        elif isinstance(value, str | BaseException):
            self._read_text(str(value))
        elif isinstance(value, list | tuple | deque):
            self._read_items(value, depth)
        elif isinstance(value, set | frozenset):
            if self._fits(value):
                for item in value:
                    self._read(item, depth)
        else:
            self._read_opaque()

    def _read_message(self, message: Any, depth: int) -> None:
        fields = message.__dict__
        content, calls = fields["content"], fields.get("tool_calls")
        self._parts += (fields.get("type"), fields.get("name"))
        if calls:  # The model's prose beside a tool call is not news.
            verbatim, self._verbatim = self._verbatim, True
            for call in calls:
                self._parts.append(call["name"])
                self._read(call["args"], depth)
            self._verbatim = verbatim
        elif content:
            self._read(content, depth)
        else:
            self._read((fields["additional_kwargs"], fields.get("invalid_tool_calls")), depth)
        if fields.get("artifact") is not None:
            self._read(fields["artifact"], depth)

    def _read_opaque(self) -> None:
        """What cannot be read may have changed, so it equals nothing, not even itself."""
        self._parts.append(unique())


def _packed(value: Any) -> bytes | None:
    """Return a large collection of plain data as bytes, which is far quicker than walking it."""
    try:
        # Version 2 writes equal data alike, whichever of its objects are shared.
        return marshal.dumps(value, 2) if len(value) > _ITEMS_A_LAP else None
    except ValueError:
        return None


def _new_items(items: list[Any], before: object, ends: Ends, key: object) -> list[Any]:
    """Return the items that a list has gained, or all of them if it has not simply grown."""
    if len(items) < 2:
        return items
    ended = ends.get(key)
    ends[key] = len(items), items[-1]
    if type(before) is list and before and before is not items:
        ended = len(before), before[-1]
    if ended is None:
        # The step is seen for the first time, so it is not known where a list grown in place ended.
        return items[-1:] if before is items and is_message(items[-1]) else items
    size, last = ended
    if size > len(items) or not _is_same(items[size - 1], last):
        return items
    if size < len(items):
        return items[size:]
    return items[-1:] if is_message(last) else items


def _is_same(item: Any, other: Any) -> bool:
    if item is other:
        return True
    kind: type = type(item)
    return (
        shape_of(kind) == "message" and item.id is not None and item.id == getattr(other, "id", 0)
    )
