"""Recognises the frameworks' values by their shape, so that no framework is imported."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

Shape = Literal["mapping", "message", "command", "send", "model", "dataclass", "other"]

_SPEAKERS = ("user", "assistant", "system", "developer", "tool", "human", "ai")
_CALLS = ("tool_call", "tool_use", "function", "function_call")


@lru_cache(maxsize=512)
def shape_of(kind: type) -> Shape:
    if issubclass(kind, Mapping):
        return "mapping"
    if hasattr(kind, "__pydantic_fields__"):
        is_message = {"content", "additional_kwargs"} <= kind.__pydantic_fields__.keys()
        return "message" if is_message else "model"
    if hasattr(kind, "__dataclass_fields__"):
        is_command = {"goto", "update", "resume"} <= kind.__dataclass_fields__.keys()
        return "command" if is_command else "dataclass"
    return "send" if hasattr(kind, "node") and hasattr(kind, "arg") else "other"


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Return the fields of a mapping, a pydantic model or a dataclass."""
    kind: type = type(value)
    shape = shape_of(kind)
    if shape == "mapping":
        return value  # type: ignore[no-any-return]
    if shape == "model":
        return {**vars(value), **(value.__pydantic_extra__ or {})}
    if shape == "dataclass":
        return {name: getattr(value, name, None) for name in value.__dataclass_fields__}
    return None


def is_message(value: Any) -> bool:
    """Tell whether this is a LangChain message, an OpenAI-style one or a (role, text) pair."""
    kind: type = type(value)
    if kind is dict:
        return "content" in value and _is_one_of(value.get("role", value.get("type")), _SPEAKERS)
    if kind is tuple:
        return len(value) == 2 and _is_one_of(value[0], _SPEAKERS)
    return shape_of(kind) == "message"


def is_tool_call(fields: Mapping[Any, Any]) -> bool:
    return _is_one_of(fields.get("type"), _CALLS) or ("name" in fields and "args" in fields)


def is_command(value: object) -> bool:
    kind: type = type(value)
    return shape_of(kind) == "command"


def _is_one_of(value: object, names: tuple[str, ...]) -> bool:
    return isinstance(value, str) and value in names
