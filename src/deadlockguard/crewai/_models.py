"""Reports each model call that guarded code makes through CrewAI.

An agent's call is also an activity, so that a report names it. What the agent must be told, about
a loop or a last turn, is added to that one call and never enters its conversation.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from crewai import LLM
from pydantic import BaseModel

from deadlockguard._core.activity import Activity, check_fence, current, here
from deadlockguard._core.work import Kwargs
from deadlockguard._loops import live
from deadlockguard._model.policy import DEFAULT, Policy
from deadlockguard._providers.calls import ModelCall
from deadlockguard._providers.replies import Completion
from deadlockguard.crewai import _compat
from deadlockguard.crewai._assignments import AgentStep, Assignment
from deadlockguard.crewai._capabilities import FORCED_ANSWERS
from deadlockguard.crewai._names import name_of
from deadlockguard.crewai._steps import Step, escalating, is_guarded, report_dropped
from deadlockguard.crewai._wrapping import Proceed

_INPUT_TOKENS = ("prompt_tokens", "prompt_token_count", "input_tokens")
_OUTPUT_TOKENS = ("completion_tokens", "candidates_token_count", "output_tokens")


class ModelStep(Step):
    def __init__(self, caller: Assignment, llm: Any) -> None:
        activity = here()
        is_timed = activity.setting("model_timeout") is not None
        # The model call is retried alone, because a retry of the task would rerun its tools.
        own = Policy(retries=activity.setting("retries")) if is_timed else DEFAULT
        own = own.over(Policy(in_place=activity.setting("in_place")))
        super().__init__(f"{name_of(caller.agent)}'s model", "model", own)
        # The requests of CrewAI's own providers can be made to fail where they are.
        self.moves = is_timed and not type(llm).__module__.startswith("crewai.llms.providers.")

    def end(self, activity: Activity, outcome: Any) -> None:
        """The record of the model call tells the loop detector."""


class _Exchange:
    """One call of an `LLM`, with what CrewAI has said of its reply so far."""

    def __init__(self, call: ModelCall, caller: Assignment | None, llm: Any) -> None:
        self.call, self._caller, self._is_litellm = call, caller, isinstance(llm, LLM)
        self.finish_reason: str | None = None
        self.usage: dict[str, Any] = {}

    def advised(self, messages: Any, kwargs: Kwargs) -> tuple[Any, Kwargs]:
        advice = self.call.take_advice()
        if advice is None:
            return messages, kwargs
        if advice.last:
            kwargs = {key: value for key, value in kwargs.items() if key != "tools"}
            if self._caller is not None:
                self._caller.wrapped_up = advice.incident
        said = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return [*said, {"role": "user", "content": advice.text}], kwargs

    def must_repeat(self, reply: Any) -> bool:
        """End the call, unless its reply is of no use and `retries` allows another."""
        if self.call.timeout_error is not None and self.call.has_streamed and self._is_litellm:
            raise self.call.timeout_error  # That class returns the start of a stream that failed.
        if self._caller is not None:
            self._caller.answer = reply
        completion = Completion.of(
            _as_message(reply),
            finish=self.finish_reason,
            input_tokens=self._count(_INPUT_TOKENS),
            output_tokens=self._count(_OUTPUT_TOKENS),
        )
        self.finish_reason, self.usage = None, {}
        return self.call.finish(completion, can_repeat=True)

    def _count(self, keys: tuple[str, ...]) -> int | None:
        return next((n for key in keys if isinstance(n := self.usage.get(key), int)), None)


_exchange: ContextVar[_Exchange | None] = ContextVar("deadlockguard_exchange", default=None)


def _exchange_here() -> _Exchange | None:
    exchange = _exchange.get()
    return exchange if exchange is not None and exchange.call.activity is current() else None


def _as_message(reply: Any) -> Any:
    """CrewAI returns text, a structured answer, or its provider's own list of tool calls."""
    if isinstance(reply, list):
        is_openai = any(_field(call, "function") is not None for call in reply)
        return {"role": "assistant", "tool_calls" if is_openai else "content": reply}
    if isinstance(reply, BaseModel):
        return reply.model_dump_json()
    return "" if reply is None else str(reply)


def _field(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, dict) else getattr(item, name, None)


