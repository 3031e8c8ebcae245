import json

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from deadlockguard._static.prompts import lint_prompts

# German, which the offline reader cannot follow: a finding can only come from the model.
TEAM = {"autor": "Schreibe erst nach\nder Freigabe.", "lektor": "Gib erst nach dem Entwurf frei."}
ENGLISH = {"north": "Wait for south.", "south": "Wait for north."}
FIRST = {"agent": "autor", "waits_for": "lektor", "quote": "erst nach der Freigabe"}
SECOND = {"agent": "lektor", "waits_for": "autor", "quote": "erst nach dem Entwurf"}


def model(content, **options):
    return GenericFakeChatModel(messages=iter([AIMessage(content)]), **options)


def reply(*waits):
    return json.dumps({"waits": waits})


@pytest.mark.parametrize(
    "content",
    [
        reply(SECOND, FIRST),
        f"Here you are:\n```json\n{reply(FIRST, SECOND)}\n```",
        [{"type": "reasoning", "reasoning": "{"}, {"type": "text", "text": reply(FIRST, SECOND)}],
    ],
)
def test_the_waits_that_a_model_quotes_make_a_ring(content):
    assert not lint_prompts(TEAM).findings
    [finding] = lint_prompts(TEAM, llm=model(content)).warnings
    assert finding.nodes == ["autor", "lektor"]
    assert '"erst nach der Freigabe"' in finding.message


def test_the_model_is_asked_once_and_sees_every_prompt():
    calls = []

    class Recorder(BaseCallbackHandler):
        def on_chat_model_start(self, serialized, messages, **kwargs):
            calls.extend(messages)

    lint_prompts(TEAM, llm=model(reply(), callbacks=[Recorder()]))
    [[_, team]] = calls
    assert json.loads(team.content) == TEAM


def test_the_model_reads_instead_of_the_grammar():
    assert not lint_prompts(ENGLISH, llm=model(reply())).findings


@pytest.mark.parametrize(
    "fault",
    [
        {"quote": "Warte auf den Autor"},
        {"quote": FIRST["quote"]},
        {"quote": " "},
        {"quote": "."},
        {"agent": "verleger"},
        {"waits_for": "verleger"},
        {"waits_for": "lektor"},
        {"waits_for": ["autor"]},
    ],
)
def test_a_wait_that_the_prompt_does_not_bear_out_is_dropped(fault, caplog):
    assert not lint_prompts(TEAM, llm=model(reply(FIRST, SECOND | fault))).findings
    assert "Ignored a wait" in caplog.text


@pytest.mark.parametrize(
    "content",
    ["", "Sorry.", '{"waits": [', "{}", '{"waits": 3}', reply("north"), reply({"agent": "north"})],
)
def test_a_malformed_reply_falls_back_to_the_grammar_and_says_so(content, caplog):
    assert lint_prompts(ENGLISH, llm=model(content)) == lint_prompts(ENGLISH)
    assert "ran offline instead" in caplog.text


def test_the_models_own_error_passes_through():
    def replies():
        raise ConnectionError("no route")
        yield

    with pytest.raises(ConnectionError, match="no route"):
        lint_prompts(TEAM, llm=GenericFakeChatModel(messages=replies()))
