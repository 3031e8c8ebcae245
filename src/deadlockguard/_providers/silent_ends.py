"""Finds the replies that make an agent end as if its work were done, when it is not."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from deadlockguard._providers.prompts import Prompt
from deadlockguard._providers.replies import Completion

_OUT_OF_TOKENS = (
    *("length", "max_tokens", "max_output_tokens", "model_length"),
    "model_context_window_exceeded",
)
_FILTERED = (
    *("content_filter", "content_filtered", "guardrail_intervened", "refusal"),
    *("safety", "recitation", "blocklist", "prohibited_content", "spii"),
)
_MALFORMED = ("malformed_function_call", "malformed_tool_use", "unexpected_tool_call")
# A request for this few tokens is a classifier or a probe, which means to be cut off.
_DELIBERATE_CAP = 16

# These are the ways in which models write a call when their server does not parse it.
_WRITTEN_CALL = re.compile(
    r"""(?:<function=|<invoke\ name="|\[TOOL_CALLS\]\s*|<tool_call>\s*|\bto=functions\.)([\w.-]+)
    | "(?:name|tool|tool_name|action)"\s*:\s*"([\w.-]+)"\s*,
      \s*"(?:arguments|parameters|args|input|action_input)"\s*:
    | ^\W*Action\W*:\W*([^\n*]+?)\W*\n\W*Action\ Input""",
    re.VERBOSE | re.MULTILINE,
)
_INVENTED_RESULT = re.compile(r"^\W*Observation\b.*^\W*Final Answer", re.MULTILINE | re.DOTALL)
_PLAIN_NAME = re.compile(r"[\w.-]{1,64}")


@dataclass(frozen=True, slots=True)
class SilentEnd:
    """What is wrong with a reply. It holds none of the model's text but a tool's name."""

    detail: str
    fix: str


def silent_end(prompt: Prompt, reply: Completion) -> SilentEnd | None:
    message, finish = reply.message, (reply.finish or "").lower()
    broken = [call.name for call in message.calls if _is_broken(call.name, call.arguments, prompt)]
    if broken or finish in _MALFORMED:
        tool = _plain(broken[0] if broken else None, "a tool")
        return SilentEnd(
            f"its call of {tool} could not be parsed, and never ran{_reason(reply)}",
            _fix_for(finish) or "set `retries` to ask again, or give the tool a strict schema.",
        )
    if message.calls or (prompt.max_tokens or _DELIBERATE_CAP + 1) <= _DELIBERATE_CAP:
        return None
    if not (message.text.strip() or message.unreadable or message.results):
        fix = _fix_for(finish) or "set `retries` to ask again."
        return SilentEnd(f"its reply was empty{_reason(reply)}", fix)
    if cause := _fix_for(finish):
        return SilentEnd(f"its reply was cut off{_reason(reply)}", cause)
    if written := _written_call(message.text, prompt):
        return SilentEnd(
            f"it wrote its call of {written} as text, so the tool never ran",
            "use a model and a server with native tool calling, or set `retries` to ask again.",
        )
    return None


def _reason(reply: Completion) -> str:
    return f" (finish reason: {_plain(reply.finish, 'unknown')})" if reply.finish else ""


def _fix_for(finish: str) -> str | None:
    if finish in _OUT_OF_TOKENS:
        return "raise the model's own limit on output tokens, or ask for less."
    if finish in _FILTERED:
        return "the provider's filter ended the reply. Change the prompt, or add a backup model."
    return None


def _is_broken(name: str, arguments: str, prompt: Prompt) -> bool:
    if name not in prompt.tools and not arguments.startswith("{"):
        return False  # The tool may take free text.
    try:
        json.loads(arguments, strict=False)
    except (ValueError, RecursionError):
        return True
    return False


def _written_call(text: str, prompt: Prompt) -> str | None:
    """Without native tools a written call is how an agent works, unless it invents the result."""
    if not prompt.tools and "Observation" not in text:
        return None
    for match in _WRITTEN_CALL.finditer(text):
        name = match[match.lastindex or 0]
        if name in prompt.tools:
            return name
        if match[3] and _INVENTED_RESULT.search(text, match.end()):
            return _plain(name, "a tool")
    return None


def _plain(word: str | None, otherwise: str) -> str:
    return word if word and _PLAIN_NAME.fullmatch(word) else otherwise