@contextmanager
def _announced(
    llm: Any, caller: Assignment | None, messages: Any, kwargs: Kwargs
) -> Iterator[_Exchange | None]:
    tools = [_field(_field(tool, "function") or tool, "name") for tool in kwargs.get("tools") or ()]
    model, most = str(getattr(llm, "model", "")), getattr(llm, "max_tokens", None)
    call = ModelCall.announce(model, messages, filter(None, tools), most)
    if call is None:  # this is background work, whose run has only just ended
        yield None
        return
    token = _exchange.set(exchange := _Exchange(call, caller, llm))
    try:
        with call:
            yield exchange
    except Exception as error:
        # CrewAI raises an error from itself or from nothing, and raising it again while another
        # is being handled replaces its context too.
        if call.timeout_error is not None and error.__cause__ in (error, None):
            error.__cause__ = call.timeout_error
        raise
    finally:
        _exchange.reset(token)


def _ask(
    llm: Any,
    caller: Assignment | None,
    proceed: Proceed,
    messages: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with _announced(llm, caller, messages, kwargs) as exchange:
        while True:
            told, options = exchange.advised(messages, kwargs) if exchange else (messages, kwargs)
            reply = proceed(told, *args, **options)
            if exchange is None or not exchange.must_repeat(reply):
                return reply


async def _aask(
    llm: Any,
    caller: Assignment | None,
    proceed: Proceed,
    messages: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with _announced(llm, caller, messages, kwargs) as exchange:
        while True:
            told, options = exchange.advised(messages, kwargs) if exchange else (messages, kwargs)
            reply = await proceed(told, *args, **options)
            if exchange is None or not exchange.must_repeat(reply):
                return reply


def _is_new_call() -> bool:
    """One `LLM` may call another, or call itself again, and that is still one model call."""
    check_fence()
    return is_guarded() and _exchange_here() is None


def _caller(messages: Any) -> Assignment | None:
    caller = here().work
    if isinstance(caller, AgentStep):
        _report_if_forced(caller, messages)
        caller.model_calls += 1
    return caller if isinstance(caller, Assignment) else None


def call(llm: Any, proceed: Proceed, /, messages: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_new_call():
        return proceed(messages, *args, **kwargs)
    caller = _caller(messages)
    ask = partial(_ask, llm, caller, proceed, messages, *args, **kwargs)
    if caller is None:
        return ask()
    with escalating():
        return ModelStep(caller, llm).run(ask, (), {})


async def acall(llm: Any, proceed: Proceed, /, messages: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_new_call():
        return await proceed(messages, *args, **kwargs)
    caller = _caller(messages)
    ask = partial(_aask, llm, caller, proceed, messages, *args, **kwargs)
    if caller is None:
        return await ask()
    with escalating():
        return await ModelStep(caller, llm).arun(ask, (), {})


def count_tokens(llm: Any, proceed: Proceed, /, usage_data: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(usage_data, dict) and (exchange := _exchange_here()) is not None:
        exchange.usage = usage_data
    return proceed(usage_data, *args, **kwargs)


def hear_token(event: Any) -> bool:
    """Pass a streamed token on to its model call. Return False if no call is being reported."""
    if (exchange := _exchange_here()) is not None:
        exchange.call.content(event.chunk or "")
    return exchange is not None


def hear_completion(event: Any) -> None:
    if (exchange := _exchange_here()) is not None:
        exchange.finish_reason = getattr(event, "finish_reason", None)
        exchange.usage = exchange.usage or getattr(event, "usage", None) or {}


def _report_if_forced(step: AgentStep, messages: Any) -> None:
    if step.was_forced or not (FORCED_ANSWERS.is_on and isinstance(messages, list) and messages):
        return
    last = _field(messages[-1], "content")
    if not (isinstance(last, str) and last.endswith(_compat.demand_for_an_answer())):
        return
    step.was_forced = True
    limit = f"max_iter={step.agent.max_iter}"
    is_at_limit = step.model_calls >= step.agent.max_iter
    if live.cut_off(here(), limit if is_at_limit else "CrewAI's limit on repeated calls"):
        return  # a livelock names the cause
    cause = f"at {limit}" if is_at_limit else "for repeating one tool call"
    fix = "find out why it does not finish."
    if is_at_limit:
        fix += " If the work needs more steps, raise max_iter."
    above = here().parent
    task = [above.name] if above is not None and above.work.kind == "task" else []
    report_dropped([*task, step.name], f"made to answer {cause}", fix)
