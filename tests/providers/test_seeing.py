"""Every model call is seen once, and a healthy one is left as it was."""

import asyncio
import contextvars
import pickle

import pytest

import deadlockguard as dg
from deadlockguard._providers.calls import ModelCall
from deadlockguard._providers.replies import Completion
from deadlockguard.demo.provider import RATE_LIMITED, Reply
from tests.providers.clients import (
    ASK,
    chat,
    every_api,
    guarded,
    openai_client,
    sync_and_async,
    whole_and_streamed,
)
from tests.support import run_script


@pytest.fixture(params=["httpx", "httpx2"])
def library(request):
    return pytest.importorskip(request.param)


@every_api
@sync_and_async
@whole_and_streamed
@pytest.mark.parametrize("gzip", [False, True], ids=["plain", "gzip"])
def test_a_call_is_counted_and_its_request_is_unchanged(provider, api, is_async, stream, gzip):
    provider.script = Reply("It is four.", usage=(7, 3), gzip=gzip)
    bare = api(provider, is_async, stream)
    assert (asyncio.run(bare()) if is_async else bare()) == "It is four."
    with dg.run() as run:
        assert guarded(api(provider, is_async, stream), model_timeout=30)() == "It is four."
    assert run.usage == dg.Usage(1, 7, 3, None, False)
    assert run.incidents == []
    first, second = provider.requests
    assert (first.path, first.content) == (second.path, second.content)
    assert first.headers == second.headers


@whole_and_streamed
@pytest.mark.parametrize("gzip", [False, True], ids=["plain", "gzip"])
def test_a_response_is_unchanged(provider, library, stream, gzip):
    def fetch():
        provider.requests.clear()
        body = {"model": "m", "messages": ASK, "stream": stream}
        with client.stream("POST", f"{provider.url}/chat/completions", json=body) as response:
            raw = b"".join(response.iter_raw())
        provider.requests.clear()
        whole = client.post(f"{provider.url}/chat/completions", json=body)
        assert whole.elapsed.total_seconds() > 0 and whole.is_closed
        assert whole.request.extensions["timeout"]["read"] == 50
        return raw, pickle.loads(pickle.dumps(whole)).content

    provider.script = Reply("Fünf minus eins.", gzip=gzip)
    with library.Client(timeout=50) as client:
        assert guarded(fetch, model_timeout=30)() == fetch()
        assert provider.open_connections == 1


def test_the_retries_of_an_sdk_are_one_call(provider):
    provider.script = [RATE_LIMITED, RATE_LIMITED, Reply("Four.", usage=(7, 3))]
    with dg.run(max_model_calls=1) as run:
        assert chat(provider)() == "Four."
    assert (run.usage.calls, run.usage.tokens, len(provider.requests)) == (1, 10, 3)


def test_an_announced_call_counts_once_with_the_providers_figures(provider):
    provider.script = [RATE_LIMITED, Reply("Four.", usage=(7, 3))]
    with dg.run() as run:
        batch = [ModelCall.announce("m", ASK), ModelCall.announce("m", ASK)]
        for call in batch:
            call.finish(Completion.of(chat(provider)(), "stop", 100, 100))
        chat(provider)()
    assert (run.usage.calls, run.usage.tokens) == (3, 30)


def test_a_model_without_http_is_counted():
    with dg.run() as run, ModelCall.announce("local", "What is 2+2?") as call:
        call.finish(Completion.of("Four.", "stop", 5, 2))
    assert (run.usage.calls, run.usage.tokens, run.usage.estimated) == (1, 7, False)


@every_api
@whole_and_streamed
def test_missing_usage_is_estimated_and_marked(provider, api, stream):
    provider.script = Reply("word " * 40, usage=None)
    with dg.run() as run:
        api(provider, stream=stream)()
    assert (run.usage.output_tokens, run.usage.estimated) == (50, True)
    assert "about" in str(run.usage)


def test_a_stream_that_its_reader_leaves_early_is_charged_and_is_no_incident(provider):
    provider.script = Reply("word " * 40, stall_after=8)
    create = openai_client(provider).chat.completions.create
    with dg.run() as run, create(model="m", messages=ASK, stream=True) as stream:
        for _ in range(9):
            next(stream)
    assert (run.usage.calls, run.usage.output_tokens, run.incidents) == (1, 10, [])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/channels/1/messages", {"content": "hello"}),
        ("/v1/embeddings", {"model": "m", "input": "hello"}),
        ("/v1/responses/input_tokens", {"model": "m", "input": ASK}),
        ("/survey/responses", [1, 2]),
    ],
)
def test_other_requests_are_no_model_calls(provider, library, path, body):
    provider.script = Reply(chunks=[b"ok"])
    with dg.run() as run:
        assert library.post(provider.root + path, json=body).text == "ok"
    assert run.usage.calls == 0


