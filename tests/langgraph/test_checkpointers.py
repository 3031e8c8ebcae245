"""A checkpointer's reads and writes are named, and bounded by the graph's limits."""

import asyncio
import threading

import pytest
from langgraph.checkpoint.memory import InMemorySaver

import deadlockguard as dg
from tests.langgraph.kit import THREAD, WAYS, graph
from tests.support import spawn, until


def stuck_in(method, clock, never):
    def hang(self, *args, **kwargs):
        clock.advance(61)
        never.wait()

    async def ahang(self, *args, **kwargs):
        clock.advance(61)
        await asyncio.Event().wait()

    return type("Stuck", (InMemorySaver,), {method: hang, f"a{method}": ahang})()


@pytest.mark.parametrize("limit", ["timeout", "idle_timeout"])
@pytest.mark.parametrize(("method", "name"), [("get_tuple", "read"), ("put", "write")])
def test_a_stuck_call_is_stopped_and_named(go, clock, never, limit, method, name):
    app = graph("S>a", checkpointer=stuck_in(method, clock, never))
    app = dg.guard(app, **{limit: 60}, fallback=dg.SKIP)
    with pytest.raises(dg.StallError) as raised:
        go(app.with_config(configurable={"__pregel_durability": "exit"}), {}, THREAD)
    assert raised.value.incident.victim == f"checkpointer {name}"


def test_one_that_a_server_puts_in_the_config(clock, never):
    config = {"thread_id": "1", "__pregel_checkpointer": stuck_in("get_tuple", clock, never)}
    with pytest.raises(dg.StallError, match="checkpointer read"):
        WAYS["ainvoke"](dg.guard(graph("S>a"), timeout=60), {}, {"configurable": config})


def test_run_timeout_names_it(go, clock, never):
    app = graph("S>a", checkpointer=stuck_in("get_tuple", clock, never))
    with pytest.raises(dg.StallError, match="checkpointer read"):
        go(dg.guard(app, run_timeout=60), {}, THREAD)


def test_a_write_in_flight_is_not_lost_when_the_run_is_stopped(clock, never):
    writing, may_write = threading.Event(), threading.Event()

    class Slow(InMemorySaver):
        def put(self, config, checkpoint, metadata, versions):
            if metadata["step"] == 1:
                writing.set()
                may_write.wait()
            return super().put(config, checkpoint, metadata, versions)

    app = graph("S>a a>b", {"b": lambda state: never.wait()}, checkpointer=Slow())
    outcome = spawn(dg.guard(app, run_timeout=60).invoke, {}, THREAD)
    writing.wait()
    clock.advance(61)
    with pytest.raises(dg.StallError):
        outcome.result()
    may_write.set()
    assert until(lambda: app.get_state(THREAD).next == ("b",))


def test_a_node_sees_a_checkpointer_of_the_same_class(go):
    def node(state, config):
        found = config["configurable"]["__pregel_checkpointer"]
        return {"log": [isinstance(found, InMemorySaver), found.storage is saver.storage]}

    saver = InMemorySaver()
    assert go(dg.guard(graph("S>a", {"a": node}, checkpointer=saver)), {}, THREAD)["log"] == [
        True,
        True,
    ]
