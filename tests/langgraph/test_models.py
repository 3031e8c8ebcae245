"""Model calls: limits, corrections, wrap-ups and silent ends, with and without HTTP."""

import asyncio
import threading

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import LLM, FakeListLLM
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, RemoveMessage
from langchain_core.outputs import ChatGenerationChunk, GenerationChunk
from langchain_core.rate_limiters import BaseRateLimiter
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import MessagesState, StateGraph

import deadlockguard as dg
from deadlockguard.demo.provider import HANG, Provider, Reply
from tests.langgraph.kit import HELLO, THREAD, WAYS, Model, build, graph, seen, since
from tests.support import auntil, run_script, spawn, until

search = tool("search", description="Searches.")(lambda: "nothing")
SEARCH = Reply("", calls=[("search", {})])


def client(provider, **options):
    return ChatOpenAI(model="m", base_url=provider.url, api_key="none", max_retries=0, **options)


def calling(model):
    node = lambda state, config: {"messages": [model.invoke(state["messages"], config)]}  # noqa: E731
    return build("S>ask", {"ask": node}, builder=StateGraph(MessagesState)).compile()


BACKED_UP = {
    "with_fallbacks": lambda first, backup: calling(first.with_fallbacks([backup])),
    "middleware": lambda first, backup: create_agent(
        first, middleware=[ModelFallbackMiddleware(backup)]
    ),
}


@pytest.mark.parametrize("how", BACKED_UP)
def test_model_timeout_lets_a_backup_model_answer(go, clock, run, how):
    with Provider(HANG) as provider:
        app = dg.guard(BACKED_UP[how](client(provider), Model()), model_timeout=0.2)
        outcome = spawn(go, app, HELLO)
        if (go, how) == (WAYS["ainvoke"], "middleware"):  # A sync request uses its socket's timer.
            until(lambda: provider.requests)
            clock.advance(1)
        assert outcome.result()["messages"][-1].content == "done"
    assert [(incident.kind, incident.action) for incident in run.incidents] == [
        ("timeout", "retried")
    ]


@pytest.mark.parametrize("how", ["invoke", "stream"])
def test_model_timeout_leaves_a_providers_call_on_its_thread(how):
    threads = []

    class Audit(BaseCallbackHandler):
        def on_llm_end(self, *args, **kwargs):
            threads.append(threading.get_ident())

    with Provider("Four.") as provider:
        ask = getattr(client(provider, callbacks=[Audit()]), how)
        app = graph("S>a", {"a": lambda state: {"log": list(ask("2+2?"))}})
        dg.guard(app, model_timeout=60).invoke({})
    assert threads == [threading.get_ident()]


def test_model_timeout_stops_a_model_with_no_http(go, clock, never):
    model = Model(before=lambda: clock.advance(61) or never.wait())
    with pytest.raises(dg.StallError, match="model_timeout"):
        go(dg.guard(calling(model), model_timeout=60), HELLO)


@pytest.mark.parametrize("how", BACKED_UP)
def test_a_backup_answers_for_a_model_with_no_http_too(go, clock, never, run, how):
    model = Model(before=lambda: clock.advance(61) or never.wait())
    state = go(dg.guard(BACKED_UP[how](model, Model()), model_timeout=60), HELLO)
    assert state["messages"][-1].content == "done"
    assert [(incident.kind, incident.action) for incident in run.incidents] == [
        ("timeout", "raised")
    ]


class Chunks(Model):
    """Streams these texts with no HTTP. `before` is called before each one."""

    texts: object = ("one ", "two ", "three")

    def _stream(self, *args, **options):
        for text in self.texts:
            if self.before:
                self.before()
            yield ChatGenerationChunk(message=AIMessageChunk(text))


class Words(LLM):
    """A text model, such as llama.cpp's, whose `invoke` reports tokens too."""

    before: object = None
    _llm_type = property(lambda self: "words")

    def _call(self, *args, run_manager=None, **options):
        return "".join(chunk.text for chunk in self._stream(*args, run_manager=run_manager))

    def _stream(self, prompt, stop=None, run_manager=None, **options):
        for word in "one ", "two ", "three":
            if self.before:
                self.before()
            run_manager.on_llm_new_token(word)
            yield GenerationChunk(text=word)


async def _aread(chunks, each=lambda: None):
    return [each() or chunk async for chunk in chunks]


