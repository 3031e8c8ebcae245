import copy
import io
import json
import random
from itertools import chain, zip_longest

import pytest

import deadlockguard as dg
from deadlockguard._scan import histories
from deadlockguard._scan.formats import Reader
from deadlockguard._scan.records import BadInput
from deadlockguard._scan.stream import read_values
from tests.loops.talk import prose
from tests.scan import recordings
from tests.scan.providers import PROVIDERS, gemini, gemini_interactions
from tests.scan.recordings import HEALTHY, LOOP, WRITERS, history

CHAT = {"gen_ai.operation.name": "chat"}
HIDDEN = {"input.value": "__REDACTED__", "output.value": "__REDACTED__"}


def scan_bytes(data):
    file = io.BytesIO(data)
    return dg.scan(read_values(lambda: file.read(4096)), semantic=False)


def scan(records):
    """Scan records as a file of JSON Lines."""
    lines = (json.dumps(each, default=lambda value: value.model_dump()) for each in records)
    return scan_bytes("\n".join(lines).encode())


def interleaved(*files):
    return [record for record in chain(*zip_longest(*files)) if record is not None]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_every_provider_s_messages_are_judged_alike(provider):
    (finding,) = scan(history(LOOP, provider=provider)[-1]).findings
    assert finding.message.endswith("called get_order 6 times and got the same error")
    assert scan(history(HEALTHY, provider=provider)[-1]).status == "NORMAL"


@pytest.mark.parametrize("writer", WRITERS)
def test_each_call_is_counted_once(writer):
    laps = LOOP + LOOP[:1] * (writer is recordings.requests_with_responses)
    (finding,) = scan(writer(laps, "a")).findings
    assert finding.message.endswith("called get_order 6 times and got the same error")
    assert scan(writer(HEALTHY, "a")).status == "NORMAL"


@pytest.mark.parametrize("writer", WRITERS)
def test_conversations_are_judged_apart(writer):
    two_tries = [writer(LOOP[:2], f"run{n}") for n in range(12)]
    assert scan(interleaved(*two_tries)).status == "NORMAL"
    mixed = interleaved(writer(HEALTHY, "a"), writer(LOOP, "b"), writer(HEALTHY, "c"))
    assert len(scan(mixed).findings) == 1


def test_a_finding_names_its_conversation():
    verdict = scan(recordings.gen_ai_tools(HEALTHY, "a") + recordings.gen_ai_tools(LOOP, "b"))
    assert verdict.to_dict()["findings"][0]["conversation"] == "b"
    assert "(conversation b, entries 7, 8," in str(verdict)
    assert verdict.coverage.conversations == 2


def test_conversations_that_open_alike_are_still_judged_apart():
    def chat(n):
        greeting = {"role": "assistant", "content": "Hello, how may I help?"}
        thanks = {"role": "assistant", "content": "It is done. Is there anything else?"}
        return {"messages": [greeting, {"role": "user", "content": f"Close ticket {n}."}, thanks]}

    verdict = scan(map(chat, range(20)))
    assert (verdict.status, verdict.coverage.conversations) == ("NORMAL", 20)


def test_spans_with_no_parent_stay_with_the_others_of_their_trace():
    batches = [recordings.gen_ai_tools(LOOP[:2], f"run{n}")[0] for n in range(8)]
    without_parents = json.dumps(batches).replace("parentSpanId", "note")
    assert scan_bytes(without_parents.encode()).status == "NORMAL"


def test_conversations_under_one_key_are_not_taken_for_a_node_s_updates():
    conversations = [{"messages": history(LOOP[:2], f"run{n}")[-1]} for n in range(8)]
    assert scan([{"conversations": conversations}]).coverage.conversations == 8
    with pytest.raises(BadInput, match="examples"):
        scan([{"examples": conversations}])


def test_lines_that_hold_only_the_new_messages_are_one_conversation():
    messages = history(LOOP)[-1]
    assert scan({"messages": [message]} for message in messages).status == "DEADLOCK_DETECTED"


def cleared(messages):
    old = messages[:-2]
    return [{**m, "content": "[cleared]"} if m["role"] == "tool" else m for m in old] + messages[
        -2:
    ]


