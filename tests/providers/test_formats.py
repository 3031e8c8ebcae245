"""The APIs that the loopback provider does not speak, as their documentation gives them."""

import base64
import json
import random
import struct
from pathlib import Path

import pytest

from deadlockguard._providers.prompts import amended, api_of, read_prompt
from deadlockguard._providers.repetition import Repetition
from deadlockguard._providers.replies import reader_for


def sse(*events):
    return b"".join(
        b"data: %s\r\n\r\n" % json.dumps(e, ensure_ascii=False).encode() for e in events
    )


def frames(*events):
    payloads = [json.dumps(event).encode() for event in events]
    return b"".join(struct.pack(">III", len(p) + 19, 3, 0) + b"hdr" + p + b"crc!" for p in payloads)


def gemini(*parts, **more):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **more}]}


GEMINI = [
    gemini({"text": "Let me think.", "thought": True}),
    gemini({"text": "Fü"}),
    gemini({"text": "nf"}, {"functionCall": {"name": "add", "args": {"a": 2}}}, finishReason="STOP")
    | {
        "usageMetadata": {"promptTokenCount": 7, "candidatesTokenCount": 2, "thoughtsTokenCount": 1}
    },
]
OLLAMA_CALL = {"function": {"name": "add", "arguments": {"a": 2}}}
OLLAMA_END = {"done": True, "done_reason": "stop", "prompt_eval_count": 7, "eval_count": 3}
OLLAMA = [
    {"message": {"role": "assistant", "content": "Fünf"}, "done": False},
    {"message": {"role": "assistant", "content": "", "tool_calls": [OLLAMA_CALL]}, **OLLAMA_END},
]
BEDROCK_USAGE = {"inputTokens": 2, "cacheReadInputTokens": 5, "outputTokens": 3}
BEDROCK_CALL = {"toolUseId": "1", "name": "add"}
CONVERSE = [
    {"role": "assistant", "p": "abc"},
    {"contentBlockIndex": 0, "delta": {"text": "Fünf"}},
    {"contentBlockIndex": 0},
    {"contentBlockIndex": 1, "start": {"toolUse": BEDROCK_CALL}},
    {"contentBlockIndex": 1, "delta": {"toolUse": {"input": '{"a": 2}'}}},
    {"stopReason": "tool_use"},
    {"usage": BEDROCK_USAGE, "metrics": {"latencyMs": 1}},
]
TOOL_USE = {"type": "tool_use", "id": "1", "name": "add", "input": {}}
ANTHROPIC = [
    {
        "type": "message_start",
        "message": {"usage": {"input_tokens": 2, "cache_read_input_tokens": 5}},
    },
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Fünf"}},
    {"type": "content_block_start", "index": 1, "content_block": TOOL_USE},
    {"type": "content_block_delta", "index": 1, "delta": {"partial_json": '{"a": 2}'}},
    {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 3}},
]
WHOLE_CONVERSE = {
    "output": {
        "message": {
            "role": "assistant",
            "content": [{"text": "Fünf"}, {"toolUse": {**BEDROCK_CALL, "input": {"a": 2}}}],
        }
    },
    "stopReason": "tool_use",
    "usage": BEDROCK_USAGE,
}
WHOLE_OLLAMA = OLLAMA[1] | {"message": OLLAMA[1]["message"] | {"content": "Fünf"}}
AWS = "application/vnd.amazon.eventstream"
REPLIES = {
    "gemini": ("text/event-stream", sse(*GEMINI)),
    "gemini array": ("application/json; charset=UTF-8", json.dumps(GEMINI, indent=1).encode()),
    "ollama": ("application/x-ndjson", "\n".join(map(json.dumps, OLLAMA)).encode()),
    "ollama whole": ("application/json", json.dumps(WHOLE_OLLAMA).encode()),
    "converse": (AWS, frames(*CONVERSE)),
    "converse whole": ("application/json", json.dumps(WHOLE_CONVERSE).encode()),
    "invoke": (
        AWS,
        frames(*({"bytes": base64.b64encode(json.dumps(e).encode()).decode()} for e in ANTHROPIC)),
    ),
}


@pytest.mark.parametrize("name", REPLIES)
@pytest.mark.parametrize("size", [1, 7, 100_000])
def test_a_reply_is_read_wherever_its_chunks_end(name, size):
    kind, body = REPLIES[name]
    reader = reader_for(kind)
    fed = [reader.feed(body[start : start + size]) for start in range(0, len(body), size)]
    reply = reader.completion()
    assert any(text is not None for text in fed)
    assert (reply.message.text, reply.message.unreadable) == ("Fünf", [])
    assert [str(call) for call in reply.message.calls] == ['add({"a": 2})']
    assert (reply.input_tokens, reply.output_tokens, bool(reply.finish)) == (7, 3, True)


