"""Treats `human_input`, `@human_feedback` and `Flow.ask` as waits for a person."""

from __future__ import annotations

import asyncio
import concurrent.futures
import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from deadlockguard._core import run_blocks, stopping
from deadlockguard._core.activity import here
from deadlockguard._loops import live
from deadlockguard._model.policy import UNSET
from deadlockguard._waits import console, people
from deadlockguard.crewai import _compat
from deadlockguard.crewai._steps import is_enforced
from deadlockguard.crewai._wrapping import Proceed
from deadlockguard.errors import StallError

_MOMENT = 0.05

_at_console = partial(_compat.reading_with, console.read_line)


class _Question:
    """One call of whatever asks the person. It is fenced once its answer is no longer wanted."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._loop = asyncio._get_running_loop()
        self._asker = here().name
        self.is_answered = False

    def ask(self) -> Any:
        with self._scope():
            try:
                return people.ask(self._put)
            except EOFError as error:
                return self._without_console(error)

    async def aask(self) -> Any:
        with self._scope():
            try:
                return await people.aask(self._put)
            except EOFError as error:
                return self._without_console(error)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        with run_blocks.run("a question") as scope:
            try:
                yield
            finally:
                if self.is_answered:
                    live.person_answered(scope.root)
                else:
                    stopping.abandon(scope.root)

    def _put(self, still_wanted: Callable[[], bool]) -> Any:
        answer = self._function()
        if inspect.iscoroutine(answer) and self._loop is not None:
            future = asyncio.run_coroutine_threadsafe(answer, self._loop)
            while not concurrent.futures.wait([future], _MOMENT).done and still_wanted():
                pass
            answer = None if future.cancel() else future.result()
        # None is from `Flow.ask`, whose own timeout leaves the provider running.
        self.is_answered = answer is not None and still_wanted()
        return answer

    def _without_console(self, error: EOFError) -> Any:
        policy = people.policy_here()
        incident = people.unanswered(
            self._asker, policy, 0.0, here(), detail="who cannot answer, because stdin is closed"
        )
        if policy.person.default is UNSET:
            raise StallError(incident) from error
        return policy.person.default


def _text(answer: object) -> str:
    return "" if answer is None else str(answer)


class _Reviewer:
    """The replies in a task's review, which goes on until one is empty.

    A default is given once. If it is not empty the agent revises its answer, and that one stands.
    """

    def __init__(self, *last_replies: object) -> None:
        self._last = list(last_replies) or None

    def prompt(self, *args: Any, **kwargs: Any) -> str:
        if self._last is not None:
            return _text(self._last.pop() if self._last else "")
        question = self._question(*args, **kwargs)
        return self._heard(question, question.ask())

    async def aprompt(self, *args: Any, **kwargs: Any) -> str:
        if self._last is not None:
            return self.prompt()
        question = self._question(*args, **kwargs)
        return self._heard(question, await question.aask())

    def _question(self, *args: Any, **kwargs: Any) -> _Question:
        return _Question(partial(_at_console(_compat.review_prompt()), *args, **kwargs))

    def _heard(self, question: _Question, reply: object) -> str:
        if not question.is_answered:
            self._last = []
        return _text(reply)

    @contextmanager
    def installed(self) -> Iterator[None]:
        token = _compat.need("set_provider")(_compat.reviewer(self.prompt, self.aprompt))
        try:
            yield
        finally:
            _compat.need("reset_provider")(token)


def review(executor: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    rounds = partial(proceed, *args, **kwargs)
    if not is_enforced():
        return rounds()
    reviewer = _Reviewer()
    if not _compat.asks_at_the_console():  # all the rounds of another provider are one wait
        question = _Question(rounds)
        reply = question.ask()
        if question.is_answered:
            return reply
        reviewer = _Reviewer(reply)
    with reviewer.installed():
        return rounds()


async def areview(executor: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    rounds = partial(proceed, *args, **kwargs)
    if not is_enforced():
        return await rounds()
    reviewer = _Reviewer()
    if not _compat.asks_at_the_console():
        question = _Question(rounds)
        reply = await question.aask()
        if question.is_answered:
            return reply
        reviewer = _Reviewer(reply)
    with reviewer.installed():
        return await rounds()


def ask(flow: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    question = partial(proceed, *args, **kwargs)
    return _Question(question).ask() if is_enforced() else question()


def input_provider(flow: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    provider = proceed(*args, **kwargs)
    if is_enforced() and isinstance(provider, _compat.need("ConsoleProvider")):
        provider = copy.copy(provider)
        provider.request_input = _at_console(provider.request_input)
    return provider


def feedback_provider(
    flow: Any, proceed: Proceed, /, feedback_definition: Any, *args: Any, **kwargs: Any
) -> Any:
    provider = proceed(feedback_definition, *args, **kwargs)
    if not is_enforced():
        return provider

    async def request_feedback(context: Any, flow: Any) -> str:
        if provider is not None:
            ask = partial(_at_console(provider.request_feedback), context, flow)
        else:
            ask = partial(
                _at_console(_compat.feedback_prompt(flow)),
                message=context.message,
                output=context.method_output,
                metadata=feedback_definition.metadata,
                emit=feedback_definition.emit,
                method_name=context.method_name,
            )
        return _text(await _Question(ask).aask())

    return SimpleNamespace(request_feedback=request_feedback)


def outcome(
    flow: Any, proceed: Proceed, /, feedback: str, outcomes: Any, *args: Any, **kwargs: Any
) -> Any:
    """A default that is one of the outcomes is not for a model to interpret."""
    is_default = is_enforced() and here().run.needs_review
    if is_default and feedback == people.policy_here().person.default and feedback in outcomes:
        return feedback
    return proceed(feedback, outcomes, *args, **kwargs)