@pytest.fixture(params=["stream", "astream"])
def read(request):
    """Reads a model's stream in a guarded node, calls `each` for each chunk, and gives the text."""

    def read(model, each=lambda: None, **settings):
        def sync(state, config):
            return {"log": [each() or chunk for chunk in model.stream("hi", config)]}

        async def coroutine(state, config):
            return {"log": await _aread(model.astream("hi", config), each)}

        node, way = (sync, "invoke") if request.param == "stream" else (coroutine, "ainvoke")
        state = WAYS[way](dg.guard(graph("S>a", {"a": node}), **settings), {})
        return "".join(chunk.text for chunk in state["log"])

    return read


def test_a_backup_answers_for_a_stream_with_no_http(read, clock, never, run):
    model = Chunks(before=lambda: clock.advance(61) or never.wait())
    assert read(model.with_fallbacks([Chunks()]), model_timeout=60) == "one two three"
    assert seen(run) == [("timeout", "model", "raised")]


def test_a_slow_reader_is_not_the_silence_of_a_model_with_no_http(read, clock, run):
    model = Chunks(texts=["", "one ", "two"])
    assert read(model, lambda: clock.advance(100), model_timeout=60) == "one two"
    assert not run.incidents


def test_empty_chunks_are_the_silence_of_a_model_with_no_http(read, clock):
    model = Chunks(texts=["one", *[""] * 50], before=lambda: clock.advance(25))
    with pytest.raises(dg.StallError, match="model_timeout"):
        read(model, model_timeout=60)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_stuck_reader_is_stopped_and_its_stream_is_closed(clock, never):
    def node(state):
        for chunk in client(provider).stream("hi"):
            if chunk.text:
                got.append(chunk)
                never.wait()

    with Provider(Reply("one two", stall_after=1)) as provider:
        app, got = dg.guard(graph("S>a", {"a": node}), model_timeout=50, idle_timeout=60), []
        outcome = spawn(app.invoke, {})
        until(lambda: got)
        clock.advance(61)
        with pytest.raises(dg.StallError, match=r"(?s)a  not reading its open stream.* in node"):
            outcome.result()
        clock.run_until(lambda: provider.open_requests == 0 and not dg.snapshot())


@pytest.mark.parametrize("is_async", [False, True])
def test_a_stream_that_its_reader_leaves_is_closed_and_is_no_incident(run, is_async):
    def sync(state):
        return {"log": [next(chunk.text for chunk in model.stream("hi") if chunk.text)]}

    async def coroutine(state):
        async for chunk in model.astream("hi"):
            if chunk.text:
                return {"log": [chunk.text]}

    with Provider(Reply("one two", stall_after=1)) as provider:
        model, app = client(provider), graph("S>a", {"a": coroutine if is_async else sync})
        state = WAYS["ainvoke" if is_async else "invoke"](dg.guard(app, model_timeout=60), {})
        until(lambda: provider.open_requests == 0)
    assert (state["log"], run.usage.calls, run.incidents) == (["one "], 1, [])
    assert not [each for each in dg.snapshot() if each.name == "model"]


def test_a_call_that_a_streams_reader_makes_is_charged_apart(read, run):
    with Provider(Reply("Fine.", usage=(1000, 0))) as provider:
        moderator = client(provider)
        read(Chunks(texts=["word " * 400]), lambda: moderator.invoke("Is it rude?") and None)
    assert run.usage.input_tokens // 1000 == len(provider.requests) == run.usage.calls - 1
    assert run.usage.output_tokens >= 500


def test_the_tokens_of_a_text_model_are_content(go, clock, run):
    model = Words(before=lambda: clock.advance(40))
    app = graph("S>a", {"a": lambda state: {"log": [model.invoke("hi")]}})
    assert go(dg.guard(app, model_timeout=60), {})["log"] == ["one two three"]


@since(1, 2)
@pytest.mark.filterwarnings("ignore:.*(beta|experimental|deprecated)")
@pytest.mark.parametrize("texts", [["one ", "two ", "three"], ["one", *[""] * 50]])
def test_the_deltas_of_protocol_events_are_content(clock, texts):
    model = Chunks(texts=texts, before=lambda: clock.advance(40))
    events = dg.guard(calling(model), model_timeout=60).stream_events(HELLO, version="v3")
    if all(texts):
        assert events.output["messages"][-1].text == "one two three"
    else:
        with pytest.raises(dg.StallError, match="model_timeout"):
            list(events)


