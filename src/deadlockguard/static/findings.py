"""What validation reports."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from deadlockguard.text import printable


@dataclass(frozen=True)
class Finding:
    """One fault, the nodes that make it, and how to mend it."""

    rule: str
    level: Literal["error", "warning"]
    nodes: list[str]
    message: str
    fix: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.level} [{self.rule}] {printable(self.message)}\n  Fix: {printable(self.fix)}"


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
