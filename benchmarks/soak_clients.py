"""The soak's scenarios for an agent on the real OpenAI SDK, against a loopback provider."""

import atexit

import httpx
import openai
from soak_kit import LONG, TRIAL, scenario

import deadlockguard as dg
from deadlockguard.demo.provider import HANG, Provider, Reply

TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]
#: The limit on a request that hangs must leave a healthy one time on a machine that is busy.
PATIENT = 20
hung_once = set()


def model(request):
    """Play the part that the first message names."""
    part, _, number = request.messages[0]["content"].partition(" ")
    provider.requests.clear()
    if part == "hangs" or (part == "hangs-once" and number not in hung_once):
        hung_once.add(number if part == "hangs-once" else None)
        return HANG
    hung_once.discard(number)
    is_told = len(request.messages) > 1 and "search" in request.messages[-1]["content"]
    if not request.tools or part in ("answers", "hangs-once") or (part == "listens" and is_told):
        return "fine"
    return Reply("Let me try again.", calls=[("search", {"query": "refunds"})])


provider = Provider(model)
atexit.register(provider.close)
# No connection is kept, so that the provider's threads end and none is counted as left over.
limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
client = openai.OpenAI(
    base_url=provider.url, api_key="none", http_client=httpx.Client(limits=limits, trust_env=False)
)


def agent(part):
    messages = [{"role": "user", "content": f"{part} {TRIAL.get().number}"}]
    while True:
        reply = client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id}
        messages += [message, result | {"content": "Error: the index is unavailable."}]


def guarded(part, **policy):
    return dg.agent_endpoint(agent, **{"timeout": LONG} | policy)(part)


@scenario(2, "fine")
def healthy():
    return guarded("answers", model_timeout=LONG, max_tokens=10_000)


@scenario(0.05, "fine", "timeout: None")
def request_is_sent_again():
    return guarded("hangs-once", model_timeout=PATIENT)


@scenario(0.5, "fallback", "timeout: agent")
def request_is_unwound():
    return guarded("hangs", timeout=0.2, fallback=lambda: "fallback")


@scenario(0.3, dg.BudgetError, "budget: agent")
def budget():
    return guarded("loops", max_model_calls=2)


@scenario(0.3, "fine", "livelock: None")
def correction():
    return guarded("listens", max_repeats=6)