@pytest.mark.parametrize("how", ["invoke", "stream"])
def test_a_slow_live_stream_with_callbacks_of_its_own_is_not_stopped(clock, run, how):
    class Slow(GenericFakeChatModel):
        def _stream(self, *args, **options):
            for chunk in super()._stream(*args, **options):
                clock.advance(40)
                yield chunk

    model, own = Slow(messages=iter(["one two three"])), {"callbacks": []}
    ask = {
        "invoke": lambda: model.invoke("hi", own, stream=True),
        "stream": lambda: [*model.stream("hi", own)],
    }
    dg.guard(graph("S>a", {"a": lambda state: ask[how]() and None}), model_timeout=60).invoke({})
    assert not run.incidents


def test_a_decorated_function_has_a_budget_without_any_graph(tmp_path):
    script = """
        import langgraph.graph
        from langchain_core.language_models import FakeListChatModel
        import deadlockguard as dg

        @dg.agent_endpoint(max_model_calls=2, fallback=lambda: "spent")
        def chat():
            for number in range(5):
                FakeListChatModel(responses=["hello"]).invoke(f"question {number}")

        print(chat())
    """
    assert run_script(tmp_path, script) == "spent\n"


def test_a_wait_for_a_rate_limiter_is_not_the_models_silence(go, clock, run):
    class Slow(BaseRateLimiter):
        def acquire(self, blocking=True):
            return clock.advance(100) or True

        async def aacquire(self, blocking=True):
            return self.acquire()

    go(dg.guard(create_agent(Model(rate_limiter=Slow())), model_timeout=60), HELLO)
    assert not run.incidents


@pytest.mark.parametrize("by", ["backup", "retries"])
def test_text_that_is_streamed_again_is_withdrawn_first(clock, caplog, by):
    with Provider([Reply("The answer is four.", stall_after=2), "The answer is four."]) as provider:
        model = client(provider).with_fallbacks([client(provider)] * (by == "backup"))
        limits = {"model_timeout": 60} if by == "backup" else {"timeout": 60, "retries": 1}
        chunks, shown = dg.guard(calling(model), **limits).stream(HELLO, stream_mode="messages"), {}

        def show():
            for chunk, _ in chunks:
                if isinstance(chunk, RemoveMessage):
                    del shown[chunk.id]
                else:
                    shown[chunk.id] = shown.get(chunk.id, "") + chunk.text

        outcome = spawn(show)
        until(lambda: "answer" in "".join(list(shown.values())))
        clock.advance(61)
        clock.run_until(lambda: len(provider.requests) == 2)
        outcome.result()
    assert "".join(shown.values()) == "The answer is four."
    assert "already streamed text" in caplog.text


def ways_to_call():
    chat = lambda: GenericFakeChatModel(messages=iter(["a b"]))  # noqa: E731

    return {
        "invoke": lambda: chat().invoke("hello"),
        "stream": lambda: list(chat().stream("hello")),
        "stream without streaming": lambda: list(Model().stream("hello")),
        "ainvoke": lambda: asyncio.run(chat().ainvoke("hello")),
        "astream": lambda: asyncio.run(_aread(chat().astream("hello"))),
        "text model": lambda: FakeListLLM(responses=["a"]).invoke("hello"),
        "text stream": lambda: list(Words().stream("hello")),
        "async text stream": lambda: asyncio.run(_aread(Words().astream("hello"))),
    }


@pytest.mark.parametrize("how", ways_to_call())
def test_each_call_counts_once(run, how):
    dg.guard(graph("S>a", {"a": lambda state: ways_to_call()[how]() and None})).invoke({})
    assert run.usage.calls == 1


@pytest.mark.parametrize("streaming", [False, True])
def test_a_call_over_http_counts_once(go, run, streaming):
    with Provider(Reply("Hi.", usage=(7, 2))) as provider:
        go(dg.guard(create_agent(client(provider, streaming=streaming, stream_usage=True))), HELLO)
    assert (run.usage.calls, run.usage.tokens) == (1, 9)


class Heeding(Model):
    """It loops until something other than a tool has the last word."""

    def _generate(self, messages, *args, **options):
        self.stubborn = messages[-1].type == "tool" or len(messages) == 1
        return super()._generate(messages, *args, **options)


