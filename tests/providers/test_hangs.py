"""A hung request is named, timed out and stopped. The clock is fake wherever it can be."""

import asyncio
import itertools
import logging
import threading

import pytest

import deadlockguard as dg
from deadlockguard._core.activity import current
from deadlockguard._providers.calls import ModelCall
from deadlockguard.demo._formats import Answer, format_for
from deadlockguard.demo.provider import HANG, RATE_LIMITED, Reply
from tests.providers.clients import (
    ASK,
    chat,
    every_api,
    guarded,
    messages,
    openai_client,
    outcomes,
    pass_time_when,
    sync_and_async,
    waits_for,
    whole_and_streamed,
)
from tests.support import auntil, spawn, until

openai = pytest.importorskip("openai")
httpx = pytest.importorskip("httpx")

TEXT = "one two three four five six"


@every_api
@sync_and_async
@whole_and_streamed
def test_a_request_that_sends_only_keep_alives_is_retried_by_its_sdk(
    provider, clock, api, is_async, stream
):
    provider.script = [Reply(TEXT, stall_after=0, filler="keepalive"), "Four."]
    with dg.run() as run:
        call = spawn(guarded(api(provider, is_async, stream), model_timeout=60))
        until(lambda: waits_for("the first content"))
        clock.run_until(lambda: run.incidents, step=61)
        assert call.result() == "Four."
    assert outcomes(run) == [("timeout", "retried")]
    assert (run.usage.calls, len(provider.requests)) == (1, 2)
    until(lambda: provider.open_requests == 0)


@every_api
@sync_and_async
def test_a_request_that_gets_nothing_ends_in_a_stall_error(provider, api, is_async):
    provider.script = HANG
    ask = guarded(api(provider, is_async, max_retries=0), model_timeout=0.2)
    with dg.run() as run, pytest.raises(dg.StallError) as caught:
        ask()
    assert outcomes(run) == [("timeout", "raised")]
    report = str(caught.value)
    assert "agent, past its model_timeout of 0.2 s" in report
    assert f"waiting for the first byte from {provider.root[7:]} (m)" in report
    assert "clients.py" in report
    assert not any(word in report for word in ("secret-key", "2+2", "/v1"))
    until(lambda: provider.open_requests == 0)


def test_a_hook_that_reads_keep_alives_for_ever_is_ended(provider, clock):
    provider.script = Reply(TEXT, stall_after=0, filler="keepalive")
    reading = threading.Event()
    client = httpx.Client(event_hooks={"response": [lambda r: reading.set() or r.read()]})
    ask = guarded(
        lambda: client.post(
            f"{provider.url}/chat/completions", json={"model": "m", "messages": ASK}
        ),
        model_timeout=60,
        fallback=lambda: "cached",
    )
    with dg.run() as run:
        call = spawn(ask)
        assert reading.wait(20)
        clock.run_until(call.done, step=61)
    assert (call.result(), outcomes(run)) == ("cached", [("timeout", "fallback")])
    clock.run_until(lambda: provider.open_requests == 0)


@sync_and_async
@pytest.mark.parametrize("pings", [False, True])
def test_a_whole_reply_is_used_although_its_body_never_ends(
    provider, clock, never, is_async, pings
):
    def body(request):
        form = format_for(request.path, Answer("1", "m", "Four.", [], "stop", (1, 1)))
        yield from (*form.opening(), form.word("Four."), *form.closing())
        while not never.wait(0.01):
            yield from [form.keepalive()] * pings

    provider.script = lambda request: Reply(chunks=body(request))
    with dg.run() as run:
        call = spawn(guarded(messages(provider, is_async, stream=True), model_timeout=60))
        until(lambda: run.usage.tokens)
        clock.run_until(call.done, step=61)
    assert (call.result(), len(provider.requests)) == ("Four.", 1)
    assert outcomes(run) == [("timeout", "reported")]
    assert "whole reply" in str(run.incidents[0])


