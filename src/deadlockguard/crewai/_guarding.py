"""`guard` for crews, Flows and agents, and the subclasses that guard themselves."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from crewai import Crew, Task
from crewai.flow import Flow
from pydantic import model_validator

from deadlockguard._api.validation import allowed_rules, enforce
from deadlockguard._core.orchestrator import RoundRobin
from deadlockguard._core.settings import KEYWORDS, Settings
from deadlockguard._model.policy import reject_unknown
from deadlockguard._model.text import kind_of
from deadlockguard.crewai import (
    _compat,
    _handlers,  # noqa: F401
)
from deadlockguard.crewai._assignments import check_workers
from deadlockguard.crewai._guards import Guard, attach, guard_of, name_of, tool_keys
from deadlockguard.crewai._outputs import is_partial
from deadlockguard.crewai._topology import agents_of

__all__ = ["GuardedCrew", "GuardedFlow", "guard", "is_partial"]

App = TypeVar("App")
State = TypeVar("State", bound=Any)

_DELEGATION_TOOLS = ("Delegate work to coworker", "Ask question to coworker")


def guard(app: App, settings: Settings) -> App:
    if not isinstance(app, Crew | _compat.Flow | _compat.BaseAgent):
        raise TypeError(
            f"guard() cannot guard {kind_of(app)}. It takes an instance of a Crew, a Flow or an "
            "Agent. For a task or a tool, guard its crew with per={name: Policy(...)}."
        )
    merged = checked(app, settings)
    later = ["missing-context"] if _reads_another_crew(app) else []  # its kickoff will check
    enforce(app, acyclic=merged.settings.acyclic, allow=[*merged.settings.allow, *later])
    return attach(app, merged)


def _reads_another_crew(app: object) -> bool:
    """Whether a context is a task of some other crew, which may well run before this one does."""
    tasks = app.tasks if isinstance(app, Crew) else []
    read = [c for task in tasks if isinstance(task.context, list) for c in task.context]
    outside = {id(task) for task in read if task.output is None} - set(map(id, tasks))
    # A task does not know its crew. This search is made only where the answer was to be an error.
    crews = (thing for thing in gc.get_objects() if Crew in type(thing).__mro__) if outside else ()
    return any(id(task) in outside for crew in crews for task in vars(crew).get("tasks", ()))


def checked(app: Any, settings: Settings) -> Guard:
    """The guard for `app`, with these settings over any that it has."""
    _compat.check()
    allowed_rules(settings.allow)
    earlier = guard_of(app)
    merged = settings if earlier is None else settings.over(earlier.settings)
    if isinstance(app, _compat.Flow):
        settings.check_per(_compat.definition(app).methods)
        return Guard(merged)
    members = [*app.tasks, *agents_of(app)] if isinstance(app, Crew) else [app]
    # The tools of an MCP server or a platform app have no names until the kickoff.
    if not any(getattr(m, "mcps", None) or getattr(m, "apps", None) for m in members):
        settings.check_per(_keys(app, members))
    for policy in (settings.policy, *settings.per.values()):
        if isinstance(app, Crew) and isinstance(policy.fallback, RoundRobin):
            check_workers(policy.fallback, [name_of(agent) for agent in app.agents])
    before = Guard(merged) if earlier is None else earlier
    given = {m: settings.own(name_of(m), m, decorator=before.own(m)) for m in members if merged.per}
    return Guard(merged, given)


def _keys(app: Any, members: list[Any]) -> Iterator[object]:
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


def _build(cls: Any, data: Any, build: Callable[[Any], App]) -> App:
    """Make a guarded object from keywords of which some are ours. It is validated at kickoff."""
    if not isinstance(data, dict):  # pydantic checks it again whenever it is another's field
        return build(data)
    ours = {key: data[key] for key in KEYWORDS if key in data and key not in cls.model_fields}
    app = build({key: value for key, value in data.items() if key not in ours})
    return attach(app, checked(app, Settings(**ours)))


class GuardedCrew(Crew):
    """A `Crew` that also takes the keywords of `guard`."""

    def __init__(self, /, **data: Any) -> None:
        reject_unknown(data, [*KEYWORDS, *type(self).model_fields])  # a Crew ignores a misspelling

        def build(theirs: dict[str, Any]) -> Crew:
            Crew.__init__(self, **theirs)
            return self

        _build(type(self), data, build)


class GuardedFlow(Flow[State]):
    """A `Flow` that also takes the keywords of `guard`."""

    if TYPE_CHECKING:

        def __init__(self, /, **data: Any) -> None: ...

    @model_validator(mode="wrap")
    @classmethod
    def _guard(cls, data: Any, handler: Callable[[Any], Any]) -> Any:
        return _build(cls, data, handler)
