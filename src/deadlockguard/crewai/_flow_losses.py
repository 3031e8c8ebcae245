"""The work that a Flow has dropped, although it returned as if all were done."""

from __future__ import annotations

from deadlockguard._api.validation import report_on
from deadlockguard._model.findings import listed
from deadlockguard.crewai import _compat
from deadlockguard.crewai._flow_plan import FlowPlan
from deadlockguard.crewai._steps import report_dropped
from deadlockguard.errors import IncidentError


def report_losses(plan: FlowPlan) -> None:
    for name, method in plan.methods.items():
        condition = method.listen or method.start
        if _compat.has_fired(plan.flow, name):
            _report_cut_loop(plan, name, _compat.triggers(condition))
        else:
            _report_half_met(plan, name, _compat.triggers(condition))
        if name not in plan.outcomes and not _compat.has_completed(plan.flow, name):
            _report_unstarted(plan, name, condition)
        _report_swallowed(plan, name)
        if name in plan.cancelled:
            fix = "if its work is needed, join the branches with and_."
            report_dropped([name], "cancelled when another branch reached their or_", fix)
    if plan.unheard:
        _report_unheard(plan)


def _report_half_met(plan: FlowPlan, name: str, triggers: list[str]) -> None:
    heard = _compat.heard_by(plan.flow, name)
    met = [trigger for trigger in triggers if trigger in heard]
    missing = [trigger for trigger in triggers if trigger not in heard]
    if met and missing:
        detail = f"which had {listed(met)} and was still waiting for {listed(missing)}"
        fix = f"make {listed(missing)} happen on every path, or have {name} listen with or_."
        report_dropped([met[0], name], detail, fix)


def _report_cut_loop(plan: FlowPlan, name: str, triggers: list[str]) -> None:
    """An `or_` fires once, even where a method that it led to comes back to it."""
    calls = plan.last_calls
    for trigger in triggers:
        if trigger in calls and name in calls and calls[trigger].follows_from(calls[name]):
            fix = f"go back to {name} by a label that a @router returns."
            report_dropped([name, trigger, name], "which does not run a second time", fix)


def _report_unstarted(plan: FlowPlan, name: str, condition: object) -> None:
    """It listens to a label that a method returned, and yet it never ran."""
    for label in _compat.triggers(condition):
        source = plan.labels.get(label)
        if source is None or label in plan.methods or not _compat.is_met(condition, {label}):
            continue
        if plan.methods[source].router:
            fix = "let one router listen to each event: CrewAI follows only the last one's chain."
        elif name in _unreachable(plan):  # or the result only happens to read like a label
            fix = f"make {source} a @router: the result of any other method is not a label."
        else:
            continue
        report_dropped([source, name], f"which listens to {label!r} and never ran", fix)
        return


def _report_unheard(plan: FlowPlan) -> None:
    """A label that nothing hears may mean the end, but not if a listener can never start."""
    if stranded := [name for name in _unreachable(plan) if name not in plan.outcomes]:
        for router in sorted(plan.unheard):
            detail = f"whose label has no listener, while nothing can start {listed(stranded)}"
            report_dropped([router], detail, "check the spelling of the labels.")


def _unreachable(plan: FlowPlan) -> list[str]:
    findings = report_on(plan.topology, allow=plan.guard.settings.allow).warnings
    return [name for found in findings if found.rule == "unreachable" for name in found.nodes]


def _report_swallowed(plan: FlowPlan, name: str) -> None:
    """Among the methods that race to an `or_`, CrewAI ignores errors."""
    error = plan.outcomes.get(name)
    if not isinstance(error, Exception) or isinstance(error, IncidentError):
        return
    listeners = [n for n, method in plan.methods.items() if name in _compat.triggers(method.listen)]
    if not any(listener in plan.outcomes for listener in listeners):  # else another won the race
        detail = f"which raised {type(error).__name__}, and the Flow went on"
        report_dropped([name], detail, "mend that error, or join the branches with and_.")