def test_a_correction_reaches_a_model_with_no_http_and_is_not_stored(go, run):
    agent = create_agent(Heeding(tools=["search"]), [search], checkpointer=InMemorySaver())
    assert go(dg.guard(agent, max_repeats=8), HELLO, THREAD)["messages"][-1].content == "done"
    assert [m.type for m in agent.get_state(THREAD).values["messages"]].count("human") == 1
    assert [(kind, action) for kind, _, action in seen(run)] == [("livelock", "corrected")]


def test_a_correction_is_sent_once_over_http(go):
    def script(request):
        return (
            "Sorry."
            if len(request.messages) > 1 and request.messages[-1]["role"] == "user"
            else SEARCH
        )

    with Provider(script) as provider:
        go(dg.guard(create_agent(client(provider), [search]), max_repeats=8), HELLO)
    assert [m["role"] for m in provider.requests[-1].messages].count("user") == 2


@pytest.mark.parametrize("limit", [{"max_model_calls": 3}, {"max_repeats": 4, "correct": False}])
def test_wrap_up_ends_an_agent_with_an_answer(go, run, limit):
    def script(request):
        return (
            SEARCH
            if request.tools and request.body.get("tool_choice") != "none"
            else "So far, nothing."
        )

    with Provider(script) as provider:
        state = go(dg.guard(create_agent(client(provider), [search]), wrap_up=True, **limit), HELLO)
    assert [m.content for m in state["messages"] if m.type != "tool" and m.content] == [
        "hello",
        "So far, nothing.",
    ]
    assert run.incidents[-1].action == "fallback"


def test_wrap_up_ends_an_agent_whose_model_ignores_it(go):
    agent = create_agent(Model(tools=["search"], stubborn=True), [search])
    state = go(dg.guard(agent, wrap_up=True, max_model_calls=2), HELLO)
    assert [len(m.tool_calls) for m in state["messages"] if m.type == "ai"] == [1, 1, 0]


def test_a_loop_is_named_where_the_recursion_limit_comes_first(go, run):
    agent = create_agent(Model(tools=["search"], stubborn=True), [search], name="billing")
    with pytest.raises(GraphRecursionError):
        go(dg.guard(agent), HELLO, {"recursion_limit": 15})
    [incident] = run.incidents
    assert incident.kind == "livelock"
    assert "search" in str(incident)


BROKEN = {"name": "search", "args": '{"q": ]', "id": "1", "error": "not JSON"}
SILENT_ENDS = {
    "unparsable call": lambda: AIMessage("", invalid_tool_calls=[BROKEN]),
    "empty": lambda: AIMessage("", response_metadata={"finish_reason": "stop"}),
    "cut off": lambda: AIMessage("The ans", response_metadata={"finish_reason": "length"}),
}


@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("end", SILENT_ENDS)
def test_a_silent_end_is_reported_or_asked_for_again(go, run, end, retries):
    model = GenericFakeChatModel(messages=iter([SILENT_ENDS[end](), "Four."]))
    state = go(dg.guard(create_agent(model), retries=retries), HELLO)
    assert (state["messages"][-1].content == "Four.", len(state["messages"])) == (bool(retries), 2)
    assert [(i.kind, i.action) for i in run.incidents] == [
        ("dropped_work", "retried" if retries else "reported")
    ]


def test_an_incident_names_the_conversation_the_graph_and_the_subagent(go, clock, never):
    model = Model(before=lambda: clock.advance(61) or never.wait())
    builder = build(
        "S>billing",
        {"billing": create_agent(model, name="billing")},
        builder=StateGraph(MessagesState),
    )
    run_id = "00000000-0000-0000-0000-000000000017"
    with pytest.raises(dg.StallError) as raised:
        go(
            dg.guard(builder.compile(name="support"), timeout=60),
            HELLO,
            {"configurable": {"thread_id": 4711, "run_id": run_id}},
        )
    incident = raised.value.incident
    assert incident.chain == ["support", "billing", "model"]
    assert (
        incident.labels.items()
        >= {"thread_id": "4711", "graph": "support", "run_id": run_id}.items()
    )


def test_a_cancelled_agent_logs_the_users_line(clock, caplog):
    async def main():
        call = asyncio.ensure_future(dg.guard(create_agent(client(provider))).ainvoke(HELLO))
        await auntil(lambda: provider.requests)
        clock.advance(6)
        call.cancel()
        await asyncio.wait([call])

    with Provider(HANG) as provider:
        asyncio.run(main())
    assert "Ended by CancelledError" in caplog.text and "test_models.py:" in caplog.text
