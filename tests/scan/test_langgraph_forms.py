"""What LangGraph hands out for graphs that are not a plain agent on `MessagesState`."""

from dataclasses import dataclass

import pytest

import deadlockguard as dg
from tests.loops.talk import prose
from tests.scan.providers import openai_chat
from tests.scan.recordings import HEALTHY, LOOP, history
from tests.scan.test_formats import scan

QUESTION = {"role": "user", "content": "Find my orders."}
both = pytest.mark.parametrize(
    ("laps", "status"), [(LOOP, "DEADLOCK_DETECTED"), (HEALTHY, "NORMAL")]
)


@dataclass
class State:
    messages: list


@dataclass
class GraphOutput:
    value: object
    interrupts: tuple = ()


def said(name, text):
    return {"role": "assistant", "name": name, "content": text}


def handoff(name, tool, n):
    call, result = openai_chat(f"{name}{n}", tool, {}, "Successfully transferred.")
    return [{**call, "name": name}, result]


def supervised(reports):
    messages = [QUESTION]
    for n, report in enumerate(reports):
        messages += handoff("supervisor", "transfer_to_writer", n)
        messages += [said("writer", report)] if report else []
        messages += handoff("writer", "transfer_back_to_supervisor", n)
    return messages


@pytest.mark.parametrize("rounds", [4, 30])
def test_handoffs_that_bring_new_work_are_no_loop(rounds):
    assert scan(supervised([prose(n) for n in range(rounds)])).status == "NORMAL"


@pytest.mark.parametrize("report", [None, "I could not find it."])
def test_handoffs_that_bring_nothing_are_a_loop(report):
    assert "supervisor" in scan(supervised([report] * 5)).to_dict()["culprit_agents"]


@pytest.mark.parametrize("with_values", [False, True])
def test_nodes_that_return_the_whole_state_repeat_nothing(with_values):
    messages, chunks = [QUESTION], []
    for n in range(6):
        chunks += [("values", {"messages": messages})] * with_values
        messages = [*messages, {"role": "assistant", "content": prose(n)}]
        chunks += [("updates", {node: {"messages": messages}}) for node in ("write", "log", "save")]
    verdict = scan(chunks)
    assert verdict.status == "NORMAL"
    assert verdict.coverage.entries_read == len(messages)


@both
@pytest.mark.parametrize(
    "written",
    [
        lambda message: message,
        lambda message: {"chat": message},
        lambda message: {"chat": [message] if message["role"] == "tool" else message},
        lambda message: {"messages": [message], "latest": message},
    ],
)
def test_an_update_may_hold_one_message_with_no_list(laps, status, written):
    verdict = scan({"step": written(message)} for message in history(laps)[-1])
    assert verdict.status == status
    assert len(verdict.findings) <= 1


@both
def test_the_dataclasses_of_version_2(laps, status):
    states = [State(messages) for messages in history(laps)]
    chunks = [{"type": "values", "ns": (), "data": state} for state in states]
    assert dg.scan(chunks, semantic=False).status == status
    assert dg.scan(GraphOutput(states[-1]), semantic=False).status == status


@both
def test_a_checkpointer_s_tuples_as_json(laps, status):
    config = {"configurable": {"thread_id": "1"}}
    saved = [
        [config, {"channel_values": {"messages": messages}}, {"step": 1}, None, []]
        for messages in history(laps)
    ]
    assert scan(saved[::-1]).status == status
