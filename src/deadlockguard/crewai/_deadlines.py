"""The deadline that bounds each task or method, for `check --require-timeouts`."""

from __future__ import annotations

from typing import Any

from crewai import Crew

from deadlockguard._model.policy import Policy
from deadlockguard.crewai import _compat
from deadlockguard.crewai._attached import NO_GUARD, guard_of, policy_of
from deadlockguard.crewai._flows import MethodStep
from deadlockguard.crewai._names import name_of


def deadlines(app: Any) -> dict[str, float | None]:
    guard = guard_of(app) or NO_GUARD
    settings = guard.settings

    def bound(own: Policy, agent: Any = None) -> float | None:
        policy = own.over(settings.policy)
        theirs = getattr(agent, "max_execution_time", None)
        return policy.timeout or policy.idle_timeout or settings.run_timeout or theirs

    if isinstance(app, _compat.BaseAgent):
        return {name_of(app): bound(guard.own(app), app)}
    if not isinstance(app, Crew):
        methods = _compat.definition(app).methods
        return {name: bound(MethodStep(app, name, settings).own) for name in methods}
    found: dict[str, float | None] = {}
    for task in app.tasks:
        agent = app.manager_agent if app.process == "hierarchical" else task.agent
        own = policy_of(guard, agent, task)
        if agent is None:
            own = own.over(settings.own(_compat.manager_role(app)))
        if found.get(name_of(task), 1) is not None:  # of two with one name, show the unbounded one
            found[name_of(task)] = bound(own, agent)
    return found
