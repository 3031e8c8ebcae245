"""Turns a message into the text that is compared."""

import json
from collections.abc import Mapping
from typing import Any

from deadlockguard._loops.shapes import text_of


def spoken(message: Any) -> str:
    """A message's text, followed by its tool calls as `name(arguments)`."""
    fields = message if isinstance(message, Mapping) else vars(message)
    single = fields.get("function_call")  # OpenAI's older form
    calls = fields.get("tool_calls") or ([single] if single else [])
    if not isinstance(calls, list):
        raise TypeError('"tool_calls" must be a list')
    return "\n".join(filter(None, [text_of(fields), *map(_call, calls)]))


def _call(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise TypeError(f"a tool call must be an object, not {_named(call)}")
    arguments = function.get("arguments", function.get("args", ""))
    return f"{function.get('name')}({as_text(arguments)})"


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _named(value: object) -> str:
    if value is None or isinstance(value, str | int | float):
        return json.dumps(value)[:40]
    return "a list" if isinstance(value, list) else f"a {type(value).__name__}"
