"""Recognises a request to a model by its path and body, and adds a correction to one."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal
from urllib.parse import unquote

from deadlockguard._model.messages import as_text

Json = dict[str, Any]
Api = Literal["chat", "responses", "anthropic", "gemini", "bedrock", "ollama"]

_PATHS = re.compile(
    r"(?:(?P<chat>/completions|/v[12]/chat)"
    r"|(?P<responses>/responses)"
    r"|(?P<anthropic>/messages|:rawPredict|:streamRawPredict|/invoke(?:-with-response-stream)?)"
    r"|(?P<gemini>:generateContent|:streamGenerateContent)"
    r"|(?P<bedrock>/converse(?:-stream)?)"
    r"|(?P<ollama>/api/chat|/api/generate))/?$"
)
_LOOKUPS = re.compile(
    r"(?:/count[_-]tokens|/input_tokens|:countTokens"
    r"|/embeddings|/api/embed|:(?:batchE|e)mbedContents?)$"
)
# Azure, Google and Bedrock name the model in the path.
_MODEL_IN_PATH = re.compile(r"/(?:deployments/([^/]+)/|models/([^/]+):\w+$|model/(.+)/[\w-]+$)")
_HISTORIES = ("messages", "contents", "input", "prompt")
_INSTRUCTIONS = ("system", "instructions", "systemInstruction", "system_instruction")
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_TOOL_SETTINGS = ("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call")


@dataclass(slots=True)
class Prompt:
    """What a model is asked."""

    model: str
    messages: list[Any]
    #: These are the names of the tools that are offered and that take JSON.
    tools: list[str]
    max_tokens: int | None = None
    #: Only a request for a reply that was seen over HTTP has these.
    api: Api | None = None
    body: Json | None = None

    def with_instructions(self) -> list[Any]:
        """Return the messages, led by any system prompt that the API keeps beside them."""
        given = list(filter(None, map((self.body or {}).get, _INSTRUCTIONS)))
        return (
            [{"role": "system", "content": as_text(given)}, *self.messages]
            if given
            else self.messages
        )


@lru_cache(maxsize=256)
def api_of(path: str) -> Api | None:
    match = _PATHS.search(path)
    return match and match.lastgroup  # type: ignore[return-value]


def may_ask_model(path: str) -> bool:
    return api_of(path) is not None or is_lookup(path)


def is_lookup(path: str) -> bool:
    """Tell whether a request asks a model for embeddings or for a count of tokens."""
    return _LOOKUPS.search(path) is not None


def read_prompt(api: Api | None, path: str, content: bytes) -> Prompt | None:
    """Return None for a request that only has the path of a model's, such as a chat service's."""
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        return None
    if not isinstance(body, dict):
        return None
    model = body.get("model") or _model_in(path)
    history = body.get(next(filter(body.__contains__, _HISTORIES), None))
    if not isinstance(model, str):
        return None
    if api is None:
        return Prompt(model, [], [])
    if history is None:
        return None
    cap = next(filter(None, map(body.get, _CAPS)), None)
    cap = cap if isinstance(cap, int) else None
    return Prompt(model, as_messages(history), _tool_names(body), cap, api, body)


def as_messages(history: Any) -> list[Any]:
    return history if isinstance(history, list) else [{"role": "user", "content": history}]


def _model_in(path: str) -> str | None:
    match = _MODEL_IN_PATH.search(path)
    return unquote(match[match.lastindex or 0]) if match else None


def _tool_names(body: Json) -> list[str]:
    config = body.get("toolConfig")
    offered = body.get("tools") or (isinstance(config, dict) and config.get("tools"))
    names = []
    for tool in offered if isinstance(offered, list) else ():
        if isinstance(tool, dict) and tool.get("type") != "custom":
            several = tool.get("functionDeclarations") or tool.get("function_declarations")
            for each in several or [tool.get("function") or tool.get("toolSpec") or tool]:
                if isinstance(each, dict) and isinstance(name := each.get("name"), str):
                    names.append(name)
    return names


def amended(prompt: Prompt, text: str | None, *, without_tools: bool) -> bytes:
    """Return the body with `text` as the user's last words, and perhaps with no tools to call."""
    body = dict(prompt.body or {})
    if text is not None:
        key = next(key for key in _HISTORIES if key in body)
        is_text = isinstance(body[key], str)
        body[key] = f"{body[key]}\n\n{text}" if is_text else _with_text(prompt, text)
    if without_tools:
        _forbid_tools(prompt.api, body)
    return json.dumps(body).encode()


def _with_text(prompt: Prompt, text: str) -> list[Any]:
    messages = prompt.messages
    if prompt.api == "gemini":
        return [*messages, {"role": "user", "parts": [{"text": text}]}]
    last = messages[-1] if messages and isinstance(messages[-1], dict) else {}
    role, content = last.get("role"), last.get("content")
    # Many servers want the roles to alternate, and Mistral's refuse a user's turn after a tool's.
    joins = role == "user" or (role == "tool" and "stral" in prompt.model.lower())
    if joins and isinstance(content, str):
        return [*messages[:-1], {**last, "content": f"{content}\n\n{text}"}]
    kind = {"bedrock": {}, "responses": {"type": "input_text"}}.get(prompt.api or "")
    block = {**({"type": "text"} if kind is None else kind), "text": text}
    if joins and isinstance(content, list):
        return [*messages[:-1], {**last, "content": [*content, block]}]
    return [*messages, {"role": "user", "content": [block] if prompt.api == "bedrock" else text}]


def _forbid_tools(api: Api | None, body: Json) -> None:
    # Anthropic and Bedrock need the tools' definitions to read the calls in the history.
    # Bedrock has no way to forbid their use, so there the text alone asks for an answer.
    if api == "anthropic":
        if body.get("tools"):
            body["tool_choice"] = {"type": "none"}
    elif api != "bedrock":
        for key in (*_TOOL_SETTINGS, "toolConfig", "tool_config"):
            body.pop(key, None)
