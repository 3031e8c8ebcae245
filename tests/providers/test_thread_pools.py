"""A pool that a guarded call opens in a `with` block makes its requests for that call."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import deadlockguard as dg
from deadlockguard._cpython import pools
from deadlockguard._providers.calls import ModelCall
from deadlockguard.demo.provider import HANG, Reply
from tests.providers.clients import ASK, chat, guarded, outcomes, waits_for
from tests.support import spawn, until


def in_a_pool(function, jobs, threads=2):
    def fan_out():
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(lambda _: function(), range(jobs)))

    return fan_out


def test_its_requests_have_the_model_timeout_and_are_counted(provider, clock):
    provider.script = [Reply("Four.", stall_after=0, filler="keepalive"), "Four."]
    ask, answers = chat(provider), []
    with dg.run() as run:
        call = spawn(guarded(in_a_pool(lambda: answers.append(ask()), jobs=3), model_timeout=60))
        until(lambda: len(answers) == 2 and waits_for("the first content"))
        clock.advance(61)
        call.result(20)
    assert (answers, outcomes(run), run.usage.calls) == (["Four."] * 3, [("timeout", "retried")], 3)


def test_a_stop_ends_its_requests_and_its_queued_jobs_send_none(provider, clock):
    provider.script = HANG
    call = spawn(guarded(in_a_pool(chat(provider), jobs=6), timeout=60))
    until(lambda: provider.open_requests == 2)
    clock.advance(61)
    assert "waiting for the first byte" in str(call.exception(20))
    clock.run_until(lambda: not provider.open_requests and not waits_for(""))
    assert len(provider.requests) == 2


def test_its_replies_are_progress(provider, clock):
    provider.script, ask = "Four.", chat(provider)
    fan_out = in_a_pool(lambda: clock.advance(40) or ask(), jobs=4, threads=1)
    assert guarded(fan_out, idle_timeout=60)() == ["Four."] * 4


def test_many_votes_on_one_question_are_no_loop(provider):
    provider.script = "Four."
    with dg.run() as run:
        assert guarded(in_a_pool(chat(provider), jobs=60, threads=8))() == ["Four."] * 60
    assert not run.incidents


def test_its_jobs_keep_their_threads_own_context_variables():
    theirs, callers = contextvars.ContextVar("theirs"), contextvars.ContextVar("callers")

    def job(fn, self):
        theirs.set(theirs.get() + 1)
        return fn, self, theirs.get(), callers.get(None)

    @dg.agent_endpoint
    def fan_out():
        callers.set("set")
        with ThreadPoolExecutor(1, initializer=theirs.set, initargs=(0,)) as pool:
            return [pool.submit(job, fn="a", self="b").result() for _ in range(2)]

    assert fan_out() == [("a", "b", 1, None), ("a", "b", 2, None)]


def test_a_job_that_another_caller_gives_it_outlives_a_stop(provider, clock, never):
    answers, made = threading.Event(), []
    provider.script = lambda request: answers.wait(20) and "Four."

    def serve():
        with ThreadPoolExecutor(1) as pool:
            made.append(pool)
            never.wait()

    call = spawn(guarded(serve, timeout=60))
    job = until(lambda: made)[0].submit(chat(provider, max_retries=0))
    until(lambda: provider.requests)
    clock.advance(61)
    assert isinstance(call.exception(20), dg.StallError)
    clock.advance(1)
    answers.set()
    assert job.result(20) == "Four."


def test_a_job_that_another_caller_awaits_outlives_a_stop(provider, clock):
    answers, jobs = threading.Event(), []
    provider.script = lambda request: answers.wait(20) and "Four."

    def start():
        with ThreadPoolExecutor(1) as pool:
            jobs.append(pool.submit(chat(provider, max_retries=0)))
            try:
                return jobs[0].result()
            finally:
                jobs.clear()

    call = spawn(guarded(start, timeout=60))
    job = until(lambda: provider.requests and jobs)[0]
    other = spawn(job.result)
    until(lambda: len(job._condition._waiters) == 2)
    clock.advance(61)
    assert isinstance(call.exception(20), dg.StallError)
    clock.run_until(lambda: not jobs)
    until(lambda: any(j.future is job and j.is_in_a_closing_pool() for j in pools.jobs().values()))
    for _ in range(5):
        clock.advance(10)
    answers.set()
    assert other.result(20) == "Four."


def test_its_jobs_share_no_values():
    both_provided = threading.Barrier(2, timeout=20)

    @dg.agent_endpoint
    def job(price):
        dg.provide("price", price)
        both_provided.wait()
        return dg.wait_for("price")

    @dg.agent_endpoint
    def fan_out():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(job, [10, 20]))

    assert fan_out() == [10, 20]


def test_a_model_that_sends_from_a_pool_counts_once(provider):
    def ask():
        with ModelCall.announce("m", ASK):
            return in_a_pool(chat(provider), jobs=1)()

    provider.script = "Four."
    assert guarded(ask, max_model_calls=1)() == ["Four."]


def test_litellms_batches_are_bound(litellm, provider):
    provider.script = HANG
    options = {"model": "openai/m", "api_base": provider.url, "api_key": "x", "max_retries": 0}
    ask = guarded(
        lambda: litellm.batch_completion(messages=[ASK, ASK], **options), model_timeout=0.5
    )
    assert [type(each) for each in spawn(ask).result(20)] == [litellm.Timeout] * 2
