"""Uses one extra, in an environment that has no other: python use_extra.py EXTRA"""

import importlib.util
import socket
import subprocess
import sys

import deadlockguard as dg


def demo_output(framework):
    command = [sys.executable, "-m", "deadlockguard", "demo", "--only", framework]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=200).stdout


def langgraph():
    assert "Deadlock: manager" in demo_output("langgraph")


def crewai():
    assert "Deadlock: manager" in demo_output("crewai")


def demo():
    assert "past its model_timeout" in demo_output("langgraph")


def semantic():
    said = ["Thank you so much!", "Many thanks to you!", "I really appreciate it, thanks!"]
    turns = [{"role": "assistant", "name": "ab"[n % 2], "content": said[n % 3]} for n in range(30)]
    verdict = dg.scan(turns, semantic=True, budget=120)
    assert verdict.coverage.detector == "semantic", verdict


def redis():
    from deadlockguard.redis import configure

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if "Ready to accept" in line)
            configure(f"redis://127.0.0.1:{port}")
            with dg.Lock("db", shared=True) as lease:
                assert lease.token > 0
            configure(None)
        finally:
            server.terminate()


def prices():
    from deadlockguard.demo.provider import Provider, Reply

    httpx = importlib.import_module("httpx2" if importlib.util.find_spec("httpx2") else "httpx")
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}
    with Provider(Reply("Hello.", usage=(1000, 100))) as provider, dg.run() as run:
        post = dg.agent_endpoint(httpx.post, max_cost=1)
        post(f"{provider.url}/chat/completions", json=body)
    assert 0 < run.usage.cost < 1


globals()[sys.argv[1]]()
print(f"The extra {sys.argv[1]} works.")
