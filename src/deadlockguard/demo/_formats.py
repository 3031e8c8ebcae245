"""How the loopback provider writes one answer in each API."""

import itertools
import json
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    id: str
    model: str
    text: str
    calls: Sequence[tuple[str, str, str]]
    """Each call's id, name and arguments."""
    finish: str
    usage: tuple[int, int] | None


class Format(ABC):
    """A stream is `opening`, then `word` for each word, then `closing`."""

    stream_type = "text/event-stream"

    def __init__(self, answer: Answer) -> None:
        self.answer = answer

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def opening(self) -> Iterator[bytes]: ...

    @abstractmethod
    def word(self, text: str) -> bytes: ...

    @abstractmethod
    def closing(self) -> Iterator[bytes]: ...

    def keepalive(self) -> bytes:
        return b": keep-alive\n\n"


def format_for(path: str, answer: Answer) -> Format:
    formats: dict[str, type[Format]] = {
        "messages": _Messages,
        "responses": _Responses,
        "converse": _Converse,
        "converse-stream": _Converse,
        "generateContent": _Gemini,
        "streamGenerateContent": _Gemini,
    }
    return formats.get(_operation(path), _Chat)(answer)


def asks_for_stream(path: str) -> bool:
    """Bedrock and Gemini say this in the path, where the others say it in the body."""
    return _operation(path) in ("converse-stream", "streamGenerateContent")


def _operation(path: str) -> str:
    return urlsplit(path).path.rpartition("/")[2].rpartition(":")[2]


def _event(kind: str, /, **fields: Any) -> bytes:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


class _Chat(Format):
    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": self.answer.text}
        if self.answer.calls:
            message.update(content=self.answer.text or None, tool_calls=self._calls())
        choice = {"index": 0, "message": message, "finish_reason": self.answer.finish}
        return {**self._head("chat.completion"), "choices": [choice], **self._usage()}

    def opening(self) -> Iterator[bytes]:
        yield self._chunk({"role": "assistant", "content": ""})

    def word(self, text: str) -> bytes:
        return self._chunk({"content": text})

    def closing(self) -> Iterator[bytes]:
        for index, call in enumerate(self._calls()):
            function = call["function"]
            start = {**call, "index": index, "function": {**function, "arguments": ""}}
            rest = {"index": index, "function": {"arguments": function["arguments"]}}
            yield self._chunk({"tool_calls": [start]})
            yield self._chunk({"tool_calls": [rest]})
        yield self._chunk({}, self.answer.finish, **self._usage())
        yield b"data: [DONE]\n\n"

    def _head(self, kind: str) -> Json:
        return {"id": self.answer.id, "object": kind, "created": 1, "model": self.answer.model}

    def _chunk(self, delta: Json, finish: str | None = None, **more: Any) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        chunk = {**self._head("chat.completion.chunk"), "choices": [choice], **more}
        return f"data: {json.dumps(chunk)}\n\n".encode()

    def _calls(self) -> list[Json]:
        return [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in self.answer.calls
        ]

    def _usage(self) -> Json:
        if self.answer.usage is None:
            return {}
        read, written = self.answer.usage
        counts = {"prompt_tokens": read, "completion_tokens": written}
        return {"usage": {**counts, "total_tokens": read + written}}


