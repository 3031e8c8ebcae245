"""A provider's outage: many calls hang, each under a timeout, while holding a lock.

python benchmarks/outage.py [--calls 10000] [--at-once 200] [--timeout 0.5] [--client httpx]
                            [--async]

Each way of timing out runs in a process of its own, and so does the provider, which accepts
connections and never answers. All ways have the same client and the same callers, each of which
makes its next call as soon as its last has returned. One call that is not counted loads the code.
What is left is counted one second after the last call returns.

That load can be more than one interpreter can send and close. A way can then be on time only by
falling behind with its requests, so the output says how many had reached the provider by the end.
"""

import argparse
import asyncio
import logging
import os
import resource
import selectors
import socket
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

OURS, CLIENTS = "deadlockguard", "the client's timeout"
SYNC_WAYS = (OURS, CLIENTS, "func_timeout", "a thread per call")
ASYNC_WAYS = (OURS, CLIENTS, "asyncio.wait_for")


def serve():
    """Never answer, and close a connection only when its client has. "?" asks for a count."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    print(listener.getsockname()[1], flush=True)
    selector, requests = selectors.DefaultSelector(), 0
    selector.register(listener, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.fileobj is listener:
                selector.register(listener.accept()[0], selectors.EVENT_READ)
            elif not (data := read(key.fileobj)):
                selector.unregister(key.fileobj)
                key.fileobj.close()
            elif data == b"?":
                key.fileobj.sendall(b"%d" % requests)
            else:
                requests += data.startswith((b"GET ", b"POST "))


def read(connection):
    try:
        return connection.recv(65536)
    except OSError:
        return b""


def requests_seen(port):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"?")
        return int(connection.recv(20))


def requester(client, port, timeout=600, is_async=False):
    url = f"http://127.0.0.1:{port}/v1"
    if client == "urllib":
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return partial(opener.open, url, timeout=timeout)
    import httpx

    kind = httpx.AsyncClient if is_async else httpx.Client
    http = kind(timeout=timeout, limits=httpx.Limits(max_connections=None), trust_env=False)
    body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
    if client == "httpx":
        return lambda: http.post(f"{url}/chat/completions", json=body)
    import openai

    sdk = openai.AsyncOpenAI if is_async else openai.OpenAI
    provider = sdk(base_url=url, api_key="none", http_client=http, max_retries=0)
    return partial(provider.chat.completions.create, **body)


def guarded(function, timeout):
    import deadlockguard as dg

    async def fallback():
        return "fallback"

    answer = fallback if asyncio.iscoroutinefunction(function) else lambda: "fallback"
    return dg.agent_endpoint(function, timeout=timeout, fallback=answer)


def limited(way, request, timeout):
    """Return a function that makes a request under a lock, and gives "fallback" on its timeout."""

    def ask(lock):
        with lock:
            request()

    def by_client(lock):
        try:
            ask(lock)
        except Exception as error:
            return "fallback" if "Timeout" in type(error).__name__ else None

    def by_func_timeout(lock):
        from func_timeout import FunctionTimedOut, func_timeout

        try:
            return func_timeout(timeout, ask, (lock,))
        except FunctionTimedOut:
            return "fallback"

    def by_thread(lock):
        thread = threading.Thread(target=ask, args=(lock,), daemon=True)
        thread.start()
        thread.join(timeout)
        return "fallback" if thread.is_alive() else None

    others = {CLIENTS: by_client, "func_timeout": by_func_timeout, "a thread per call": by_thread}
    return others.get(way) or guarded(ask, timeout)


def alimited(way, request, timeout):
    async def ask(lock):
        with lock:
            await request()

    async def by_error(lock):
        try:
            await (ask(lock) if way == CLIENTS else asyncio.wait_for(ask(lock), timeout))
        except Exception as error:
            return "fallback" if "Timeout" in type(error).__name__ else None

    return guarded(ask, timeout) if way == OURS else by_error


def sockets():
    count = 0
    for fd in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # It has just been closed.
            count += os.readlink(f"/proc/self/fd/{fd}").startswith("socket:")
    return count


class Tally:
    """The calls of one way, from the moment that its code is loaded."""

    def __init__(self, args):
        self.args, self.delays, self.lines = args, [], []
        logging.getLogger("deadlockguard").addFilter(self.lines.append)
        self.locks = [threading.Lock() for _ in range(args.calls)]
        self.unused = self.locks[:]
        self.threads, self.sockets = set(threading.enumerate()), sockets()
        self.requests = requests_seen(args.port)
        self.began, self.cpu = time.monotonic(), time.process_time()

    def starts(self):
        """Yield each lock that is still to be used, with the time, until patience runs out."""
        while self.unused and time.monotonic() < self.began + self.args.patience:
            with suppress(IndexError):  # Another thread took the last.
                yield self.unused.pop(), time.monotonic()

    def add(self, result, began):
        if result == "fallback":
            self.delays.append(time.monotonic() - began - self.args.timeout)

    def end(self):
        self.took, self.cpu = time.monotonic() - self.began, time.process_time() - self.cpu
        self.requests = requests_seen(self.args.port) - self.requests

    def report(self):
        threads = set(threading.enumerate()) - self.threads
        percentiles = statistics.quantiles(self.delays, n=100, method="inclusive")
        print(
            f"{self.args.way:20} {len(self.delays):,} fallbacks and {self.requests:,} requests in "
            f"{self.took:.0f} s, {self.cpu / len(self.delays) * 1000:.1f} ms of CPU each. Late by "
            f"{percentiles[49] * 1000:.0f} ms (median), {percentiles[98] * 1000:.0f} ms (99%). "
            f"Left: {len(threads):,} threads, {sockets() - self.sockets:,} sockets, "
            f"{sum(lock.locked() for lock in self.locks):,} locks. {len(self.lines)} log lines.",
            flush=True,
        )
        os._exit(0)


def measure(args, request):
    call = limited(args.way, request, args.timeout)
    call(threading.Lock())
    time.sleep(1)
    tally = Tally(args)

    def caller():
        for lock, began in tally.starts():
            tally.add(call(lock), began)

    with ThreadPoolExecutor(args.at_once) as pool:
        for done in [pool.submit(caller) for _ in range(args.at_once)]:
            done.result()
    tally.end()
    time.sleep(1)
    tally.report()


async def ameasure(args, request):
    call = alimited(args.way, request, args.timeout)
    await call(threading.Lock())
    await asyncio.sleep(1)
    tally = Tally(args)

    async def caller():
        for lock, began in tally.starts():
            tally.add(await call(lock), began)

    await asyncio.gather(*(caller() for _ in range(args.at_once)))
    tally.end()
    await asyncio.sleep(1)
    tally.report()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--at-once", type=int, default=200)
    parser.add_argument("--timeout", type=float, default=0.5)
    parser.add_argument("--patience", type=float, default=90, help="seconds to spend on each way")
    parser.add_argument("--client", choices=["urllib", "httpx", "openai"], default="openai")
    parser.add_argument("--async", dest="is_async", action="store_true")
    parser.add_argument("--only", choices=sorted({*SYNC_WAYS, *ASYNC_WAYS}))
    parser.add_argument("--way", help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    ways = ASYNC_WAYS if args.is_async else SYNC_WAYS
    if args.is_async and args.client == "urllib":
        parser.error("urllib has no async form.")
    if args.only not in (None, *ways):
        parser.error(f"{args.only} is not for {'async' if args.is_async else 'sync'} calls.")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if args.way == "provider":
        return serve()
    if args.way:
        timeout = args.timeout if args.way == CLIENTS else 600
        request = requester(args.client, args.port, timeout, args.is_async)
        return asyncio.run(ameasure(args, request)) if args.is_async else measure(args, request)
    command = [sys.executable, *sys.argv, "--way"]
    for way in [args.only] if args.only else ways:
        with subprocess.Popen([*command, "provider"], stdout=subprocess.PIPE, text=True) as server:
            port = server.stdout.readline().strip()
            try:
                subprocess.run([*command, way, "--port", port], timeout=args.patience * 1.5)
            except subprocess.TimeoutExpired:
                print(f"{way:20} had not returned after {args.patience * 1.5:.0f} s.", flush=True)
            server.kill()


if __name__ == "__main__":
    main()
