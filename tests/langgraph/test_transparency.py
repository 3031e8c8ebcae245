"""A healthy graph cannot tell that it is guarded."""

import asyncio
import contextvars
import copy
import functools
import gc
import threading
import weakref
from dataclasses import dataclass

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler, CallbackManager
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.graph import END, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, interrupt
from pydantic import BaseModel

import deadlockguard as dg
from deadlockguard.langgraph import GuardedStateGraph
from tests.langgraph.kit import (
    HELLO,
    SOON,
    THREAD,
    WAYS,
    Model,
    State,
    blocks,
    build,
    graph,
    needs_async_config,
    says,
    since,
)
from tests.support import run_script, until


@pytest.fixture(
    params=[{}, {"timeout": 60, "run_timeout": 60, "fallback": dg.SKIP}], ids=["bare", "limits"]
)
def guard(request, run):
    yield lambda app: dg.guard(app, **request.param)
    assert not run.incidents


def varied():
    """A graph with a node of every kind."""

    def talk(state, writer):
        writer("custom")
        return {"log": [GenericFakeChatModel(messages=iter(["a b"])).invoke("hello").content]}

    def pieces(state):
        yield {"n": 1}

    async def apieces(state):
        yield {"n": 1}

    sub = graph("S>x x>up", {"up": lambda state: Command(graph=Command.PARENT, goto="last")})
    hidden = graph("S>y")
    nodes = {
        "talk": talk,
        "chain": RunnableLambda(dict) | RunnableLambda(says("chain"), name="second"),
        "pieces": RunnableLambda(pieces, apieces),
        "hidden": lambda state: hidden.invoke({}),
        "returns": lambda state: RunnableLambda(says("returned")),
        "tasks": lambda state: {"n": task(abs)(-2).result()},
        "sub": sub,
        "last": None,
    }
    builder = build("S>talk talk>chain pieces>hidden hidden>returns returns>tasks tasks>sub", nodes)
    return builder.add_conditional_edges("chain", lambda state: "pieces", ["pieces", END]).compile()


class Trace(BaseCallbackHandler):
    run_inline = True

    def __init__(self):
        self.events, self._names = [], {}

    def on_chain_start(self, serialized, inputs, *, run_id, parent_run_id, name, tags, **rest):
        self._names[run_id] = name
        self.events.append(("start", name, self._names.get(parent_run_id), sorted(tags), inputs))

    def on_chain_end(self, outputs, *, run_id, **rest):
        self.events.append(("end", self._names[run_id], outputs))


@pytest.mark.parametrize("way", ["invoke", "ainvoke", "stream", "events"])
def test_results_and_traces(guard, way):
    def observed(app):
        trace = Trace()
        return WAYS[way](app, {}, {"callbacks": [trace]}), trace.events

    assert observed(guard(varied())) == observed(varied())


@pytest.mark.parametrize("way", ["invoke", "ainvoke", "stream", "events"])
def test_a_prebuilt_agents_traces(guard, way):
    def observed(guard):
        work, trace = tool("work", description="Work.")(lambda: "x"), Trace()
        app = guard(create_agent(Model(tools=["work"]), [work]))
        result = WAYS[way](app, HELLO, {"callbacks": [trace]})
        steps = [event[:4] if event[0] == "start" else event[:2] for event in trace.events]
        return [message.content for message in result["messages"]], steps

    assert observed(guard) == observed(lambda app: app)


def test_streams(guard):
    def chunks(app):
        modes = ["values", "updates", "custom", "messages"]
        found = app.stream({}, stream_mode=modes, subgraphs=True)
        return [(len(ns), mode, c[0].content if mode == "messages" else c) for ns, mode, c in found]

    assert chunks(guard(varied())) == chunks(varied())


@needs_async_config
def test_events(guard):
    async def events(app):
        return sorted(
            [(e["event"], e["name"], sorted(e["tags"])) async for e in app.astream_events({})]
        )

    assert asyncio.run(events(guard(varied()))) == asyncio.run(events(varied()))


def test_streaming_is_not_turned_on(guard, go):
    class Model(GenericFakeChatModel):
        def _stream(self, *args, **kwargs):
            raise AssertionError("it was streamed")

    node = lambda state: {"log": [Model(messages=iter(["whole"])).invoke("hello").content]}  # noqa: E731
    assert go(guard(graph("S>a", {"a": node})), {})["log"] == ["whole"]


