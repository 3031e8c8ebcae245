"""Reads LangSmith's runs, one to a record or nested under `child_runs`."""

from __future__ import annotations

from collections.abc import Iterator

from deadlockguard._model.messages import Fields, fields_of, parsed
from deadlockguard._scan.formats import tracing
from deadlockguard._scan.formats.values import at, objects_at, text_at
from deadlockguard._scan.records import Span


def read(record: Fields) -> Iterator[Span] | None:
    # The download of a single run in LangSmith's web pages has no type.
    is_run = "run_type" in record or (
        "inputs" in record and tracing.final_state(record.get("outputs"))
    )
    return _spans(record, text_at(record, "id", "run_id"), None) if is_run else None


def _spans(run: Fields, trace: str | None, parent: Fields | None) -> Iterator[Span]:
    trace = text_at(run, "trace_id") or trace
    start = text_at(run, "start_time", "dotted_order") or ""
    is_root = parent is None and not run.get("parent_run_id")
    metadata = at(parsed(run.get("extra")), "metadata") or at(run, "metadata", "custom_metadata")
    agent = text_at(metadata, "lc_agent_name")
    inputs, outputs = parsed(run.get("inputs")), parsed(run.get("outputs"))
    kind = run.get("run_type")
    if kind in ("llm", "chat_model"):
        yield Span("model", trace, start, is_root, tracing.model_call(inputs, outputs, agent))
    elif kind == "tool":
        output = _bare(outputs, "output")
        arguments = inputs if inputs == {} and outputs else _bare(inputs, "input")
        name, error = text_at(run, "name"), text_at(run, "error")
        call = tracing.tool_call(name, arguments, output, error, agent)
        thread = text_at(metadata, "thread_id", "session_id", "conversation_id")
        yield Span("tool", trace, start, is_root, call, thread)
    elif parent is None and (state := tracing.final_state(outputs, inputs)):
        yield Span("state", trace, start, is_root, state)
    for child in objects_at(run, "child_runs"):
        yield from _spans(child, trace, run)


def _bare(value: object, key: str) -> object:
    """LangSmith wraps what is not an object under one key, and hides content as an empty object."""
    fields = fields_of(value)
    if fields is None or fields.keys() - {key}:
        return value
    return fields.get(key)
