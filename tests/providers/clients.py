"""Real clients, each as a function that asks the loopback provider and returns its text."""

import asyncio
import inspect

import pytest

import deadlockguard as dg
from deadlockguard._core.runtime import runtime
from tests.support import until

ASK = [{"role": "user", "content": "What is 2+2?"}]


def openai_client(provider, is_async=False, **options):
    openai = pytest.importorskip("openai")
    make = openai.AsyncOpenAI if is_async else openai.OpenAI
    return make(base_url=provider.url, api_key="secret-key", **options)


def _calling(create, is_async, text_of, piece_of, stream):
    def ask():
        reply = create()
        return "".join(map(piece_of, reply)) if stream else text_of(reply)

    async def aask():
        reply = await create()
        return "".join([piece_of(event) async for event in reply]) if stream else text_of(reply)

    return aask if is_async else ask


def chat(provider, is_async=False, stream=False, model="m", **options):
    create = openai_client(provider, is_async, **options).chat.completions.create
    return _calling(
        lambda: create(model=model, messages=ASK, stream=stream),
        is_async,
        lambda reply: reply.choices[0].message.content,
        lambda event: event.choices[0].delta.content or "",
        stream,
    )


def responses(provider, is_async=False, stream=False, model="m", **options):
    create = openai_client(provider, is_async, **options).responses.create
    return _calling(
        lambda: create(model=model, input=ASK, stream=stream),
        is_async,
        lambda reply: reply.output_text,
        lambda event: event.delta if event.type == "response.output_text.delta" else "",
        stream,
    )


def messages(provider, is_async=False, stream=False, model="m", **options):
    anthropic = pytest.importorskip("anthropic")
    make = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
    create = make(base_url=provider.root, api_key="secret-key", **options).messages.create
    return _calling(
        lambda: create(model=model, messages=ASK, max_tokens=100, stream=stream),
        is_async,
        lambda reply: "".join(block.text for block in reply.content),
        lambda event: getattr(getattr(event, "delta", None), "text", ""),
        stream,
    )


every_api = pytest.mark.parametrize("api", [chat, responses, messages])
sync_and_async = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def guarded(function, **settings):
    """Return a sync function that calls `function` as the activity "agent"."""
    call = dg.agent_endpoint(name="agent", **settings)(function)
    return (lambda: asyncio.run(call())) if inspect.iscoroutinefunction(function) else call


def outcomes(run):
    return [(incident.kind, incident.action) for incident in run.incidents]


def waits_for(words):
    """Whether some request in progress is described with these words."""
    requests = [request for a in list(runtime.live) for request in list(a.requests or ())]
    return any(words in request.describe() and _is_waiting(request) for request in requests)


def _is_waiting(request):
    return getattr(request, "_waiting_since", 0) is not None or request._is_over


def no_coroutine_runs():
    """Time that passed while one was running would count as blocking the event loop."""
    return all(activity.timer.resumed is None for activity in list(runtime.live))


def pass_time_when(clock, words, seconds=61):
    until(lambda: waits_for(words) and no_coroutine_runs())
    clock.advance(seconds)
