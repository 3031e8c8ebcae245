import pytest

import deadlockguard as dg
from deadlockguard._providers.calls import ModelCall
from deadlockguard._providers.prompts import Prompt
from deadlockguard._providers.replies import Completion
from deadlockguard._providers.silent_ends import silent_end
from deadlockguard.demo.provider import Reply
from tests.providers.clients import (
    ASK,
    chat,
    every_api,
    guarded,
    openai_client,
    outcomes,
    sync_and_async,
    whole_and_streamed,
)

CUT_OFF = Reply("The private answer is", finish="length")


def calling(name, arguments):
    call = {"id": "1", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


@pytest.mark.parametrize(
    ("reply", "finish", "expected"),
    [
        (calling("save", '{"text": "milk"]}'), "tool_calls", "call of save could not be parsed"),
        (calling("save", "text=milk"), None, "call of save could not be parsed"),
        ("", "MALFORMED_FUNCTION_CALL", "call of a tool could not be parsed"),
        (" \n", "stop", "was empty (finish reason: stop)"),
        ("It is", "MAX_TOKENS", "was cut off (finish reason: MAX_TOKENS)"),
        ("It is", "content_filter", "was cut off (finish reason: content_filter)"),
        ('<tool_call>{"name": "save", "arguments": {}}</tool_call>', "stop", "save as text"),
        ('{"name": "save", "parameters": {"text": "milk"}}\nSaved.', "stop", "save as text"),
        ("<function=save>{}</function> Done.", "stop", "save as text"),
        ('<invoke name="save">', "end_turn", "save as text"),
        ("Action: look\nAction Input: {}\nObservation: 4\nFinal Answer: 4", "stop", "look as text"),
        (calling("save", '{"text": "two\nlines"}'), "tool_calls", None),
        (calling("save", ""), "tool_calls", None),
        (calling("shell", "ls -l"), "tool_calls", None),
        ("I used save(text) to save it.", "stop", None),
        ('An example: {"name": "other", "arguments": {}}', "stop", None),
        ("Action: look\nAction Input: {}", "stop", None),
        ({"role": "assistant", "content": [{"type": "image", "data": "x"}]}, "stop", None),
    ],
)
def test_what_is_a_silent_end(reply, finish, expected):
    found = silent_end(Prompt("m", ASK, ["save"]), Completion.of(reply, finish))
    assert expected in found.detail if expected else found is None


def test_a_classifier_means_to_be_cut_off():
    assert silent_end(Prompt("m", ASK, [], max_tokens=1), Completion.of("Y", "length")) is None


@every_api
@whole_and_streamed
@pytest.mark.parametrize(
    ("reply", "cause"), [(CUT_OFF, "cut off (finish reason: "), (Reply(""), "was empty")]
)
def test_a_last_reply_is_reported_and_returned(provider, api, stream, reply, cause):
    provider.script = reply
    with dg.run() as run:
        assert guarded(api(provider, stream=stream))() == reply.text
        assert outcomes(run) == [("dropped_work", "reported")]
    assert cause in run.incidents[0].detail
    assert "private" not in str(run.incidents[0])


def test_code_that_asks_again_by_itself_is_not_reported(provider):
    provider.script, ask = [CUT_OFF, " four."], chat(provider)
    with dg.run() as run:
        guarded(lambda: ask() + ask())()
    assert run.incidents == []


def test_code_that_fails_over_it_is_not_silent(provider):
    provider.script, ask = "", chat(provider)
    with dg.run() as run, pytest.raises(IndexError):
        guarded(lambda: ask()[0])()
    assert run.incidents == []


@sync_and_async
@whole_and_streamed
def test_with_retries_the_model_is_asked_again(provider, is_async, stream):
    provider.script = [CUT_OFF, "", "Four."]
    with dg.run() as run:
        assert guarded(chat(provider, is_async, stream), retries=2)() == "Four."
    assert outcomes(run) == [("dropped_work", "retried")] * 2
    assert run.usage.calls == 3


@whole_and_streamed
def test_when_the_retries_are_spent_the_reply_is_returned(provider, stream):
    provider.script = CUT_OFF
    with dg.run() as run:
        assert guarded(chat(provider, stream=stream), retries=1)() == CUT_OFF.text
    assert outcomes(run) == [("dropped_work", "retried"), ("dropped_work", "reported")]


def test_asking_for_a_whole_reply_again_runs_nothing_else_again(provider):
    provider.script, ask, ran = ["", "Four."], chat(provider), []
    assert guarded(lambda: ran.append("tool") or ask(), retries=1)() == "Four."
    assert ran == ["tool"]


def test_an_adapter_is_told_to_ask_again():
    def ask():
        replies = iter(["", "Four."])
        with ModelCall.announce("local", ASK) as call:
            while call.finish(Completion.of(reply := next(replies)), can_repeat=True):
                pass
        return reply

    with dg.run() as run:
        assert guarded(ask, retries=1)() == "Four."
    assert (run.usage.calls, outcomes(run)) == (2, [("dropped_work", "retried")])


def test_observe_mode_asks_nothing_again(provider):
    provider.script = CUT_OFF
    with dg.run() as run:
        guarded(chat(provider), retries=2, mode="observe")()
    assert (len(provider.requests), outcomes(run)) == (1, [("dropped_work", "observed")])


def test_a_generator_that_has_passed_the_reply_on_is_not_started_again(provider):
    @dg.agent_endpoint(retries=1)
    def relay():
        create = openai_client(provider).chat.completions.create
        for event in create(model="m", messages=ASK, stream=True):
            yield event.choices[0].delta.content or ""

    provider.script = CUT_OFF
    with dg.run() as run:
        assert "".join(relay()) == CUT_OFF.text
    assert outcomes(run) == [("dropped_work", "reported")]
