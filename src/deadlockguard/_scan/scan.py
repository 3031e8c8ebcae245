"""Finds loops, wait cycles and divergence in a recording.

`formats` turns each record into excerpts, `traces` orders those that came as spans, `histories`
sorts their entries into conversations, and each `Conversation` is judged apart.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import closing
from datetime import timedelta
from typing import Any

from deadlockguard._loops.circling import Likeness
from deadlockguard._loops.embeddings import Model, ModelError
from deadlockguard._model.messages import fields_of
from deadlockguard._scan.conversation import Conversation
from deadlockguard._scan.formats import SUPPORTED, Reader
from deadlockguard._scan.formats.values import plain
from deadlockguard._scan.histories import Histories
from deadlockguard._scan.matrix import similarity_matrix
from deadlockguard._scan.meaning import Meaning
from deadlockguard._scan.progress import Progress
from deadlockguard._scan.records import BadInput, Excerpt, OutOfTime, Span, unreadable
from deadlockguard._scan.traces import Traces
from deadlockguard._scan.verdict import Coverage, Verdict

# These are shares of the budget.
READING = 0.9  # Reading stops here.
_READING_SPANS = 0.65  # Spans are judged only after the last is read, so their reading stops here.
_EMBEDDING = 0.5  # The model may use this much, its loading included.
_SKIMMING = 0.5  # From here on, long turns are read only at their ends.
_JUDGING = 0.95  # The rest is for the answer.


def scan(
    entries: Iterable[Any],
    *,
    objective: str | None = None,
    semantic: Model | None = None,
    budget: float | timedelta = 10.0,
) -> Verdict:
    """Read a recording once, and say whether the agents in any of its conversations are stuck.

    `entries` are messages of any provider, requests, LangGraph states or chunks, spans, or
    `{"agent_id", "state", "output", "blocked_on"}` dicts. `semantic` is True, False, a model's name
    or folder, or a LangChain `Embeddings`; left out, the default model is used if it can be.
    `budget` is in seconds. Input in no known format raises a `ValueError`.
    """
    seconds = budget.total_seconds() if isinstance(budget, timedelta) else budget
    if not seconds > 0:
        raise ValueError(f"budget must be more than 0 seconds, not {budget!r}")
    if fields_of(plain(entries)) is not None or hasattr(entries, "_asdict"):
        entries = [entries]
    if isinstance(entries, str | bytes) or not isinstance(entries, Iterable):
        raise BadInput(f"expected a list of entries, not {type(entries).__name__}")
    began = time.monotonic()
    progress = Progress(began + seconds * _SKIMMING, began + seconds * _JUDGING)
    coverage = progress.coverage
    likeness = _likeness(semantic, coverage, seconds * _EMBEDDING, began + seconds * READING)
    histories = Histories(lambda: Conversation(progress, objective, likeness))
    try:
        _read(entries, histories, coverage, began, seconds)
    except OutOfTime:
        coverage.read_to_end = False
    histories.close()
    turns = progress.latest_turns()
    matrix = similarity_matrix(turns, likeness, coverage, began + seconds * _JUDGING)
    return progress.verdict(matrix)


def _read(
    values: Iterable[Any], histories: Histories, coverage: Coverage, began: float, seconds: float
) -> None:
    reader, share, has_records = Reader(), READING, False
    with closing(Traces()) as traces:
        try:
            for value in values:
                for record in reader.read(value):
                    has_records = True
                    if isinstance(record, Span):
                        traces.add(record)
                        share = _READING_SPANS
                    else:
                        histories.add(record)
                if time.monotonic() > began + seconds * share:
                    raise OutOfTime
        except OutOfTime:
            coverage.read_to_end = False
        for excerpt in traces.excerpts():
            histories.add(excerpt)
    if reader.records_read and coverage.read_to_end and not has_records:
        raise BadInput(f"the input holds no messages and no tool calls. {SUPPORTED}")
    for gap in reader.gaps():
        histories.add(Excerpt([unreadable(gap)]))


def _likeness(
    model: Model | None, coverage: Coverage, allowance: float, deadline: float
) -> Likeness | None:
    if model is False:
        return None
    try:
        meaning = Meaning(True if model is None else model, coverage, allowance, deadline)
    except ModelError as error:
        if model is not None:
            raise
        coverage.notes.append(f"Only words were compared. {error}")
        return None
    return meaning.likeness if coverage.model else None
