"""A provider's outage: many sync calls hang, each under a timeout, while holding a lock.

python benchmarks/outage.py [--calls 10000] [--at-once 200] [--timeout 0.5] [--client httpx]

Each way of timing out runs in a process of its own, and so does the provider, which accepts
connections and never answers. What is left is counted one second after the last call returns.
"""

import argparse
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
from functools import partial

WAYS = ("deadlockguard", "func_timeout", "a thread per call")


def serve():
    """Never answer, and close a connection only when its client has."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    print(listener.getsockname()[1], flush=True)
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.fileobj is listener:
                selector.register(listener.accept()[0], selectors.EVENT_READ)
            elif not read(key.fileobj):
                selector.unregister(key.fileobj)
                key.fileobj.close()


def read(connection):
    try:
        return connection.recv(65536)
    except OSError:
        return b""


def requester(client, port):
    url = f"http://127.0.0.1:{port}/v1"
    if client == "urllib":
        return partial(urllib.request.build_opener(urllib.request.ProxyHandler({})).open, url)
    import httpx

    http = httpx.Client(timeout=600, limits=httpx.Limits(max_connections=None), trust_env=False)
    body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
    if client == "httpx":
        return lambda: http.post(f"{url}/chat/completions", json=body)
    import openai

    create = openai.OpenAI(base_url=url, api_key="none", http_client=http).chat.completions.create
    return lambda: create(**body)


def limited(way, function, timeout):
    """Return `function` with a timeout, after which it returns "fallback"."""
    if way == "deadlockguard":
        import deadlockguard as dg

        return dg.agent_endpoint(function, timeout=timeout, fallback=lambda: "fallback")
    from func_timeout import FunctionTimedOut, func_timeout

    def by_func_timeout(lock):
        try:
            return func_timeout(timeout, function, (lock,))
        except FunctionTimedOut:
            return "fallback"

    def by_thread(lock):
        thread = threading.Thread(target=function, args=(lock,), daemon=True)
        thread.start()
        thread.join(timeout)
        return "fallback" if thread.is_alive() else None

    return by_func_timeout if way == "func_timeout" else by_thread


def sockets():
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return sum("socket:" in link for link in links)


def measure(args):
    request, lines, lateness = requester(args.client, args.port), [], []
    logging.getLogger("deadlockguard").addFilter(lambda record: lines.append(record))

    def ask(lock):
        with lock:
            request()

    def timed(lock):
        began = time.monotonic()
        result = call(lock) if time.monotonic() < give_up else "not tried"
        if result == "fallback":
            lateness.append(time.monotonic() - began - args.timeout)

    call = limited(args.way, ask, args.timeout)
    locks = [threading.Lock() for _ in range(args.calls)]
    threads_before, sockets_before, began = threading.active_count(), sockets(), time.monotonic()
    give_up = began + args.patience
    with ThreadPoolExecutor(args.at_once) as pool:
        list(pool.map(timed, locks))
    took = time.monotonic() - began
    time.sleep(1)
    threads = [t for t in threading.enumerate() if t.name != "deadlockguard-watchdog"]
    print(
        f"{args.way:18} {len(lateness):,} fallbacks in {took:.0f} s, median "
        f"{statistics.median(lateness) * 1000:.0f} ms late. Left: "
        f"{len(threads) - threads_before:,} threads, {sockets() - sockets_before:,} sockets, "
        f"{sum(lock.locked() for lock in locks):,} locks. {len(lines)} log lines.",
        flush=True,
    )
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--at-once", type=int, default=200)
    parser.add_argument("--timeout", type=float, default=0.5)
    parser.add_argument("--patience", type=float, default=90, help="seconds to spend on each way")
    parser.add_argument("--client", choices=["urllib", "httpx", "openai"], default="openai")
    parser.add_argument("--only", choices=WAYS)
    parser.add_argument("--way", help=argparse.SUPPRESS)
    parser.add_argument("--port", help=argparse.SUPPRESS)
    args = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if args.way:
        return serve() if args.way == "provider" else measure(args)
    command = [sys.executable, *sys.argv, "--way"]
    for way in [args.only] if args.only else WAYS:
        with subprocess.Popen([*command, "provider"], stdout=subprocess.PIPE, text=True) as server:
            port = server.stdout.readline().strip()
            try:
                subprocess.run([*command, way, "--port", port], timeout=args.patience * 1.5)
            except subprocess.TimeoutExpired:
                print(f"{way:18} had not returned after {args.patience * 1.5:.0f} s.", flush=True)
            server.kill()


if __name__ == "__main__":
    main()