def reminded(messages):
    return [*messages, {"role": "user", "content": f"You have used {len(messages)} steps."}]


def dated(messages):
    return [{"role": "user", "content": f"It is 10:{len(messages)}. Go on."}, *messages[2:]]


@pytest.mark.parametrize(
    ("rewrite", "order"), [(cleared, list), (reminded, list), (dated, list), (dated, reversed)]
)
def test_a_history_that_is_rewritten_for_each_request_is_one_conversation(rewrite, order):
    def requests(laps):
        histories = order(history(laps, run="Xq3vT8mB1kLw9ZpR"))
        return [{"model": "m", "messages": rewrite(messages)} for messages in histories]

    (finding,) = scan(requests(LOOP)).findings
    assert "6 times" in finding.message
    assert scan(requests(LOOP[:3] + HEALTHY)).status == "NORMAL"


def test_trimmed_requests_with_the_newest_first_are_not_called_normal():
    requests = recordings.trimmed_requests(LOOP, run="Xq3vT8mB1kLw9ZpR")
    assert scan(requests).status == "DEADLOCK_DETECTED"
    verdict = scan(reversed(requests))
    assert verdict.status == "INCOMPLETE"
    assert "oldest first" in str(verdict)


def test_the_same_system_prompt_starts_another_conversation():
    opening = {"role": "system", "content": "Be brief."}
    verdict = scan([opening, *history(LOOP[:1])[-1]] * 12)
    assert (verdict.status, verdict.coverage.conversations) == ("NORMAL", 12)


def test_a_state_may_have_items_beside_its_messages():
    assert scan([{"chat": history(LOOP)[-1], "items": [{"sku": 1}]}]).findings


def invocation(**fields):
    return {"schemaType": "ModelInvocationLog", "modelId": "amazon.nova-lite-v1:0", **fields}


def test_bedrock_s_logs_as_cloudwatch_gives_them():
    records = [
        invocation(errorCode="ThrottlingException"),
        invocation(
            modelId="amazon.titan-embed-text-v2:0", input={"inputBodyJson": {"inputText": 1}}
        ),
        *(invocation(**record) for record in recordings.bedrock_invocations(HEALTHY, "a")),
    ]
    messages = ["Permissions are correctly set for Amazon Bedrock logs.", *map(json.dumps, records)]
    verdict = scan([{"events": [{"ingestionTime": 1, "message": each} for each in messages]}])
    assert verdict.status == "NORMAL"
    assert verdict.coverage.entries_read > 2 * len(HEALTHY)


def test_embeddings_in_a_request_log_are_passed_over():
    embedding = {"model": "text-embedding-3-small", "input": ["a", "b"]}
    assert scan([embedding, *recordings.chat_requests(LOOP, "a")]).findings


def test_the_calls_that_gemini_s_sdk_made_are_read_from_its_response():
    answer = {"content": {"role": "model", "parts": [{"text": "I could not find it."}]}}
    calls = history(LOOP, provider=gemini)[-1]
    assert scan([{"candidates": [answer], "automatic_function_calling_history": calls}]).findings


def test_gemini_s_replies_may_be_empty():
    replies = [{"content": {"role": "model"}}, {"finishReason": "SAFETY"}]
    assert scan({"candidates": [reply]} for reply in replies).status == "NORMAL"


def test_gemini_s_interactions_are_linked_by_their_ids():
    def exchanges():
        given = {"input": "Find my orders."}
        for n, lap in enumerate(LOOP):
            *steps, result = gemini_interactions(f"c{n}", "get_order", *lap)
            response = {"id": f"i{n}", "status": "requires_action", "steps": steps}
            yield {"request": {"model": "m", **given}, "response": response}
            given = {"input": [result], "previous_interaction_id": f"i{n}"}

    (finding,) = scan(exchanges()).findings
    assert finding.message.endswith("called get_order 5 times and got the same error")


def test_the_chunks_of_one_reply_are_one_turn():
    contents = ({"role": "model", "parts": [{"text": prose(n)}]} for n in (0, 0, 0, 1, 2, 3))
    chunks = ({"responseId": "a", "candidates": [{"content": each}]} for each in contents)
    assert scan(chunks).status == "NORMAL"


