"""Finds the tool call in a message whose model writes its calls as text.

Such agents get each result in the next `user` message, or after `Observation:` in their own.
"""

from __future__ import annotations

import re
from functools import partial

from deadlockguard._model.messages import ToolCall, call_of

_TAIL = 20_000  # A call stands at the end of its message, within this many characters.
_REACT = re.compile(r"^Action(?: \d+)?: *([^\n]{1,200})\n+Action Input: *", re.MULTILINE)
_OBSERVATION = re.compile(r"^Observation(?: \d+)?:", re.MULTILINE)
_FUNCTION = re.compile(r"^(?:Action(?: \d+)?: *)?([\w.-]{1,80})[(\[]", re.MULTILINE)
_CLOSING_TAG = re.compile(r"</([\w:-]{1,40})>$")
_FENCE = "```"
_OUTPUT_LABEL = re.compile(
    r"\s*(?:<(?:returncode|observation|output|tool_(?:result|response|output)|function_results)>"
    r"|(?:observation|exit ?code|(?:tool|function|execution) (?:result|response|output))"
    r"[^\n:]{0,60}:)",
    re.IGNORECASE,
)
_without_digits = partial(re.compile(r"\d+").sub, "")


def is_output(text: str) -> bool:
    """Return whether a message is labelled as the output of a tool."""
    return _OUTPUT_LABEL.match(text) is not None


def is_next_id(call: ToolCall, previous: ToolCall | None) -> bool:
    """Return whether a call differs from the one before in its numbers alone."""
    if previous is None or call == previous:
        return False
    return _without_digits(str(call)) == _without_digits(str(previous))


def read_action(text: str) -> tuple[ToolCall, str | None] | None:
    """Return the call that a message ends with, and its result if the message holds that too."""
    text = text[-_TAIL:].rstrip()
    if react := _REACT.search(text):
        arguments, *observed = _OBSERVATION.split(text[react.end() :], maxsplit=1)
        result = "".join(observed).strip() or None
        return call_of(react[1].strip(), arguments.strip()), result
    call = _code_block(text) or _element(text) or _function(text)
    return None if call is None else (call, None)


def _code_block(text: str) -> ToolCall | None:
    parts = text.rsplit(_FENCE, 2)
    if len(parts) < 3 or parts[2]:
        return None
    language, _, code = parts[1].partition("\n")
    return call_of(language if language.isalnum() else "code", code.strip() or language)


def _element(text: str) -> ToolCall | None:
    """Models that call tools in XML write `<function=name>`, or an element named for the tool."""
    closing = _CLOSING_TAG.search(text, max(0, len(text) - 50))
    start = text.rfind(f"<{closing[1]}") if closing else -1
    if closing is None or start < 0:
        return None
    tag, _, arguments = text[start + 1 : closing.start()].partition(">")
    return call_of(tag.partition("=")[2].strip('"')[:80] or closing[1], arguments.strip())


def _function(text: str) -> ToolCall | None:
    opening = _FUNCTION.search(text) if text.endswith((")", "]")) else None
    return opening and call_of(opening[1], text[opening.end() : -1])
