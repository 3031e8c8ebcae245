"""An incident as text: a headline, one line for each party, the victim and the fix."""

from __future__ import annotations

from typing import TYPE_CHECKING

from deadlockguard._model.text import printable

if TYPE_CHECKING:
    from deadlockguard._model.incident import Incident, Party

_OUTCOMES = {
    "reported": "Nothing was stopped.",
    "stopped": "It was told to stop.",
    "raised": "The error was raised.",
    "retried": "It was started afresh.",
    "fallback": "Its fallback ran and the run went on.",
    "skipped": "It was skipped and the run went on.",
    "default": "Its default was used and the run went on.",
    "refused": "Its request was refused and the run went on.",
    "corrected": "The model was told that it is looping.",
    "serialized": "Activities now run one at a time.",
    "handed_over": "The work was handed to a person.",
    "observed": "Observed only: nothing was done.",
}
_WOULD_HAVE = {
    "raised": "stopped, and the error raised",
    "retried": "stopped and started afresh",
    "fallback": "stopped, and its fallback run",
    "skipped": "stopped and skipped",
    "default": "given its default",
    "corrected": "told that it is looping",
}
#: The log's own format, or the chain, already gives these labels.
_UNSHOWN = ("host", "pid", "graph", "run_id")


def seconds(duration: float) -> str:
    return f"{duration:.1f} s" if duration >= 0.1 else f"{duration * 1000:.0f} ms"


def headline(incident: Incident) -> str:
    title = incident.kind.replace("_", " ").capitalize()
    detail = f", {incident.detail}" if incident.detail else ""
    return printable(f"{title}: {' → '.join(incident.chain)}{detail}")


def for_model(name: str, incident: Incident) -> str:
    """Return what a model is told in place of the result of a tool or coworker."""
    return (
        f"{name} was stopped by a {incident.kind} and gave no result. "
        "Do not repeat the request: go on without it, and say in your answer what is missing."
    )


def report(incident: Incident) -> str:
    return _text(headline(incident), incident, [_outcome(incident)])


def notice(title: str, incident: Incident) -> str:
    """Return a log line about a wait, with the diagnosis that an incident would have."""
    return _text(
        printable(f"{title}: {' → '.join(incident.chain)}, {incident.detail}"), incident, []
    )


def _text(first_line: str, incident: Incident, outcome: list[str]) -> str:
    shown = [f"{name} {value}" for name, value in incident.labels.items() if name not in _UNSHOWN]
    labels = printable(f"   ({', '.join(shown)})") if shown else ""
    lines = [*_party_lines(incident.parties), *outcome]
    if incident.fix:
        lines.append(f"Fix: {incident.fix}")
    return "\n  ".join([first_line + labels, *map(printable, lines)])


def _party_lines(parties: list[Party]) -> list[str]:
    names = [f"{p.name} [{p.worker}]" if p.worker else p.name for p in parties]
    doings = [_doing(party) for party in parties]
    name_width = max(map(len, names), default=0)
    doing_width = max(map(len, doings), default=0)
    lines = []
    for party, name, doing in zip(parties, names, doings, strict=True):
        lines.append(f"{name:{name_width}}  {doing:{doing_width}}   {party.site or ''}".rstrip())
        if len(party.stack) > 1:
            lines.extend(f"    {site}" for site in party.stack)
    return lines


def _doing(party: Party) -> str:
    clauses = [f"holds {' and '.join(party.holds)}"] if party.holds else []
    if party.waits_for and party.waited:
        clauses.append(f"has waited {seconds(party.waited)} for {party.waits_for}")
    elif party.waits_for:
        clauses.append(f"asked for {party.waits_for}")
    if party.note:
        clauses.append(party.note)
    return ", ".join(clauses)


def _outcome(incident: Incident) -> str:
    actions: list[str] = [step.action for step in incident.steps if step.action != "stopped"]
    outcome = " ".join(_OUTCOMES[action] for action in dict.fromkeys(actions or [incident.action]))
    if actions[-2:] == ["fallback", "raised"]:
        outcome = "A fallback ran, and the error was raised."
    if actions == ["retried"] and incident.victim is None:
        outcome = "The request was sent again."
    if would := incident.would_have:
        outcome += f" It would have been {_WOULD_HAVE.get(would, would)}."
    if incident.caught_at:
        outcome = f"Its error was caught at {incident.caught_at}, and the run went on without it."
    if incident.victim is None:
        return outcome
    reason = f" ({incident.reason})" if incident.reason else ""
    return f"Victim: {incident.victim}{reason}. {outcome}"
