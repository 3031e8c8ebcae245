"""Reads the messages in a LangGraph state, snapshot or checkpoint, and in its streams.

A stream's chunk comes bare, or as `(mode, chunk)`, `(namespace, chunk)` or `(namespace, mode,
chunk)`, or with `version="v2"` as `{"type", "ns", "data"}`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeGuard

from deadlockguard._model.messages import Fields, fields_of, read_message
from deadlockguard._scan.formats.chat import entries_of
from deadlockguard._scan.formats.values import at, conversation_of, plain
from deadlockguard._scan.records import Excerpt

_MODES = ("values", "updates", "messages", "custom", "checkpoints", "tasks", "debug", "tools")


def read(record: Fields) -> list[Excerpt] | None:
    if record.get("type") in _MODES and "ns" in record:
        return _chunk(record["ns"], record["type"], record.get("data"))
    if record.get("event") in (*_MODES, "metadata") and "data" in record:
        return _chunk((), record["event"], record["data"])  # LangGraph Server sends this form.
    if record.keys() == {"value", "interrupts"}:  # `invoke` returns this with `version="v2"`.
        return read_state(fields_of(plain(record["value"])) or {}, None)
    saved = fields_of(at(record, "values", "checkpoint.channel_values", "channel_values"))
    if saved is not None:
        return read_state(saved, conversation_of(record))
    return read_state(record, conversation_of(record)) or _updates(record, None)


def read_tuple(value: object) -> list[Excerpt] | None:
    """Snapshots, saved checkpoints and chunks are tuples, which JSON turns into lists."""
    if hasattr(value, "_asdict"):
        return read(value._asdict())
    if not isinstance(value, list | tuple) or len(value) < 2:
        return None
    if len(value) > 2 and _is_names(value[1]) and at(value[2], "configurable"):
        return read({"values": value[0], "config": value[2]})
    if at(value[0], "configurable") and at(value[1], "channel_values") is not None:
        return read({"config": value[0], "checkpoint": value[1]})
    namespace, rest = (value[0], value[1:]) if _is_names(value[0]) else ((), value)
    if len(rest) == 2 and rest[0] in _MODES:
        return _chunk(namespace, rest[0], rest[1])
    is_chunk = len(rest) == 1 and fields_of(rest[0]) is not None
    # A message may be a pair of strings too, but no role has the colon that a namespace has.
    return (
        _chunk(namespace, None, rest[0]) if is_chunk and all(":" in n for n in namespace) else None
    )


def read_state(
    state: Fields,
    conversation: str | None,
    kind: Literal["history", "update"] = "history",
    node: str | None = None,
) -> list[Excerpt]:
    """A state may keep its messages under any key, and under several."""
    # A reducer also takes one message with no list. Beside `messages`, that is only a copy.
    takes_one = kind == "update" and "messages" not in state
    excerpts = []
    for key, value in state.items():
        if key == "messages":
            # `Overwrite` skips the reducer.
            value = at(plain(value), "__overwrite__", "value") or value
            excerpts.append(Excerpt(entries_of(value, node), kind, conversation))
        elif _is_messages(value) or (takes_one and _is_message(value)):
            excerpts.append(Excerpt(entries_of(value, node), kind, conversation, channel=str(key)))
    return excerpts


def _chunk(namespace: object, mode: str | None, data: object) -> list[Excerpt]:
    """Other modes are passed over, since they repeat what `values` and `updates` say."""
    subgraph = "|".join(namespace) or None if _is_names(namespace) else None
    chunk = fields_of(plain(data)) or {}
    values = read_state(chunk, subgraph) if mode in ("values", None) else []
    updates = _updates(chunk, subgraph) if mode in ("updates", None) and not values else None
    return values or updates or []


def _updates(chunk: Fields, conversation: str | None) -> list[Excerpt] | None:
    """Each key is a node. One that returned several commands has a list of updates."""
    excerpts = []
    for node, written in chunk.items():
        if node in ("__interrupt__", "__metadata__") or written is None:
            continue
        if _is_message(written):  # A task of the functional API returns its value with no key.
            written = {"messages": written}
        for update in map(fields_of, written if isinstance(written, list) else [written]):
            if update is None or read_message(update):
                return None
            found = read_state(update, conversation, "update", str(node))
            if isinstance(written, list) and any(map(_is_dialogue, found)):
                return None  # These are whole conversations under some key, and no node's writes.
            excerpts += found
    return excerpts if excerpts or len(chunk.keys() - {"__metadata__"}) == 1 else None


def _is_message(value: object) -> bool:
    return fields_of(value) is not None and read_message(value) is not None


def _is_messages(value: object) -> bool:
    return isinstance(value, list) and bool(value) and _is_message(value[0])


def _is_dialogue(excerpt: Excerpt) -> bool:
    return (
        len(excerpt.entries) > 1 and not excerpt.is_fragment and not excerpt.entries[0].message.id
    )


def _is_names(value: object) -> TypeGuard[Sequence[str]]:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
