"""Model calls, through CrewAI's real providers and LiteLLM, on the loopback provider."""

import importlib
import itertools
import json
import os
import threading
from contextlib import contextmanager

import pytest
from crewai import LLM, Agent
from crewai.flow import start
from crewai.llms.hooks import BaseInterceptor

import deadlockguard as dg
from deadlockguard.crewai import is_partial
from deadlockguard.demo._formats import Answer, format_for
from deadlockguard.demo.provider import HANG, Provider, Reply
from tests.crewai.kit import (
    act,
    agent,
    as_tool,
    both_entries,
    crew,
    final,
    flow,
    last_task,
    llm,
    needs_flows,
    needs_native,
    outcomes,
    past_deadline,
    prompts,
    task,
    using,
)
from tests.crewai.test_deadlocks import kick_off
from tests.providers.clients import pass_time_when
from tests.support import spawn, until

CLIENTS = {
    "openai": lambda p, **more: LLM(model="openai/gpt-4o", base_url=p.url, **more),
    "anthropic": lambda p, **more: LLM(
        model="anthropic/claude-sonnet-4-5", base_url=p.root, **more
    ),
    "litellm": lambda p, **more: LLM(
        model="openai/gpt-4o", base_url=p.url, is_litellm=True, **more
    ),
}

# These are imported here, where the seconds that they take count against no test's time limit.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
for name in list(CLIENTS):
    try:
        importlib.import_module(name)
    except ImportError:
        del CLIENTS[name]


@pytest.fixture(params=CLIENTS)
def client(request):
    return lambda provider, **more: CLIENTS[request.param](provider, api_key="none", **more)


@contextmanager
def serving(script):
    """Run a provider whose `calls` leave out the requests with which CrewAI counts tokens."""

    def answer(request):
        if "tokens" in request.path:
            return Reply(status=404)
        provider.calls.append(request)
        if callable(script):
            return script(request)
        return script[min(len(provider.calls), len(script)) - 1]

    with Provider(answer) as provider:
        provider.calls = []
        yield provider


def worker(model, work=str, **fields):
    return Agent(role="a", goal="g", backstory="b", llm=model, tools=[as_tool(work)], **fields)


def calls_work(x="1"):
    return Reply(calls=[("work", {"x": x})], usage=(100, 10))


@needs_native
@pytest.mark.parametrize("stream", [False, True])
def test_healthy_requests_are_unchanged_and_counted_once(client, stream):
    bodies = []
    for guard in (lambda app: app), dg.guard:
        with serving([calls_work(), Reply("Done.", usage=(100, 10))]) as provider, dg.run() as run:
            app = guard(crew(task("t", worker(client(provider, stream=stream)))))
            assert app.kickoff().raw == "Done."
        bodies.append([request.content for request in provider.calls[:1]])
    assert bodies[0] == bodies[1]
    assert (run.usage.calls, run.usage.tokens, run.incidents) == (2, 220, [])


@needs_native
@both_entries
def test_a_request_that_hangs_once_is_retried_and_no_tool_runs_twice(client, entry):
    runs, replies = [], iter([HANG])

    def script(request):
        return next(replies, "Done.") if runs else calls_work()

    with serving(script) as provider, dg.run() as run:
        who = worker(client(provider), lambda: runs.append(1))
        # The wait for a first byte is the socket's own, which the fake clock cannot end.
        app = dg.guard(crew(task("t", who)), model_timeout=1, retries=20)
        assert kick_off(app, entry).raw == "Done."
    assert (runs, set(outcomes(run))) == ([1], {("timeout", "retried")})


@needs_native
def test_a_model_that_always_hangs_gives_the_fallback_and_is_not_asked_again(client):
    with serving([HANG]) as provider:
        who = worker(client(provider, max_retries=0))
        app = dg.guard(crew(task("t", who)), model_timeout=0.5, fallback=lambda: "stand-in")
        assert app.kickoff().raw == "stand-in"
        until(lambda: provider.calls)
    assert len(provider.calls) == 1


