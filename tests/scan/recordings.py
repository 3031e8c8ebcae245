"""Writes one agent's laps as each tracer and log documents them.

A lap is a pair of a tool's arguments and its result. Each writer returns the records of a file.
"""

import json
from itertools import accumulate, pairwise

from tests.scan.providers import anthropic, bedrock, gemini, openai_chat, opentelemetry

LOOP = [({"order": "A-1"}, "Error: no such order.")] * 6
HEALTHY = [({"order": f"A-{n}"}, f"Order A-{n} was shipped.") for n in range(6)]


def history(laps, run="a", provider=openai_chat):
    """Return the messages after each lap."""
    steps = [provider(f"{run}{n}", "get_order", *lap) for n, lap in enumerate(laps)]
    return list(accumulate(steps, initial=[{"role": "user", "content": f"Find orders, {run}."}]))


def start(n):
    return f"2026-01-01T10:00:{n:02}Z"


def chat_requests(laps, run):
    return [
        {"model": "m", "messages": [{"role": "system", "content": f"It is {start(n)}."}, *messages]}
        for n, messages in enumerate(history(laps, run))
    ]


def requests_with_responses(laps, run):
    steps = history(laps, run)
    return [
        {
            "request": {"model": "m", "messages": old},
            "response": {"choices": [{"message": new[-2]}]},
        }
        for old, new in pairwise(steps)
    ]


def trimmed_requests(laps, run):
    return [{"model": "m", "messages": [m[0], *m[1:][-4:]]} for m in history(laps, run)]


def anthropic_batch(laps, run):
    steps = history(laps, run, anthropic)
    return [{"custom_id": "1", "params": {"model": "m", "messages": each}} for each in steps]


def bedrock_invocations(laps, run):
    steps = history(laps, run, bedrock)
    return [{"modelId": "m", "input": {"inputBodyJson": {"messages": each}}} for each in steps]


def gemini_requests(laps, run):
    return [{"contents": each} for each in history(laps, run, gemini)]


def stored_responses(laps, run):
    """The provider keeps the history, so each request holds only the latest result."""
    request = {"model": "m", "input": "Find my orders."}
    for n, (arguments, result) in enumerate(laps):
        call = {"type": "function_call", "call_id": f"{run}{n}", "name": "get_order"}
        response = {
            "id": f"resp_{run}{n}",
            "output": [{**call, "arguments": json.dumps(arguments)}],
        }
        yield {"request": request, "response": response}
        output = {"type": "function_call_output", "call_id": f"{run}{n}", "output": result}
        request = {"model": "m", "previous_response_id": response["id"], "input": [output]}
    yield {"request": request}


def bare_histories(laps, run):
    return history(laps, run)


def messages_with_ids(laps, run):
    return [{**message, "conversation_id": run} for message in history(laps, run)[-1]]


def langsmith_runs(laps, run):
    """The API lists runs newest first, and each call is there as a prompt and as a tool's run."""
    common = {"trace_id": run, "parent_run_id": run}
    runs = [
        {**common, "run_type": "llm", "start_time": start(n), "inputs": {"messages": messages}}
        for n, messages in enumerate(history(laps, run))
    ]
    return [*runs, *langsmith_tree(laps, run)[0]["child_runs"]][::-1]


def langsmith_tree(laps, run):
    tool = {"run_type": "tool", "name": "get_order", "trace_id": run, "parent_run_id": run}
    children = [
        {**tool, "start_time": start(n), "inputs": arguments, "outputs": {"output": result}}
        for n, (arguments, result) in enumerate(laps)
    ]
    return [{"id": run, "run_type": "chain", "inputs": {"input": "Go."}, "child_runs": children}]


def langfuse_page(laps, run):
    definition = {
        "role": "tool",
        "content": {"type": "function", "function": {"name": "get_order"}},
    }
    common = {"type": "GENERATION", "traceId": run, "output": None}
    observations = [
        {**common, "startTime": start(n), "input": json.dumps([*messages, definition])}
        for n, messages in enumerate(history(laps, run))
    ]
    return [{"data": observations[::-1], "meta": {}}]


