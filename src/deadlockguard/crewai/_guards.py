"""What the user asked of a crew, Flow, agent or task, kept on that object."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from crewai import Task
from crewai.utilities.string_utils import sanitize_tool_name

from deadlockguard._core.settings import Settings
from deadlockguard._model.policy import DEFAULT, Policy
from deadlockguard.crewai import _compat, _seams
from deadlockguard.crewai._topology import task_name

T = TypeVar("T")

_KEY = "_deadlockguard"


@dataclass(frozen=True)
class Guard:
    settings: Settings
    #: The `per` policy of each task and agent. A kickoff fills in templates, which changes names.
    given: dict[Any, Policy] = field(default_factory=dict)

    def own(self, member: Any) -> Policy:
        if not self.settings.per:
            return DEFAULT
        return self.settings.own(name_of(member), decorator=self.given.get(member, DEFAULT))

    def own_of_tool(self, tool: Any, users: Iterable[str]) -> Policy:
        """`users` are the names that may come before it in a path."""
        if not self.settings.per:
            return DEFAULT
        return self.settings.own(*tool_keys(tool, users))


#: The guard of a crew that has none of its own, and runs inside something that has.
NO_GUARD = Guard(Settings())


def guard_of(obj: Any) -> Guard | None:
    return None if obj is None or isinstance(obj, type) else _compat.notes(obj).get(_KEY)


def attach(obj: T, guard: Guard) -> T:
    _compat.notes(obj)[_KEY] = guard
    return _seams.extend(obj)


def carry_over(original: Any, copy: T) -> T:
    guard = guard_of(original)
    return copy if guard is None else attach(copy, guard)


def policy_of(guard: Guard, *members: Any) -> Policy:
    """The policy given to these agents and tasks in particular. A later one wins."""
    policy = DEFAULT
    decorated = [own.settings.policy for own in map(guard_of, members) if own is not None]
    for narrower in (*decorated, *(guard.own(m) for m in members if m is not None)):
        if narrower is not DEFAULT:
            policy = narrower.over(policy)
    return policy


def name_of(member: Any) -> str:
    return task_name(member) if isinstance(member, Task) else str(member.role).strip()


def tool_keys(tool: Any, users: Iterable[str]) -> list[str]:
    """Its name as the model writes it and as the user did, alone and then in paths."""
    names = [sanitize_tool_name(tool.name), tool.name]
    return [*names, *(f"{user}/{name}" for user in users for name in names)]
