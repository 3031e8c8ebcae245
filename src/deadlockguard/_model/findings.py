"""What validation reports."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from deadlockguard._model.text import printable

Level = Literal["error", "warning"]

_MOST_NAMES = 12


def listed(names: Sequence[str], separator: str = ", ") -> str:
    """Join `names` for a message, leaving out the middle of a long list."""
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 2], f"({len(names) - _MOST_NAMES + 1} more)", names[-1]]
    return separator.join(names)


def ring(cycle: Sequence[str]) -> str:
    return listed([*cycle, cycle[0]], " → ")


@dataclass(frozen=True)
class Finding:
    """One fault, the nodes that make it, and how to mend it."""

    rule: str
    level: Level
    nodes: list[str]
    message: str
    fix: str
    file: str | None = None
    line: int | None = None
    chain: list[str] = field(default_factory=list)
    """For a finding about a cycle: its names in order, ending with the first again."""

    def __str__(self) -> str:
        place = "".join(f"{part}:" for part in (self.file, self.line) if part)
        headline = f"{place} {self.level} [{self.rule}] {self.message}".lstrip()
        return f"{printable(headline)}\n  Fix: {printable(self.fix)}"


@dataclass(frozen=True)
class Report:
    """The findings of one validation. It passes when none of them is an error."""

    findings: list[Finding] = field(default_factory=list)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "warning"]

    @property
    def passed(self) -> bool:
        return not self.errors

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, "findings": [asdict(f) for f in self.findings]}

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors + self.warnings)) or "No findings."

    def _repr_html_(self) -> str:
        from deadlockguard._model.report_figure import draw_report

        return draw_report(self)
