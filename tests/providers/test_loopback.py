"""The loopback provider speaks well enough for the providers' own SDKs."""

import json

import pytest

from deadlockguard.demo.provider import HANG, RATE_LIMITED, Provider, Reply
from tests.support import until

openai = pytest.importorskip("openai")

ASK = [{"role": "user", "content": "What is 2+2?"}]
REPLY = Reply("Let me add them.", [("add", {"a": 2, "b": 2})], usage=(7, 3))


@pytest.mark.parametrize("streamed", [False, True])
def test_chat_completions(streamed):
    with Provider(REPLY) as provider:
        chat = openai.OpenAI(base_url=provider.url, api_key="x").chat.completions
        if streamed:
            with chat.stream(model="m", messages=ASK) as stream:
                done = stream.get_final_completion()
        else:
            done = chat.create(model="m", messages=ASK)
    message = done.choices[0].message
    assert message.content == REPLY.text
    assert json.loads(message.tool_calls[0].function.arguments) == {"a": 2, "b": 2}
    assert done.usage.total_tokens == 10
    assert provider.requests[0].messages == ASK


@pytest.mark.parametrize("streamed", [False, True])
def test_responses(streamed):
    with Provider(REPLY) as provider:
        responses = openai.OpenAI(base_url=provider.url, api_key="x").responses
        if streamed:
            with responses.stream(model="m", input=ASK) as stream:
                done = stream.get_final_response()
        else:
            done = responses.create(model="m", input=ASK)
    assert (done.output_text, done.output[1].name) == (REPLY.text, "add")
    assert done.usage.total_tokens == 10


@pytest.mark.parametrize("streamed", [False, True])
def test_anthropic_messages(streamed):
    anthropic = pytest.importorskip("anthropic")
    with Provider(REPLY) as provider:
        messages = anthropic.Anthropic(base_url=provider.root, api_key="x").messages
        if streamed:
            with messages.stream(model="m", messages=ASK, max_tokens=9) as stream:
                done = stream.get_final_message()
        else:
            done = messages.create(model="m", messages=ASK, max_tokens=9)
    assert (done.content[0].text, done.content[1].input) == (REPLY.text, {"a": 2, "b": 2})
    assert (done.stop_reason, done.usage.output_tokens) == ("tool_use", 3)


def test_a_list_is_played_in_order_and_its_last_reply_repeats():
    with Provider([RATE_LIMITED, Reply("Four.", gzip=True)]) as provider:
        chat = openai.OpenAI(base_url=provider.url, api_key="x").chat.completions
        answers = [chat.create(model="m", messages=ASK).choices[0].message.content for _ in "ab"]
    assert (answers, len(provider.requests)) == (["Four.", "Four."], 3)


@pytest.mark.parametrize("filler", [None, "keepalive", "empty", "repeat"])
def test_a_stalled_stream_is_open_until_its_client_closes_it(filler):
    with Provider(Reply("one two three", stall_after=2, filler=filler)) as provider:
        chat = openai.OpenAI(base_url=provider.url, api_key="x").chat.completions
        with chat.create(model="m", messages=ASK, stream=True) as stream:
            assert [next(stream).choices[0].delta.content for _ in "abc"] == ["", "one ", "two "]
            assert provider.open_requests == 1
        until(lambda: provider.open_requests == provider.open_connections == 0)


def test_a_hung_request_gets_nothing():
    with Provider(HANG) as provider:
        client = openai.OpenAI(base_url=provider.url, api_key="x", timeout=0.05, max_retries=0)
        with pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(model="m", messages=ASK)
        until(lambda: provider.open_requests == 0)
