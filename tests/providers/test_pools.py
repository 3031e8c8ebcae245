"""Wherever a timeout lands, a client that others share gets its connection back."""

import asyncio
import gc
import itertools
import threading
import time

import pytest

import deadlockguard as dg
from deadlockguard.demo.provider import HANG
from tests.providers.clients import ASK, guarded
from tests.support import spawn, until

BODY = {"model": "m", "messages": ASK}


@pytest.fixture(params=["httpx", "httpx2"])
def library(request):
    return pytest.importorskip(request.param)


def one_connection(kind, library):
    return kind(limits=library.Limits(max_connections=1), timeout=None, verify=False)


@pytest.mark.parametrize(
    ("limit", "path"),
    [("timeout", "chat/completions"), ("timeout", "tool"), ("model_timeout", "chat/completions")],
)
def test_a_timeout_at_any_turn_of_the_event_loop(provider, clock, library, limit, path):
    url = f"{provider.url}/{path}"

    async def time_out_after(turns):
        """Return whether the first call had ended by then."""
        async with one_connection(library.AsyncClient, library) as client:

            @dg.agent_endpoint(fallback=dg.SKIP, **{limit: 60})
            async def ask():
                await client.post(url, json=BODY)

            calls = [asyncio.ensure_future(ask()) for _ in range(2)]
            for _ in range(turns):
                await asyncio.sleep(0)
                time.sleep(0.001)  # The provider answers between two turns.
            had_ended = calls[0].done()
            clock.advance(61)
            assert not (await asyncio.wait(calls, timeout=10))[1]
            assert (await client.post(url, json=BODY, timeout=5)).is_success
        return had_ended

    next(turns for turns in itertools.count(1) if asyncio.run(time_out_after(turns)))


def test_a_thread_that_is_stopped_as_its_turn_for_a_connection_comes(
    provider, clock, library, monkeypatch
):
    def wait(event, timeout=None):
        """Hold the stopped thread up until the pool has given it the next connection."""
        try:
            return real_wait(event, timeout)
        except BaseException:
            is_stopped.set()
            real_wait(event, 20)
            raise

    real_wait, is_stopped = threading.Event.wait, threading.Event()
    wait.__code__ = wait.__code__.replace(co_filename=threading.__file__)
    monkeypatch.setattr(threading.Event, "wait", wait)
    provider.script, url = [HANG, "Four."], f"{provider.url}/chat/completions"
    with one_connection(library.Client, library) as client:
        first = spawn(guarded(lambda: client.post(url, json=BODY), timeout=120))
        until(lambda: provider.requests)
        queued = spawn(guarded(lambda: client.post(url, json=BODY), timeout=60))
        until(lambda: len(client._transport._pool._requests) == 2)
        clock.advance(61)
        clock.run_until(is_stopped.is_set, step=0.1)
        clock.advance(61)
        assert all(isinstance(call.exception(20), dg.StallError) for call in (first, queued))
        clock.run_until(lambda: not client._transport._pool._requests)
        assert client.post(url, json=BODY, timeout=5).is_success


@pytest.mark.parametrize("limit", ["timeout", "model_timeout"])
def test_a_timeout_in_a_tls_handshake_closes_the_socket(clock, library, limit):
    async def main():
        accepted = asyncio.Queue()
        server = await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1")
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1/chat/completions"
        async with one_connection(library.AsyncClient, library) as client:

            @dg.agent_endpoint(**{limit: 60})
            async def ask():
                await client.post(url, json=BODY)

            call = asyncio.ensure_future(ask())
            reader, writer = await accepted.get()
            await reader.read(1)
            clock.advance(61)
            with pytest.raises(dg.StallError):
                await call
            assert await asyncio.wait_for(reader.read(), 10)
        writer.close()
        server.close()

    gc.disable()  # A collection would close it too.
    try:
        asyncio.run(main())
    finally:
        gc.enable()
