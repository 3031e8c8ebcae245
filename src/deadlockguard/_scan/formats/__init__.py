"""Tells the formats apart, one record at a time, and refuses what is none of them.

Each module's `read` returns None for a record that is not of its family. A file need not say what
it is, and may mix formats.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from deadlockguard._model.messages import Fields, fields_of, parsed
from deadlockguard._scan.formats import (
    bedrock,
    chat,
    crewai,
    langfuse,
    langgraph,
    langsmith,
    otel,
    requests,
)
from deadlockguard._scan.formats.values import conversation_of, described, plain
from deadlockguard._scan.records import BadInput, Excerpt, Record

SUPPORTED = (
    'scan reads {"agent_id", "output"} entries; messages and request logs of OpenAI, Anthropic, '
    "Bedrock Converse, Gemini and LangChain; LangGraph's state and its values and updates "
    "streams; LangSmith and Langfuse exports; OpenTelemetry GenAI and OpenInference spans; "
    "and CrewAI's log files"
)

# The formats with the most telling keys come first, since almost anything may be a graph's state.
_READERS = (
    bedrock.read,
    langsmith.read,
    langfuse.read,
    otel.read,
    crewai.read,
    chat.read,
    requests.read,
)
#: APIs return a page of records under one of these keys.
_PAGES = ("data", "items", "runs", "traces", "spans", "conversations", "threads", "events")


class Reader:
    def __init__(self) -> None:
        self.records_read = 0
        self._has_updates = self._has_bare_record = False
        self._open_task: str | None = None

    def gaps(self) -> Iterator[str]:
        """Name what turns out to be unreadable only when the input has ended."""
        # A record with one key and no messages is a node's update only in a stream of updates.
        if self._has_bare_record and not self._has_updates:
            yield "record"
        if self._open_task is not None:
            yield "work of the last task, which did not complete"

    def read(self, value: object) -> Iterator[Record]:
        try:
            yield from self._read(value)
        except (TypeError, ValueError, RecursionError) as error:
            raise BadInput(f"entry {self.records_read + 1}: {error}") from error

    def _read(self, value: object) -> Iterator[Record]:
        value = _unwrapped(value)
        records = _recognised(value)
        if records is not None:
            self._has_bare_record |= records == [] and _is_bare(value)
            self._open_task = crewai.task_left_open(fields_of(value) or {}, self._open_task)
            for record in records:
                self._has_updates |= isinstance(record, Excerpt) and record.kind == "update"
                yield record
            self.records_read += 1
            return
        for item in _items(value):
            yield from self._read(item)


def _is_bare(value: object) -> bool:
    fields = fields_of(value) or {}
    return len(fields) == 1 and "__interrupt__" not in fields and any(fields.values())


def _unwrapped(value: object) -> object:
    """A record may have been encoded twice, and CloudWatch gives it as the message of an event."""
    if isinstance(value, dict) and ("@message" in value or "ingestionTime" in value):
        value = value.get("@message") or value.get("message")
        if isinstance(value, str) and value.startswith(bedrock.FIRST_EVENT):
            return []
    return parsed(plain(value))


def _recognised(value: object) -> Iterable[Record] | None:
    fields = fields_of(value)
    if fields is None:
        records = langgraph.read_tuple(value)
        return chat.read_list(value) if records is None else records
    if chat.is_plain(fields):
        return chat.read(fields)
    has_messages = "messages" in fields
    for read in (requests.read,) if has_messages else _READERS:
        if (found := read(fields)) is not None:
            return found
    if has_messages or not _page(fields):
        return langgraph.read(fields)
    # A state may have a key such as `items` beside its messages.
    others = {key: value for key, value in fields.items() if key not in _PAGES}
    return langgraph.read_state(others, conversation_of(fields)) or None


def _page(fields: Fields) -> list[object] | None:
    pages = (fields.get(key) for key in _PAGES if not {"ns", "event"} & fields.keys())
    return next(
        (page for page in pages if isinstance(page, list) and page and fields_of(page[0])), None
    )


def _items(value: object) -> list[object]:
    fields = fields_of(value)
    if fields is None and isinstance(value, list):
        return value
    if fields is None:
        raise TypeError(f"expected an object, not {described(value)}. {SUPPORTED}")
    if page := _page(fields):
        return page
    keys = ", ".join(map(described, list(fields)[:6])) or "none"
    raise ValueError(
        f'it has no "agent_id", and is in no other known format (its keys: {keys}). {SUPPORTED}'
    )
