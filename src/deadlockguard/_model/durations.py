"""Durations as users give them: seconds, a `timedelta`, or "auto" for a limit that is learned."""

from __future__ import annotations

import math
from datetime import timedelta
from typing import Final, Literal

Duration = float | timedelta
Limit = Duration | Literal["auto"]

NEVER = math.inf


class _Auto(float):
    """A limit that is learned. As a number it is the limit that holds until enough is known."""

    def __repr__(self) -> str:
        return "'auto'"

    def __reduce__(self) -> str:
        return "AUTO"


AUTO: Final = _Auto(600)


def seconds(setting: str, value: object, *, zero: bool = False, also: str = "") -> float | None:
    """Check a duration that the user gave, and return it in seconds."""
    if value is None:
        return None
    number = value.total_seconds() if isinstance(value, timedelta) else value
    least = "zero or more" if zero else "above zero"
    valid = f"seconds or a timedelta, {least}, {also}or None"
    problem = f"{setting}={value!r} is not valid: give {valid}."
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(problem)
    if not (number >= 0 if zero else number > 0):
        raise ValueError(problem)
    return float(number)


def limit(setting: str, value: object) -> float | None:
    """`seconds`, for a setting that may also be learned."""
    return AUTO if value is AUTO or value == "auto" else seconds(setting, value, also='"auto", ')
