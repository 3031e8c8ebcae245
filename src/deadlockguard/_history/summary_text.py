"""A summary as text, and the phrases and tables that the page shares with it."""

from datetime import datetime, timezone

from deadlockguard._history.summary import Cause, Spread, Summary, Totals
from deadlockguard._model.figures import duration, words
from deadlockguard._model.incident import Incident
from deadlockguard._model.text import printable

Table = list[list[str]]

_LONGEST_CHAIN = 9


def render(summary: Summary) -> str:
    sections = _incident_sections(summary) if summary.total.count else ["No incidents."]
    if summary.durations:
        sections += [_aligned(durations_table(summary)), durations_left_out(summary)]
    return "\n\n".join(filter(None, sections))


def _incident_sections(summary: Summary) -> list[str]:
    total = summary.total
    causes = [_cause(summary, rank, cause) for rank, cause in enumerate(summary.causes, 1)]
    return [
        f"{counted(total.count, 'incident')} with {counted(summary.cause_count, 'cause')} cost "
        f"{duration(total.time_lost)}, {period(total)}.",
        *causes,
        left_out(summary.cause_count - len(causes), "cause"),
        _aligned(kinds_table(summary)),
        _aligned(resources_table(summary)) if summary.resources else "",
        left_out(summary.resource_count - len(summary.resources), "resource"),
    ]


def moment(at: float) -> str:
    return f"{datetime.fromtimestamp(at, timezone.utc):%Y-%m-%d %H:%M:%S}"


def period(tally: Totals) -> str:
    first, last = moment(tally.first or 0), moment(tally.last or 0)
    return f"at {last} UTC" if first == last else f"from {first} to {last} UTC"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def left_out(count: int, noun: str, lesser: str = "cheaper") -> str:
    more = counted(count, f"{lesser} {noun}")
    return f"Not shown: {more}. Raise --top to see more." if count else ""


def durations_left_out(summary: Summary) -> str:
    return left_out(summary.duration_count - len(summary.durations), "name", "faster")


def percent(share: float) -> str:
    if 0 < share < 0.01:
        return "<1%"
    return ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def spread(durations: Spread | None) -> str:
    return f"{duration(durations.median)} / {duration(durations.worst)}" if durations else "–"


def outcomes(tally: Totals) -> str:
    return ", ".join(f"{words(action)} ×{count:,}" for action, count in tally.actions.items())


def short_chain(incident: Incident) -> str:
    names = incident.chain
    if len(names) > _LONGEST_CHAIN:
        names = [*names[:4], f"… {len(names) - 6:,} more …", *names[-2:]]
    graph = incident.labels.get("graph")
    where = f" (in {graph})" if graph and graph not in incident.chain else ""
    return printable(" → ".join(names) + where)


def particulars(incident: Incident) -> dict[str, str]:
    """Return, by heading, what is known only of some incidents."""
    labels = ", ".join(f"{key}={value}" for key, value in incident.labels.items() if key != "graph")
    facts = {"Labels": labels, "If it were enforced": words(incident.would_have or "")}
    return {heading: fact for heading, fact in facts.items() if fact}


def kinds_table(summary: Summary) -> Table:
    head = ["Kind", "Incidents", "Time lost", "To detect (median / worst)", "To recover"]
    return [head] + [
        [words(kind), *_cost(summary, t), spread(t.time_to_detect), spread(t.time_to_recover)]
        for kind, t in summary.kinds.items()
    ]


def resources_table(summary: Summary) -> Table:
    head = ["Contended resource", "Incidents", "Time lost"]
    return [head] + [[printable(name), *_cost(summary, t)] for name, t in summary.resources.items()]


def durations_table(summary: Summary) -> Table:
    head = ["Healthy calls of", "Kind", "Calls", "p50", "p90", "p99", "Longest", "Auto limit"]
    return [head] + [
        [printable(name), words(kind), f"{calls:,}", *map(duration, times)]
        for kind, name, calls, *times in summary.durations
    ]


def _cost(summary: Summary, tally: Totals) -> list[str]:
    return [
        f"{tally.count:,} ({percent(summary.share_of_incidents(tally))})",
        f"{duration(tally.time_lost)} ({percent(summary.share_of_time(tally))})",
    ]


def _cause(summary: Summary, rank: int, cause: Cause) -> str:
    tally, latest = cause
    recovery = f", to recover {spread(tally.time_to_recover)}" if tally.time_to_recover else ""
    sites = dict.fromkeys(party.site for party in latest.parties if party.site)
    lines = [
        f"{rank}. {words(latest.kind).capitalize()}: {short_chain(latest)}",
        f"{duration(tally.time_lost)} lost ({percent(summary.share_of_time(tally))}) "
        f"in {counted(tally.count, 'incident')}: {outcomes(tally)}",
        f"To detect {spread(tally.time_to_detect)}{recovery} (median / worst)",
        f"Last seen {moment(latest.at)} UTC" + (f": {latest.detail}" if latest.detail else ""),
        *(f"{heading}: {fact}" for heading, fact in particulars(latest).items()),
        *(f"At {site}" for site in list(sites)[:3]),
        f"Fix: {latest.fix}" if latest.fix else "",
    ]
    return "\n   ".join(map(printable, filter(None, lines)))


def _aligned(table: Table) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "   ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
    )
