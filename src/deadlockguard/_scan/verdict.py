"""What a scan found, as data for programs and as text for people."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from deadlockguard._model.text import printable

Status = Literal["DEADLOCK_DETECTED", "NORMAL", "INCOMPLETE"]
Kind = Literal["wait_cycle", "reported_state", "loop", "divergence"]

TURNS_SHOWN = 40

_REFOCUS = (
    "You are going round in circles: the last turns repeat earlier ones and bring nothing new. "
    "Refocus on the objective. If something is missing, state an assumption and proceed."
)
_CORRECTIONS: dict[Kind, str] = {
    "wait_cycle": "Stop waiting for each other: state an assumption and proceed.",
    "reported_state": _REFOCUS,
    "loop": _REFOCUS,
    "divergence": "You have left the objective. Drop the side topic and return to it.",
}


@dataclass(slots=True)
class Sign:
    """One finding of a scan."""

    kind: Kind
    agents: list[str]
    #: These entries show it. They are counted from 1, and a repeated history counts once.
    turns: list[int]
    message: str
    #: This is the file's id for the thread, session or trace, if it gives one.
    conversation: str | None = None


@dataclass(slots=True)
class Coverage:
    """How much of the input was looked at, and with what."""

    detector: Literal["semantic", "lexical"] = "lexical"
    model: str | None = None
    entries_read: int = 0
    conversations: int = 0
    read_to_end: bool = True
    #: These blocks or spans were not understood, or were recorded without their content.
    unreadable: int = 0
    #: Only the two ends of these long turns were read.
    turns_skimmed: int = 0
    turns_embedded: int = 0
    #: These turns needed the model, and did not get it in time.
    turns_unembedded: int = 0
    similarity: Literal["cosine", "jaccard"] = "jaccard"
    notes: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Verdict:
    findings: list[Sign]
    similarity_matrix: dict[str, float]
    coverage: Coverage

    @property
    def status(self) -> Status:
        if self.findings:
            return "DEADLOCK_DETECTED"
        is_whole = self.coverage.read_to_end and not self.coverage.unreadable
        return "NORMAL" if is_whole else "INCOMPLETE"

    @property
    def divergence_detected(self) -> bool:
        return any(finding.kind == "divergence" for finding in self.findings)

    @property
    def culprit_agents(self) -> list[str]:
        return list(dict.fromkeys(agent for finding in self.findings for agent in finding.agents))

    @property
    def correction_instruction(self) -> dict[str, Any] | None:
        if not self.findings:
            return None
        return {
            "target_agents": self.culprit_agents,
            "action": "FORCE_RESET_CONTEXT_AND_CONVERGE",
            "message": " ".join(dict.fromkeys(_CORRECTIONS[f.kind] for f in self.findings)),
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "divergence_detected": self.divergence_detected,
            "culprit_agents": self.culprit_agents,
            "similarity_matrix": self.similarity_matrix,
            "correction_instruction": self.correction_instruction,
            "findings": [
                {key: value for key, value in asdict(finding).items() if value is not None}
                for finding in self.findings
            ],
            "coverage": asdict(self.coverage),
        }

    def __str__(self) -> str:
        coverage = self.coverage
        lines = [f"{self.status}: {coverage.entries_read} entries, {coverage.detector} detector"]
        for finding in self.findings:
            place = f"conversation {finding.conversation}, " if finding.conversation else ""
            lines.append(f"{finding.message} ({place}entries {', '.join(map(str, finding.turns))})")
        if correction := self.correction_instruction:
            lines.append(f"Tell {', '.join(self.culprit_agents)}: {correction['message']}")
        return "\n  ".join(map(printable, lines + coverage.notes))