def anthropic_events(name, halves):
    block = {"type": "tool_use", "id": "z", "name": name, "input": {}}
    pieces = ({"index": 0, "delta": {"partial_json": half}} for half in halves)
    return [{"type": "message_start"}, {"index": 0, "content_block": block}, *pieces]


def bedrock_events(name, halves):
    start = {"contentBlockIndex": 0, "start": {"toolUse": {"toolUseId": "z", "name": name}}}
    deltas = ({"contentBlockIndex": 0, "delta": {"toolUse": {"input": half}}} for half in halves)
    pieces = ({"contentBlockDelta": delta} for delta in deltas)
    return [{"messageStart": {"role": "assistant"}}, {"contentBlockStart": start}, *pieces]


def openai_chunks(name, halves):
    functions = [{"name": name}, *({"arguments": half} for half in halves)]
    deltas = ({"tool_calls": [{"index": 0, "function": each}]} for each in functions)
    return "".join(f"data: {json.dumps({'choices': [{'delta': each}]})}\n\n" for each in deltas)


@pytest.mark.parametrize("streamed", [anthropic_events, bedrock_events, openai_chunks])
def test_a_streamed_response_is_put_together(streamed):
    arguments = json.dumps(LOOP[0][0])
    record = {
        "request": {"messages": []},
        "response": streamed("get", [arguments[:5], arguments[5:]]),
    }
    (excerpt,) = Reader().read(record)
    assert [str(call) for call in excerpt.reply[0].message.calls] == [f"get({arguments})"]


def test_jaeger_s_download_of_google_adk_s_spans():
    def span(n, arguments, result):
        tags = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "get_order",
            "gcp.vertex.agent.tool_call_args": json.dumps(arguments),
            "gcp.vertex.agent.tool_response": json.dumps({"result": result}),
        }
        pairs = [{"key": key, "type": "string", "value": value} for key, value in tags.items()]
        return {"traceID": "a", "operationName": "execute_tool", "startTime": n, "tags": pairs}

    for laps, status in ((LOOP, "DEADLOCK_DETECTED"), (HEALTHY, "NORMAL")):
        spans = [span(n, *lap) for n, lap in enumerate(laps)]
        assert scan([{"data": [{"traceID": "a", "spans": spans}]}]).status == status


def test_a_loop_is_still_found_when_its_conversation_had_to_be_closed(monkeypatch):
    monkeypatch.setattr(histories, "MAX_OPEN", 2)
    others = [recordings.chat_requests(HEALTHY, f"run{n}") for n in range(3)]
    assert scan(interleaved(recordings.chat_requests(LOOP, "a"), *others)).findings


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([{"role": "assistant", "content": [{"type": "hologram"}]}] * 5, "hologram (5)"),
        ([{"type": "item_reference", "id": "msg_1"}], "item_reference"),
        (list(recordings.stored_responses(LOOP, "a"))[-1:], "previous response"),
        (recordings.otlp("a", [{"gen_ai.operation.name": "chat"}] * 9), "no readable content"),
        (recordings.otlp("a", [{"gen_ai.operation.name": "execute_tool"}] * 9), "no readable"),
        (
            [
                {"run_type": "chain", "id": "a", "inputs": {"messages": [["user", "Hello"]]}},
                {"run_type": "llm", "trace_id": "a", "parent_run_id": "a", "inputs": {}},
            ],
            "no readable content",
        ),
        ([{"run_type": "llm", "inputs": {"messages": [{"who": "me"}]}}], "unknown form"),
        ([{"run_type": "chain", "inputs": {"messages": [["user", "Hello"]]}}], "only its input"),
        ([{"type": "GENERATION", "input": "<truncated due to size exceeding limit>"}], "cut short"),
        (recordings.otlp("a", [CHAT | {"gen_ai.input.messages": '[{"role": "us'}]), "cut short"),
        (recordings.otlp("a", [{"openinference.span.kind": "LLM", **HIDDEN}]), "no readable"),
        (recordings.otlp("a", [{"openinference.span.kind": "TOOL", **HIDDEN}] * 9), "no readable"),
        ([{"id": "a", "input": "Hello", "observations": ["b", "c"]}], "no readable content"),
        ([invocation(input={"inputBodyS3Path": "s3://logs/a"})], "S3"),
    ],
)
def test_what_cannot_be_read_is_never_normal(records, cause):
    verdict = scan(records)
    assert verdict.status == "INCOMPLETE"
    assert cause in str(verdict)


