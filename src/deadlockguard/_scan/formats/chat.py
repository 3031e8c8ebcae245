"""Reads `agent_id` entries, and the messages of any provider, alone or in a list."""

from __future__ import annotations

import re

from deadlockguard._model.messages import MALFORMED_CALL, Fields, Message, as_text, read_message
from deadlockguard._scan.formats.values import conversation_of, described, text_at
from deadlockguard._scan.records import Entry, Excerpt

_PLAIN_KEYS = frozenset(("output", "state", "blocked_on"))
_PRINTED_MESSAGE = re.compile(r"(?:\w+Message\()?content=['\"\[]")


def is_plain(record: Fields) -> bool:
    """A message or a graph's state may have an `agent_id` among its other keys."""
    is_other = "messages" in record or "role" in record
    return "agent_id" in record and (not is_other or not _PLAIN_KEYS.isdisjoint(record))


def read(record: Fields) -> list[Excerpt] | None:
    if is_plain(record):
        return [Excerpt([_plain_entry(record)], "new", text_at(record, "conversation_id"))]
    if (message := read_message(record)) is None:
        return None
    return [Excerpt([entry_of(message)], "new", conversation_of(record))]


def read_list(value: object) -> list[Excerpt] | None:
    """A list of messages is a history, unless they say which conversations they belong to."""
    if message := read_message(value):
        return [Excerpt([entry_of(message)])]
    if not isinstance(value, list):
        return None
    if any(
        isinstance(item, dict) and ("agent_id" in item or conversation_of(item)) for item in value
    ):
        return None
    entries = entries_if_messages(value)
    return None if entries is None else [Excerpt(entries, "history")]


def entry_of(message: Message, agent: str | None = None) -> Entry:
    """`agent` is who speaks for the model, where the record around the message says so."""
    if MALFORMED_CALL in message.unreadable:
        raise TypeError("a tool call must be an object")
    speaker = agent if message.role == "assistant" else None
    return Entry(message.name or speaker or message.speaker or message.role, message)


def entries_if_messages(values: object, agent: str | None = None) -> list[Entry] | None:
    if not isinstance(values, list) or not values:
        return None
    entries = []
    for value in values:
        if (message := read_message(value)) is None:
            return None
        entries.append(entry_of(message, agent))
    return entries


def entries_of(values: object, agent: str | None = None) -> list[Entry]:
    """Read what a record calls its messages, and refuse any that is none."""
    if isinstance(values, str) and not _PRINTED_MESSAGE.search(values, 0, 40):
        values = [("user", values)]
    elif not isinstance(values, list) or read_message(values):
        values = [] if values is None else [values]
    return [_entry(value, number, agent) for number, value in enumerate(values, 1)]


def _entry(value: object, number: int, agent: str | None) -> Entry:
    if isinstance(value, dict) and is_plain(value):
        return _plain_entry(value)
    if message := read_message(value):
        return entry_of(message, agent)
    if isinstance(value, str) and _PRINTED_MESSAGE.search(value, 0, 40):
        raise ValueError(
            f"message {number} was saved with str(). Save message.model_dump() in its place"
        )
    raise ValueError(f'message {number} has no "role" and "content": it is {described(value)}')


def _plain_entry(record: Fields) -> Entry:
    if _PLAIN_KEYS.isdisjoint(record):
        raise ValueError('it has no "output", "state" or "blocked_on"')
    output, state, waits = record.get("output"), record.get("state"), record.get("blocked_on")
    if not isinstance(state, str | None):
        raise TypeError(f'"state" must be a string, not {described(state)}')
    if not isinstance(waits, list | tuple):
        waits = [] if waits in (None, "") else [waits]
    return Entry(
        _name(record["agent_id"], "agent_id"),
        Message("system") if output is None else Message("assistant", text=as_text(output)),
        (state or "").strip().lower(),
        tuple(_name(other, "blocked_on") for other in waits),
        is_plain=True,
    )


def _name(value: object, field: str) -> str:
    if type(value) is int or (isinstance(value, str) and value.strip()):
        return str(value).strip()
    raise TypeError(f'"{field}" must be a name, not {described(value)}')
