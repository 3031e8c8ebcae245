"""A summary as one HTML page. It runs no script and loads nothing."""

from collections import Counter
from collections.abc import Iterable
from importlib.resources import files
from itertools import zip_longest

from deadlockguard._history import summary_text as text
from deadlockguard._history.summary import Cause, Summary
from deadlockguard._model import figures
from deadlockguard._model.svg import escape

_COLUMNS = 60
_OPEN_CAUSES = 10
_LEGEND = (
    "Each is drawn from its latest incident. Rounded boxes are resources, a dashed arrow leads to "
    "whoever holds or owes one, and the victim is red."
)


def render(summary: Summary, store_name: str) -> str:
    style = files(__package__).joinpath("page.css").read_text("utf-8")
    name = escape(store_name)
    about = f"{name}, {text.period(summary.total)}" if summary.rows else name
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Incidents in {name}</title>
<style>{style}</style>
</head>
<body>
<header><h1>deadlockguard report</h1><p>{about}</p></header>
{_body(summary) if summary.rows else "<section>No incidents.</section>"}
{_durations(summary)}
</body>
</html>
"""


def _body(summary: Summary) -> str:
    kinds = _table(text.kinds_table(summary), summary.kinds)
    parts = [
        _totals(summary),
        f"<section>{_timeline(summary)}{kinds}</section>",
        "<h2>Causes, by time lost</h2>",
        _note(_LEGEND),
        *(_cause(summary, rank, cause) for rank, cause in enumerate(summary.causes, 1)),
        _note(text.left_out(summary.cause_count - len(summary.causes), "cause")),
    ]
    if summary.resources:
        parts += [
            "<h2>Most contended resources</h2>",
            f"<section>{_table(text.resources_table(summary))}</section>",
            _note(text.left_out(summary.resource_count - len(summary.resources), "resource")),
        ]
    return "\n".join(parts)


def _durations(summary: Summary) -> str:
    if not summary.durations:
        return ""
    table, note = _table(text.durations_table(summary)), _note(text.durations_left_out(summary))
    return f"<h2>Durations</h2><section>{table}</section>{note}"


def _totals(summary: Summary) -> str:
    total = summary.total
    detect, recover = total.time_to_detect, total.time_to_recover
    facts = {
        "Time lost": figures.duration(total.time_lost),
        "Incidents": f"{total.count:,}",
        "Causes": f"{summary.cause_count:,}",
        "Median time to detect": figures.duration(detect.median) if detect else "–",
        "Median time to recover": figures.duration(recover.median) if recover else "–",
    }
    return _facts("totals", facts)


def _timeline(summary: Summary) -> str:
    """Draw the incidents over time, as columns stacked by kind."""
    first, last = summary.total.first or 0, summary.total.last or 0
    step = (last - first) / _COLUMNS or 1
    columns = [Counter[str]() for _ in range(_COLUMNS)]
    for row in summary.rows:
        columns[min(int((row.at - first) / step), _COLUMNS - 1)][row.kind] += 1
    peak = max(column.total() for column in columns)
    drawn = "".join(
        f'<div title="{text.moment(first + index * step)}">{_stack(summary, column, peak)}</div>'
        for index, column in enumerate(columns)
    )
    scale = f"Tallest column: {text.counted(peak, 'incident')} in {figures.duration(step)}"
    axis = [text.moment(first), scale, text.moment(last)]
    return (
        f'<div class="timeline" role="img" aria-label="Incidents over time">{drawn}</div>'
        f'<div class="axis">{"".join(f"<span>{escape(label)}</span>" for label in axis)}</div>'
    )


def _stack(summary: Summary, column: Counter[str], peak: int) -> str:
    return "".join(
        f'<i data-kind="{escape(kind)}" style="height:{column[kind] / peak:.2%}"></i>'
        for kind in summary.kinds
        if column[kind]
    )


def _table(table: text.Table, kinds: Iterable[str] = ()) -> str:
    head, *body = table
    marks = [f' data-kind="{escape(kind)}"' for kind in kinds]
    rows = "".join(
        f"<tr{mark}>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>"
        for row, mark in zip_longest(body, marks, fillvalue="")
    )
    return f"<table><tr>{''.join(f'<th>{cell}</th>' for cell in head)}</tr>{rows}</table>"


def _cause(summary: Summary, rank: int, cause: Cause) -> str:
    tally, latest = cause
    share = summary.share_of_time(tally)
    facts = {
        "Outcomes": text.outcomes(tally),
        "To detect (median / worst)": text.spread(tally.time_to_detect),
        "To recover": text.spread(tally.time_to_recover),
        "Last seen": f"{text.moment(latest.at)} UTC",
        **text.particulars(latest),
    }
    if latest.detail:
        facts["Detail"] = latest.detail
    state = " open" if rank <= _OPEN_CAUSES else ""
    fix = f'<p class="fix"><b>Fix:</b> {escape(latest.fix)}</p>' if latest.fix else ""
    return f"""<details class="cause" data-kind="{escape(latest.kind)}"{state}>
<summary><span class="kind">{escape(figures.words(latest.kind))}</span>
<h3>{escape(text.short_chain(latest))}</h3>
<span class="cost"><b>{escape(figures.duration(tally.time_lost))}</b> \
{escape(text.percent(share))} · {text.counted(tally.count, "incident")}</span></summary>
<div class="share"><i style="width:{share:.1%}"></i></div>
<div class="figures">
<figure class="graph">{figures.wait_graph(latest)}</figure>
<figure>{figures.timeline(latest)}</figure>
</div>
{_facts("facts", facts)}{fix}
<details><summary>Report of the latest incident</summary>{figures.report_text(latest)}</details>
</details>"""


def _facts(style: str, facts: dict[str, str]) -> str:
    items = (f"<div><dt>{term}</dt><dd>{escape(value)}</dd></div>" for term, value in facts.items())
    return f'<dl class="{style}">{"".join(items)}</dl>'


def _note(note: str) -> str:
    return f'<p class="note">{note}</p>' if note else ""
