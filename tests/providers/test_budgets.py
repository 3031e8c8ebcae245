import asyncio
import contextlib
import contextvars
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import deadlockguard as dg
from deadlockguard._core.runtime import runtime
from deadlockguard._core.settings import Settings
from deadlockguard._providers.calls import ModelCall
from deadlockguard._providers.replies import Completion
from deadlockguard.demo.provider import Reply
from tests.providers.clients import (
    ASK,
    chat,
    every_api,
    guarded,
    openai_client,
    outcomes,
    sync_and_async,
    whole_and_streamed,
)
from tests.support import spawn

TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]


def for_ever(ask):
    def sync():
        while True:
            ask()

    async def coroutine():
        while True:
            await ask()

    return coroutine if asyncio.iscoroutinefunction(ask) else sync


def openai_agent(provider, kept=None):
    """An agent on the bare SDK, whose tool finds something new for each new query."""
    create = openai_client(provider).chat.completions.create
    history = [] if kept is None else kept

    def agent():
        history[:] = ASK
        while True:
            reply = create(model="m", messages=history, tools=TOOLS).choices[0].message
            history.append(reply.model_dump(exclude_none=True))
            if not reply.tool_calls:
                return reply.content
            [call] = reply.tool_calls
            result = json.loads(call.function.arguments).get("find", "No results.")
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})

    return agent


def searching(request):
    found = {"find": "Found " + "abcdefghijklmnopqrstuvwxyz"[request.number] * 5}
    return Reply(calls=[("search", found)]) if request.tools else "Probably four."


@every_api
@sync_and_async
@whole_and_streamed
def test_no_call_starts_once_the_calls_are_spent(provider, api, is_async, stream):
    with dg.run() as run, pytest.raises(dg.BudgetError, match="max_model_calls of 2 is spent"):
        guarded(for_ever(api(provider, is_async, stream)), max_model_calls=2, retries=2)()
    assert (len(provider.requests), run.usage.calls) == (2, 2)
    assert outcomes(run) == [("budget", "raised")]


@pytest.mark.parametrize(
    "budget", [{"max_tokens": 2500}, {"max_cost": 0.005, "prices": {"openai/m": (1, 11)}}]
)
def test_tokens_and_cost(provider, budget):
    provider.script = Reply("Four.", usage=(900, 100))
    with pytest.raises(dg.BudgetError, match="3 model calls, 3,000 tokens"), dg.run(**budget):
        for_ever(chat(provider))()
    assert len(provider.requests) == 3


def test_a_run_that_ends_on_its_last_allowed_call_is_healthy(provider):
    with dg.run(max_model_calls=1, max_tokens=1) as run:
        chat(provider)()
    assert run.incidents == []


def test_public_prices(provider):
    pytest.importorskip("genai_prices")
    provider.script = Reply("Four.", usage=(1000, 100))
    with dg.run(max_cost=1) as run:
        chat(provider, model="gpt-4o")()
    assert run.usage.cost == pytest.approx(0.0035)


def test_an_unknown_price_is_an_error_that_no_fallback_hides(provider):
    with pytest.raises(dg.BudgetError, match="the price of m is not known"):
        guarded(chat(provider), max_cost=1, fallback=lambda: "cached")()
    assert provider.requests == []


def test_parallel_branches_share_the_budget_of_their_run(provider):
    together, ask = threading.Barrier(8), chat(provider)

    def branch():
        together.wait()
        return ask()

    with dg.run(max_model_calls=3) as run, ThreadPoolExecutor(8) as pool:
        call = guarded(branch, fallback=lambda: None)
        futures = [pool.submit(contextvars.copy_context().run, call) for _ in range(8)]
        answers = [future.result() for future in futures]
    assert (len(provider.requests), run.usage.calls, answers.count(None)) == (3, 3, 5)


def test_an_inner_budget_leaves_the_outer_run_going(provider):
    ask = chat(provider)
    with dg.run(max_model_calls=5) as outer:
        with dg.run() as inner:
            guarded(for_ever(ask), max_model_calls=2, fallback=dg.SKIP)()
        ask()
        with pytest.raises(dg.BudgetError, match="max_model_calls of 5"):
            guarded(for_ever(ask), max_model_calls=100)()
    assert (inner.usage.calls, outer.usage.calls) == (2, 5)


