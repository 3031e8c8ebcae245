"""Reads OpenTelemetry spans that follow the GenAI or the OpenInference conventions.

A span may come in OTLP's JSON encoding, as the Python SDK's console exporter prints it, in a
download from Jaeger, or as a row of a Phoenix export. Its dotted attribute names are first turned
into nested objects, since both conventions flatten lists into names such as
`llm.input_messages.0.message.role`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from deadlockguard._model.messages import Fields, fields_of, parsed
from deadlockguard._scan.formats import tracing
from deadlockguard._scan.formats.values import at, objects_at, text_at
from deadlockguard._scan.records import Excerpt, Span

_MODEL_OPERATIONS = ("chat", "generate_content", "text_completion")
_MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("user", "assistant", "tool")}
_FAILED = ("ERROR", "STATUS_CODE_ERROR", 2)
_BATCHES = ("resourceSpans", "resource_spans", "batches")  # The last is Grafana Tempo's name.
_SPAN_KEYS = ("traceId", "trace_id", "context", "context.trace_id", "name")
_ADK = "gcp.vertex.agent"  # Google's ADK keeps the content of its GenAI spans under this name.


def read(record: Fields) -> Iterator[Span] | None:
    if objects_at(record, *_BATCHES):
        return _batch(record)
    if "operationName" in record and "traceID" in record:
        return _span(_jaeger(record))
    has_attributes = "attributes" in record or "span_kind" in record
    return _span(record) if has_attributes and any(key in record for key in _SPAN_KEYS) else None


def _batch(record: Fields) -> Iterator[Span]:
    for resource in objects_at(record, *_BATCHES):
        for scope in objects_at(
            resource, "scopeSpans", "scope_spans", "instrumentationLibrarySpans"
        ):
            for span in objects_at(scope, "spans"):
                yield from _span(span)


def _jaeger(span: Fields) -> Fields:
    def pairs(holder: Fields, key: str) -> Fields:
        return {str(pair.get("key")): pair.get("value") for pair in objects_at(holder, key)}

    tags, logs = pairs(span, "tags"), [pairs(log, "fields") for log in objects_at(span, "logs")]
    return {
        "trace_id": span["traceID"],
        "name": span["operationName"],
        "start_time": span.get("startTime"),
        "parent_id": span.get("references") or None,
        "status_code": tags.get("otel.status_code"),
        "attributes": tags,
        "events": [{"name": log.get("event"), "attributes": log} for log in logs],
    }


def _span(record: Fields) -> Iterator[Span]:
    span = _nested({**record, "attributes": _attributes(record), "events": None})
    attributes = span.get("attributes", {})
    events = objects_at(record, "events")
    trace = text_at(span, "traceId", "trace_id", "context.trace_id")
    start = text_at(span, "startTimeUnixNano", "start_time_unix_nano", "start_time") or ""
    is_root = not text_at(span, "parentSpanId", "parent_span_id", "parent_id")
    agent = text_at(attributes, "gen_ai.agent.name", "agent.name") or text_at(
        parsed(at(attributes, "metadata")), "lc_agent_name"
    )
    kind = at(attributes, "gen_ai.operation.name", "openinference.span.kind") or at(
        span, "span_kind"
    )
    if kind in ("execute_tool", "TOOL"):
        session = text_at(attributes, "gen_ai.conversation.id", "session.id")
        yield Span("tool", trace, start, is_root, _tool_call(span, events, agent), session)
    elif kind in (*_MODEL_OPERATIONS, "LLM") or (not kind and at(attributes, "gen_ai.request")):
        yield Span("model", trace, start, is_root, _model_call(attributes, events, agent))
    elif state := _gen_ai_call(attributes, events, agent) or tracing.final_state(
        at(attributes, "output.value"), at(attributes, "input.value")
    ):
        yield Span("state", trace, start, False, state)


def _tool_call(span: Fields, events: list[Fields], agent: str | None) -> list[Excerpt]:
    attributes = at(span, "attributes")
    error = None
    if at(span, "status.status_code", "status.code", "status_code") in _FAILED:
        error = text_at(span, "status.description", "status.message", "status_message") or ""
    bodies = {text_at(event, "name"): _attributes(event) for event in events}
    arguments = at(
        attributes, "gen_ai.tool.call.arguments", "input.value", f"{_ADK}.tool_call_args"
    )
    output = at(attributes, "gen_ai.tool.call.result", "output.value", f"{_ADK}.tool_response")
    return tracing.tool_call(
        text_at(attributes, "gen_ai.tool.name", "tool.name") or text_at(span, "name"),
        at(bodies.get("gen_ai.tool.message"), "content") if arguments is None else arguments,
        at(bodies.get("gen_ai.choice"), "message") if output is None else output,
        error,
        agent,
    )


def _model_call(attributes: Fields, events: list[Fields], agent: str | None) -> list[Excerpt]:
    """OpenInference's raw request is preferred, since its flattened copy may be cut short."""
    if call := _gen_ai_call(attributes, events, agent):
        return call
    request = parsed(at(attributes, "input.value", f"{_ADK}.llm_request"))
    response = at(attributes, "output.value") or at(
        parsed(at(attributes, f"{_ADK}.llm_response")), "content"
    )
    call = tracing.model_call(request, response, agent)
    prompt = objects_at(attributes, "llm.input_messages")
    if not prompt or (fields_of(request) and call and not call[0].entries[0].message.unreadable):
        return call
    reply = objects_at(attributes, "llm.output_messages")
    return tracing.model_call(
        [*map(_open_inference, prompt)], [*map(_open_inference, reply)], agent
    )


