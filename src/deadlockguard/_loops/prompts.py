"""Reads what a model is asked: the prompt's fingerprints, and the tool results at its end."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from deadlockguard._loops import results, stamps
from deadlockguard._loops.laps import Tally
from deadlockguard._loops.rule import Call
from deadlockguard._model.messages import (
    Message,
    ToolCall,
    ToolResult,
    call_of,
    read_message,
    read_messages,
)

#: A name that the model made up is the model's text, which no incident may hold.
UNKNOWN_TOOL = "an unknown tool"

_SPEAKERS = ("user", "assistant", "system")
_REACT = re.compile(r"Action:\s*(.+?)\s*Action Input:(.*?)\nObservation:(.*)", re.DOTALL)


@dataclass(slots=True)
class LastRound:
    """The tool calls of a model's last reply, with their results."""

    calls: tuple[Call, ...]
    #: These identify this exchange and the one before it, which ties a request to the last.
    key: Hashable
    previous_key: Hashable


def last_exchange(messages: list[Any], tools: Collection[str]) -> LastRound | None:
    """Return what a request brings back to the model, or None if it asks something of it."""
    exchanges = _exchanges(messages)
    asked, answered = next(exchanges, ([], []))
    if not asked:
        return None
    by_id = {result.id: result for result in answered}
    if len(by_id) == len(answered) and all(call.id in by_id for call in asked):
        answered = [by_id[call.id] for call in asked]
    calls = tuple(_call(*pair, tools) for pair in zip(asked, answered, strict=False))
    return LastRound(calls, hash(tuple(asked)), hash(tuple(next(exchanges, ([], []))[0])))


def last_written_exchange(messages: list[Any]) -> LastRound | None:
    """Return the call and the result that CrewAI writes into a reply, for a model without tools."""
    replies = (m for m in map(_read, reversed(messages)) if m.role == "assistant")
    found = _REACT.search(next(replies, Message("assistant")).text)
    if found is None:
        return None
    name, arguments, result = found.groups()
    result = result.strip().partition("\n\n\n")[0]  # Now and then a reminder follows it.
    call = _call(call_of(name, arguments.strip()), ToolResult(None, name, result), ())
    return LastRound((call,), None, None)


def read_prompt(messages: list[Any], exchange: LastRound | None) -> Tally:
    """Tally one model call. The rule judges an exchange, so then tool messages are not read."""
    texts: list[str] = []
    about_tools: list[str] = []
    for message in messages:
        # A history may hold thousands of messages, so the commonest forms are read at a glance.
        fields = message if type(message) is dict else getattr(message, "__dict__", {})
        content = fields.get("content")
        if (
            len(fields) == 2
            and type(content) is str
            and content
            and fields.get("role") in _SPEAKERS
        ):
            texts.append(content)
            continue
        has_calls = fields.get("tool_calls") or fields.get("function_call")
        is_result = fields.get("tool_call_id") or fields.get("role") == "function"
        if exchange is not None and (has_calls or is_result):
            continue
        if type(content) is str and content and not has_calls:
            (about_tools if is_result else texts).append(content)
            continue
        read = _read(message)
        about_tools += [*map(str, read.calls), *(result.text for result in read.results)]
        if read.text and not read.calls:
            texts.append(read.text)
    tally = Tally()
    tally.prompts = tuple(texts)
    tally.prompt_alike = hash(frozenset([stamps.read_text(t, keep_ids=True)[0] for t in texts]))
    # A set of lines stays the same when a history, or a text that quotes one, only repeats itself.
    lines = set("\n".join(texts).split("\n"))
    if exchange is None:
        lines.update(about_tools)
        tally.asks = True
    else:
        tally.quoted_calls = exchange.calls
    tally.prompt = hash(frozenset(lines))
    return tally


def _exchanges(messages: list[Any]) -> Iterator[tuple[list[ToolCall], list[ToolResult]]]:
    """Yield the calls and results of each exchange, latest first, back to the last plain answer."""
    asked: list[ToolCall] = []
    answered: list[ToolResult] = []
    for message in map(_read, reversed(messages)):
        if asked and message.role != "assistant":
            yield asked, answered
            asked, answered = [], []
        if message.role != "assistant":
            answered[:0] = message.results
        elif not answered:
            return
        else:  # OpenAI's Responses API gives each call of one reply an item of its own.
            asked[:0] = message.calls
    yield asked, answered


def _read(message: Any) -> Message:
    return read_message(message) or read_messages([message], "user")[0]


def _call(call: ToolCall, result: ToolResult, tools: Collection[str]) -> Call:
    may_be_made_up = call.name not in tools and (bool(tools) or call.name in result.text)
    if may_be_made_up and (result.failed or results.says_failure(result.text.lower())):
        return Call(UNKNOWN_TOOL, {"name": call.name, "with": call.arguments}, result.text, True)
    return Call(call.name, call.arguments, result.text, result.failed)