@needs_native
@both_entries
def test_a_stream_that_stalls_is_never_taken_for_the_whole_answer(client, entry):
    whole = "Pay it only if the manager agrees."
    with serving([Reply(whole, stall_after=2), whole]) as provider, dg.run() as run:
        who = worker(client(provider, stream=True))
        app = dg.guard(crew(task("t", who)), model_timeout=1, retries=20)
        assert kick_off(app, entry).raw == whole
    assert set(outcomes(run)) == {("timeout", "retried")}


@needs_native
@pytest.mark.skipif("litellm" not in CLIENTS, reason="It needs LiteLLM.")
def test_a_stream_that_stalls_after_its_last_word_is_the_answer(clock, never):
    def body():
        form = format_for("/v1/chat/completions", Answer("1", "m", "Done.", [], "stop", (1, 1)))
        chunks = *form.opening(), form.word("Done."), *form.closing()
        yield b"".join(chunks).replace(b"data: [DONE]", b"")
        never.wait()

    with serving([Reply(chunks=body())]) as provider:
        model = CLIENTS["litellm"](provider, api_key="none", stream=True)
        call = spawn(dg.guard(crew(task("t", worker(model))), model_timeout=60).kickoff)
        pass_time_when(clock, "more content")
        assert call.result(20).raw == "Done."


@needs_flows
def test_a_flows_fallback_answers_for_a_model_that_its_method_awaits(client):
    async def ask():
        return await model.acall("Hello")

    with serving([HANG]) as provider:
        model = client(provider, max_retries=0)
        app = dg.guard(flow(ask=(start(), ask))(), model_timeout=0.5, fallback=lambda: "stand-in")
        assert app.kickoff() == "stand-in"


@needs_native
def test_model_timeout_leaves_a_providers_call_on_its_thread():
    threads = []

    class Noting(BaseInterceptor):
        def on_outbound(self, message):
            threads.append(threading.current_thread().name)
            return message

        def on_inbound(self, message):
            return message

    with serving(["Done."]) as provider:
        model = CLIENTS["openai"](provider, api_key="none", interceptor=Noting())
        assert dg.guard(crew(task("t", worker(model))), model_timeout=60).kickoff().raw == "Done."
    assert len(threads) == 1 and not threads[0].startswith("deadlockguard")


def test_a_stopped_task_says_what_it_waited_for_and_closes_its_request(clock, client, all_unwound):
    with serving([HANG]) as provider:
        result = spawn(dg.guard(crew(task("t", worker(client(provider)))), timeout=60).kickoff)
        until(lambda: provider.calls)
        clock.advance(61)
        report = str(result.exception(20))
        clock.run_until(lambda: not provider.open_requests and all_unwound())
    assert "t → a → a's model" in report and "first byte from 127.0.0.1" in report
    assert len(provider.calls) == 1


def test_model_timeout_retries_a_model_of_the_users_own_and_not_its_tools(clock, stuck):
    runs = []
    tools = [as_tool(lambda: runs.append(1))]
    who = agent("a", [act("work", x="1"), stuck, final("done")], tools=tools)
    with dg.run() as run:
        result = spawn(dg.guard(crew(task("t", who)), model_timeout=60, retries=1).kickoff)
        until(lambda: stuck.calls)
        clock.advance(61)
        clock.run_until(result.done, step=0.1)
    assert (result.result().raw, runs, outcomes(run)) == ("done", [1], [("timeout", "retried")])


def test_empty_tokens_are_not_progress(clock, stuck):
    def stream():
        for _ in range(5):
            clock.advance(40)
            who.llm._emit_stream_chunk_event("")
        return final("late")

    who = agent("a", [stream])
    with pytest.raises(dg.StallError, match="idle_timeout"):
        dg.guard(crew(task("t", who)), idle_timeout=60).kickoff()


