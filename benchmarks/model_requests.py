"""What watching a model call adds to a call of the openai SDK on the loopback interface.

    python benchmarks/model_requests.py [--calls 300]

The provider runs in a process of its own. Bare and guarded calls alternate on one connection, and
their medians are compared, in this thread's CPU time and in elapsed time.
"""

import argparse
import contextvars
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
    """Return the bare and the guarded medians, for CPU time and then for elapsed time."""
    outside = contextvars.Context()

    @dg.agent_endpoint(max_repeats=None, **settings)
    def alternate():
        pairs = [(outside.run(timed, call), timed(call)) for _ in range(calls + 20)]
        return pairs[20:]

    pairs = alternate()
    return [[statistics.median(pair[i][kind] for pair in pairs) for i in (0, 1)] for kind in (0, 1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=300)
    calls = parser.parse_args().calls
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(theirs,), daemon=True).start()
    client = openai.OpenAI(base_url=ours.recv(), api_key="none")
    print("| Call | Bare CPU | Added CPU | Bare elapsed | Added elapsed |\n|---|---|---|---|---|")
    for name, turns, stream, settings in (
        ("1 message", 0, False, {}),
        ("21 messages", 10, False, {}),
        ("21 messages, model_timeout", 10, False, {"model_timeout": 60}),
        ("21 messages, streamed", 10, True, {}),
    ):
        cells = [
            f"{bare * 1e3:.2f} ms | {(guarded - bare) * 1e6:.0f} µs ({guarded / bare - 1:.1%})"
            for bare, guarded in compare(
                partial(ask, client, conversation(turns), stream), calls, **settings
            )
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
