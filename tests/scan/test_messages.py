import random

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage, message_to_dict

from deadlockguard._model.messages import read_message, read_request, read_response
from tests.scan.providers import PROVIDERS


@pytest.mark.parametrize("provider", PROVIDERS)
def test_every_provider_gives_the_same_call_and_result(provider):
    messages = [read_message(each) for each in provider("c1", "find", {"b": 2, "a": "é"}, "Found")]
    assert [str(call) for m in messages for call in m.calls] == ['find({"a": "é", "b": 2})']
    assert [(r.text, r.failed) for m in messages for r in m.results] == [("Found", False)]
    assert not any(message.text or message.unreadable for message in messages)


@pytest.mark.parametrize("form", [lambda m: m, dumpd, message_to_dict, lambda m: m.model_dump()])
def test_langchain_s_serialised_forms_are_read_alike(form):
    invalid = {"id": "c1", "name": "find", "args": "{oops", "error": "not JSON"}
    message = read_message(form(AIMessage("Hello", name="clerk", invalid_tool_calls=[invalid])))
    assert (message.role, message.name, message.text) == ("assistant", "clerk", "Hello")
    assert (list(map(str, message.calls)), message.results) == (["find({oops)"], [])
    assert read_message(form(AIMessageChunk("Hel"))).role == "assistant"
    (result,) = read_message(form(ToolMessage("No", tool_call_id="c1", status="error"))).results
    assert (result.id, result.text, result.failed) == ("c1", "No", True)


@pytest.mark.parametrize(
    "block",
    [
        {"type": "tool_result", "tool_use_id": "c", "content": "No", "is_error": True},
        {"type": "web_search_tool_result", "content": {"type": "web_search_tool_result_error"}},
        {"type": "mcp_call", "id": "c", "name": "find", "arguments": "{}", "error": "No"},
        {"type": "apply_patch_call_output", "call_id": "c", "status": "failed"},
        {"toolResult": {"toolUseId": "c", "content": [{"json": {"a": 1}}], "status": "error"}},
        {"functionResponse": {"name": "find", "response": {"error": "No"}}},
        {"codeExecutionResult": {"outcome": "OUTCOME_FAILED", "output": "No"}},
    ],
)
def test_a_marked_failure_is_kept(block):
    assert read_message({"role": "user", "content": [block]}).results[0].failed


@pytest.mark.parametrize(
    ("item", "call"),
    [
        ({"type": "custom_tool_call", "name": "sql", "input": "select 1"}, "sql(select 1)"),
        ({"type": "shell_call", "action": {"commands": ["ls"]}}, 'shell({"commands": ["ls"]})'),
        ({"type": "file_search_call", "queries": ["tea"]}, 'file_search(["tea"])'),
        ({"type": "code_interpreter_call", "code": "1 + 1"}, "code_interpreter(1 + 1)"),
        ({"type": "apply_patch_call", "operation": {"path": "a"}}, 'apply_patch({"path": "a"})'),
        ({"role": "assistant", "tool_calls": [{"custom": {"name": "a", "input": "b"}}]}, "a(b)"),
    ],
)
def test_openai_s_other_tools_keep_their_arguments(item, call):
    assert list(map(str, read_message(item).calls)) == [call]


def test_pictures_differ_when_their_content_does():
    def text(url):
        output = {"type": "computer_screenshot", "image_url": url}
        return read_message({"type": "computer_call_output", "output": output}).results[0].text

    assert text("data:one") == text("data:one") != text("data:two")
    assert "data:" not in text("data:one")


def test_rows_of_data_in_a_result_are_not_taken_for_blocks():
    rows = [{"text": "Hello", "author": "Ann"}]
    assert "Ann" in read_message({"role": "tool", "content": rows}).results[0].text


def test_an_unknown_block_is_marked():
    content = [{"type": "hologram"}, {"smell": {}}, {"type": "text", "text": "Hello"}]
    message = read_message({"role": "assistant", "content": content})
    assert (message.text, message.unreadable) == ("Hello", ["hologram", "smell"])


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "user", "content": "Hello"}]},
        {"input": "Hello"},
        {"input": [{"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}]},
        {"contents": [{"parts": [{"text": "Hello"}]}]},
        {"messages": [("human", "Hello")]},
    ],
)
def test_a_request_gives_its_history(body):
    assert [(m.role, m.text) for m in read_request(body)] == [("user", "Hello")]


@pytest.mark.parametrize(
    "body",
    [
        {"choices": [{"message": {"role": "assistant", "content": None, "refusal": "Hello"}}]},
        {"object": "response", "output": [{"role": "assistant", "content": "Hello"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "Hello"}]},
        {"output": {"message": {"role": "assistant", "content": [{"text": "Hello"}]}}},
        {"candidates": [{"content": {"role": "model", "parts": [{"text": "Hello"}]}}]},
    ],
)
def test_a_response_gives_its_reply(body):
    assert [(m.role, m.text) for m in read_response(body)] == [("assistant", "Hello")]


def test_no_json_raises():
    chance = random.Random(0)
    words = (
        "role type content parts tool_calls function_call function text tool user ai kwargs id "
        "data toolResult functionResponse response output json guardContent tool_result choices "
        "message messages image_generation_call error audio additional_kwargs arguments"
    )
    words = words.split()

    def value(depth):
        kind = chance.randrange(5 if depth else 2)
        if kind < 2:
            return chance.choice([None, 1, True, *words])
        if kind == 2:
            return [value(depth - 1) for _ in range(chance.randrange(3))]
        return {key: value(depth - 1) for key in chance.sample(words, 6)}

    readers = (read_message, read_request, read_response)
    assert sum(bool(reader(each)) for each in map(value, [3] * 5000) for reader in readers) > 100
