"""Reports the work that a Flow has dropped, although it returned as if all were done."""

from __future__ import annotations

from deadlockguard._api.validation import report_on
from deadlockguard._model.findings import listed
from deadlockguard.crewai import _compat
from deadlockguard.crewai._method_order import MethodOrder
from deadlockguard.crewai._steps import report_dropped
from deadlockguard.errors import IncidentError


def report_losses(order: MethodOrder) -> None:
    for name, method in order.methods.items():
        condition = method.listen or method.start
        if _compat.has_fired(order.flow, name):
            _report_cut_loop(order, name, _compat.triggers(condition))
        else:
            _report_half_met(order, name, _compat.triggers(condition))
        if name not in order.outcomes and not _compat.has_completed(order.flow, name):
            _report_unstarted(order, name, condition)
        else:
            _report_unsent(order, name, condition)
        _report_swallowed(order, name)
        if name in order.cancelled:
            fix = "if its work is needed, join the branches with and_."
            report_dropped([name], "cancelled when another branch reached their or_", fix)
    if order.unheard:
        _report_unheard(order)


def _report_half_met(order: MethodOrder, name: str, triggers: list[str]) -> None:
    heard = _compat.heard_by(order.flow, name)
    met = [trigger for trigger in triggers if trigger in heard]
    missing = [trigger for trigger in triggers if trigger not in heard]
    if met and missing:
        detail = f"which had {listed(met)} and was still waiting for {listed(missing)}"
        fix = f"make {listed(missing)} happen on every path, or have {name} listen with or_."
        report_dropped([met[0], name], detail, fix)


def _report_cut_loop(order: MethodOrder, name: str, triggers: list[str]) -> None:
    """An `or_` fires once, even where a method that it led to comes back to it."""
    calls = order.last_calls
    for trigger in triggers:
        if trigger in calls and name in calls and calls[trigger].follows_from(calls[name]):
            fix = f"go back to {name} by a label that a @router returns."
            report_dropped([name, trigger, name], "which does not run a second time", fix)


def _report_unstarted(order: MethodOrder, name: str, condition: object) -> None:
    """It listens to a label that a method returned, and yet it never ran."""
    for label in _compat.triggers(condition):
        source = order.labels.get(label)
        if source is None or label in order.methods or not _compat.is_met(condition, {label}):
            continue
        if order.methods[source].router:
            fix = "let one router listen to each event: CrewAI follows only the last one's chain."
        elif name in _unreachable(order):  # or the result only happens to read like a label
            fix = f"make {source} a @router: the result of any other method is not a label."
        else:
            continue
        report_dropped([source, name], f"which listens to {label!r} and never ran", fix)
        return


def _report_unsent(order: MethodOrder, name: str, condition: object) -> None:
    """It ran on another trigger of its `or_`, and a method that is no router returned its label."""
    for label in _compat.triggers(condition):
        source = order.labels.get(label)
        if source is None or label in order.methods or order.methods[source].router:
            continue
        if not _may_be_routed(order, label):  # or the result only happens to read like a label
            fix = f"make {source} a @router: the result of any other method is not a label."
            report_dropped([source, name], f"which listens to {label!r} and never heard it", fix)


def _may_be_routed(order: MethodOrder, label: str) -> bool:
    """Whether some router is known to return a label, or has code that cannot be read."""
    topology = order.topology
    links = topology.successors()
    return any(not topology.is_read(r) or repr(label) in links[r] for r in topology.routed)


def _report_unheard(order: MethodOrder) -> None:
    """A label that nothing hears may mean the end, but not if a listener can never start."""
    if unstarted := [name for name in _unreachable(order) if name not in order.outcomes]:
        for router in sorted(order.unheard):
            detail = f"whose label has no listener, while nothing can start {listed(unstarted)}"
            report_dropped([router], detail, "check the spelling of the labels.")


def _unreachable(order: MethodOrder) -> list[str]:
    findings = report_on(order.topology, allow=order.guard.settings.allow).warnings
    return [name for found in findings if found.rule == "unreachable" for name in found.nodes]


def _report_swallowed(order: MethodOrder, name: str) -> None:
    """Among the methods that race to an `or_`, CrewAI ignores errors."""
    error = order.outcomes.get(name)
    if not isinstance(error, Exception) or isinstance(error, IncidentError):
        return
    listeners = [
        n for n, method in order.methods.items() if name in _compat.triggers(method.listen)
    ]
    if not any(listener in order.outcomes for listener in listeners):  # else another won the race
        detail = f"which raised {type(error).__name__}, and the Flow went on"
        report_dropped([name], detail, "mend that error, or join the branches with and_.")
