"""Reads a model's reply from the bytes of its response, whole or streamed.

Forms are told apart by their keys, because gateways serve one provider's form under another's path.
Whatever is not understood counts as content, so that a live stream is never taken for a silent one.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from deadlockguard._model.messages import (
    Message,
    call_of,
    read_message,
    read_messages,
    read_response,
)
from deadlockguard._providers.events import DONE, AwsFrames, Lines

Json = dict[str, Any]

_FINISHES = ("finish_reason", "stop_reason", "finishReason", "stopReason", "done_reason")
_INPUTS = ("prompt_tokens", "input_tokens", "promptTokenCount", "inputTokens", "prompt_eval_count")
_OUTPUTS = (
    *("completion_tokens", "output_tokens", "candidatesTokenCount", "outputTokens", "eval_count"),
)
_REASONING = ("reasoning", "reasoning_content", "reasoning_details", "thinking", "signature")
_NO_CONTENT = (
    *("ping", "keepalive", "heartbeat", "content_block_stop"),
    *("response.created", "response.queued", "response.in_progress"),
    *("response.output_item.added", "response.content_part.added"),
)
_LAST_RESPONSE_EVENTS = ("response.completed", "response.incomplete", "response.failed")
# These look at bytes that have not been parsed. The second may match in vain, but must not miss.
_has_text = re.compile(rb'"(?:content|text|delta|arguments|partial_json|thinking)": ?"[^"]').search
_may_be_last = re.compile(rb'DONE|_stop"|"response"|"done": ?true').search
_MOST_UNREAD = 32


@dataclass(slots=True)
class Completion:
    """A model's reply. A count is None where the provider gave none."""

    message: Message
    #: This is the finish reason, in the provider's own word.
    finish: str | None = None
    #: This includes the tokens that were read from a cache or written to one.
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int = 0
    cache_write_tokens: int = 0

    @classmethod
    def of(
        cls,
        reply: object,
        finish: str | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cached_tokens: int = 0,
    ) -> Completion:
        """`reply` is a text, or a message of any provider or framework."""
        message = _joined(read_messages(reply, "assistant"))
        return cls(message, finish, input_tokens, output_tokens, cached_tokens)

    @classmethod
    def unreadable(cls) -> Completion:
        return cls(Message("assistant", unreadable=["reply"]))


