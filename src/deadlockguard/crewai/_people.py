"""`human_input`, `@human_feedback` and `Flow.ask` as waits for a person."""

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

from crewai.core.providers.human_input import get_provider, reset_provider, set_provider
from crewai.flow.async_feedback.providers import ConsoleProvider

from deadlockguard._core import run_blocks, stopping
from deadlockguard._core.activity import here
from deadlockguard._loops import live
from deadlockguard._model.policy import UNSET
from deadlockguard._waits import console, people
from deadlockguard.crewai import _compat, _events
from deadlockguard.crewai._seams import Proceed, around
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

    def prompt(self, crew: Any) -> str:
        if self._last is not None:
            return _text(self._last.pop() if self._last else "")
        question = self._question(crew)
        return self._heard(question, question.ask())

    async def aprompt(self, crew: Any) -> str:
        if self._last is not None:
            return self.prompt(crew)
        question = self._question(crew)
        return self._heard(question, await question.aask())

    def _question(self, crew: Any) -> _Question:
        return _Question(partial(_at_console(_compat.review_prompt()), crew))

    def _heard(self, question: _Question, reply: object) -> str:
        if not question.is_answered:
            self._last = []
        return _text(reply)

    @contextmanager
    def installed(self) -> Iterator[None]:
        token = set_provider(_compat.reviewer(self.prompt, self.aprompt))
        try:
            yield
        finally:
            reset_provider(token)


@around("executor", "review")
def _review(executor: Any, proceed: Proceed, answer: Any) -> Any:
    if not _events.is_guarded():
        return proceed(answer)
    reviewer = _Reviewer()
    if not _compat.is_console(get_provider()):  # the user's own: all its rounds are one wait
        question = _Question(partial(proceed, answer))
        reply = question.ask()
        if question.is_answered:
            return reply
        reviewer = _Reviewer(reply)
    with reviewer.installed():
        return proceed(answer)


@around("executor", "areview")
async def _areview(executor: Any, proceed: Proceed, answer: Any) -> Any:
    if not _events.is_guarded():
        return await proceed(answer)
    reviewer = _Reviewer()
    if not _compat.is_console(get_provider()):
        question = _Question(partial(proceed, answer))
        reply = await question.aask()
        if question.is_answered:
            return reply
        reviewer = _Reviewer(reply)
    with reviewer.installed():
        return await proceed(answer)


@around("flow", "ask")
def _ask(flow: Any, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
    question = partial(proceed, *args, **kwargs)
    return _Question(question).ask() if _events.is_guarded() else question()


@around("flow", "input_provider")
def _input_provider(flow: Any, proceed: Proceed) -> Any:
    provider = proceed()
    if isinstance(provider, ConsoleProvider):
        provider = copy.copy(provider)
        vars(provider)["request_input"] = _at_console(provider.request_input)
    return provider


@around("flow", "feedback_provider")
def _feedback_provider(flow: Any, proceed: Proceed, definition: Any) -> Any:
    provider = proceed(definition)
    if not _events.is_guarded():
        return provider

    async def request_feedback(context: Any, flow: Any) -> str:
        if provider is not None:
            ask = partial(_at_console(provider.request_feedback), context, flow)
        else:
            ask = partial(
                _at_console(_compat.feedback_prompt(flow)),
                message=context.message,
                output=context.method_output,
                metadata=definition.metadata,
                emit=definition.emit,
                method_name=context.method_name,
            )
        return _text(await _Question(ask).aask())

    return SimpleNamespace(request_feedback=request_feedback)


@around("flow", "outcome")
def _outcome(flow: Any, proceed: Proceed, feedback: str, outcomes: Any, **kwargs: Any) -> Any:
    """A default that is one of the outcomes is not for a model to interpret."""
    is_default = _events.is_guarded() and here().run.needs_review
    if is_default and feedback == people.policy_here().person.default and feedback in outcomes:
        return feedback
    return proceed(feedback, outcomes, **kwargs)
