"""Model calls that the user's own code makes with boto3, requests, urllib3 or aiohttp."""

import asyncio
import gc
import json
import threading

import pytest

import deadlockguard as dg
from deadlockguard.demo.provider import HANG, Reply
from tests.providers.clients import (
    ASK,
    guarded,
    no_coroutine_runs,
    outcomes,
    pass_time_when,
    waits_for,
    whole_and_streamed,
)
from tests.support import spawn, until

aiohttp, boto3, requests, urllib3 = map(
    pytest.importorskip, ("aiohttp", "boto3", "requests", "urllib3")
)
from botocore.config import Config  # noqa: E402

pytestmark = pytest.mark.usefixtures("aws")
TEXT = "one two three four"
CHAT = {"model": "m", "messages": ASK}


def bedrock(attempts=1):
    retries = {"mode": "standard", "total_max_attempts": attempts}
    return boto3.Session().client("bedrock-runtime", config=Config(retries=retries))


def with_boto3(provider, stream=False, attempts=1):
    client = bedrock(attempts)
    prompt = {"modelId": "m", "messages": [{"role": "user", "content": [{"text": "2+2?"}]}]}

    def ask():
        if not stream:
            return client.converse(**prompt)["output"]["message"]["content"][0]["text"]
        deltas = (e.get("contentBlockDelta") for e in client.converse_stream(**prompt)["stream"])
        return "".join(each["delta"]["text"] for each in deltas if each)

    return ask


def text_in(lines):
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines if b"{" in line]
    said = [event["choices"][0].get("delta") or event["choices"][0] for event in events]
    return "".join(each.get("message", each).get("content", "") for each in said)


def with_requests(provider, stream=False, attempts=1):
    session, url = requests.Session(), f"{provider.url}/chat/completions"
    retry = urllib3.Retry(attempts - 1, allowed_methods=None, status_forcelist=[429])
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))

    def ask():
        with session.post(url, json=CHAT | {"stream": stream}, stream=stream) as response:
            return text_in(response.iter_lines())

    return ask


def with_aiohttp(provider, stream=False, attempts=1):
    async def ask(left=attempts):
        async with aiohttp.ClientSession(provider.root, raise_for_status=True) as session:
            try:
                body = CHAT | {"stream": stream}
                response = await session.post("/v1/chat/completions", json=body)
            except (asyncio.TimeoutError, aiohttp.ClientResponseError):
                if left == 1:
                    raise
                await asyncio.sleep(0.05)
                return await ask(left - 1)
            async with response:
                return text_in([line async for line in response.content])

    return ask


every_client = pytest.mark.parametrize("client", [with_boto3, with_requests, with_aiohttp])


@every_client
@whole_and_streamed
@pytest.mark.parametrize("settings", [{}, {"model_timeout": 60}], ids=["bare", "limited"])
def test_a_call_is_counted_and_its_request_is_unchanged(provider, client, stream, settings):
    provider.script = Reply(TEXT, usage=(7, 3), gzip=client is not with_boto3)
    ask = client(provider, stream)
    with dg.run() as run:
        assert guarded(ask, mode="off")() == guarded(ask, **settings)() == TEXT
    assert (run.usage.calls, run.usage.tokens, run.incidents) == (1, 10, [])
    plain, watched = provider.requests
    assert (plain.content, list(plain.headers)) == (watched.content, list(watched.headers))


@every_client
@whole_and_streamed
@pytest.mark.parametrize("hang", [HANG, Reply(stall_after=0)], ids=["no headers", "no content"])
def test_a_request_that_hangs_once_is_retried_by_its_client(provider, clock, client, stream, hang):
    provider.script = [hang, TEXT]
    with dg.run() as run:
        call = spawn(guarded(client(provider, stream, attempts=2), model_timeout=60))
        until(lambda: provider.requests)
        pass_time_when(clock, "the first byte" if hang is HANG else "the first content")
        assert call.result() == TEXT
    assert (outcomes(run), run.usage.calls) == ([("timeout", "retried")], 1)
    until(lambda: provider.open_requests == 0)


@every_client
def test_a_stream_that_stalls_ends_in_a_stall_error(provider, clock, client):
    provider.script = Reply(TEXT, stall_after=2)
    call = spawn(guarded(client(provider, stream=True), model_timeout=60))
    until(lambda: waits_for("more content"))
    clock.run_until(call.done, step=61)
    with pytest.raises(dg.StallError, match=r"more content from 127.0.0.1:\d+ \(m\)"):
        call.result()
    until(lambda: provider.open_requests == 0)


