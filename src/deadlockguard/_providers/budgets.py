"""Refuses a model call once `max_model_calls`, `max_tokens` or `max_cost` is spent.

A call is counted under the mutex as it starts, so parallel branches never pass `max_model_calls`.
Tokens are known only when a call ends, so the calls in flight may pass the other two budgets.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from deadlockguard._core.activity import Activity
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import Policy
from deadlockguard._model.usage import Charge, Ledger
from deadlockguard._providers import prices
from deadlockguard._providers.history import chain_of, party_of

_SETTINGS = ("max_model_calls", "max_tokens", "max_cost")


@dataclass(frozen=True, slots=True)
class Budget:
    setting: str
    limit: float
    owner: Activity
    ledger: Ledger

    def incident(self, activity: Activity) -> Incident:
        limit = f"${self.limit:g}" if self.setting == "max_cost" else f"{self.limit:,}"
        whose = "its" if self.owner is activity else f"{self.owner.name}'s"
        detail = f"{whose} {self.setting} of {limit} is spent: {self.ledger.usage()}"
        wrap_up = ", or set `wrap_up=True` to get an answer from what is known"
        fix = f"raise `{self.setting}`{'' if activity.setting('wrap_up') else wrap_up}."
        return _incident(activity, detail, fix)


class Account:
    """The ledgers in which an activity's calls are entered, and the budgets that bind them."""

    __slots__ = ("_ledgers", "budgets")

    def __init__(self, activity: Activity) -> None:
        self.budgets = list(_budgets_of(activity))
        self._ledgers = {run.ledger for run in activity.run.lineage()}
        for budget in self.budgets:
            self._ledgers.add(budget.ledger)

    @property
    def limits_cost(self) -> bool:
        return any(budget.setting == "max_cost" for budget in self.budgets)

    def admit(self, calls: int) -> Budget | None:
        """Count calls that start, or return the budget that is spent. A retry counts as none."""
        for budget in self.budgets:
            if budget.setting == "max_cost" and budget.ledger.known_cost() >= budget.limit:
                return budget
        with mutex:
            for budget in self.budgets:
                if budget.setting == "max_tokens" and budget.ledger.tokens >= budget.limit:
                    return budget
                is_last = budget.ledger.calls + calls > budget.limit
                if budget.setting == "max_model_calls" and calls and is_last:
                    return budget
            self.count(calls)
        return None

    def count(self, calls: int) -> None:
        with mutex:
            for ledger in self._ledgers:
                ledger.calls += calls

    def add(self, charge: Charge) -> None:
        with mutex:
            for ledger in self._ledgers:
                ledger.add(charge)
        for ledger in self._ledgers:
            ledger.compact()


def unknown_price(activity: Activity, model: str) -> Incident:
    fix = f'give dollars for a million input and output tokens: prices={{"{model}": (0.5, 1.5)}}.'
    if not prices.has_price_list():
        fix += " Or install deadlockguard[prices], which knows the public models."
    return _incident(activity, f"max_cost is set, but the price of {model} is not known", fix)


def _incident(activity: Activity, detail: str, fix: str) -> Incident:
    party = party_of(activity, "asked for another model call")
    return Incident("budget", chain_of(activity), activity.name, detail, [party], fix=fix)


def _budgets_of(activity: Activity) -> Iterator[Budget]:
    outermost = activity
    for caller in activity.lineage():
        if not vars(caller.work.own).keys().isdisjoint(_SETTINGS):
            yield from _given(caller.work.own, caller)
        if caller.work.kind != "block":
            outermost = caller
    if runtime.installed is not None:
        # An object's own setting wins over that of `install`, even if it is None.
        yield from _given(runtime.installed.policy.without(*vars(outermost.work.own)), outermost)


def _given(policy: Policy, owner: Activity) -> Iterator[Budget]:
    for setting in _SETTINGS:
        if (limit := getattr(policy, setting)) is not None:
            yield Budget(setting, limit, owner, owner.part(Ledger))