def test_injected_arguments_and_context_variables(guard):
    @dataclass
    class Context:
        user: str

    variable = contextvars.ContextVar("variable")
    variable.set("outer")

    def node(state, config, runtime, store, writer):
        writer("ignored")
        key = config["configurable"]["key"]
        return {"log": [key, runtime.context.user, store.get(("a",), "b").value, variable.get()]}

    store = InMemoryStore()
    store.put(("a",), "b", {"c": 1})
    app = guard(build("S>a", {"a": node}, builder=StateGraph(State, Context)).compile(store=store))
    given = {}, {"configurable": {"key": "k"}}
    for result in (
        app.invoke(*given, context=Context("u")),
        asyncio.run(app.ainvoke(*given, context=Context("u"))),
    ):
        assert result["log"] == ["k", "u", {"c": 1}, "outer"]


def test_schemas_and_drawing(guard):
    class Typed(BaseModel):
        n: int

    typed = build(
        "S>a", {"a": lambda state: {"n": state.n + 1}}, builder=StateGraph(Typed)
    ).compile()
    assert guard(typed).invoke({"n": 1}, version="v2") == typed.invoke({"n": 1}, version="v2")
    assert guard(typed).get_input_jsonschema() == typed.get_input_jsonschema()
    app = varied()
    assert guard(app).get_graph(xray=True).draw_mermaid() == app.get_graph(xray=True).draw_mermaid()


@pytest.mark.parametrize("guarded_first", [False, True])
@pytest.mark.usefixtures("with_config")
def test_a_checkpoint_resumes_on_the_other_side(guard, go, guarded_first):
    sub = graph("S>x x>ask", {"ask": lambda state: says(interrupt("ok?"))(state)})
    app = graph("S>a a>b", {"a": lambda state: sub.invoke({})}, checkpointer=InMemorySaver())
    first, second = (guard(app), app) if guarded_first else (app, guard(app))
    go(first, {}, THREAD)
    assert second.get_state(THREAD, subgraphs=True).tasks[0].state.next == ("ask",)
    assert go(second, Command(resume="yes"), THREAD)["log"] == ["x", "yes", "b"]


def test_time_travel(guard):
    builder = build("S>a", {"b": None}).add_conditional_edges("a", lambda state: "b")
    app = guard(builder.compile(InMemorySaver()))
    app.invoke({}, THREAD)
    before_b = next(state for state in app.get_state_history(THREAD) if state.next == ("b",))
    fork = app.update_state(before_b.config, {"log": ["edit"]}, as_node="a")
    assert app.invoke(None, fork)["log"] == ["a", "edit", "b"]


def test_the_cache_is_shared_with_the_unguarded_graph(guard, go):
    calls = []
    cached = task(cache_policy=CachePolicy())(lambda n: calls.append("task"))
    nodes = {"a": lambda state: calls.append("node"), "b": lambda state: cached(1).result()}
    app = graph("S>a a>b", nodes, {"a": {"cache_policy": CachePolicy()}}, cache=InMemoryCache())
    go(app, {}), go(guard(app), {})
    assert calls == ["node", "task"]


@since(1, 2)
@needs_async_config
def test_langgraphs_own_timeout_still_works(guard):
    async def slow(state):
        await task(asyncio.sleep)(0)
        await asyncio.sleep(60)

    with pytest.raises(Exception, match="timeout") as raised:
        asyncio.run(guard(graph("S>a", {"a": slow}, {"a": {"timeout": SOON}})).ainvoke({}))
    assert type(raised.value).__name__ == "NodeTimeoutError"


def test_a_bare_guard_leaves_sync_code_on_its_thread():
    here = lambda state: {"log": [threading.get_ident()]}  # noqa: E731
    app = dg.guard(graph("S>a a>sub", {"a": here, "sub": graph("S>x", {"x": here})}))
    assert set(app.invoke({})["log"]) == {threading.get_ident()}


def test_cancelling_a_run_cancels_its_node(guard):
    async def main():
        started, cancelled = asyncio.Event(), asyncio.Event()

        async def node(state):
            try:
                started.set()
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        call = asyncio.create_task(
            guard(graph("S>s", {"s": graph("S>a", {"a": node})})).ainvoke({})
        )
        await started.wait()
        call.cancel()
        await asyncio.wait([call])
        return call.cancelled(), cancelled.is_set()

    before = len(dg.snapshot())
    assert asyncio.run(main()) == (True, True)
    assert len(dg.snapshot()) <= before


