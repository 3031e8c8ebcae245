"""Puts the spans of each trace in order, and reads each tool call from one source only.

Exports list spans in any order, often newest first, and mix their traces. So spans wait in a
temporary SQLite database until the input ends, which keeps memory bounded however many there are.

One call may be recorded three times: in the model's next prompt, in the graph's state, and as a
span of its own. Prompts are preferred, because they also tell the agents of one trace apart.
"""

from __future__ import annotations

import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter

from deadlockguard._scan.records import Excerpt, Span, unreadable

_PREFERENCE = {"model": 0, "state": 1, "tool": 2}
# Code that opens no span of its own leaves each call as a trace with nothing else in it. Such
# calls are grouped by their session.
_IN_ORDER = """
    WITH counted AS (
        SELECT id, trace, session, preference, start,
            is_root_call AND COUNT(*) OVER (PARTITION BY trace) = 1 AS is_alone
        FROM spans
    ), grouped AS (
        SELECT *, CASE WHEN is_alone THEN session ELSE trace END AS name FROM counted
    )
    SELECT name, id, is_alone FROM grouped
    ORDER BY MIN(start) OVER (PARTITION BY name), name, preference, start, id
"""
_HISTORY_ELSEWHERE = "request whose history is in another trace"
_COLUMNS = "id INTEGER PRIMARY KEY, trace, session, is_root_call, preference, start, span"


class Traces:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # SQLite deletes a database with no name on closing.
        self._database.execute(f"CREATE TABLE spans ({_COLUMNS})")

    def add(self, span: Span) -> None:
        # SQLite refuses text with half an emoji in it, which `ascii` escapes.
        row = (
            ascii(span.trace),
            ascii(span.session),
            span.is_root and span.kind != "state",
            _PREFERENCE[span.kind],
            ascii(span.start),
            pickle.dumps(span),
        )
        self._database.execute("INSERT INTO spans VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)

    def excerpts(self) -> Iterator[Excerpt]:
        for _, rows in groupby(self._database.execute(_IN_ORDER), itemgetter(0)):
            yield from _excerpts(self._load(id, is_alone) for _, id, is_alone in rows)

    def close(self) -> None:
        self._database.close()

    def _load(self, id: int, is_alone: bool) -> Span:
        (data,) = self._database.execute("SELECT span FROM spans WHERE id = ?", (id,)).fetchone()
        span: Span = pickle.loads(data)
        if is_alone and span.kind == "tool":
            span.trace = span.session
        return span


def _lacks_its_start(excerpt: Excerpt) -> bool:
    """The provider kept the history, and the tracer left out the id that leads back to it."""
    messages = (entry.message for entry in excerpt.entries if entry.message.role != "system")
    first = next(messages, None)
    return excerpt.kind == "history" and bool(first and first.results and excerpt.is_fragment)


def _excerpts(spans: Iterable[Span]) -> Iterator[Excerpt]:
    """`spans` are one trace or the lone calls of one session, with the preferred kinds first."""
    tools_read: set[str] = set()
    read: set[str] = set()
    empty: set[str] = set()
    has_answer, trace = False, None
    for kind, of_kind in groupby(spans, lambda span: span.kind):
        known = frozenset(tools_read)
        for place, span in enumerate(of_kind):
            (read if span.excerpts else empty).add(kind)
            is_first, trace = not place or span.trace != trace, span.trace
            if kind == "model" and is_first and any(map(_lacks_its_start, span.excerpts)):
                yield Excerpt([unreadable(_HISTORY_ELSEWHERE)], "new", span.trace)
            for excerpt in span.excerpts:
                tools = {call.name for entry in excerpt.entries for call in entry.message.calls}
                has_answer |= any(entry.message.role == "assistant" for entry in excerpt.entries)
                is_node_output = kind == "state" and place and excerpt.is_fragment
                if (not known or tools - known) and not is_node_output:
                    tools_read |= tools
                    yield _labelled(excerpt, span)
    # A question and its final answer say nothing about the calls that were made between them.
    if empty and read <= {"state"} and not tools_read:
        yield Excerpt([unreadable("span with no readable content")], "new", span.trace)
    elif read == {"state"} and not has_answer:
        yield Excerpt([unreadable("trace with only its input")], "new", span.trace)


def _labelled(excerpt: Excerpt, span: Span) -> Excerpt:
    if excerpt.kind == "history" or excerpt.conversation is None:
        excerpt.conversation = span.trace
    if span.kind == "tool":
        excerpt.channel = "tool spans"
    return excerpt
