"""Agents that are written on a provider's SDK, with no framework."""

import asyncio

import pytest

import deadlockguard as dg
from deadlockguard.demo.provider import Provider, Reply

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")

SEARCH = Reply("Let me look.", calls=[("search", {"q": "refunds"})])


def chat(provider, result):
    client, history = openai.OpenAI(base_url=provider.url, api_key="x"), [user("Go.")]
    while True:
        reply = client.chat.completions.create(model="m", messages=history).choices[0].message
        if not reply.tool_calls:
            return reply.content
        answer = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": result()}
        history += [reply, answer]


def responses(provider, result):
    client, history = openai.OpenAI(base_url=provider.url, api_key="x"), [user("Go.")]
    while (reply := client.responses.create(model="m", input=history)).output[-1].type != "message":
        call = reply.output[-1].call_id
        answer = {"type": "function_call_output", "call_id": call, "output": result()}
        history += [*reply.output, answer]
    return reply.output_text


def messages(provider, result):
    client, history = anthropic.Anthropic(base_url=provider.root, api_key="x"), [user("Go.")]
    while True:
        blocks = client.messages.create(model="m", max_tokens=99, messages=history).content
        if blocks[-1].type == "text":
            return blocks[-1].text
        answer = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": result()}
        history += [{"role": "assistant", "content": blocks}, user([answer])]


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize("agent", [chat, responses, messages])
def test_a_loop_is_corrected_and_stopped(agent):
    guarded = dg.agent_endpoint(agent, name="billing", max_repeats=8)
    with Provider(SEARCH) as provider, dg.run() as run, pytest.raises(dg.LivelockError):
        guarded(provider, lambda: "no results")
    assert [incident.action for incident in run.incidents] == ["corrected", "raised"]
    assert "billing called search 4 times and got nothing" in run.incidents[0].headline
    told = [b"You called search" in request.content for request in provider.requests]
    assert told == [False] * 4 + [True] + [False] * 3


@pytest.mark.parametrize("agent", [chat, responses, messages])
def test_new_results_are_progress(agent):
    pages = iter("abcdefghijkl")
    with Provider([SEARCH] * 12 + ["Done."]) as provider, dg.run() as run:
        assert dg.agent_endpoint(agent, max_repeats=4)(provider, pages.__next__) == "Done."
    assert run.incidents == []


def test_the_fallback_answers():
    guarded = dg.agent_endpoint(chat, max_repeats=3, fallback=lambda: "Ask a person.")
    with Provider(SEARCH) as provider:
        assert guarded(provider, lambda: "Error") == "Ask a person."


def test_a_loop_in_a_bare_run_block_is_stopped():
    with Provider(SEARCH) as provider, pytest.raises(dg.LivelockError), dg.run():
        chat(provider, lambda: "Error")
    assert len(provider.requests) == 25


def test_many_short_conversations_that_are_alike_are_no_loop():
    @dg.agent_endpoint(max_repeats=4)
    async def vote(provider):
        votes = [asyncio.to_thread(chat, provider, lambda: "Thirty days.") for _ in range(6)]
        return await asyncio.gather(*votes)

    with Provider(lambda r: SEARCH if len(r.messages) == 1 else "yes") as provider, dg.run() as run:
        assert asyncio.run(vote(provider)) == ["yes"] * 6
    assert run.incidents == []
