"""Waits for a person. The other clocks stop, and what the person needs is part of the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

from deadlockguard._core import clock, reporting
from deadlockguard._core.activity import Activity, current, here
from deadlockguard._core.deadlock_rules import Need
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._core.wait_graph import Gate, Vertex, View
from deadlockguard._core.waiting import ablock, block
from deadlockguard._core.workers import Worker
from deadlockguard._model.durations import NEVER
from deadlockguard._model.incident import Incident, Party, Step
from deadlockguard._model.policy import DEFAULT, UNSET, Policy
from deadlockguard._waits import producers, values
from deadlockguard.errors import IncidentError, StallError

#: A question asks the person and blocks. Its argument tells it whether the answer is still wanted.
Question = Callable[[Callable[[], bool]], Any]


def ask(question: Question) -> Any:
    """Return the person's answer, or their default, or raise, as the current policy says."""
    policy = policy_here()
    with clocks_stopped():
        if (policy.human_timeout is None and not policy.person.needs) or here().observes:
            with _observed(policy):
                return question(lambda: True)
        return block(_PersonWait(policy, question))


async def aask(question: Question) -> Any:
    """Do as `ask` does, in async code. The question is still sync, and runs on a worker."""
    with clocks_stopped():
        return await ablock(_PersonWait(policy_here(), question))


@contextmanager
def _observed(policy: Policy) -> Iterator[None]:
    """Report afterwards, in observe mode, that the person took longer than `human_timeout`."""
    began = clock.now()
    try:
        yield
    finally:
        waited = clock.now() - began
        if policy.human_timeout is not None and waited > policy.human_timeout:
            unanswered(here().name, policy, waited, here())


def policy_here() -> Policy:
    """Return the fields on people, from the current activity and those that called it."""
    policy, activity = DEFAULT, current()
    for caller in activity.lineage() if activity else ():
        policy = policy.over(caller.work.policy.only("human_timeout", "person"))
    return policy


@contextmanager
def clocks_stopped() -> Iterator[None]:
    activity = current()
    callers = list(activity.lineage()) if activity else []
    for caller in callers:
        caller.timer.pause()
    try:
        yield
    finally:
        for caller in callers:
            caller.timer.resume()


def unanswered(
    name: str,
    policy: Policy,
    waited: float,
    activity: Activity | None,
    site: str | None = None,
    detail: str = "no answer within human_timeout",
) -> Incident:
    """Record that `name` has waited past its `human_timeout`, and that any default is now used."""
    person = policy.person
    has_default = person.default is not UNSET
    incident = Incident(
        "timeout",
        [name, person.name],
        victim=name,
        detail=detail,
        parties=[Party(name, [], person.name, waited, site)],
        fix="review the run." if has_default else "allow more time, or give the Person a default.",
        steps=[Step("default" if has_default else "stopped")],
        time_to_detect=waited,
    )
    if activity is not None and activity.observes:
        reporting.observe(incident, activity)
        return incident
    reporting.record(incident, activity)
    if has_default:
        _default_used(incident, activity)
    return incident


def _default_used(incident: Incident, activity: Activity | None) -> None:
    for run in activity.run.lineage() if activity else ():
        run.needs_review = True
    reporting.publish(incident)


class _PersonWait(values.RunWait):
    def __init__(self, policy: Policy, question: Question) -> None:
        super().__init__(policy.person.name, policy.human_timeout)
        assert self.activity is not None
        self.run, self.policy, self.question = self.activity.run, policy, question
        self.has_default = policy.person.default is not UNSET
        needs = " and ".join(policy.person.needs)
        self.fix = f"finish {needs} before {self.name} asks {self.label}."
        self._worker: Worker | None = None
        self._context = copy_context()

    def review(self, now: float) -> None:
        if self._worker is None:
            self._worker = runtime.workers.take()
            self._worker.submit(lambda: self._context.run(self._put_question))

    def _put_question(self) -> None:
        answer, error = None, None
        try:
            with mutex:  # By now the wait has been checked, and may have been refused.
                wanted = not self.done
            answer = self.question(lambda: not self.done) if wanted else None
        except BaseException as raised:
            error = raised
        with mutex:
            if not self.done:
                self.resolve(answer, error)

    def withdraw(self) -> None:
        super().withdraw()
        if self._worker is not None:
            self._worker.leave_behind()

    def needs(self, view: View) -> Need[Vertex]:
        missing = [need for need in self.policy.person.needs if not self._has_seen(need)]
        ways = [producers.ways(need, self, view) for need in missing]
        return False, [Gate("", way, any_of=True) for way in ways if way]

    def _has_seen(self, need: str) -> bool:
        if values.find(need, None, self.run) is not UNSET:
            return True
        return need in producers.scope_of(need, self.run).ended

    def expire(self) -> None:
        waited = clock.now() - self.began
        incident = unanswered(self.name, self.policy, waited, self.activity, self.site)
        if self.observes:
            self.expires = self.due = NEVER
        else:
            self._answer_for_them(StallError(incident))

    def fail(self, error: IncidentError) -> None:
        if self.has_default:
            _default_used(error.incident, self.activity)
        self._answer_for_them(error)

    def _answer_for_them(self, error: IncidentError) -> None:
        self.resolve(self.policy.person.default, None if self.has_default else error)