@pytest.mark.parametrize(
    "body",
    [
        b"<html>",
        b"\xff\xfe",
        b"data: 7\n\n",
        b'data: {"choices": 7}\n\n',
        b"data: " + b"[" * 9999,
    ],
    ids=range(5),
)
@pytest.mark.parametrize("kind", ["text/event-stream", "application/json"])
def test_a_reply_that_cannot_be_read_reaches_its_caller(provider, library, body, kind):
    provider.script = Reply(chunks=[body], headers={"Content-Type": kind})
    with dg.run() as run:
        response = library.post(f"{provider.url}/responses", json={"model": "m", "input": "Hi"})
    assert (response.content, run.usage.calls, run.incidents) == (body, 1, [])


def test_a_response_that_a_hook_has_read_is_seen(provider, library):
    provider.script = Reply("Four.", usage=(7, 3), gzip=True)
    client = library.Client(event_hooks={"response": [lambda response: response.read()]})
    with dg.run() as run:
        client.post(f"{provider.url}/chat/completions", json={"model": "m", "messages": ASK})
    assert run.usage.tokens == 10


def test_a_transport_that_uses_a_client_of_its_own_is_one_call(provider, library):
    class Gateway(library.BaseTransport):
        def handle_request(self, request):
            return library.Client().send(request, stream=True)

    with dg.run() as run:
        url, body = f"{provider.url}/chat/completions", {"model": "m", "messages": ASK}
        library.Client(transport=Gateway()).post(url, json=body)
    assert run.usage.calls == 1


def test_nothing_is_seen_outside_an_activity_or_when_off(provider):
    with dg.run() as run:
        guarded(chat(provider), mode="off")()
    contextvars.Context().run(chat(provider))
    assert (run.usage.calls, len(provider.requests)) == (0, 2)


def test_a_library_that_is_first_imported_inside_the_call_is_wrapped(tmp_path):
    pytest.importorskip("httpx")
    script = """
        import sys
        import deadlockguard as dg
        from deadlockguard.demo.provider import Provider

        with Provider() as provider, dg.run() as run:
            assert "httpx" not in sys.modules and "httpx2" not in sys.modules
            import httpx
            httpx.post(provider.url + "/chat/completions", json={"model": "m", "messages": []})
        assert httpx.__loader__ is httpx.__spec__.loader
        print(run.usage.calls, type(httpx.__loader__).__name__)
    """
    assert run_script(tmp_path, script).split() == ["1", "SourceFileLoader"]


@pytest.mark.parametrize("order", ["guard(); instrument()", "instrument(); guard()"])
def test_beside_opentelemetry_and_sentry(tmp_path, order):
    pytest.importorskip("opentelemetry.instrumentation.httpx")
    pytest.importorskip("sentry_sdk")
    script = f"""
        import os
        os.environ.pop("OTEL_SDK_DISABLED", None)
        import httpx, sentry_sdk
        from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        from sentry_sdk.integrations.httpx import HttpxIntegration
        import deadlockguard as dg
        from deadlockguard.demo.provider import Provider

        spans, crumbs = InMemorySpanExporter(), []

        def instrument():
            tracing = TracerProvider()
            tracing.add_span_processor(SimpleSpanProcessor(spans))
            HTTPXClientInstrumentor().instrument(tracer_provider=tracing)
            sentry_sdk.init(
                default_integrations=False,
                integrations=[HttpxIntegration()],
                before_breadcrumb=lambda crumb, hint: crumbs.append(crumb),
            )

        def guard():
            with dg.run():
                pass

        def ask():
            provider.requests.clear()
            body = {{"model": "m", "messages": [], "stream": True}}
            response = httpx.post(provider.url + "/chat/completions", json=body)
            [request] = provider.requests
            return response.content, request.content, sorted(request.headers)

        {order}
        with Provider() as provider:
            bare = ask()
            with dg.run() as run:
                assert dg.agent_endpoint(model_timeout=30)(ask)() == bare
        assert {{"traceparent", "sentry-trace"}} <= set(bare[2])
        print(run.usage.calls, len(spans.get_finished_spans()), len(crumbs))
    """
    assert run_script(tmp_path, script).split() == ["1", "2", "2"]


def test_a_batch_whose_item_is_in_the_system_prompt_is_no_loop(provider, library):
    def batch():
        for item in range(30):
            body = {"model": "m", "system": f"Review: {'abc'[item % 3] * item}", "messages": ASK}
            client.post(f"{provider.url}/messages", json=body)

    with dg.run() as run, library.Client() as client:
        guarded(batch, max_repeats=4)()
    assert (run.usage.calls, run.incidents) == (30, [])


def test_a_thread_that_reads_httpx2_in_the_middle_of_its_import_waits_for_it(tmp_path):
    """OpenAI's SDK reads it so, and the price list may import it while calls are in flight."""
    (tmp_path / "httpx2.py").write_text(
        "import __main__, sys\n"
        "assert not hasattr(sys.modules[__name__], 'Client')\n"
        "__main__.reader.start()\n"
        "__main__.reader.join(0.2)\n"
        "Client = 'whole'\n"
    )
    script = """
        import sys, threading
        import deadlockguard as dg

        dg.agent_endpoint(print)
        reader = threading.Thread(target=lambda: print(sys.modules["httpx2"].Client))
        import httpx2
        reader.join()
        print("__getattr__" in vars(httpx2))
    """
    assert run_script(tmp_path, script).split() == ["whole", "False"]
