"""Reads what tracers keep as the input and output of a model, a tool or a whole graph."""

from __future__ import annotations

import re
from uuid import uuid4

from deadlockguard._model.messages import (
    ToolResult,
    call_of,
    fields_of,
    parsed,
    read_message,
    result_text,
)
from deadlockguard._scan.formats.langgraph import read_state
from deadlockguard._scan.formats.requests import read_exchange
from deadlockguard._scan.formats.values import at
from deadlockguard._scan.records import Entry, Excerpt, tool_use, unreadable

# OpenInference, Langfuse and masking functions write such a word in the place of content.
_is_placeholder = re.compile(
    r"""["']?(?:__|[<\[])[\w ]{0,20}(?:redacted|masked|hidden)[\w ]{0,60}(?:__|[>\]])["']?""",
    re.IGNORECASE,
).fullmatch
# A tracer cuts a long value short, which leaves JSON that cannot be parsed, or it drops the value.
_is_cut_short = re.compile(r'[\[\s]*\{\s*"|"?<truncated ').match


def model_call(request: object, response: object, agent: str | None) -> list[Excerpt]:
    """The input of a model span is whatever its author passed, so it may not be messages."""
    request = parsed(request)
    if isinstance(request, str) and _is_cut_short(request):
        return [Excerpt([unreadable("prompt that was cut short")])]
    if isinstance(request, list) and all(isinstance(prompt, str) for prompt in request):
        request = "\n".join(request) or None
    try:
        excerpt = read_exchange(request, parsed(response), agent)
    except ValueError:
        return [Excerpt([unreadable("prompt in an unknown form")])]
    has_content = excerpt and excerpt.entries and not any(map(_is_hidden, excerpt.entries))
    return [excerpt] if excerpt and has_content else []


def tool_call(
    name: str | None, arguments: object, output: object, error: str | None, agent: str | None
) -> list[Excerpt]:
    arguments, output = _shown(arguments), _shown(output)
    if arguments is None and output is None:
        return []
    # A call whose arguments were not recorded must not pass for a repeat of another.
    call = call_of(name or "a tool", uuid4().hex if arguments is None else arguments)
    return [Excerpt([tool_use(agent or "assistant", call, _result(output, error))])]


def final_state(*states: object) -> list[Excerpt]:
    """Read the first of these that holds messages. A run that failed has only its input."""
    for state in map(parsed, states):
        try:
            excerpts = read_state(fields_of(state) or {"messages": state}, None)
        except ValueError:
            continue
        if not isinstance(state, str) and any(excerpt.entries for excerpt in excerpts):
            return excerpts
    return []


def _shown(value: object) -> object:
    return None if isinstance(value, str) and _is_placeholder(value) else value


def _is_hidden(entry: Entry) -> bool:
    texts = [entry.message.text, *(result.text for result in entry.message.results)]
    return entry.message.role != "system" and any(map(_is_placeholder, texts))


def _result(output: object, error: str | None) -> ToolResult | None:
    # LangChain's tools return a message, or a command that holds one, with a fresh id each time.
    value = parsed(output)
    written = at(value, "update.messages")
    message = read_message(written[-1] if isinstance(written, list) and written else value)
    if message and message.results:
        result = message.results[0]
        return ToolResult(None, None, result.text, result.failed or error is not None)
    if output is None and error is None:
        return None
    return ToolResult(None, None, result_text(output) or error or "", error is not None)