def test_a_request_that_outlives_its_starter_keeps_its_model_timeout(provider, clock):
    provider.script, cache = [HANG, "Four."], []

    @dg.agent_endpoint(timeout=10, model_timeout=60, fallback=lambda: "fallback")
    async def starter():
        cache.append(asyncio.ensure_future(chat(provider, is_async=True)()))
        return await cache[0]

    async def other():
        return await cache[0]

    async def main():
        first = asyncio.ensure_future(starter())
        await auntil(lambda: provider.open_requests)
        second = asyncio.ensure_future(other())
        await asyncio.sleep(0)
        clock.advance(11)
        assert await first == "fallback"
        clock.advance(50)
        return await asyncio.wait_for(second, 10)

    with dg.run() as run:
        assert asyncio.run(main()) == "Four."
    assert outcomes(run) == [("timeout", "fallback"), ("timeout", "stopped")]
    assert len(provider.requests) == 2


@sync_and_async
def test_the_fallback_answers_when_the_sdk_gives_up(provider, is_async):
    provider.script = HANG
    ask = chat(provider, is_async, max_retries=0)
    with dg.run() as run:
        assert guarded(ask, model_timeout=0.1, fallback=lambda: "cached")() == "cached"
    assert outcomes(run) == [("timeout", "fallback")]


def test_the_users_code_gets_the_sdks_own_error(provider):
    def ask():
        try:
            return chat(provider, max_retries=0)()
        except openai.APITimeoutError as error:
            raise KeyError("mine") from error

    provider.script = HANG
    with pytest.raises(KeyError):
        guarded(ask, model_timeout=0.1, fallback=lambda: "cached")()


@sync_and_async
def test_a_shorter_timeout_of_the_client_is_its_own_business(provider, is_async):
    provider.script = HANG
    ask = chat(provider, is_async, max_retries=0, timeout=0.1)
    with dg.run() as run, pytest.raises(openai.APITimeoutError):
        guarded(ask, model_timeout=60)()
    assert run.incidents == []


@every_api
@sync_and_async
@pytest.mark.parametrize("filler", [None, "keepalive", "empty"])
def test_a_stream_that_stalls_is_retried_aloud(provider, clock, api, is_async, filler):
    provider.script = [Reply(TEXT, stall_after=3, filler=filler), TEXT]
    with dg.run() as run:
        call = spawn(guarded(api(provider, is_async, stream=True), model_timeout=60, retries=1))
        until(lambda: waits_for("more content"))
        clock.run_until(lambda: run.incidents, step=61)
        clock.run_until(lambda: len(provider.requests) == 2, step=0.1)
        assert call.result() == TEXT
    assert outcomes(run) == [("timeout", "retried")]
    assert "already streamed" in str(run.incidents[0])


@every_api
@sync_and_async
def test_a_slow_but_live_stream_is_never_stopped(provider, clock, api, is_async):
    def next_word():
        until(lambda: activities[0].timer.progress == clock.time and waits_for("more content"))
        clock.advance(40)

    activities, ask = [], api(provider, is_async, stream=True)

    def sync():
        activities.append(current())
        return ask()

    async def coroutine():
        return await sync()

    provider.script = Reply(TEXT, pace=next_word)
    with dg.run() as run:
        call = guarded(coroutine if is_async else sync, model_timeout=60, idle_timeout=60)
        assert call() == TEXT
    assert run.incidents == []


def test_a_slow_reader_is_not_silence(provider, clock):
    def read():
        create = openai_client(provider).chat.completions.create
        for _ in create(model="m", messages=ASK, stream=True):
            clock.advance(100)

    provider.script = TEXT
    with dg.run() as run:
        guarded(read, model_timeout=60)()
    assert run.incidents == []


@sync_and_async
@pytest.mark.parametrize("filler", ["keepalive", "empty"])
def test_filler_is_no_progress_and_a_stop_closes_the_stream(provider, clock, is_async, filler):
    may_send = threading.Semaphore(0)
    provider.script = Reply(TEXT, stall_after=1, filler=filler, pace=may_send.acquire)
    call = spawn(guarded(chat(provider, is_async, stream=True), idle_timeout=60))
    pass_time_when(clock, "more content", 40)
    may_send.release()
    pass_time_when(clock, "keep-alives or empty deltas", 21)
    with pytest.raises(dg.StallError, match="only keep-alives or empty deltas"):
        call.result()
    may_send.release(10_000)  # The provider learns of a closed connection by writing to it.
    clock.run_until(lambda: provider.open_connections == 0)