def _joined(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    return Message(
        "assistant",
        text="\n".join(message.text for message in messages if message.text),
        calls=[call for message in messages for call in message.calls],
        results=[result for message in messages for result in message.results],
        unreadable=[kind for message in messages for kind in message.unreadable],
    )


def reader_for(content_type: str) -> WholeReply | StreamedReply:
    if "amazon.eventstream" in content_type:
        return StreamedReply(AwsFrames())
    is_whole = content_type.partition(";")[0].strip() == "application/json"
    return WholeReply() if is_whole else StreamedReply(Lines())


class WholeReply:
    is_over = False

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def feed(self, chunk: bytes) -> str | None:
        """Some gateways send white space to keep a request alive, which is no content."""
        self._chunks.append(chunk)
        return "" if chunk and not chunk.isspace() else None

    def completion(self) -> Completion:
        body = json.loads(b"".join(self._chunks))
        if isinstance(body, list):  # Gemini streams the items of one array.
            streamed = StreamedReply(Lines())
            streamed.read(body)
            return streamed.completion()
        return _read_whole(body, Completion.unreadable())


def _read_whole(body: Json, reply: Completion) -> Completion:
    messages = read_response(body)
    if messages is None and "done" in body:  # This is Ollama's chat or generate.
        messages = read_messages(body.get("message") or body["response"], "assistant")
    first = (body.get("choices") or body.get("candidates") or [body])[0]
    # A reply in the background has no output yet, and a picture stands beside the content.
    if messages is not None and body.get("status") not in ("queued", "in_progress"):
        reply.message = _joined(messages)
        if isinstance(said := first.get("message"), dict) and said.get("images"):
            reply.message.unreadable.append("images")
    _read_finish(first, reply)
    _read_usage(body, reply)
    return reply


def _read_finish(fields: Json, reply: Completion) -> bool:
    reason = _first(fields, _FINISHES) or (fields.get("incomplete_details") or {}).get("reason")
    if reason:
        reply.finish = str(reason)
    return bool(reason)


def _read_usage(fields: Json, reply: Completion) -> None:
    usage = fields.get("usage") or fields.get("usageMetadata")
    if not usage:
        if "eval_count" not in fields:  # Ollama's counts stand beside the message.
            return
        usage = fields
    usage = usage.get("tokens") or usage  # Cohere's are one level down.
    if read := _first(usage, _INPUTS):
        # Anthropic and Bedrock count the cache's tokens apart, and the others among the input.
        hits = _first(usage, ("cache_read_input_tokens", "cacheReadInputTokens")) or 0
        writes = _first(usage, ("cache_creation_input_tokens", "cacheWriteInputTokens")) or 0
        details = _first(usage, ("prompt_tokens_details", "input_tokens_details")) or {}
        included = details.get("cached_tokens") or usage.get("cachedContentTokenCount")
        reply.input_tokens = int(read if "prompt_tokens" in usage else read + hits + writes)
        reply.cached_tokens, reply.cache_write_tokens = int(included or hits), int(writes)
    if written := (_first(usage, _OUTPUTS) or 0) + (usage.get("thoughtsTokenCount") or 0):
        reply.output_tokens = int(written)


def _first(fields: Json, keys: tuple[str, ...]) -> Any:
    return next(filter(None, map(fields.get, keys)), None)


class StreamedReply:
    def __init__(self, events: Lines | AwsFrames) -> None:
        self._events = events
        #: Whether the event that ends the reply has come. A client may read no further.
        self.is_over = False
        self._reply = Completion(Message("assistant"))
        self._is_whole = False
        self._text: list[str] = []
        #: These are each call's id, name and pieces of arguments, by its index.
        self._calls: dict[object, tuple[str | None, str, list[str]]] = {}
        #: This text, with reasoning and arguments, has been read and not yet returned.
        self._new: list[str] = []
        self._unread: list[bytes] = []

    def feed(self, chunk: bytes) -> str | None:
        """Return None if a chunk has no content, and otherwise any text not yet returned.

        Chunks that plainly bring more text are parsed in batches, which is several times quicker.
        """
        can_wait = len(self._unread) < _MOST_UNREAD and self._events.is_whole(chunk)
        if can_wait and _has_text(chunk) and not _may_be_last(chunk):
            self._unread.append(chunk)
            return ""
        self._catch_up()
        known = len(self._new)
        self.read(self._events.feed(chunk))
        if len(self._new) == known and not self._events.is_within_data:
            return None
        text, self._new = "".join(self._new), []
        return text

    def _catch_up(self) -> None:
        if self._unread:
            unread, self._unread = b"".join(self._unread), []
            self.read(self._events.feed(unread))

    def read(self, events: list[Any]) -> None:
        for event in events:
            if event is DONE:
                self.is_over = True
            elif "choices" in event or "candidates" in event:
                self._read_choices(event)
            elif "type" in event:
                self._read_typed(event["type"], event)
            else:
                self._read_plain(event)

    def completion(self) -> Completion:
        self._catch_up()
        self.read(self._events.flush())
        message = self._reply.message
        if not self._is_whole:
            message.text = "".join(self._text)
            calls = self._calls.values()
            message.calls += [call_of(name, "".join(parts), id) for id, name, parts in calls]
        return self._reply

    def _read_choices(self, event: Json) -> None:
        """Read a chunk of OpenAI's chat completions, or of Gemini."""
        if event.get("usage") or "usageMetadata" in event:
            _read_usage(event, self._reply)
        for choice in event.get("choices") or event.get("candidates") or ():
            delta = choice.get("delta") or {"content": choice.get("text")}
            if choice.get("index"):  # Only the first choice is kept.
                self._note(any(value for key, value in delta.items() if key != "role"))
                continue
            if "content" in choice:
                self._add_message({"role": "model", **choice["content"]})
            else:
                self._add_delta(delta)
            if any(map(choice.get, _FINISHES)):
                self._note(_read_finish(choice, self._reply))

    def _read_typed(self, kind: str, event: Json) -> None:
        """Read an event of Anthropic's messages or of OpenAI's Responses."""
        if kind == "message_start":
            _read_usage(event["message"], self._reply)
            self._reply.output_tokens = None  # It is only the count so far.
        elif kind == "content_block_start":
            self._start_block(event["index"], event["content_block"])
        elif kind == "content_block_delta":
            self._add_delta(event["delta"], event["index"])
        elif kind == "message_delta":
            self._note(_read_finish(event["delta"], self._reply))
            _read_usage(event, self._reply)
        elif kind == "message_stop":
            self.is_over = True
        elif kind in _LAST_RESPONSE_EVENTS:
            self._is_whole = self.is_over = True
            _read_whole(event["response"], self._reply)
        elif kind == "response.output_text.delta":
            self._add_text(event["delta"])
        elif kind.startswith("response.") and isinstance(event.get("delta"), str):
            self._note(event["delta"])
        elif kind not in _NO_CONTENT:
            self._note_unreadable(kind)

    def _read_plain(self, event: Json) -> None:
        """Read a line of Ollama's, or an event of Bedrock's Converse."""
        _read_usage(event, self._reply)
        self._note(_read_finish(event, self._reply))
        if "done" in event:
            self.is_over = bool(event["done"])
            self._add_message(event.get("message") or ("assistant", event.get("response")))
            self._note(event.get("thinking") or (event.get("message") or {}).get("thinking"))
        elif call := (event.get("start") or {}).get("toolUse"):
            self._add_call(event["contentBlockIndex"], call["toolUseId"], call["name"], "")
        elif "delta" in event:
            self._add_delta(event["delta"], event["contentBlockIndex"])
        elif event and not event.keys() & {"role", "contentBlockIndex", "stopReason", "usage"}:
            self._note_unreadable("event")

    def _start_block(self, index: int, block: Json) -> None:
        if block["type"].endswith("tool_use"):
            self._add_call(index, block["id"], block["name"], "")
        elif block["type"] == "text":
            self._add_text(block["text"])
        elif block["type"] != "thinking":
            self._note_unreadable(block["type"])

    def _add_delta(self, delta: Json, index: int = 0) -> None:
        for key, value in delta.items():
            if not value or key in ("role", "type"):
                continue
            if key in ("content", "text", "refusal") and isinstance(value, str):
                self._add_text(value)
            elif key == "tool_calls":
                for call in value:
                    function = call.get("function") or call.get("custom") or {}
                    arguments = function.get("arguments") or function.get("input")
                    place = call.get("index", call.get("id"))
                    self._add_call(place, call.get("id"), function.get("name"), arguments)
            elif key in ("partial_json", "toolUse"):
                self._add_call(index, None, None, value["input"] if key == "toolUse" else value)
            elif key in _REASONING or key == "reasoningContent":
                self._note(value)
            else:
                self._note_unreadable(key)

    def _add_message(self, value: object) -> None:
        """Add a piece that is a message in itself, whose calls are whole."""
        if message := read_message(value):
            self._add_text(message.text)
            self._reply.message.calls += message.calls
            self._reply.message.unreadable += message.unreadable
            parts = value.get("parts", ()) if isinstance(value, dict) else ()
            self._note(bool(message.calls) or any(part.get("thought") for part in parts))

    def _add_text(self, text: str) -> None:
        if text:
            self._text.append(text)
            self._new.append(text)

    def _add_call(self, index: object, id: str | None, name: str | None, piece: str | None) -> None:
        known = self._calls.get(index)
        if known and name and id and id != known[0]:  # Some servers give every call index 0.
            self._calls[object()] = self._calls.pop(index)
        self._calls.setdefault(index, (id, name or "", []))[2].append(piece or "")
        self._note(piece or bool(name))

    def _note(self, content: object) -> None:
        if content:
            self._new.append(content if isinstance(content, str) else "")

    def _note_unreadable(self, kind: str) -> None:
        self._new.append("")
        if not kind.startswith("response.") and kind not in self._reply.message.unreadable:
            self._reply.message.unreadable.append(kind)
