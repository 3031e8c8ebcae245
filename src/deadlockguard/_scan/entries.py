"""The entries of a recorded conversation, in any of the forms that `scan` takes."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from deadlockguard._loops.shapes import shape_of, text_of
from deadlockguard.errors import GuardError

_INSTRUCTIONS = ("system", "developer")


class BadInput(GuardError, ValueError):
    """A recorded conversation cannot be read."""


class OutOfTime(Exception):
    """The budget ran out before the next entry came."""


@dataclass(slots=True)
class Entry:
    agent: str
    #: None for what is no turn: a bare heartbeat, a system prompt or reasoning.
    text: str | None
    state: str = ""
    blocked_on: tuple[str, ...] = ()


def unwrapped(value: Any) -> Iterator[Any]:
    """The entries in a value: itself, or the messages of a chat request or a graph's state."""
    if isinstance(value, Mapping) and "agent_id" not in value and "messages" in value:
        value = value["messages"]
        if isinstance(value, list):
            return iter(value)
    return iter((value,))


def read_entry(value: Any, number: int) -> Entry:
    try:
        return _read(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"entry {number}: {error}") from error


def spoken(message: Any) -> str:
    """A message's text, followed by its tool calls as `name(arguments)`."""
    fields = message if isinstance(message, Mapping) else vars(message)
    single = fields.get("function_call")  # OpenAI's older form
    calls = fields.get("tool_calls") or ([single] if single else [])
    if not isinstance(calls, list):
        raise TypeError('"tool_calls" must be a list')
    return "\n".join(filter(None, [text_of(fields), *map(_call, calls)]))


def _read(value: Any) -> Entry:
    kind: type = type(value)
    if shape_of(kind) == "message":
        return _message(vars(value))
    if kind is tuple and len(value) == 2:
        return _message({"role": value[0], "content": value[1]})
    if not isinstance(value, Mapping):
        raise TypeError(f'expected an object with "agent_id" and "output", not {_named(value)}')
    if "agent_id" in value:
        return _record(value)
    # LangChain's two serialised forms keep the message one level down.
    inner = value.get("kwargs", value.get("data"))
    fields = inner if isinstance(inner, Mapping) else value
    if {"content", "tool_calls"} & fields.keys() and {"role", "type"} & fields.keys():
        return _message(fields)
    return _item(value)


def _item(item: Mapping[str, Any]) -> Entry:
    """In OpenAI's Responses API, calls, results and reasoning stand between the messages."""
    kind = str(item.get("type"))
    if kind.endswith("_call"):
        return Entry("assistant", _call(item) if "arguments" in item else None)
    if kind.endswith("_call_output"):
        return Entry("tool", as_text(item.get("output")))
    if kind == "reasoning":
        return Entry("assistant", None)
    raise ValueError('it has no "agent_id", and is not a message with "role" and "content"')


def _record(record: Mapping[str, Any]) -> Entry:
    if not {"output", "state", "blocked_on"} & record.keys():
        raise ValueError('it has no "output", "state" or "blocked_on"')
    output, state, waits = record.get("output"), record.get("state"), record.get("blocked_on")
    if not isinstance(state, str | None):
        raise TypeError(f'"state" must be a string, not {_named(state)}')
    if not isinstance(waits, list | tuple):
        waits = [] if waits in (None, "") else [waits]
    return Entry(
        _name(record["agent_id"], "agent_id"),
        None if output is None else as_text(output),
        (state or "").strip().lower(),
        tuple(_name(other, "blocked_on") for other in waits),
    )


def _message(fields: Mapping[str, Any]) -> Entry:
    role = _name(fields.get("role") or fields.get("type"), "role")
    text = None if role in _INSTRUCTIONS else spoken(fields)
    return Entry(_name(fields.get("name") or role, "name"), text)


def _call(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise TypeError(f"a tool call must be an object, not {_named(call)}")
    arguments = function.get("arguments", function.get("args", ""))
    return f"{function.get('name')}({as_text(arguments)})"


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _name(value: object, field: str) -> str:
    if type(value) is int or (isinstance(value, str) and value.strip()):
        return str(value).strip()
    raise TypeError(f'"{field}" must be a name, not {_named(value)}')


def _named(value: object) -> str:
    if value is None or isinstance(value, str | int | float):
        return json.dumps(value)[:40]
    return "a list" if isinstance(value, list) else f"a {type(value).__name__}"