@sync_and_async
def test_a_stop_closes_a_stream_that_nobody_is_reading(provider, clock, never, is_async):
    create = openai_client(provider, is_async).chat.completions.create
    kept, lock = [], threading.Lock()

    def sync():
        kept.append(create(model="m", messages=ASK, stream=True))
        lock.acquire(timeout=30)  # This wait cannot be unwound.

    async def coroutine():
        kept.append(await create(model="m", messages=ASK, stream=True))
        await asyncio.Event().wait()

    async def in_a_lasting_loop():
        await dg.agent_endpoint(timeout=60, fallback=dg.SKIP)(coroutine)()
        await asyncio.to_thread(never.wait)

    provider.script = Reply(TEXT, stall_after=1)
    with lock:
        spawn(lambda: asyncio.run(in_a_lasting_loop()) if is_async else guarded(sync, timeout=60)())
        until(lambda: kept)
        clock.advance(61)
        clock.run_until(lambda: provider.open_connections == 0)


@sync_and_async
def test_rate_limits_are_named_and_a_stopped_call_sends_no_more(provider, clock, is_async):
    ended = threading.Event()
    provider.script = [RATE_LIMITED, RATE_LIMITED, HANG, RATE_LIMITED]
    ask = chat(provider, is_async, max_retries=50)

    def sync():
        try:
            ask()
        finally:
            ended.set()

    call = spawn(guarded(ask if is_async else sync, timeout=60))
    until(lambda: len(provider.requests) == 3)
    clock.advance(61)
    with pytest.raises(dg.StallError) as caught:
        call.result()
    host = provider.root[7:]
    expected = f"waiting for the first byte from {host} (m), attempt 3; the last two got HTTP 429"
    assert expected in str(caught.value)
    assert "rate limiting" in caught.value.incident.fix
    clock.run_until(lambda: provider.open_requests == 0 and (is_async or ended.is_set()))
    assert len(provider.requests) == 3


def test_a_back_off_is_named_until_it_must_be_over(provider, clock, never):
    def ask():
        with pytest.raises(openai.RateLimitError):
            chat(provider, max_retries=1)()
        never.wait()

    provider.script = RATE_LIMITED
    spawn(guarded(ask))
    pass_time_when(clock, "again after attempt 2; the last two got HTTP 429", 12)
    assert not waits_for("429")


def test_a_stopped_call_that_carries_on_is_refused_any_request(provider, clock):
    client, refused = httpx.Client(), []

    def tool():
        clock.advance(61)
        try:
            client.post(f"{provider.root}/charge")
        except BaseException as error:
            refused.append(type(error).__name__)

    with pytest.raises(dg.StallError):
        guarded(tool, timeout=60)()
    assert until(lambda: refused) == ["Abandoned"]
    assert provider.requests == []


def test_another_server_is_named_by_its_host_alone(provider, clock):
    provider.script = HANG
    url = f"{provider.root}/private/path?token=hidden"
    call = spawn(guarded(lambda: httpx.get(url, timeout=None), timeout=60, model_timeout=1))
    until(lambda: provider.requests)
    clock.advance(61)
    report = str(call.exception())
    assert f"waiting for the first byte from {provider.root[7:]}" in report
    assert not any(word in report for word in ("model_timeout", "private", "hidden"))


@pytest.mark.parametrize(
    ("event", "is_progress"),
    [
        (b'event: values\ndata: {"n": 1}\n\n', True),
        (b": heartbeat\n\n", False),
        (b"event: ping\ndata: {}\n\n", False),
        (b'data: {"jsonrpc": "2.0", "id": 1, "method": "ping"}\n\n', False),
    ],
)
def test_the_data_of_any_event_stream_is_progress(provider, clock, event, is_progress):
    def read():
        with httpx.stream("GET", f"{provider.root}/events") as response:
            for _ in itertools.islice(response.iter_bytes(), 3):
                clock.advance(40)
                turns.release()
        return "done"

    def events():
        while turns.acquire(timeout=20):
            yield event

    turns = threading.Semaphore(1)
    provider.script = Reply(chunks=events())
    outcome = guarded(read, idle_timeout=60, fallback=lambda: "stopped")()
    assert outcome == ("done" if is_progress else "stopped")


