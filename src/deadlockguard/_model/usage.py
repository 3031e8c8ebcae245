"""What model calls have used."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Usage:
    """The calls, tokens and cost of one model call, or the sum over many."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    """US dollars. It is None if the price of any model that was called is unknown."""
    estimated: bool = False
    """Whether a provider reported no usage, so that tokens were estimated from the text."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.calls + other.calls,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
            self.estimated or other.estimated,
        )

    def __str__(self) -> str:
        about = "about " if self.estimated else ""
        parts = [f"{self.calls:,} model call{'' if self.calls == 1 else 's'}"]
        parts.append(f"{about}{self.tokens:,} tokens")
        if self.cost is not None:
            parts.append(f"{about}{dollars(self.cost)}")
        return ", ".join(parts)


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 or not amount else f"${amount:.4f}"
