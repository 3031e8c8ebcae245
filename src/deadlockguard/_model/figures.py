"""One incident in pictures, for the report page and for notebooks."""

from itertools import pairwise

from deadlockguard._model import wording
from deadlockguard._model.incident import Incident, Party
from deadlockguard._model.svg import CHARACTER, draw_chain, escape, shorten, svg
from deadlockguard._model.text import printable

_MOST_PARTIES = 6
_ROW, _TRACK = 22, 300
_WAITING, _TROUBLE, _RECOVERY = "#d9a62e", "#d6453d", "#2f9e6e"


def duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:,.1f} h"
    if 0 < seconds < 0.001:
        return "<1 ms"
    return f"{seconds / 60:.1f} min" if seconds >= 120 else wording.seconds(seconds)


def words(name: str) -> str:
    """Return a kind or an action as prose."""
    return printable(name.replace("_", " "))


def notebook_html(incident: Incident) -> str:
    # The classes keep MathJax from reading `$` in a name as the start of a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="display:grid;gap:12px">'
        f"{wait_graph(incident)}{report_text(incident)}</div>"
    )


def report_text(incident: Incident) -> str:
    text = "\n".join(map(escape, str(incident).split("\n")))
    return f'<pre style="white-space:pre;max-height:24em;overflow:auto">{text}</pre>'


def wait_graph(incident: Incident) -> str:
    """Draw the chain, and below it the waits that are off the chain, as at a semaphore."""
    on_chain = set(pairwise(incident.chain))
    resources = {*incident.resources, *(held for p in incident.parties for held in p.holds)}
    branches = dict.fromkeys(
        (*party.holds[:1], party.name, party.waits_for)
        for party in incident.parties
        if party.waits_for and (party.name, party.waits_for) not in on_chain
    )
    return "".join(
        draw_chain(chain, resources=resources, victim=incident.victim)
        for chain in [incident.chain, *list(branches)[:_MOST_PARTIES]]
    )


def timeline(incident: Incident) -> str:
    """Draw the longest waits, detection and each step of recovery, as bars on one time axis."""
    waiting = sorted((p for p in incident.parties if p.waited), key=lambda p: -(p.waited or 0))
    bars = [_wait(party) for party in waiting[:_MOST_PARTIES]]
    bars.append(("until detected", -incident.time_to_detect, 0.0, _TROUBLE))
    reached = 0.0
    for step in incident.steps[-_MOST_PARTIES:]:
        bars.append((words(step.action), reached, max(reached, step.at - incident.at), _RECOVERY))
        reached = bars[-1][2]
    start = min(begin for _, begin, _, _ in bars)
    scale = _TRACK / ((reached - start) or 1)
    left = 20 * CHARACTER + 10
    shapes = []
    for row, (label, begin, end, colour) in enumerate(bars):
        x, y, length = left + (begin - start) * scale, row * _ROW, max(3, (end - begin) * scale)
        shapes.append(
            f'<text x="{left - 10:.0f}" y="{y + 15}" text-anchor="end">{escape(label)}</text>'
            f'<rect x="{x:.0f}" y="{y + 5}" width="{length:.0f}" height="12" rx="2" '
            f'fill="{colour}"/><text x="{x + length + 6:.0f}" y="{y + 15}" opacity=".7">'
            f"{escape(duration(end - begin))}</text>"
        )
    return svg(left + _TRACK + 76, len(bars) * _ROW, "Timeline of the incident", shapes)


def _wait(party: Party) -> tuple[str, float, float, str]:
    return f"{shorten(party.name, 14)} waits", -(party.waited or 0), 0.0, _WAITING
