"""`guard` for crews, Flows and agents."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from crewai import Crew

from deadlockguard._api.validation import allowed_rules, enforce
from deadlockguard._core.orchestrator import RoundRobin
from deadlockguard._core.settings import KEYWORDS, Settings
from deadlockguard._model.text import kind_of
from deadlockguard.crewai import _capabilities, _compat, _handlers
from deadlockguard.crewai._assignments import check_workers
from deadlockguard.crewai._attached import (
    Guard,
    attach,
    guard_of,
    has_remote_tools,
    members_of,
    per_keys,
    tool_keys,
)
from deadlockguard.crewai._names import name_of
from deadlockguard.crewai._wrapping import cover

App = TypeVar("App")


def guard(app: App, settings: Settings) -> App:
    if not isinstance(app, (Crew, _compat.Flow, _compat.BaseAgent)):
        raise TypeError(
            f"guard() cannot guard {kind_of(app)}. It takes an instance of a Crew, a Flow or an "
            "Agent. For a task or a tool, guard its crew with per={name: Policy(...)}."
        )
    merged = checked(app, settings)
    # A context outside the crew may belong to a crew that runs first, so the kickoff checks that.
    allow = [*merged.settings.allow, "missing-context"]
    enforce(app, acyclic=merged.settings.acyclic, allow=allow, mode=merged.settings.mode)
    return attach(app, merged)


def checked(app: Any, settings: Settings) -> Guard:
    """Return the guard for `app`, with these settings over any that it has."""
    is_flow = isinstance(app, _compat.Flow)
    if is_flow:
        _capabilities.FLOWS.require("Flows")
    else:
        _capabilities.TASKS.require("crews and agents")
    _handlers.wrap_crewai()
    cover(app)
    allowed_rules(settings.allow)
    earlier = guard_of(app)
    merged = settings if earlier is None else settings.over(earlier.settings)
    if is_flow:
        settings.check_per(_compat.definition(app).methods)
        _require_for_flow(app, settings)
        return Guard(merged)
    members = members_of(app)
    if not any(map(has_remote_tools, members)):  # otherwise the kickoff checks the keys
        settings.check_per(per_keys(app))
    _require_for_crew(members, settings)
    for policy in (settings.policy, *settings.per.values()):
        if isinstance(app, Crew) and isinstance(policy.fallback, RoundRobin):
            check_workers(policy.fallback, [name_of(agent) for agent in app.agents])
    before = Guard(merged) if earlier is None else earlier
    given = {m: settings.own(name_of(m), m, decorator=before.own(m)) for m in members if merged.per}
    return Guard(merged, given)


def _sets(settings: Settings, field: str) -> bool:
    return any(getattr(p, field) is not None for p in (settings.policy, *settings.per.values()))


def _require_for_crew(members: list[Any], settings: Settings) -> None:
    """Refuse a setting that would have no effect, because the capability behind it is off."""
    tools = [(tool, [name_of(member)]) for member in members for tool in member.tools or ()]
    if _sets(settings, "tool_timeout") or any(
        key in settings.per for tool, users in tools for key in tool_keys(tool, users)
    ):
        _capabilities.TOOLS.require("tool calls")
    if _sets(settings, "human_timeout") and any(getattr(m, "human_input", 0) for m in members):
        _capabilities.REVIEWS.require("human_input with a human_timeout")


def _require_for_flow(flow: Any, settings: Settings) -> None:
    methods = _compat.definition(flow).methods.values()
    if _sets(settings, "human_timeout") and any(method.human_feedback for method in methods):
        _capabilities.FLOW_QUESTIONS.require("human_feedback with a human_timeout")


def build_guarded(cls: Any, data: Any, build: Callable[[Any], App]) -> App:
    """Make a guarded object from keywords of which some are ours. It is validated at kickoff."""
    if not isinstance(data, dict):  # pydantic checks it again whenever it is another's field
        return build(data)
    ours = {key: data[key] for key in KEYWORDS if key in data and key not in cls.model_fields}
    app = build({key: value for key, value in data.items() if key not in ours})
    return attach(app, checked(app, Settings(**ours)))