@pytest.mark.parametrize(
    "data",
    [
        b'{"name": "shop", "version": "1.0"}',
        b'{"settings": {"colour": "red"}}',
        b'{"level": "info", "message": {"role": "user", "content": "Hello"}}',
        b"agent,output\na,b\n",
        b"2026-01-01 10:00:00 INFO started\n",
        b'{"traceId": "a", "attributes": {"http.method": "GET"}}',
    ],
)
def test_anything_else_is_refused_with_what_is_read(data):
    with pytest.raises(BadInput, match=r"scan reads .*LangSmith and Langfuse"):
        scan_bytes(data)


def test_a_crewai_log_whose_records_have_run_together_is_refused():
    line = '2026-01-01 10:00:00: task_name="a", task="b", agent="c", status="started"'
    with pytest.raises(BadInput, match="entry 1: the status of a task"):
        scan_bytes(f"{line} {line}".encode())


@pytest.mark.parametrize(
    ("events", "status"),
    [
        ("a started", "INCOMPLETE"),
        ("a started, a completed, b started", "INCOMPLETE"),
        ("a started, b started, a completed", "INCOMPLETE"),
        ("a started, b started, a completed, b completed", "NORMAL"),
        ("a started, a started, a completed", "NORMAL"),
        # CrewAI logs the start of a conditional task that it then skips.
        ("skipped started, b started, b completed", "NORMAL"),
    ],
)
def test_a_crewai_log_says_nothing_of_a_last_task_that_did_not_complete(events, status):
    verdict = scan(
        {"timestamp": "", "task": task, "agent": "Clerk", "status": event, "output": task}
        for task, event in map(str.split, events.split(", "))
    )
    assert verdict.status == status
    assert ("did not complete" in str(verdict)) == (status == "INCOMPLETE")


def test_messages_that_were_saved_as_strings_are_refused_with_the_remedy():
    with pytest.raises(BadInput, match="model_dump"):
        scan([{"messages": ["content='Hello' additional_kwargs={} id='1'"]}])


def test_a_damaged_record_gives_a_verdict_or_bad_input():
    chance = random.Random(0)
    files = [json.loads(json.dumps(list(writer(LOOP[:1], "a")))) for writer in WRITERS]
    refused = 0
    for records in map(copy.deepcopy, chance.choices(files, k=1500)):
        holder = records
        while True:
            key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (isinstance(holder[key], dict | list) and holder[key]) or chance.random() < 0.15:
                break
            holder = holder[key]
        holder[key] = chance.choice([None, 0, True, "", "\ud83d", [], [1], [[]], {}, {"a": []}])
        try:
            dg.scan(records, semantic=False)
        except BadInput:
            refused += 1
    assert 0 < refused < 1000


