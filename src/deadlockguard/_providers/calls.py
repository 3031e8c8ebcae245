"""The one record of a model call, to which both the HTTP wrapper and the adapters report.

An adapter announces a call just before its framework makes it. The first request to a model that
is then sent in that context is taken to be that call, so a call that both see counts once, and
what the provider itself reported wins. A request that nobody announced is a call of its own.

A call is refused by stopping its activity. An ordinary exception would not do, because the
providers' SDKs retry any exception from their HTTP client and then raise one of their own.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from typing_extensions import Self

from deadlockguard._core import clock, reporting, stopping
from deadlockguard._core.activity import Activity, check_fence, current
from deadlockguard._core.durations import MODEL_SILENCE
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._cpython import stacks
from deadlockguard._loops import live
from deadlockguard._loops.live import Advice
from deadlockguard._model.durations import AUTO
from deadlockguard._model.incident import Incident
from deadlockguard._model.usage import Charge
from deadlockguard._providers import budgets, estimates, last_replies, prices
from deadlockguard._providers.alarms import alarms
from deadlockguard._providers.history import agent_of, chain_of, history_of, party_of
from deadlockguard._providers.prompts import Prompt, as_messages
from deadlockguard._providers.repetition import Repetition
from deadlockguard._providers.replies import Completion
from deadlockguard._providers.silent_ends import SilentEnd, silent_end
from deadlockguard.errors import Abandoned, BudgetError, IncidentError, LivelockError, StallError

#: A batch announces all of its calls before it makes the first, so there may be several.
_announced: ContextVar[tuple[ModelCall, ...]] = ContextVar("deadlockguard_model_calls", default=())


class ModelCall:
    def __init__(self, activity: Activity, prompt: Prompt, *, url: str | None = None) -> None:
        self.activity, self.prompt, self.url = activity, prompt, url
        self.is_announced, self._announced_model = url is None, prompt.model
        self.advice: Advice | None = None
        #: Whether an adapter has put the advice into the messages.
        self.advice_is_taken = False
        #: Whether a request for it is in flight.
        self.is_sending = False
        #: Whether some of the reply has been passed on to the caller as a stream.
        self.has_streamed = False
        #: If its latest request failed by `model_timeout`, this is the error that the client got.
        self.timeout_error: Exception | None = None
        self._is_over = self._is_paused = False
        self._account = budgets.Account(activity)
        self._reply: Completion | None = None
        self._charge: Charge | None = None
        self._flaw: SilentEnd | None = None
        self._asked_again = 0
        self._repetition = Repetition()
        self._is_loop_reported = False
        # These time a call that no request shows.
        self._streamed_characters = 0
        self._heard_at, self._longest_silence = clock.now(), 0.0

    # What adapters call

    @classmethod
    def announce(
        cls, model: str, messages: Any, tools: Iterable[str] = (), max_tokens: int | None = None
    ) -> Self | None:
        """Begin a call in this context. It may stop the activity and raise `Abandoned`."""
        activity = current()
        if activity is None or activity.mode == "off":
            return None
        call = cls(activity, Prompt(model, as_messages(messages), list(tools), max_tokens))
        call.begin()
        _announced.set((*(each for each in _announced.get() if not each._is_over), call))
        call._wait_unseen()
        return call

    def take_advice(self) -> Advice | None:
        """Return what the model must be told, which the caller now has to pass on."""
        self.advice_is_taken = True
        return self.advice

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time in this block is not the model's silence, and a request in it is another call's.

        It is spent on a rate limiter, or by a stream's reader. An error in it ends the call.
        """
        self._stop_waiting_unseen()
        self._is_paused, silence = True, clock.now() - self._heard_at
        yield
        self._is_paused = False
        self._wait_unseen(silence)

    def content(self, text: str) -> None:
        """Note a token of a stream."""
        check_fence()
        if not text or self.url is not None or self._is_over:
            return
        self._streamed_characters += len(text)
        self.has_streamed = True
        if self.is_progress(text):
            self._end_silence()
            self._set_alarm()

    def finish(self, reply: Completion | None = None, *, can_repeat: bool = False) -> bool:
        """End the call, or return True if the caller must ask the model again."""
        if self._is_over:
            return False
        self._stop_waiting_unseen()
        if self._reply is None and reply is not None:
            if self.url is None:
                self._end_silence()
                self.learn(self._longest_silence)
            self.answered(reply)
        if can_repeat and self.asks_again():
            self._wait_unseen()
            return True
        self._end()
        if self._flaw is not None:
            last_replies.note(self.activity, self._flaw, may_retry=not self._asked_again)
        return False

    def fail(self) -> None:
        """End a call that gave no whole reply. After `finish` this does nothing."""
        if self._is_over:
            return
        self._stop_waiting_unseen()
        if self._reply is None and self._streamed_characters:
            self.charge(Completion.of(""), self._streamed_characters)
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.fail()

    # What the HTTP wrapper calls too

    @classmethod
    def claim(cls, activity: Activity, prompt: Prompt, url: str) -> ModelCall | None:
        """Return the announced call that a request makes, if there is one."""
        for call in _announced.get():
            with mutex:
                is_taken = call._is_over or call.is_sending or call._reply is not None
                if is_taken or call._is_paused or call.activity not in activity.lineage():
                    continue
                call.is_sending = True
            call._stop_waiting_unseen()
            call.prompt, call.url = prompt, url
            return call
        return None

    def begin(self, *, can_advise: bool = True) -> None:
        activity = self.activity
        if activity.fenced:
            raise Abandoned
        self.admit(1)
        last_replies.supersede(activity)
        try:
            advice = live.model_started(
                activity,
                self.prompt.with_instructions(),
                self.prompt.tools,
                can_advise=can_advise and self.advice is None,
            )
        except BaseException:
            self._account.count(-1)
            raise
        self.advice = self.advice or advice

    def admit(self, calls: int) -> None:
        """Check the budgets for a new call, or with 0 for another attempt at this one."""
        activity, account = self.activity, self._account
        self._note_what_followed_timeouts()
        if calls and account.budgets and account.limits_cost and self._cost() is None:
            self._refuse_unpriced()
        agent = agent_of(activity)
        agents = history_of(agent.parent or agent).agents
        spent = account.admit(calls)
        if spent is None:
            agents.setdefault(agent.name, False)
        elif activity.observes:
            account.count(calls)
            self._observe_once(spent.owner, spent.setting, spent.incident(activity))
        elif calls or not (self.advice and self.advice.last):
            self._wrap_up_or_refuse(spent, agents, calls)

    def is_progress(self, text: str) -> bool:
        """Note content. It is progress, unless the reply is going round and round."""
        repetition = self._repetition
        if text:
            repetition.add(text)
        if not repetition.is_stale:
            self.activity.timer.touch(clock.now())
            return True
        most = self.activity.setting("max_repeats")
        if most is not None and repetition.is_loop(most) and not self._is_loop_reported:
            self._is_loop_reported = True
            self._stop(LivelockError(self._repetition_incident()))
        return most is None

    def received(self, reply: Completion, characters: int) -> None:
        """Take a response's reply. The framework knows better one whose form is new to us."""
        self.timeout_error = None
        if self.is_announced and reply.message.unreadable and reply.input_tokens is None:
            self._streamed_characters = characters or 1  # `fail` then charges an estimate.
            self.activity.timer.touch(clock.now())
        else:
            self.answered(reply, characters)

    def answered(self, reply: Completion, characters: int = 0) -> None:
        self._reply = reply
        self.charge(reply, characters)
        self._flaw = silent_end(self.prompt, reply)
        self.activity.timer.touch(clock.now())

    def charge(self, reply: Completion, characters: int = 0) -> None:
        """Enter a reply's tokens, or those of a part of one, in every ledger around the call."""
        read, written = reply.input_tokens, reply.output_tokens
        is_estimate = read is None or written is None
        if read is None:
            read = estimates.input_tokens(self.prompt)
        if written is None:
            written = estimates.output_tokens(reply.message, characters)
        counts = read, written, reply.cached_tokens, reply.cache_write_tokens
        given = self.activity.setting("prices")
        price = partial(prices.cost_of, self._models(), self.url, given, *counts)
        self._charge = Charge(read, written, is_estimate, price)
        self._account.add(self._charge)

    def asks_again(self) -> bool:
        """If the reply is a silent end and `retries` allows, count the call that replaces it."""
        activity, flaw = self.activity, self._flaw
        if flaw is None or activity.observes or self._asked_again >= activity.setting("retries"):
            return False
        last_replies.report_retry(activity, flaw, has_streamed=self.has_streamed)
        self._asked_again += 1
        self._reply = self._flaw = None
        self._streamed_characters, self._repetition = 0, Repetition()
        self.admit(1)
        return True

    def silence_limit(self) -> float | None:
        limit: float | None = self.activity.setting("model_timeout")
        return runtime.durations.limit(MODEL_SILENCE, self._name()) if limit is AUTO else limit

    def learn(self, longest_silence: float) -> None:
        runtime.durations.add(MODEL_SILENCE, self._name(), longest_silence)

    def timeout(self, limit: float, note: str, fix: str) -> Incident:
        activity = self.activity
        is_learned = activity.setting("model_timeout") is AUTO
        if is_learned and not activity.observes:
            runtime.durations.stopped(MODEL_SILENCE, self._name(), limit)
        party = party_of(activity, note)
        detail = f"past its {'learned ' * is_learned}model_timeout of {round(limit, 2):g} s"
        chain = chain_of(activity)
        return Incident(
            "timeout", chain, detail=detail, parties=[party], fix=fix, time_to_detect=limit
        )

    # What a report says of a call that no request shows

    def describe(self) -> str:
        what = "more content" if self._streamed_characters else "a reply"
        return f"waiting for {what} from the model {self.prompt.model}"

    def fix(self) -> str:
        return "set `model_timeout` with `retries` or a `fallback`, or give the client a timeout."

    def close(self) -> None:
        alarms().cancel(self)

    # The rest

    def _name(self) -> str:
        # A whole reply is silent for far longer than a streamed one, so each is learned apart.
        streamed = ", streamed" if (self.prompt.body or {}).get("stream") else ""
        return f"{agent_of(self.activity).qualified_name} ({self.prompt.model}{streamed})"

    def _cost(self) -> float | None:
        return prices.cost_of(self._models(), self.url, self.activity.setting("prices"))

    def _models(self) -> tuple[str, ...]:
        # A request may name only a deployment, whose model the framework knows.
        return tuple(dict.fromkeys((self.prompt.model, self._announced_model)))

    def _end(self) -> None:
        self._is_over = True
        reply = self._reply
        live.model_finished(self.activity, reply.message if reply else None, self._charge)
        if reply is not None and self.advice is not None and self.advice.last:
            agent = agent_of(self.activity)
            agent.run.mark_fallback(agent.name, self.advice.incident, is_running=True)

    def _stop(self, error: IncidentError) -> None:
        activity = self.activity
        if stopping.stop(activity, error) or activity.fenced:
            raise Abandoned
        if not activity.observes:  # It has ended, and this is work that it left running.
            reporting.add_step(error.incident, "raised")
            reporting.report(error.incident, activity)
            raise error

    def _refuse_unpriced(self) -> None:
        activity, model = self.activity, self.prompt.model
        error = BudgetError(budgets.unknown_price(activity, model))
        error.final = True  # It is a mistake in the settings, which a fallback would hide.
        if activity.observes:
            self._observe_once(activity.run.root, model, error.incident)
        else:
            self._stop(error)

    def _observe_once(self, owner: Activity, what: str, incident: Incident) -> None:
        reported = history_of(owner).reported
        if what not in reported:
            reported.add(what)
            reporting.observe(incident, self.activity)

    def _wrap_up_or_refuse(
        self, spent: budgets.Budget, agents: dict[str, bool], calls: int
    ) -> None:
        """Only an agent that was already at work wraps up, so these calls are few."""
        activity, name = self.activity, agent_of(self.activity).name
        incident = spent.incident(activity)
        with mutex:
            wraps_up = activity.setting("wrap_up") and agents.get(name) is False
            if wraps_up:
                agents[name] = True
        if not wraps_up:
            self._stop(BudgetError(incident))
        self._account.count(calls)
        reporting.add_step(incident, "fallback")
        reporting.report(incident, activity)
        self.advice, self.advice_is_taken = Advice(live.WRAP_UP, incident, last=True), False

    def _note_what_followed_timeouts(self) -> None:
        timeouts = history_of(agent_of(self.activity)).timeouts
        if not timeouts:
            return
        with mutex:
            while timeouts:
                if (incident := timeouts.pop()).action == "stopped":
                    reporting.add_step(incident, "retried")
                    reporting.publish(incident)

    def _repetition_incident(self) -> Incident:
        activity = self.activity
        party = party_of(activity, f"is reading a reply from the model {self.prompt.model}")
        return Incident(
            "livelock",
            chain_of(activity),
            activity.name,
            f"one reply repeated the same text {self._repetition.laps} times",
            [party],
            fix="limit the model's output tokens, or give it a frequency penalty.",
        )

    def _wait_unseen(self, silence: float = 0.0) -> None:
        if self.url is None and not self._is_over:
            self._heard_at = clock.now() - silence
            self.activity.begin_request(self)
            self._set_alarm()

    def _stop_waiting_unseen(self) -> None:
        if self.url is None:
            self.activity.end_request(self)
            alarms().cancel(self)

    def _end_silence(self) -> None:
        now = clock.now()
        self._longest_silence = max(self._longest_silence, now - self._heard_at)
        self._heard_at = now

    def _set_alarm(self) -> None:
        if (limit := self.silence_limit()) is not None:
            alarms().set(self, self._heard_at + limit, partial(self._time_out_unseen, limit))

    def _time_out_unseen(self, limit: float) -> None:
        """There is no request to fail, so the whole activity is stopped."""
        if any(stacks.module_of(f).startswith("importlib") for f in self.activity.frames()):
            # A client loads much of itself in its first call, before it sends anything.
            self._heard_at = clock.now()
            self._set_alarm()
            return
        incident = self.timeout(limit, self.describe(), self.fix())
        incident.victim = self.activity.name
        stopping.stop(self.activity, StallError(incident))


class Lookup(ModelCall):
    """A request for embeddings or for a count of tokens.

    It hangs when its provider does, so `model_timeout` binds it. It is no turn of an agent, so it
    counts towards no budget and no loop.
    """

    def admit(self, calls: int) -> None:
        self._note_what_followed_timeouts()

    def charge(self, reply: Completion, characters: int = 0) -> None:
        """Nothing is charged."""

    def _name(self) -> str:
        return f"{super()._name()} {(self.url or '').rpartition('/')[2]}"

    def _end(self) -> None:
        self._is_over = True