@every_client
def test_a_slow_but_live_stream_is_never_stopped(provider, clock, client):
    def pace():
        until(lambda: [state.silent_for for state in dg.snapshot()] == [0])
        pass_time_when(clock, "more content", 40)

    ask = client(provider, stream=True)
    provider.script = Reply(TEXT, pace=pace)
    assert guarded(ask, model_timeout=60, idle_timeout=60)() == TEXT


@every_client
def test_rate_limits_are_named_and_a_stopped_call_sends_no_more(provider, clock, client):
    provider.script = [Reply(status=429), HANG]
    call = spawn(guarded(client(provider, attempts=5), timeout=60))
    until(lambda: len(provider.requests) == 2)
    pass_time_when(clock, "attempt 2")
    with pytest.raises(dg.StallError, match="attempt 2; the last one got HTTP 429") as caught:
        call.result()
    assert "secret-key" not in json.dumps(caught.value.incident.to_dict())
    clock.run_until(lambda: provider.open_requests == 0 and not dg.snapshot())
    assert len(provider.requests) == 2


@every_client
def test_no_call_starts_once_the_budget_is_spent(provider, client):
    ask = client(provider)
    with pytest.raises(dg.BudgetError), dg.run(max_model_calls=2):
        for _ in range(3):
            guarded(ask)()
    assert len(provider.requests) == 2


@every_client
def test_a_reply_that_is_cut_off_is_asked_for_again_on_the_same_connection(provider, client):
    provider.script, ask, attempts = [Reply("It is", finish="length"), TEXT], client(provider), []

    def count(incident):
        attempts.append(incident.action)

    with dg.run(on_incident=count):
        assert guarded(ask, retries=1)() == TEXT
    assert (attempts, len(provider.requests)) == (["retried"], 2)
    assert provider.open_connections <= 1


@pytest.mark.parametrize("client", [with_requests, with_aiohttp])
def test_a_wrap_up_is_added_to_the_request(provider, client):
    ask = client(provider)

    def twice():
        return [asyncio.run(reply) if asyncio.iscoroutine(reply := ask()) else reply for _ in "ab"]

    guarded(twice, max_model_calls=1, wrap_up=True)()
    assert "no more tools" in provider.requests[1].text.lower()


FRAMES = [b'data: {"choices": [{"delta": {"content": "%d"}}]}\n\n' % n for n in range(3)]
LONG_FRAME = b": " + b"x" * 300_000 + b"\n\n"


@pytest.mark.parametrize("how", ["data", "read", "read1", "frames", "lines"])
def test_every_way_to_read_urllib3s_response_gives_the_same(provider, how):
    readers = {
        "data": lambda response: response.data,
        "read": lambda response: list(iter(lambda: response.read(1000), b"")),
        "read1": lambda response: b"".join(iter(response.read1, b"")),
        "frames": lambda response: list(response.stream(None)),
        "lines": list,
    }
    pool, url = urllib3.PoolManager(maxsize=1, block=True), f"{provider.url}/chat/completions"
    provider.script = Reply(chunks=[*FRAMES, LONG_FRAME])

    def ask():
        return readers[how](pool.request("POST", url, json=CHAT, preload_content=how == "data"))

    assert ask() == guarded(ask, model_timeout=60)() == ask()
    assert provider.open_connections == 1


@pytest.mark.parametrize("how", ["read", "frames", "wait_eof"])
def test_every_way_to_read_aiohttps_response_gives_the_same(provider, how):
    async def frames(response):
        parts = [data + b"|" * ends async for data, ends in response.content.iter_chunks()]
        # aiohttp itself ends with an empty frame, or not, as the last bytes happen to arrive.
        return b"".join(parts).rstrip(b"|")

    async def wait_eof(response):
        await response.content.wait_eof()
        return response.content.read_nowait()

    async def ask():
        read = {"read": aiohttp.ClientResponse.read, "frames": frames, "wait_eof": wait_eof}[how]
        async with aiohttp.request("POST", f"{provider.url}/chat/completions", json=CHAT) as reply:
            return await read(reply)

    provider.script = Reply(chunks=FRAMES if how == "wait_eof" else [*FRAMES, LONG_FRAME])
    assert asyncio.run(ask()) == guarded(ask, model_timeout=60)()