def langfuse_download(laps, run):
    observations = [
        {"type": "TOOL", "name": "get_order", "input": json.dumps(arguments), "output": result}
        for arguments, result in laps
    ]
    return [{"trace": {"id": run, "input": "Go."}, "observations": observations}]


def otlp(run, attributes_of_each, events_of_each=None):
    def pairs(attributes):
        return [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]

    spans = [
        {
            "traceId": run,
            "parentSpanId": "01",
            "startTimeUnixNano": str(1_700_000_000_000_000_000 + n),
            "attributes": pairs(attributes),
            "events": [
                {"name": name, "attributes": pairs(body)}
                for name, body in (events_of_each[n] if events_of_each else ())
            ],
        }
        for n, attributes in enumerate(attributes_of_each)
    ]
    return [{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}]


def gen_ai_chat(laps, run):
    steps = history(laps, run, opentelemetry)
    chat = {"gen_ai.operation.name": "chat"}
    return otlp(run, [{**chat, "gen_ai.input.messages": json.dumps(each)} for each in steps])


def gen_ai_tools(laps, run):
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "get_order"}
    calls = [
        {**tool, "gen_ai.tool.call.arguments": json.dumps(given), "gen_ai.tool.call.result": result}
        for given, result in laps
    ]
    return otlp(run, calls)


def gen_ai_events(laps, run):
    def event(message):
        if message["role"] == "assistant":
            return "gen_ai.assistant.message", {"tool_calls": json.dumps(message["tool_calls"])}
        body = {"content": json.dumps(message["content"]), "id": message.get("tool_call_id", "")}
        return f"gen_ai.{message['role']}.message", body

    events = [list(map(event, messages)) for messages in history(laps, run)]
    return otlp(run, [{"gen_ai.operation.name": "chat"}] * len(events), events)


def flattened(laps, run, user, call, result):
    attributes = {key.format(0): value for key, value in user.items()}
    yield dict(attributes)
    for n, (arguments, output) in enumerate(laps):
        values = {"id": f"{run}{n}", "arguments": json.dumps(arguments), "output": output}
        for place, fields in ((2 * n + 1, call), (2 * n + 2, result)):
            attributes |= {k.format(place): v.format(**values) for k, v in fields.items()}
        yield dict(attributes)


def gen_ai_indexed(laps, run):
    at = "gen_ai.prompt.{}."
    user = {"gen_ai.request.model": "m", at + "role": "user", at + "content": run}
    call = {
        at + "role": "assistant",
        at + "tool_calls.0.id": "{id}",
        at + "tool_calls.0.name": "get_order",
        at + "tool_calls.0.arguments": "{arguments}",
    }
    result = {at + "role": "tool", at + "tool_call_id": "{id}", at + "content": "{output}"}
    return otlp(run, flattened(laps, run, user, call, result))


def open_inference_attributes(laps, run):
    at = "llm.input_messages.{}.message."
    user = {"openinference.span.kind": "LLM", at + "role": "user", at + "content": run}
    call = {
        at + "role": "assistant",
        at + "tool_calls.0.tool_call.id": "{id}",
        at + "tool_calls.0.tool_call.function.name": "get_order",
        at + "tool_calls.0.tool_call.function.arguments": "{arguments}",
    }
    result = {
        at + "role": "tool",
        at + "tool_call_id": "{id}",
        at + "contents.0.message_content.type": "text",
        at + "contents.0.message_content.text": "{output}",
    }
    return flattened(laps, run, user, call, result)


def open_inference(laps, run):
    return otlp(run, open_inference_attributes(laps, run))


def phoenix_rows(laps, run):
    return [
        {"context.trace_id": run, "span_kind": "LLM", "parent_id": "01", "start_time": start(n)}
        | {f"attributes.{key}": value for key, value in attributes.items()}
        for n, attributes in enumerate(open_inference_attributes(laps, run))
    ]


WRITERS = [
    chat_requests,
    requests_with_responses,
    trimmed_requests,
    anthropic_batch,
    bedrock_invocations,
    gemini_requests,
    stored_responses,
    bare_histories,
    messages_with_ids,
    langsmith_runs,
    langsmith_tree,
    langfuse_page,
    langfuse_download,
    gen_ai_chat,
    gen_ai_tools,
    gen_ai_events,
    gen_ai_indexed,
    open_inference,
    phoenix_rows,
]
