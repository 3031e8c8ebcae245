import dataclasses
import json
import time
import uuid
from datetime import datetime, timezone

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.types import Command, Send

from deadlockguard._loops.fingerprint import Fingerprint, StepReader


def read(output, state=None, arguments=None, in_full=True):
    return Fingerprint("step", in_full=in_full).read(arguments, (output,), state, {})


def new_id():
    return str(uuid.uuid4())


def call(**args):
    return AIMessage("", id=new_id(), tool_calls=[{"name": "look", "args": args, "id": new_id()}])


@dataclasses.dataclass
class Note:
    text: str
    created_at: datetime = dataclasses.field(default_factory=datetime.now)


class Page(pydantic.BaseModel):
    type: str = "page"
    content: str = "same"
    page: int = 0


SAME = {
    "message ids": lambda n: {"messages": [AIMessage("hi", id=new_id())]},
    "usage": lambda n: AIMessage("hi", response_metadata={"prompt_tokens": 100 + n}),
    "call ids": lambda n: {"messages": [call(q="x"), ToolMessage("no", tool_call_id=new_id())]},
    "OpenAI call": lambda n: {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": f"call_{n}", "type": "function", "function": {"name": "f"}}],
    },
    "content blocks": lambda n: AIMessage([{"type": "tool_use", "id": f"t{n}", "input": {}}]),
    "Command": lambda n: Command(goto="b", update={"messages": [call()]}),
    "Commands": lambda n: [Command(goto=Send("b", {"messages": [call()]}))],
    "dataclass": lambda n: {"note": Note("same")},
    "stamps": lambda n: {"status": "busy", "request_id": f"r{n}", "timestamp": 17.5 + n},
    "generated id": lambda n: {"log": [{"id": new_id(), "text": "same"}]},
    "the clock": lambda n: {"checked": time.time(), "seen": datetime.now(timezone.utc).isoformat()},
    "JSON text": lambda n: json.dumps({"ok": False, "trace_id": new_id(), "ts": 1700000000 + n}),
    "time in text": lambda n: f"[2030-01-01T10:00:{n:02}Z] still busy (ref {new_id()})",
    "a crew's usage": lambda n: {"raw": "same", "token_usage": {"total_tokens": 9 * n}},
    "exception": lambda n: ValueError("no"),
}
COUNTED = {
    "field": lambda n: {"text": "same", "retry_count": n},
    "text": lambda n: AIMessage(f"Round {n}: I need the scope"),
    "argument": lambda n: call(q="x", attempt=n),
}
DIFFERENT = {
    "order id": lambda n: call(order_id=n),
    "uuid argument": lambda n: call(id=new_id(), full=True),
    "request id argument": lambda n: call(request_id=new_id(), approve=True),
    "time argument": lambda n: call(timestamp=f"2030-01-01T10:00:{n:02}", limit=5),
    "cursor": lambda n: {"cursor": new_id(), "more": True},
    "time cursor": lambda n: {"since": f"2030-01-01T10:00:{n:02}", "more": True},
    "record id": lambda n: {"user": {"id": n, "role": "user"}},
    "lone id": lambda n: {"id": new_id()},
    "id in text": lambda n: f"Shipped order id {new_id()}",
    "page in text": lambda n: f"page {n}",
    "model": lambda n: {"page": Page(page=n)},
    "Send": lambda n: Command(goto=[Send("work", {"item": n})]),
    "route": lambda n: Command(goto=f"agent{n}"),
    "artifact": lambda n: ToolMessage("done", tool_call_id="1", artifact=[n]),
    "equal hashes": lambda n: {"value": -n},
    "middle of a list": lambda n: {"rows": [0] * 500 + [n] + [0] * 500},
    "middle of a text": lambda n: {"draft": "a " * 5000 + "bc"[n % 2] + " a" * 5000},
}


@pytest.mark.parametrize("make", SAME.values(), ids=SAME)
def test_ids_and_timestamps_are_set_aside(make):
    assert read(make(1)).exact == read(make(2)).exact


@pytest.mark.parametrize("make", COUNTED.values(), ids=COUNTED)
def test_a_round_counter_is_alike_but_not_identical(make):
    one, other = read(make(1)), read(make(2))
    assert one.exact != other.exact
    assert one.alike == other.alike


@pytest.mark.parametrize("make", DIFFERENT.values(), ids=DIFFERENT)
def test_data_is_progress(make):
    assert read(make(1)).alike != read(make(2)).alike


def test_an_opaque_object_is_not_even_like_itself():
    output = {"client": object()}
    assert read(output).alike != read(output).alike


def test_a_value_that_contains_itself_is_read_and_proves_nothing():
    ring = {}
    ring["a"] = ring["b"] = ring
    assert read({"ring": ring}).exact != read({"ring": ring}).exact


def test_a_long_text_is_identical_once_its_stamps_have_changed():
    texts = [f"{'report ' * 100} at 10:00:{n:02} {'end ' * 100}" for n in range(3)]
    _, second, third = (read(text).exact for text in texts)
    assert second == third


def test_only_what_a_history_has_gained_is_read():
    def step(length):
        history = [HumanMessage(str(n)) for n in range(length)]
        return read({"messages": [*history, AIMessage("same")]}, {"messages": history}, None, False)

    assert step(3).exact == step(300).exact
    assert not step(300).unread


def test_a_large_state_that_is_handed_on_is_not_read():
    class Untouchable(dict):
        def items(self):
            raise AssertionError

    state = {"rows": [Untouchable(a=1)] * 10_000, "index": Untouchable.fromkeys(range(100))}
    state["rows"] = [0, *state["rows"], 0]
    assert read({**state, "page": 1}, state, in_full=False).unread


def test_a_large_list_that_keeps_changing_in_its_middle_is_seldom_read():
    reads = []

    class Row(dict):
        def items(self):
            reads.append(self)
            return super().items()

    reader, rows, seen = StepReader("step"), [Row(done=False)] * 4_000, set()
    for n in range(1, 201):
        rows[n] = Row(done=True)
        seen.add(reader.read(None, ({"rows": rows},), {"rows": rows}).exact)
    assert len(seen) == 200
    assert len(reads) / 200 < 400


def test_a_number_that_a_reducer_adds_up_is_a_counter():
    assert read({"n": 1}, {"n": 4}).exact != read({"n": 1}, {"n": 5}).exact


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("abc "),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc"), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(values, values)
def test_different_values_are_never_identical(one, other):
    assert (read({"x": one}).exact == read({"x": other}).exact) == (repr(one) == repr(other))
