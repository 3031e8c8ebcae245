"""What model calls have used."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

Price = Callable[[], float | None]

_MOST_UNPRICED = 256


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


class Charge:
    """The tokens of one model call. Its price is looked up only when somebody asks for it."""

    __slots__ = ("_cost", "_price", "estimated", "input_tokens", "output_tokens")

    def __init__(
        self, input_tokens: int, output_tokens: int, estimated: bool, price: Price
    ) -> None:
        self.input_tokens, self.output_tokens = input_tokens, output_tokens
        self.estimated = estimated
        self._price: Price | None = price
        self._cost: float | None = None

    def usage(self, calls: int = 1) -> Usage:
        if (price := self._price) is not None:
            self._cost, self._price = price(), None
        return Usage(calls, self.input_tokens, self.output_tokens, self._cost, self.estimated)


class Ledger:
    """The running total of a run or an activity.

    A call counts when it starts and its tokens count when it ends. Loading the price list takes
    a tenth of a second, so charges wait unpriced until `usage` is read or many have gathered.
    The caller holds the runtime's mutex to change `calls` or to `add`, and never for the rest.
    """

    def __init__(self) -> None:
        self.calls = self.tokens = 0
        self._unpriced: deque[Charge] = deque()
        self._priced, self._known_cost = Usage(), 0.0
        self._pricing = threading.RLock()

    def add(self, charge: Charge) -> None:
        self.tokens += charge.input_tokens + charge.output_tokens
        self._unpriced.append(charge)

    def compact(self) -> None:
        """Keep the memory of a long run bounded."""
        if len(self._unpriced) > _MOST_UNPRICED:
            self.usage()

    def usage(self) -> Usage:
        with self._pricing:
            while self._unpriced:
                usage = self._unpriced.popleft().usage(calls=0)
                self._priced += usage
                self._known_cost += usage.cost or 0.0
            return replace(self._priced, calls=self.calls)

    def known_cost(self) -> float:
        """Return the cost of the calls that have a price."""
        self.usage()
        return self._known_cost