def test_a_retry_does_not_renew_the_budget(provider, clock, never):
    def attempt():
        chat(provider)()
        clock.advance(61)
        never.wait()

    call = spawn(guarded(attempt, max_model_calls=1, timeout=60, retries=3))
    clock.run_until(call.done, step=0.05, most=500)
    assert isinstance(call.exception(), dg.BudgetError)
    assert len(provider.requests) == 1


def test_a_model_without_http_is_refused_too():
    def ask():
        ModelCall.announce("local", ASK).finish(Completion.of("x" * 400))

    with pytest.raises(dg.BudgetError, match="2 model calls, about 214 tokens"):
        guarded(for_ever(ask), max_tokens=200)()


def test_observe_mode_reports_once_and_refuses_nothing(provider):
    ask, settings = chat(provider), {"max_model_calls": 1, "wrap_up": True, "mode": "observe"}
    with dg.run() as run:
        guarded(lambda: [ask() for _ in range(4)], **settings)()
    assert (run.usage.calls, outcomes(run)) == (4, [("budget", "observed")])
    assert len({request.content for request in provider.requests}) == 1


def test_wrap_up_asks_once_more_without_tools(provider):
    provider.script, history = searching, []
    with dg.run() as run:
        agent = guarded(openai_agent(provider, history), max_model_calls=3, wrap_up=True)
        assert agent() == "Probably four."
        assert dg.used_fallback("agent")
    assert [bool(request.tools) for request in provider.requests] == [True, True, True, False]
    assert "final answer" in provider.requests[-1].messages[-1]["content"]
    assert "final answer" not in json.dumps(history)
    assert outcomes(run) == [("budget", "fallback")]


def test_an_agent_wraps_up_only_once_and_only_if_it_was_at_work(provider):
    provider.script = lambda request: Reply(calls=[("search", {"n": request.number})])
    with dg.run(max_model_calls=2, wrap_up=True):
        with pytest.raises(dg.BudgetError):
            guarded(openai_agent(provider))()
        with pytest.raises(dg.BudgetError):
            dg.agent_endpoint(name="newcomer")(openai_agent(provider))()
    assert len(provider.requests) == 3


def test_a_looping_agent_on_the_bare_sdk_is_corrected_in_its_request_alone(provider):
    def script(request):
        is_told = request.number > 1 and request.messages[-1]["role"] == "user"
        return "I cannot find it." if is_told else Reply(calls=[("search", {"q": "refunds"})])

    provider.script, history = script, []
    with dg.run() as run:
        assert guarded(openai_agent(provider, history))() == "I cannot find it."
    assert outcomes(run) == [("livelock", "corrected")]
    assert "search" in provider.requests[-1].messages[-1]["content"]
    assert [message["role"] for message in history].count("user") == 1


@pytest.mark.parametrize("wrap_up", [False, True])
def test_a_looping_agent_on_the_bare_sdk_is_stopped(provider, wrap_up):
    again = Reply(calls=[("search", {"q": "refunds"})])
    provider.script = lambda request: again if request.tools else "I cannot find it."
    agent = guarded(openai_agent(provider), max_repeats=6, wrap_up=wrap_up, fallback=lambda: "no")
    with dg.run() as run:
        assert agent() == ("I cannot find it." if wrap_up else "no")
    assert outcomes(run)[-1] == ("livelock", "fallback")
    assert len(provider.requests) < 10


def test_the_users_own_retries_are_calls(provider):
    def ask():
        with contextlib.suppress(Exception):
            once()

    provider.script, once = Reply(status=500), chat(provider, max_retries=0)
    with pytest.raises(dg.BudgetError):
        guarded(for_ever(ask), max_model_calls=3)()
    assert len(provider.requests) == 3


def test_the_budget_of_install_bounds_each_outermost_call(provider, monkeypatch):
    monkeypatch.setattr(runtime, "installed", Settings(max_model_calls=2))
    ask = chat(provider)
    with dg.run():
        assert guarded(lambda: ask() and ask())()
        with pytest.raises(dg.BudgetError):
            guarded(for_ever(guarded(ask)))()
        assert guarded(lambda: ask() and ask() and ask(), max_model_calls=None)()
    assert len(provider.requests) == 7
