"""Acts on a reply that is a silent end.

Many programs notice such a reply and ask again by themselves. So it is reported only if it is
still its agent's last reply when the graph, task or function ends without an error.
"""

from __future__ import annotations

from functools import partial

from deadlockguard._core import reporting, stopping
from deadlockguard._core.activity import Activity
from deadlockguard._core.runtime import mutex
from deadlockguard._model.incident import Incident
from deadlockguard._providers.history import agent_of, chain_of, history_of, party_of
from deadlockguard._providers.silent_ends import SilentEnd
from deadlockguard.errors import Abandoned, StallError


def note(activity: Activity, flaw: SilentEnd, *, may_retry: bool) -> None:
    """Keep a reply that could not be asked for again, or have its activity retried."""
    incident = _incident(activity, flaw)
    has_retries = activity.attempt < activity.work.policy.retries and not activity.has_yielded
    if may_retry and has_retries and not activity.observes:
        incident.victim = activity.name
        if stopping.stop(activity, StallError(incident)):
            raise Abandoned
    name, scope = _scope_of(activity)
    with mutex:
        history = history_of(scope)
        history.last_replies.setdefault(name, []).append((incident, activity))
        if not history.reports_at_end:
            history.reports_at_end = True
            scope.on_end(partial(_report, scope))


def supersede(activity: Activity) -> None:
    """The agent calls its model again, so no earlier reply was its last."""
    name, scope = _scope_of(activity)
    history_of(scope).last_replies.pop(name, None)


def report_retry(activity: Activity, flaw: SilentEnd, *, has_streamed: bool) -> None:
    incident = _incident(activity, flaw, "; it was already streamed" if has_streamed else "")
    reporting.add_step(incident, "retried")
    reporting.report(incident, activity)


def _scope_of(activity: Activity) -> tuple[str, Activity]:
    """A graph may route back to a node, so a node's reply is judged when the graph ends."""
    agent = agent_of(activity)
    return agent.name, agent.parent if agent.parent and agent.work.kind == "node" else agent


def _incident(activity: Activity, flaw: SilentEnd, more: str = "") -> Incident:
    party = party_of(activity, f"got a reply that cannot be used{more}")
    chain = chain_of(agent_of(activity))
    return Incident("dropped_work", chain, detail=flaw.detail, parties=[party], fix=flaw.fix)


def _report(scope: Activity, ended_well: bool) -> None:
    history = history_of(scope)
    with mutex:
        replies, history.last_replies = history.last_replies, {}
        history.reports_at_end = False
    for incident, activity in (each for kept in replies.values() for each in kept):
        if ended_well and scope.observes:
            reporting.observe(incident, scope)
        elif ended_well:
            reporting.report(incident, scope, activity)
