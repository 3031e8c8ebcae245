"""Splits the bytes of a response into its JSON events, wherever the chunks happen to end."""

from __future__ import annotations

import base64
import json
import struct
from typing import Any

#: This stands for data that is not JSON. It counts as content, so a live stream is never stopped.
UNREADABLE: dict[str, Any] = {"type": "unreadable"}
DONE: dict[str, Any] = {"type": "done"}

_KEEP_ALIVES = {b"ping", b"keepalive", b"keep-alive", b"heartbeat"}
_decode = json.JSONDecoder().raw_decode


def _parsed(data: bytes | bytearray) -> Any:
    try:
        return _decode(data.decode().lstrip())[0]
    except (ValueError, RecursionError):
        return DONE if data == b"[DONE]" else UNREADABLE


class Lines:
    """Server-sent events and JSON lines. Comments and keep-alive events are left out."""

    def __init__(self) -> None:
        self._rest = bytearray()
        self._name = b""

    @property
    def is_within_data(self) -> bool:
        """Whether an event has begun to arrive and not ended, as a large one may for long."""
        return len(self._rest) > 256

    def is_whole(self, chunk: bytes) -> bool:
        """Tell whether the next chunk holds only whole lines."""
        return not self._rest and chunk.endswith(b"\n")

    def feed(self, chunk: bytes) -> list[Any]:
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if not end:
            self._rest += chunk
            return []
        lines = (bytes(self._rest) + chunk[:end]).splitlines()
        self._rest[:] = chunk[end:]
        events = []
        for line in filter(None, lines):
            field, _, value = line.partition(b":")
            if field == b"data":
                value = value.strip()
                if value and self._name not in _KEEP_ALIVES and value not in _KEEP_ALIVES:
                    events.append(_parsed(value))
                self._name = b""
            elif field == b"event":
                self._name = value.strip()
            elif field.strip() and field not in (b"id", b"retry"):
                events.append(_parsed(line))
        return events

    def flush(self) -> list[Any]:
        return self.feed(b"\n")


class AwsFrames:
    """Amazon's binary event stream, in which Bedrock answers."""

    is_within_data = False
    _PRELUDE, _CHECKSUM = 12, 4

    def __init__(self) -> None:
        self._rest = b""

    def is_whole(self, chunk: bytes) -> bool:
        return False

    def feed(self, chunk: bytes) -> list[Any]:
        self._rest += chunk
        events = []
        while len(self._rest) >= self._PRELUDE:
            length, headers = struct.unpack_from(">II", self._rest)
            if length < self._PRELUDE + self._CHECKSUM:
                raise ValueError("The frame is too short.")
            if len(self._rest) < length:
                break
            event = _parsed(self._rest[self._PRELUDE + headers : length - self._CHECKSUM])
            # InvokeModel wraps the events of the model's own API.
            events.append(_parsed(base64.b64decode(event["bytes"])) if "bytes" in event else event)
            self._rest = self._rest[length:]
        return events

    def flush(self) -> list[Any]:
        return []
