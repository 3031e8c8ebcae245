"""Puts a reply that was logged as the chunks of its stream together again."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from deadlockguard._model.messages import Fields, fields_of, parsed
from deadlockguard._scan.formats.values import at, objects_at, text_at


def joined(response: object) -> object:
    """Return the whole response that chunks make up, and anything else as it is."""
    values = response
    if isinstance(response, str) and response.startswith(("data:", "event:")):
        values = [parsed(line[5:]) for line in response.split("\n") if line.startswith("data:")]
    chunks = objects_at({"chunks": values}, "chunks")
    if not chunks:
        return response
    if chunks[0].get("type") == "message_start":
        return _anthropic(chunks)
    if chunks[0].get("type") == "response.created":
        return chunks[-1].get("response") or response
    if "messageStart" in chunks[0]:
        return _anthropic([*map(_from_bedrock, chunks)])
    if "choices" in chunks[0]:
        return _openai(chunks)
    if "candidates" in chunks[0]:
        candidates = [first for chunk in chunks for first in objects_at(chunk, "candidates")[:1]]
        parts = [part for each in candidates for part in objects_at(each, "content.parts")]
        return {"role": "model", "parts": parts}
    return response


def _anthropic(events: list[Fields]) -> Fields:
    blocks: dict[str | None, dict[str, Any]] = defaultdict(dict)
    for event in events:
        index = text_at(event, "index")
        if started := fields_of(event.get("content_block")):
            blocks[index].update(started)
        for key, piece in (("text", "delta.text"), ("input", "delta.partial_json")):
            if text := text_at(event, piece):
                blocks[index][key] = f"{blocks[index].get(key) or ''}{text}"
    return {"role": "assistant", "content": list(blocks.values())}


def _from_bedrock(event: Fields) -> Fields:
    """Rewrite an event of Converse as Anthropic's, which builds up its blocks in the same way."""
    body = at(event, "contentBlockStart", "contentBlockDelta")
    text, call = at(body, "delta.text"), at(body, "start.toolUse")
    block = {"type": "text"} if text else at(body, "start")
    return {
        "index": at(body, "contentBlockIndex"),
        "content_block": {**call, "type": "tool_use"} if isinstance(call, dict) else block,
        "delta": {"text": text, "partial_json": at(body, "delta.toolUse.input")},
    }


def _openai(chunks: list[Fields]) -> Fields:
    deltas = [at(first, "delta") for chunk in chunks for first in objects_at(chunk, "choices")[:1]]
    calls: dict[str | None, dict[str, str]] = defaultdict(lambda: defaultdict(str))
    for piece in (piece for delta in deltas for piece in objects_at(delta, "tool_calls")):
        for key in ("id", "name", "arguments"):
            calls[text_at(piece, "index")][key] += text_at(piece, key, f"function.{key}") or ""
    text = "".join(text_at(delta, "content") or "" for delta in deltas)
    return {"role": "assistant", "content": text, "tool_calls": list(calls.values())}
