"""Picks values out of parsed JSON whose shape cannot be trusted."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from deadlockguard._model.messages import Fields, fields_of, parsed
from deadlockguard._model.text import kind_of

_CONVERSATION_KEYS = ("conversation_id", "thread_id", "session_id", "sessionId")


def at(value: object, *paths: str) -> Any:
    """Return the value at the first of these dotted paths that has one."""
    for path in paths:
        found = value
        for key in path.split("."):
            found = (fields_of(found) or {}).get(key)
        if found is not None:
            return found
    return None


def text_at(value: object, *paths: str) -> str | None:
    found = at(value, *paths)
    return None if found in (None, "") else str(found)


def objects_at(value: object, *paths: str) -> list[Fields]:
    """Return the objects in the list at one of these paths. The list may be held as JSON text."""
    found = parsed(at(value, *paths))
    items = map(fields_of, found) if isinstance(found, list | tuple) else ()
    return [item for item in items if item is not None]


def plain(value: object) -> object:
    """Return a dataclass as a dict, and anything else unchanged. LangGraph hands out several."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


def conversation_of(record: Fields) -> str | None:
    for fields in (record, record.get("metadata"), at(record, "config.configurable")):
        if fields and (conversation := text_at(fields, *_CONVERSATION_KEYS)):
            return conversation
    return None


def described(value: object) -> str:
    if value is None or isinstance(value, str | int | float):
        return json.dumps(value)[:40]
    return kind_of(value)
