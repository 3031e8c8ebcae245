"""Keeps what the user asked of a crew, Flow, agent or task on that object."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from crewai import Crew, Task

from deadlockguard._core.settings import Settings
from deadlockguard._model.policy import DEFAULT, Policy
from deadlockguard.crewai import _compat
from deadlockguard.crewai._names import agents_of, name_of, tool_name

T = TypeVar("T")

_KEY = "_deadlockguard"
_DELEGATION_TOOLS = ("Delegate work to coworker", "Ask question to coworker")


@dataclass(frozen=True)
class Guard:
    settings: Settings
    #: The `per` policy of each task and agent. It outlasts a copy, in which they are new objects.
    given: dict[Any, Policy] = field(default_factory=dict)

    def own(self, member: Any) -> Policy:
        if not self.settings.per:
            return DEFAULT
        return self.settings.own(name_of(member), decorator=self.given.get(member, DEFAULT))

    def own_of_tool(self, tool: Any, users: Iterable[str]) -> Policy:
        """`users` are the names that may come before the tool's in a path."""
        if not self.settings.per:
            return DEFAULT
        return self.settings.own(*tool_keys(tool, users))


#: The guard of a crew that has none of its own, and runs inside something that has.
NO_GUARD = Guard(Settings())


def guard_of(obj: Any) -> Guard | None:
    guard: Guard | None = _compat.note(obj, _KEY)
    return guard


def attach(obj: T, guard: Guard) -> T:
    _compat.notes(obj)[_KEY] = guard
    return obj


def policy_of(guard: Guard, *members: Any) -> Policy:
    """Return the policy given to these agents and tasks in particular. A later one wins."""
    policy = DEFAULT
    decorated = [own.settings.policy for own in map(guard_of, members) if own is not None]
    for narrower in (*decorated, *(guard.own(m) for m in members if m is not None)):
        if narrower is not DEFAULT:
            policy = narrower.over(policy)
    return policy


def tool_keys(tool: Any, users: Iterable[str]) -> list[str]:
    """Return a tool's names, as the model and as the user write them, alone and then in paths."""
    names = [_compat.name_for_models(tool), tool.name, tool_name(tool)]
    return [*names, *(f"{user}/{name}" for user in users for name in names)]


def members_of(app: Any) -> list[Any]:
    return [*app.tasks, *agents_of(app)] if isinstance(app, Crew) else [app]


def has_remote_tools(agent: Any) -> bool:
    """Whether an agent has MCP servers or platform apps, whose tools are named at the kickoff."""
    return bool(getattr(agent, "mcps", None) or getattr(agent, "apps", None))


def per_keys(app: Any) -> Iterator[object]:
    """Yield each key that `per` may have for a crew or an agent, remote tools apart."""
    members = members_of(app)
    for member in members:
        yield from (member, name_of(member))
        tools = list(member.tools or ())
        if isinstance(member, Task) and member.agent is not None:
            tools += member.agent.tools or ()
        for tool in tools:
            yield from tool_keys(tool, [name_of(member)])
    is_managed = isinstance(app, Crew) and app.process == "hierarchical"
    if is_managed and app.manager_agent is None:
        yield _compat.manager_role(app)
    if is_managed or any(getattr(member, "allow_delegation", False) for member in members):
        yield from _DELEGATION_TOOLS