@pytest.mark.parametrize(("laps", "status"), [(LOOP, "DEADLOCK_DETECTED"), (HEALTHY, "NORMAL")])
class TestRealRecordings:
    @pytest.fixture
    def graph(self, laps):
        from langchain_core.messages import AIMessage
        from langchain_core.tools import tool
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode, tools_condition

        @tool
        def get_order(order: str) -> str:
            """Look an order up."""
            return next(result for arguments, result in laps if arguments["order"] == order)

        def clerk(state):
            n = len(state["messages"]) // 2
            calls = [
                {"name": "get_order", "args": lap[0], "id": f"c{n}"} for lap in laps[n : n + 1]
            ]
            return {"messages": AIMessage("One moment.", tool_calls=calls)}

        inner = StateGraph(MessagesState).add_node(clerk).add_node("tools", ToolNode([get_order]))
        inner.add_edge(START, "clerk").add_conditional_edges("clerk", tools_condition)
        outer = StateGraph(MessagesState).add_node(
            "team", inner.add_edge("tools", "clerk").compile()
        )
        outer.add_node("idle", lambda state: None).add_edge(START, "team").add_edge("team", "idle")
        return outer.compile(InMemorySaver()).with_config(configurable={"thread_id": "1"})

    @pytest.mark.parametrize("mode", ["values", "updates", ["values", "updates", "messages"]])
    @pytest.mark.parametrize("subgraphs", [False, True])
    def test_langgraph_s_streams(self, graph, status, mode, subgraphs):
        question = {"messages": [("user", "Find my orders.")]}
        chunks = list(graph.stream(question, stream_mode=mode, subgraphs=subgraphs))
        for verdict in (dg.scan(chunks, semantic=False), scan(chunks)):
            assert verdict.status == status
            assert all(" 6 times" in finding.message for finding in verdict.findings)

    def test_langgraph_s_state_and_its_history(self, graph, status):
        graph.invoke({"messages": [("user", "Find my orders.")]})
        config = {"configurable": {"thread_id": "1"}}
        state = graph.get_state(config)
        assert dg.scan(state, semantic=False).status == status
        assert scan([state]).status == scan([state._asdict()]).status == status
        assert dg.scan(graph.get_state_history(config), semantic=False).status == status

    def test_langsmith_s_runs(self, graph, status):
        from langchain_core.tracers.run_collector import RunCollectorCallbackHandler

        collector = RunCollectorCallbackHandler()
        graph.invoke({"messages": [("user", "Find my orders.")]}, {"callbacks": [collector]})
        verdict = dg.scan(collector.traced_runs, semantic=False)
        assert (verdict.status, verdict.coverage.conversations) == (status, 1)

    def test_spans_that_the_sdk_prints_with_no_parent(self, laps, status, monkeypatch):
        monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)
        sdk = pytest.importorskip("opentelemetry.sdk.trace")
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

        provider, out = sdk.TracerProvider(shutdown_on_exit=False), io.StringIO()
        provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=out)))
        tracer = provider.get_tracer("shop")
        for arguments, result in laps:
            attributes = {"input.value": json.dumps(arguments), "output.value": result}
            tracer.start_span(
                "get_order", attributes={"openinference.span.kind": "TOOL"} | attributes
            ).end()
        assert scan_bytes(out.getvalue().encode()).status == status

    @pytest.mark.parametrize("name", ["log.json", "log.txt"])
    def test_crewai_s_log_files(self, laps, status, name, tmp_path):
        files = pytest.importorskip("crewai.utilities.file_handler")
        log = files.FileHandler(str(tmp_path / name))
        task = {"task_name": None, "task": 'Find "my" orders,\nplease.', "agent": "Clerk\n"}
        for _, result in laps:
            log.log(**task, status="started")
            log.log(**task, status="completed", output=f'{result}\n\n- It said "so", twice.')
        verdict = scan_bytes((tmp_path / name).read_bytes())
        assert verdict.status == status
        assert verdict.culprit_agents == (["Clerk"] if verdict.findings else [])


def test_a_record_with_one_unknown_key_is_passed_over_only_in_a_stream_of_updates():
    asked, answered = {"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Yes?"}
    unknown = {"plan": {"step": "look"}}
    assert dg.scan([asked, unknown, answered], semantic=False).status == "INCOMPLETE"
    updates = [unknown, {"agent": {"messages": [answered]}}]
    assert dg.scan(updates, semantic=False).status == "NORMAL"


@pytest.mark.parametrize("parent", ["01", None])
def test_requests_that_continue_another_trace_are_not_called_normal(parent):
    """The provider keeps the history, and each span is a trace with one result in it."""
    spans = [
        recordings.otlp(f"trace{n}", [{**CHAT, "gen_ai.input.messages": json.dumps(each[-1:])}])[0]
        for n, each in enumerate(history(LOOP))
    ]
    for batch in spans:
        batch["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["parentSpanId"] = parent
    assert "history is in another trace" in str(scan(spans))
