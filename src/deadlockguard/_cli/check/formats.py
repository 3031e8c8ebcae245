"""Writes the results of a check as text, JSON or GitHub annotations."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from deadlockguard._model.findings import Finding, Report
from deadlockguard._model.text import printable


@dataclass
class Results:
    strict: bool
    reports: list[tuple[str, Report]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """These targets could not be read, which fails the check."""
    not_checked: list[str] = field(default_factory=list)
    """These were found and passed over, which does not."""

    @property
    def total(self) -> Report:
        return Report([finding for _, report in self.reports for finding in report.findings])

    @property
    def status(self) -> int:
        if self.problems:
            return 2
        return int(bool(self.total.findings if self.strict else self.total.errors))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _summary(results: Results) -> list[str]:
    if not results.reports:
        return []
    total = results.total
    counts = f"{_count(len(total.errors), 'error')}, {_count(len(total.warnings), 'warning')}"
    subject = (
        results.reports[0][0] if len(results.reports) == 1 else f"{len(results.reports)} targets"
    )
    if results.not_checked:
        counts += f", {len(results.not_checked)} not checked"
    return [f"Checked {printable(subject)}: {counts}."]


def _text(results: Results) -> list[str]:
    findings = (str(report) for _, report in results.reports if report.findings)
    notes = (f"Not checked: {printable(note)}" for note in results.not_checked)
    return [*findings, *notes, *_summary(results)]


def _json(results: Results) -> list[str]:
    document = {
        "passed": results.status == 0,
        "checked": [name for name, _ in results.reports],
        "findings": [
            {"target": name, **asdict(finding)}
            for name, report in results.reports
            for finding in report.findings
        ],
        "problems": results.problems,
        "not_checked": results.not_checked,
    }
    return [json.dumps(document, indent=2)]


def _github(results: Results) -> list[str]:
    problems = (f"::error title=deadlockguard::{_data(problem)}" for problem in results.problems)
    notes = (f"::notice title=Not checked::{_data(note)}" for note in results.not_checked)
    return [*map(_annotation, results.total.findings), *problems, *notes, *_summary(results)]


def _annotation(finding: Finding) -> str:
    properties = {"file": finding.file, "line": finding.line, "title": finding.rule}
    listed = ",".join(
        f"{key}={_data(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in properties.items()
        if value
    )
    return f"::{finding.level} {listed}::{_data(finding.message)}%0AFix: {_data(finding.fix)}"


def _data(text: str) -> str:
    return printable(text).replace("%", "%25")


FORMATS: dict[str, Callable[[Results], list[str]]] = {
    "text": _text,
    "json": _json,
    "github": _github,
}