def test_a_read_that_its_caller_gives_up_leaves_the_stream_open(provider):
    go_on = threading.Event()

    async def ask():
        body = CHAT | {"stream": True}
        async with aiohttp.request("POST", f"{provider.url}/chat/completions", json=body) as reply:
            lines = []
            while not reply.content.at_eof():
                try:
                    lines.append(await asyncio.wait_for(reply.content.readline(), 0.05))
                except asyncio.TimeoutError:
                    go_on.set()
            return text_in(lines)

    provider.script = Reply(TEXT, pace=go_on.wait)
    assert guarded(ask, model_timeout=60)() == TEXT


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (HANG, requests.ReadTimeout),
        (Reply(stall_after=0), requests.ConnectionError),
        (
            Reply(TEXT, headers={"Content-Length": "9999", "Connection": "close"}),
            requests.exceptions.ChunkedEncodingError,
        ),
    ],
    ids=["no headers", "no body", "cut off"],
)
def test_a_failure_of_the_clients_own_is_as_it_was(provider, reply, error):
    def ask():
        with pytest.raises(error) as caught:
            requests.post(f"{provider.url}/chat/completions", json=CHAT, timeout=(20, 0.3))
        return type(caught.value.args[0])

    provider.script = reply
    with dg.run() as run:
        assert guarded(ask, mode="off")() is guarded(ask, model_timeout=60)()
    assert not run.incidents


def test_a_stream_that_is_dropped_is_closed(provider):
    def ask():
        body = CHAT | {"stream": True}
        requests.post(f"{provider.url}/chat/completions", json=body, stream=True)
        gc.collect()
        until(lambda: provider.open_requests == 0)
        return waits_for("")

    provider.script = Reply(TEXT, stall_after=1)
    assert not guarded(ask, model_timeout=60)()


def test_model_timeout_binds_bedrocks_count_of_tokens(provider, clock):
    client, provider.script = bedrock(), HANG

    def count():
        client.count_tokens(modelId="m", input={"converse": {"messages": []}})

    call = spawn(guarded(count, model_timeout=60))
    until(lambda: provider.requests)
    pass_time_when(clock, "the first byte")
    with pytest.raises(dg.StallError, match="model_timeout"):
        call.result()


def to_s3(provider):
    client = boto3.Session().client("s3")
    return lambda: client.get_object(Bucket="files", Key="report")


def get_with_requests(provider):
    session = requests.Session()
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=5))
    return lambda: session.get(provider.root)


def get_with_aiohttp(provider):
    async def get():
        async with aiohttp.request("GET", provider.root):
            pass

    return get


@pytest.mark.parametrize("client", [to_s3, get_with_requests, get_with_aiohttp])
def test_another_server_is_named_and_a_stop_ends_the_request(provider, clock, client):
    provider.script = HANG
    with dg.run() as run:
        call = spawn(guarded(client(provider), timeout=60))
        peer = f"an HTTP server at {provider.root.removeprefix('http://')}"
        until(lambda: provider.requests and no_coroutine_runs())
        until(lambda: any(peer in (state.waiting_for or "") for state in dg.snapshot()))
        clock.advance(61)
        with pytest.raises(dg.StallError, match=peer):
            call.result()
    clock.run_until(lambda: provider.open_requests == 0)
    assert (len(provider.requests), run.usage.calls) == (1, 0)


def test_a_request_that_aiohttp_has_refused_never_times_out(provider, clock):
    async def ask():
        with pytest.raises(aiohttp.ClientResponseError):
            await with_aiohttp(provider)()
        await asyncio.to_thread(clock.advance, 61)

    provider.script = Reply(status=400)
    with dg.run() as run:
        guarded(ask, model_timeout=60)()
    assert run.incidents == []


@pytest.mark.parametrize("client", [with_requests, with_aiohttp])
def test_a_whole_reply_is_used_although_its_body_never_ends(provider, clock, never, client):
    def body():
        yield b'data: {"choices": [{"delta": {"content": "Four."}}]}\n\ndata: [DONE]\n\n'
        while not never.wait(0.01):
            yield b": ping\n\n"

    provider.script = Reply(chunks=body())
    with dg.run() as run:
        call = spawn(guarded(client(provider, stream=True), model_timeout=60))
        until(lambda: run.usage.tokens)
        clock.run_until(call.done, step=61)
    assert (call.result(), outcomes(run)) == ("Four.", [("timeout", "reported")])
    until(lambda: provider.open_requests == 0)