class _Messages(Format):
    def whole(self) -> Json:
        blocks: list[Json] = [{"type": "text", "text": self.answer.text}] * bool(self.answer.text)
        blocks += [
            {"type": "tool_use", "id": id, "name": name, "input": json.loads(arguments)}
            for id, name, arguments in self.answer.calls
        ]
        return self._message(blocks, _stop_reason(self.answer))

    def opening(self) -> Iterator[bytes]:
        message = self._message([], None)
        if "usage" in message:
            message["usage"]["output_tokens"] = 1
        yield _event("message_start", message=message)
        yield _event("content_block_start", index=0, content_block={"type": "text", "text": ""})

    def word(self, text: str) -> bytes:
        return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def keepalive(self) -> bytes:
        return _event("ping")

    def closing(self) -> Iterator[bytes]:
        yield _event("content_block_stop", index=0)
        for index, (id, name, arguments) in enumerate(self.answer.calls, 1):
            block = {"type": "tool_use", "id": id, "name": name, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": arguments}
            yield _event("content_block_start", index=index, content_block=block)
            yield _event("content_block_delta", index=index, delta=delta)
            yield _event("content_block_stop", index=index)
        usage = {"usage": {"output_tokens": self.answer.usage[1]}} if self.answer.usage else {}
        yield _event("message_delta", delta={"stop_reason": _stop_reason(self.answer)}, **usage)
        yield _event("message_stop")

    def _message(self, content: list[Json], stop_reason: str | None) -> Json:
        message: Json = {"id": self.answer.id, "type": "message", "role": "assistant"}
        message.update(model=self.answer.model, content=content, stop_reason=stop_reason)
        if self.answer.usage:
            read, written = self.answer.usage
            message["usage"] = {"input_tokens": read, "output_tokens": written}
        return message


def _stop_reason(answer: Answer) -> str:
    reasons = {
        "stop": "end_turn",
        "tool_calls": "tool_use",
        "length": "max_tokens",
        "content_filter": "refusal",
    }
    return reasons.get(answer.finish, answer.finish)


class _Responses(Format):
    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self._numbers = itertools.count()
        self._place = {"item_id": f"msg_{answer.id}", "output_index": 0, "content_index": 0}

    def whole(self) -> Json:
        response = self._response("completed", self._items())
        reasons = {"length": "max_output_tokens", "content_filter": "content_filter"}
        if reason := reasons.get(self.answer.finish):
            response.update(status="incomplete", incomplete_details={"reason": reason})
        if self.answer.usage:
            read, written = self.answer.usage
            response["usage"] = {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            }
        return response

    def opening(self) -> Iterator[bytes]:
        yield self._event("created", response=self._response("in_progress", []))
        if self.answer.text:
            item = {**self._items()[0], "status": "in_progress", "content": []}
            yield self._event("output_item.added", output_index=0, item=item)
            yield self._event("content_part.added", **self._place, part=self._part(""))

    def word(self, text: str) -> bytes:
        return self._event("output_text.delta", **self._place, delta=text, logprobs=[])

    def closing(self) -> Iterator[bytes]:
        for index, item in enumerate(self._items()):
            if item["type"] == "message":
                text = self.answer.text
                yield self._event("output_text.done", **self._place, text=text, logprobs=[])
                yield self._event("content_part.done", **self._place, part=self._part(text))
            else:
                place, arguments = {"item_id": item["id"], "output_index": index}, item["arguments"]
                empty = {**item, "status": "in_progress", "arguments": ""}
                yield self._event("output_item.added", output_index=index, item=empty)
                yield self._event("function_call_arguments.delta", **place, delta=arguments)
                yield self._event(
                    "function_call_arguments.done", **place, name=item["name"], arguments=arguments
                )
            yield self._event("output_item.done", output_index=index, item=item)
        response = self.whole()
        yield self._event(response["status"], response=response)

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        return _event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _response(self, status: str, output: list[Json]) -> Json:
        head = {"id": f"resp_{self.answer.id}", "object": "response", "created_at": 1}
        settings = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        return {**head, **settings, "model": self.answer.model, "status": status, "output": output}

    def _part(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": []}

    def _items(self) -> list[Json]:
        items: list[Json] = []
        if self.answer.text:
            message = {"type": "message", "id": self._place["item_id"], "role": "assistant"}
            items.append({**message, "content": [self._part(self.answer.text)]})
        items += [
            {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": a}
            for id, name, a in self.answer.calls
        ]
        return [{**item, "status": "completed"} for item in items]


class _Converse(Format):
    stream_type = "application/vnd.amazon.eventstream"

    def whole(self) -> Json:
        blocks: list[Json] = [{"text": self.answer.text}] * bool(self.answer.text)
        blocks += [
            {"toolUse": {"toolUseId": id, "name": name, "input": json.loads(arguments)}}
            for id, name, arguments in self.answer.calls
        ]
        message = {"role": "assistant", "content": blocks}
        return {"output": {"message": message}, "stopReason": self._stop_reason(), **self._usage()}

    def opening(self) -> Iterator[bytes]:
        yield _frame("messageStart", role="assistant")

    def word(self, text: str) -> bytes:
        return _frame("contentBlockDelta", contentBlockIndex=0, delta={"text": text})

    def keepalive(self) -> bytes:
        return self.word("")  # This API has no event of that kind.

    def closing(self) -> Iterator[bytes]:
        if self.answer.text:
            yield _frame("contentBlockStop", contentBlockIndex=0)
        for index, (id, name, arguments) in enumerate(self.answer.calls, bool(self.answer.text)):
            start, delta = {"toolUseId": id, "name": name}, {"input": arguments}
            yield _frame("contentBlockStart", contentBlockIndex=index, start={"toolUse": start})
            yield _frame("contentBlockDelta", contentBlockIndex=index, delta={"toolUse": delta})
            yield _frame("contentBlockStop", contentBlockIndex=index)
        yield _frame("messageStop", stopReason=self._stop_reason())
        yield _frame("metadata", **self._usage())

    def _stop_reason(self) -> str:
        is_filtered = self.answer.finish == "content_filter"
        return "content_filtered" if is_filtered else _stop_reason(self.answer)

    def _usage(self) -> Json:
        fields: Json = {"metrics": {"latencyMs": 1}}
        if self.answer.usage:
            read, written = self.answer.usage
            counts = {"inputTokens": read, "outputTokens": written}
            fields["usage"] = {**counts, "totalTokens": read + written}
        return fields


def _frame(kind: str, /, **fields: Any) -> bytes:
    """Return one message of Amazon's binary event stream, in which header type 7 is a string."""
    named = {b":event-type": kind.encode(), b":message-type": b"event"}
    headers = b"".join(
        struct.pack(">B", len(name)) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in named.items()
    )
    payload = json.dumps(fields).encode()
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    return _with_checksum(_with_checksum(lengths) + headers + payload)


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))


class _Gemini(Format):
    def whole(self) -> Json:
        return self._last([{"text": self.answer.text}] * bool(self.answer.text))

    def opening(self) -> Iterator[bytes]:
        yield from ()

    def word(self, text: str) -> bytes:
        return self._chunk(self._response([{"text": text}]))

    def keepalive(self) -> bytes:
        return b"\r\n"  # Google's SDK fails on a comment line.

    def closing(self) -> Iterator[bytes]:
        yield self._chunk(self._last([]))

    def _chunk(self, response: Json) -> bytes:
        return f"data: {json.dumps(response)}\r\n\r\n".encode()

    def _response(self, parts: list[Json], **more: Any) -> Json:
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **more}
        return {"candidates": [candidate], "responseId": self.answer.id}

    def _last(self, parts: list[Json]) -> Json:
        calls = [
            {"functionCall": {"name": name, "args": json.loads(arguments)}}
            for _, name, arguments in self.answer.calls
        ]
        reasons = {"length": "MAX_TOKENS", "content_filter": "SAFETY"}
        finish = reasons.get(self.answer.finish, "STOP")
        response = self._response([*parts, *calls] or [{"text": ""}], finishReason=finish)
        if self.answer.usage:
            read, written = self.answer.usage
            counts = {"promptTokenCount": read, "candidatesTokenCount": written}
            response["usageMetadata"] = {**counts, "totalTokenCount": read + written}
        return response
