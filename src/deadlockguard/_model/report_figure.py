"""Draws a report for Jupyter."""

from deadlockguard._model.findings import Finding, Report
from deadlockguard._model.svg import draw_chain, escape

_COLOURS = {"error": "#d33", "warning": "#c80"}
_MOST_SHOWN = 50


def draw_report(report: Report) -> str:
    findings = report.errors + report.warnings
    parts = [_draw(finding) for finding in findings[:_MOST_SHOWN]] or ["<p>No findings.</p>"]
    if len(findings) > _MOST_SHOWN:
        parts.append(f"<p>And {len(findings) - _MOST_SHOWN} more.</p>")
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _draw(finding: Finding) -> str:
    if finding.chain:
        picture = draw_chain(finding.chain)
    else:
        nodes = finding.nodes[:_MOST_SHOWN]
        picture = "".join(draw_chain([node], victim=nodes[0]) for node in nodes)
    place = ":".join(str(part) for part in (finding.file, finding.line) if part)
    return (
        f'<div style="border-left:4px solid {_COLOURS[finding.level]};padding-left:1em">'
        f"<p><b>{finding.level} [{escape(finding.rule)}]</b> <small>{escape(place)}</small><br>"
        f"{escape(finding.message)}</p>{picture}<p><b>Fix:</b> {escape(finding.fix)}</p></div>"
    )