@pytest.mark.parametrize(
    ("event", "is_content"),
    [
        ({"choices": [{"delta": {"role": "assistant", "content": ""}}]}, False),
        ({"choices": [{"delta": {"content": None, "tool_calls": []}}]}, False),
        ({"choices": [], "prompt_filter_results": []}, False),
        ({"choices": [{"delta": {"reasoning_content": "Hm"}}]}, True),
        ({"choices": [{"index": 1, "delta": {"content": "Hi"}}]}, True),
        ({"choices": [{"delta": {"audio": {"data": "AAAA"}}}]}, True),
        ({"type": "content_block_delta", "index": 0, "delta": {"thinking": "Hm"}}, True),
        ({"type": "response.reasoning_summary_text.delta", "delta": "Hm"}, True),
        ({"type": "response.web_search_call.searching"}, True),
        ({"type": "response.in_progress"}, False),
        ({"type": "keepalive"}, False),
        (gemini({"text": "Hm", "thought": True}), True),
        (gemini({"text": ""}), False),
        ({"message": {"role": "assistant", "content": "", "thinking": "Hm"}, "done": False}, True),
        ({"message": {"role": "assistant", "content": ""}, "done": False}, False),
        ({"something": "new"}, True),
    ],
)
def test_what_is_content(event, is_content):
    assert (reader_for("text/event-stream").feed(sse(event)) is not None) == is_content


def chat_delta(text):
    return {"choices": [{"index": 0, "delta": {"content": text}}]}


def anthropic_delta(text):
    return {"type": "content_block_delta", "index": 0, "delta": {"text": text}}


@pytest.mark.parametrize("cut", [0, 5])
@pytest.mark.parametrize(
    ("delta", "last"),
    [
        (chat_delta, b"data: [DONE]\n\n"),
        (anthropic_delta, sse({"type": "message_stop"})),
        (lambda text: {"response": text, "done": False}, sse({"response": "", "done": True})),
    ],
)
def test_a_long_stream_loses_no_text_and_ends_with_its_last_event(delta, last, cut):
    words = [f"word{n} " for n in range(100)]
    reader = reader_for("text/event-stream")
    returned = [reader.feed(sse(delta(word))) for word in words[:-1]]
    assert reader.feed(b": keep-alive\n\n") is None
    assert reader.feed(sse(delta(""))) is None
    ending = sse(delta(words[-1])) + last
    returned.append(reader.feed(ending[: len(ending) - cut]))
    assert reader.feed(ending[len(ending) - cut :]) is None
    assert reader.is_over
    assert "".join(returned) == reader.completion().message.text == "".join(words)


def prompt_at(path, **body):
    return read_prompt(api_of(path), path, json.dumps(body).encode())


@pytest.mark.parametrize(
    ("path", "body", "model"),
    [
        ("/openai/deployments/prod/chat/completions", {"messages": []}, "prod"),
        ("/v1beta/models/gemini-2.5-pro:streamGenerateContent", {"contents": []}, "gemini-2.5-pro"),
        ("/v1/publishers/anthropic/models/claude@1:rawPredict", {"messages": []}, "claude@1"),
        ("/model/amazon.nova-pro-v1:0/converse-stream", {"messages": []}, "amazon.nova-pro-v1:0"),
        ("/api/generate", {"model": "llama3", "prompt": "Hi"}, "llama3"),
    ],
)
def test_the_model_is_named(path, body, model):
    assert prompt_at(path, **body).model == model


def wrapped_up(path, **body):
    return json.loads(amended(prompt_at(path, **body), "Stop.", without_tools=True))


def test_advice_follows_anthropics_results_and_the_tools_stay_defined():
    result, tools = {"type": "tool_result", "tool_use_id": "1"}, [{"name": "add"}]
    turns = [{"role": "user", "content": [result]}]
    assert wrapped_up("/v1/messages", model="m", messages=turns, tools=tools) == {
        "model": "m",
        "messages": [{"role": "user", "content": [result, {"type": "text", "text": "Stop."}]}],
        "tools": tools,
        "tool_choice": {"type": "none"},
    }


def test_advice_in_the_other_apis():
    output = {"type": "function_call_output", "call_id": "1", "output": "4"}
    assert wrapped_up("/responses", model="m", input=[output], tools=[{}], tool_choice="auto") == {
        "model": "m",
        "input": [output, {"role": "user", "content": "Stop."}],
    }
    assert wrapped_up("/models/m:generateContent", contents=[], tools=[{}], toolConfig={}) == {
        "contents": [{"role": "user", "parts": [{"text": "Stop."}]}]
    }
    turns = [{"role": "tool", "content": "4"}]
    assert wrapped_up("/chat/completions", model="mistral-large", messages=turns)["messages"] == [
        {"role": "tool", "content": "4\n\nStop."}
    ]


def goes_round(text):
    repetition, pieces, at = Repetition(), random.Random(1), 0
    while at < len(text):
        repetition.add(text[at : (at := at + pieces.randint(1, 12))])
        if repetition.is_loop(25):
            return True
    return False


@pytest.mark.parametrize(
    "text",
    [
        "Here is the plan. " + "again " * 500,
        "I am sorry, I will look at that once more. " * 80,
        "我再检查一下。" * 500,
        Path(json.__file__).read_text()[:1500] * 30,
        "{" + "\n" * 40_000,
    ],
    ids=["word", "sentence", "chinese", "paragraph", "white space"],
)
def test_text_that_goes_round(text):
    assert goes_round(text)


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"| {n} | not applicable | not applicable |\n" for n in range(3000)),
        "| not applicable | not applicable |\n" * 300,
        json.dumps([[0] * 60] * 60),
        json.dumps(["safe"] * 1000),
        "safe\n" * 1000,
        "I will not talk in class. " * 50,
        Path(random.__file__).read_text(),
    ],
    ids=["table", "equal rows", "zeros", "labels", "lines", "asked for", "code"],
)
def test_long_output_that_does_not(text):
    assert not goes_round(text)