def busy(**fields):
    """An agent that gets on with work that has no end, and answers if it is told to."""
    words = (f"fact about {a}{b}" for a, b in itertools.product("bcdfg", ("at", "og", "ird")))

    def script(number):
        return (
            final("so far") if "no more tools" in prompts(who)[-1] else act("work", x=str(number))
        )

    who = agent("a", script, tools=[as_tool(lambda: next(words))], **fields)
    return who


@pytest.mark.parametrize("budget", [{"max_model_calls": 3}, {"max_tokens": 30}])
def test_a_budget_stops_a_crew_before_the_next_call(budget):
    who = busy()
    with dg.run() as run, pytest.raises(dg.BudgetError):
        dg.guard(crew(task("t", who)), **budget).kickoff()
    assert (len(prompts(who)), run.usage.tokens, run.usage.estimated) == (3, 30, False)


def test_a_budget_covers_the_crews_that_a_tool_starts():
    inner = busy()
    outer = using(lambda: crew(task("inner", inner)).kickoff().raw)
    with pytest.raises(dg.BudgetError):
        dg.guard(crew(task("t", outer)), max_model_calls=3).kickoff()
    assert (len(prompts(outer)), len(prompts(inner))) == (1, 2)


@needs_flows
def test_a_budget_covers_a_flows_own_calls():
    model = llm()
    app = flow(s=(start(), lambda: [model.call(f"Say {n}.") for n in range(5)]))()
    with pytest.raises(dg.BudgetError):
        dg.guard(app, max_model_calls=2).kickoff()
    assert len(model.prompts) == 2


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_last_turn_is_the_result_and_is_marked_but_not_stored(is_alone):
    who, settings = busy(), {"max_model_calls": 3, "wrap_up": True}
    with dg.run() as run:
        if is_alone:
            result = dg.guard(who, **settings).kickoff("Go.")
        else:
            result = dg.guard(crew(task("t", who)), **settings).kickoff().tasks_output[0]
        assert dg.used_fallback("a" if is_alone else "t")
    assert (result.raw, is_partial(result), len(prompts(who))) == ("so far", True, 4)
    assert outcomes(run) == [("budget", "fallback")]
    assert "no more tools" not in json.dumps(result.messages, default=str)


def test_a_last_turn_runs_no_tool():
    runs = []
    who = agent("a", lambda n: act("work", x=str(n)), tools=[as_tool(lambda: runs.append(1))])
    with pytest.raises(dg.BudgetError):
        dg.guard(crew(task("t", who)), max_model_calls=2, wrap_up=True).kickoff()
    assert (len(prompts(who)), len(runs)) == (3, 2)


@needs_native
def test_a_last_turn_offers_a_real_provider_no_tools(client):
    def script(request):
        return "So far." if "no more tools" in request.text else calls_work(str(request.number))

    with serving(script) as provider:
        app = dg.guard(crew(task("t", worker(client(provider)))), max_model_calls=2, wrap_up=True)
        assert app.kickoff().raw == "So far."
    assert [bool(request.tools) for request in provider.calls] == [True, True, False]


@pytest.mark.parametrize("retries", [0, 1])
def test_an_answer_that_is_cut_off_is_reported_or_asked_for_again(client, retries):
    replies = [Reply("Final Answer: It is", finish="length"), "Final Answer: It is four."]
    with serving(replies) as provider, dg.run() as run:
        who = Agent(role="a", goal="g", backstory="b", llm=client(provider))
        result = dg.guard(crew(task("t", who)), retries=retries).kickoff()
    assert result.raw.endswith("It is four." if retries else "It is")
    assert outcomes(run) == [("dropped_work", "retried" if retries else "reported")]
    assert "cut off" in run.incidents[0].headline


def test_incidents_carry_the_crews_name(clock, stuck):
    app = dg.guard(crew(task("t", agent("a", [stuck])), last_task(), name="support"), timeout=60)
    with dg.run(labels={"order": "17"}), pytest.raises(dg.StallError) as raised:
        past_deadline(clock, stuck, app.kickoff)
    incident = raised.value.incident
    assert incident.chain[:2] == ["support", "t"]
    assert (incident.labels["graph"], incident.labels["order"]) == ("support", "17")