def _gen_ai_call(attributes: Fields, events: list[Fields], agent: str | None) -> list[Excerpt]:
    """The conventions have kept messages in attributes, in one event, and in an event each."""
    for source in (attributes, *(_nested(_attributes(event)) for event in events)):
        given = at(source, "gen_ai.input.messages", "gen_ai.prompt")
        reply = objects_at(source, "gen_ai.output.messages", "gen_ai.completion")
        if call := tracing.model_call(given, reply, agent):
            return call
    prompt = [
        {"role": _MESSAGE_EVENTS[name], "content": None, **_event_body(event)}
        for event in events
        if (name := text_at(event, "name")) in _MESSAGE_EVENTS
    ]
    has_content = any(at(message, "content", "tool_calls") for message in prompt)
    return tracing.model_call(prompt, None, agent) if has_content else []


def _event_body(event: Fields) -> Fields:
    body = _attributes(event)
    body = fields_of(parsed(body.get("gen_ai.event.content"))) or body
    content = objects_at(body, "content") or body.get("content")
    return {
        "content": content,
        "tool_calls": objects_at(body, "tool_calls"),
        "tool_call_id": body.get("id"),
    }


def _open_inference(item: Fields) -> Fields:
    """Rewrite a message of OpenInference as one of OpenAI, which it was modelled on."""
    message = fields_of(item.get("message")) or item
    calls = [at(call, "tool_call") for call in objects_at(message, "tool_calls")]
    if name := message.get("function_call_name"):
        calls.append({"name": name, "arguments": message.get("function_call_arguments_json")})
    blocks = [at(block, "message_content") for block in objects_at(message, "contents")]
    blocks = [block for block in blocks if at(block, "type") != "tool_use"]  # It is in the calls.
    return {**message, "content": message.get("content") or blocks or None, "tool_calls": calls}


def _attributes(record: Fields) -> Fields:
    attributes = parsed(record.get("attributes"))
    if isinstance(attributes, list):
        return {str(at(pair, "key")): _any_value(at(pair, "value")) for pair in attributes}
    return fields_of(attributes) or {}


def _any_value(value: object) -> object:
    """OTLP wraps each value in an object whose one key names its type."""
    if array := at(value, "arrayValue", "array_value"):
        return [_any_value(item) for item in objects_at(array, "values")]
    if pairs := at(value, "kvlistValue", "kvlist_value"):
        return _attributes({"attributes": objects_at(pairs, "values")})
    return next(iter((fields_of(value) or {}).values()), None)


def _nested(value: Any) -> Any:
    if isinstance(value, list):
        return [_nested(item) for item in value]
    if not isinstance(value, dict):
        return value
    groups: dict[str, Any] = {}
    for name, item in value.items():
        head, dot, rest = str(name).partition(".")
        if item is None:
            continue
        if not dot and not isinstance(item, dict):
            groups[head] = item
        elif isinstance(group := groups.setdefault(head, {}), dict):
            group.update({rest: item} if dot else item)
    if groups and all(map(str.isdecimal, groups)):
        return [_nested(groups[index]) for index in sorted(groups, key=int)]
    return {name: _nested(item) for name, item in groups.items()}
