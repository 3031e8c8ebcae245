"""What watching a model call adds to a call of the openai SDK on the loopback interface.

    python benchmarks/model_requests.py [--calls 300]

The provider runs in a process of its own. Bare and guarded calls alternate on one connection, and
their medians are compared, in this thread's CPU time and in elapsed time. A third kind of call only
parses the JSON of both bodies, which is the least that a loop rule or a token budget needs.
"""

import argparse
import contextvars
import json
import multiprocessing
import statistics
import threading
import time
from functools import partial

import openai

import deadlockguard as dg
from deadlockguard.demo.provider import Provider

ANSWER = "The order was sent on Monday and should arrive within three working days. " * 4
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]


parses = contextvars.ContextVar("parses", default=False)


class Client(openai.DefaultHttpxClient):
    def send(self, request, *, stream=False, **options):
        response = super().send(request, stream=stream, **options)
        if parses.get():
            json.loads(request.content)
            if not stream:
                json.loads(response.content)
        return response


def serve(pipe):
    def script(request):
        provider.requests.clear()
        return ANSWER

    provider = Provider(script)
    pipe.send(provider.url)
    threading.Event().wait()


def conversation(turns):
    messages = [{"role": "user", "content": "Where is my order?"}]
    for turn in range(turns):
        messages.append({"role": "assistant", "content": f"{turn}. {ANSWER}"})
        messages.append({"role": "user", "content": f"And what about order {turn}?"})
    return messages


def ask(client, messages, stream):
    reply = client.chat.completions.create(model="m", messages=messages, tools=TOOLS, stream=stream)
    for _ in reply if stream else ():
        pass


def timed(call):
    cpu, elapsed = time.thread_time(), time.perf_counter()
    call()
    return time.thread_time() - cpu, time.perf_counter() - elapsed


def compare(call, calls, **settings):
    """Return the bare, parsing and guarded medians, for CPU time and then for elapsed time."""
    bare, parsing = contextvars.Context(), contextvars.Context()
    parsing.run(parses.set, True)

    @dg.agent_endpoint(max_repeats=None, **settings)
    def alternate():
        return [
            (bare.run(timed, call), parsing.run(timed, call), timed(call))
            for _ in range(calls + 20)
        ]

    ways = list(zip(*alternate()[20:], strict=True))
    return [[statistics.median(times[kind] for times in way) for way in ways] for kind in (0, 1)]


def added(bare, other):
    return f"{(other - bare) * 1e6:.0f} µs ({other / bare - 1:.1%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=300)
    calls = parser.parse_args().calls
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(theirs,), daemon=True).start()
    client = openai.OpenAI(base_url=ours.recv(), api_key="none", http_client=Client())
    print("| Call | Bare CPU | Parsing adds | The guard adds | Bare elapsed | Parsing | Guard |")
    print("|---" * 7 + "|")
    for name, turns, stream, settings in (
        ("1 message", 0, False, {}),
        ("21 messages", 10, False, {}),
        ("21 messages, model_timeout", 10, False, {"model_timeout": 60}),
        ("21 messages, streamed", 10, True, {}),
        ("201 messages", 100, False, {}),
    ):
        cells = [
            f"{bare * 1e3:.2f} ms | {added(bare, parsing)} | {added(bare, guarded)}"
            for bare, parsing, guarded in compare(
                partial(ask, client, conversation(turns), stream), calls, **settings
            )
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