def test_leaving_a_stream_as_the_event_loop_ends_is_quiet(tmp_path):
    script = """
        import asyncio, gc, sys
        from langgraph.graph import START, StateGraph
        import deadlockguard as dg

        sys.stderr = sys.stdout
        builder = StateGraph(dict).add_sequence([("a", lambda s: s), ("b", lambda s: s)])
        app, kept = dg.guard(builder.add_edge(START, "a").compile()), []

        async def main(keep, wait):
            chunks = app.astream({})
            kept.append(keep and chunks)
            await anext(chunks)
            del chunks
            if wait:
                await asyncio.sleep(0.01)

        for keep, wait in [(False, False), (False, True), (True, False)] * 3:
            asyncio.run(main(keep, wait))
            gc.collect()
        print(dg.snapshot())
    """
    assert run_script(tmp_path, script) == "[]\n"


def test_a_finished_run_keeps_no_state_alive(go):
    class Big:
        pass

    app, big = dg.guard(graph("S>sub", {"sub": graph("S>a S>b")}), timeout=60), Big()
    go(app, {"n": big})
    gone = weakref.ref(big)
    del big
    assert until(lambda: (gc.collect(), gone())[1] is None)  # a worker may still be returning


COPIES = {
    "copy": lambda app: app.copy(),
    "copy with changes": lambda app: app.copy({"name": "other"}),
    "with_config": lambda app: app.with_config(tags=["x"]),
    "copy.copy": copy.copy,
    "guard": lambda app: dg.guard(app, fallback=says("spare")),
}


@pytest.mark.parametrize("how", COPIES)
def test_the_guard_survives_a_copy_and_a_later_checkpointer(go, never, run, how):
    original = graph("S>a", {"a": blocks(never)})
    app = COPIES[how](
        dg.guard(original, per={"a": dg.Policy(timeout=SOON)}, fallback=says("spare"))
    )
    app.checkpointer = InMemorySaver()
    go(app, {}, THREAD)
    assert (app.get_state(THREAD).values, len(run.incidents)) == ({"log": ["spare"]}, 1)
    assert type(app) is type(original)
    assert original.checkpointer is None


def test_the_guard_survives_pickling_into_a_process_that_has_guarded_nothing(tmp_path):
    def stuck(state):
        __import__("threading").Event().wait()

    app = StateGraph(dict).add_node(stuck).add_edge("__start__", "stuck").compile()
    app = dg.guard(app, timeout=SOON, fallback=lambda: print("spare"))
    (file := tmp_path / "graph").write_bytes(pytest.importorskip("cloudpickle").dumps(app))
    script = f"import pickle; pickle.load(open({str(file)!r}, 'rb')).invoke({{}})"
    assert run_script(tmp_path, script) == "spare\n"


@pytest.mark.parametrize("is_marked", [False, True], ids=["plain", "functools.wraps"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (CallbackManager, "on_chain_start"),
        (Pregel, "stream"),
        (Pregel, "invoke"),
        (ToolNode, "_run_one"),
    ],
)
def test_a_tracing_librarys_wrapper_loses_nothing(monkeypatch, never, owner, name, is_marked):
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, functools.wraps(original)(wrapper) if is_marked else wrapper)
    hang = tool("hang", description="Hangs.")(lambda: never.wait())
    agent = create_agent(Model(tools=["hang"]), [hang])
    app = graph("S>a", {"a": lambda state: {"log": agent.invoke(HELLO)["messages"][2:]}})
    app = dg.guard(app, per={"hang": dg.Policy(timeout=SOON, fallback=lambda: "spare")})
    assert [message.content for message in app.invoke({})["log"]] == ["spare", "done"]


def test_guarding_twice_wraps_once():
    node = lambda state: {"log": [state.name for state in dg.snapshot()]}  # noqa: E731
    once = dg.guard(graph("S>a", {"a": node}))
    assert dg.guard(once, timeout=60).invoke({}) == once.invoke({})


def test_the_builder_takes_settings_in_either_place(never):
    builder = build("S>a", {"a": blocks(never)}, builder=GuardedStateGraph(State, timeout=SOON))
    assert builder.compile(fallback=says("spare"), name="mine").invoke({})["log"] == ["spare"]


def test_bad_arguments_say_what_is_valid():
    app = graph("S>a a>sub", {"sub": graph("S>x")})
    with pytest.raises(ValueError, match="Valid keys: 'a', 'sub', 'sub/x', 'x'"):
        dg.guard(app, per={"b": dg.Policy()})
    with pytest.raises(TypeError, match=r"call compile\(\) first"):
        dg.guard(build("S>a"))
    with pytest.raises(TypeError, match=r"Valid settings: .*\btimeout"):
        GuardedStateGraph(State, timout=1)
    with pytest.raises(ValueError, match="above zero"):
        GuardedStateGraph(State, timeout=-1)
    with pytest.raises(dg.InvalidGraphError, match="cycle"):
        dg.guard(
            build("S>a").add_conditional_edges("a", lambda s: "a", ["a", END]).compile(),
            acyclic=True,
        )
