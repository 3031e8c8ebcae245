"""Reads Langfuse's traces and observations, from its API, its web pages or its batch exports."""

from __future__ import annotations

from collections.abc import Iterator

from deadlockguard._model.messages import Fields, parsed
from deadlockguard._scan.formats import tracing
from deadlockguard._scan.formats.values import at, objects_at, text_at
from deadlockguard._scan.records import Span

_TYPES = (
    *("GENERATION", "TOOL", "SPAN", "EVENT", "AGENT", "CHAIN"),
    *("RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL"),
)
_OBSERVATION_KEYS = frozenset(("traceId", "trace_id", "input"))


def read(record: Fields) -> Iterator[Span] | None:
    if record.get("type") in _TYPES and not _OBSERVATION_KEYS.isdisjoint(record):
        return _observation(record, None)
    is_trace = (
        isinstance(record.get("observations"), list)
        or at(record, "trace.id") is not None
        or {"id", "timestamp", "input", "output"} <= record.keys()
        or ("input" in record and isinstance(at(record, "output.messages"), list))
    )
    return _trace(record) if is_trace else None


def _trace(record: Fields) -> Iterator[Span]:
    trace = at(record, "trace") or record
    id = text_at(trace, "id")
    if state := tracing.final_state(_decoded(trace, "output"), _decoded(trace, "input")):
        yield Span("state", id, text_at(trace, "timestamp") or "", True, state)
    if record.get("observations") and not objects_at(record, "observations"):
        yield Span("model", id, "", False, [])  # A list of traces gives only their ids.
    for observation in objects_at(record, "observations", "trace.observations"):
        yield from _observation(observation, id)


def _observation(observation: Fields, trace: str | None) -> Iterator[Span]:
    trace = text_at(observation, "traceId", "trace_id") or trace
    start = text_at(observation, "startTime", "start_time") or ""
    agent = text_at(_decoded(observation, "metadata"), "lc_agent_name")
    input, output = _decoded(observation, "input"), _decoded(observation, "output")
    kind = observation.get("type")
    is_root = bool(at(observation, "isRootObservation", "is_root_observation"))
    if kind == "GENERATION":
        yield Span(
            "model", trace, start, is_root, tracing.model_call(_prompt(input), output, agent)
        )
    elif kind == "TOOL":
        error = None
        if observation.get("level") == "ERROR":
            error = text_at(observation, "statusMessage", "status_message") or ""
        call = tracing.tool_call(text_at(observation, "name"), input, output, error, agent)
        yield Span(
            "tool", trace, start, is_root, call, text_at(observation, "sessionId", "session_id")
        )
    elif state := tracing.final_state(output, input):
        yield Span("state", trace, start, False, state)


def _decoded(record: object, key: str) -> object:
    """Most exports hold inputs and outputs as JSON text."""
    return parsed(at(record, key))


def _prompt(input: object) -> object:
    """Langfuse's LangChain handler appends the definition of each tool as a `tool` message."""
    if not isinstance(input, list):
        return input
    return [
        message
        for message in input
        if at(message, "role") != "tool"
        or at(message, "tool_call_id")
        or not isinstance(at(message, "content"), dict)
    ]
