"""Estimates tokens where a provider reports none, at four characters to a token."""

from __future__ import annotations

from deadlockguard._model.messages import Message, as_text, read_messages
from deadlockguard._providers.prompts import Prompt

_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4


def input_tokens(prompt: Prompt) -> int:
    messages = prompt.with_instructions()
    body = prompt.body or {}
    tools = sum(len(as_text(body[key])) for key in ("tools", "toolConfig") if key in body)
    return _tokens(sum(map(_length, messages)) + tools) + _TOKENS_PER_MESSAGE * len(messages)


def output_tokens(message: Message, streamed: int) -> int:
    """`streamed` counts the characters that arrived, which include reasoning."""
    return _tokens(max(_characters(message), streamed))


def _length(message: object) -> int:
    fields = message if isinstance(message, dict) else getattr(message, "__dict__", {})
    if isinstance(text := fields.get("content"), str) and not fields.get("tool_calls"):
        return len(text)
    # Anything else is read in full, because a picture's bytes would otherwise count as text.
    return sum(map(_characters, read_messages([message], "user")))


def _characters(message: Message) -> int:
    calls = sum(len(call.name) + len(call.arguments) for call in message.calls)
    return len(message.text) + calls + sum(len(result.text) for result in message.results)


def _tokens(characters: int) -> int:
    return -(-characters // _CHARACTERS_PER_TOKEN)