def test_a_notice_names_the_provider(provider, clock, caplog):
    provider.script = HANG
    spawn(guarded(chat(provider, max_retries=0, model="slow-model")))
    until(lambda: provider.requests)
    with caplog.at_level(logging.WARNING, "deadlockguard"):
        clock.run_until(lambda: f"{provider.root[7:]} (slow-model)" in caplog.text, step=31)


def test_a_model_without_http_is_stopped_at_its_model_timeout(clock, never):
    def ask():
        with ModelCall.announce("local", ASK) as call:
            for _ in range(3):
                clock.advance(40)
                call.content("word ")
            call.content("")
            clock.advance(61)
            never.wait()

    with pytest.raises(dg.StallError, match="more content from the model local"):
        guarded(ask, model_timeout=60, timeout=1000)()


@sync_and_async
def test_observe_mode_records_a_timeout_and_lets_the_request_be(provider, clock, is_async):
    answer = threading.Event()
    provider.script = lambda request: answer.wait() and "Four."
    with dg.run() as run:
        call = spawn(guarded(chat(provider, is_async), model_timeout=60, mode="observe"))
        pass_time_when(clock, "the first byte")
        answer.set()
        assert call.result() == "Four."
    assert (outcomes(run), len(provider.requests)) == ([("timeout", "observed")], 1)


def test_auto_learns_from_the_silences_of_healthy_calls(provider, clock):
    ask = guarded(chat(provider, stream=True, max_retries=0, model="auto"), model_timeout="auto")
    for _ in range(30):
        ask()
    provider.script = Reply(TEXT, stall_after=1)
    call = spawn(ask)
    pass_time_when(clock, "more content", 6)
    assert "past its learned model_timeout of 5 s" in str(call.exception())


@every_api
@sync_and_async
def test_a_reply_that_goes_round_is_stopped(provider, api, is_async):
    provider.script = Reply("I will check again. ", stall_after=4, filler="repeat", pace=lambda: 0)
    with dg.run() as run, pytest.raises(dg.LivelockError, match="repeated the same text"):
        guarded(api(provider, is_async, stream=True))()
    assert "check again" not in str(run.incidents[0])
    assert run.usage.output_tokens > 400
    until(lambda: provider.open_requests == 0)


def test_a_backup_model_is_named_in_place_of_the_one_that_failed(provider, clock):
    def ask():
        with pytest.raises(openai.RateLimitError):
            chat(provider, model="first", max_retries=0)()
        chat(provider, model="backup")()

    provider.script = [RATE_LIMITED, HANG]
    call = spawn(guarded(ask, timeout=5))
    pass_time_when(clock, "(backup)", 6)
    assert f"first byte from {provider.root[7:]} (backup)" in str(call.exception())


def test_a_reader_that_is_stuck_is_not_blamed_on_the_provider(provider, clock, never):
    def read():
        for _ in openai_client(provider).chat.completions.create(
            model="m", messages=ASK, stream=True
        ):
            stuck.set()
            never.wait()

    stuck = threading.Event()
    call = spawn(guarded(read, timeout=60))
    stuck.wait()
    clock.advance(61)
    assert "not reading its open stream" in str(call.exception())


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1beta/models/m:countTokens"])
def test_model_timeout_binds_embeddings_and_counts_of_tokens(provider, path):
    def look_up():
        httpx.post(provider.root + path, json={"model": "m", "input": "Hi"}, timeout=None)

    provider.script = HANG
    with dg.run() as run, pytest.raises(dg.StallError, match="model_timeout"):
        guarded(look_up, model_timeout=0.1)()
    assert run.usage == dg.Usage()


@sync_and_async
@pytest.mark.parametrize("status", [400, 500])
def test_model_timeout_binds_the_body_of_an_error(provider, clock, never, is_async, status):
    provider.script = Reply(status=status, chunks=iter(never.wait, True))
    call = spawn(guarded(chat(provider, is_async, max_retries=0), model_timeout=60))
    until(lambda: provider.requests)
    clock.run_until(call.done, step=7)
    assert "past its model_timeout" in str(call.exception())
