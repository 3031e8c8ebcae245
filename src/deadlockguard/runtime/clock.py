"""The one clock that every deadline reads. Tests replace `now`, so call it as `clock.now()`."""

import math
import time
from collections.abc import Callable
from datetime import timedelta

Duration = float | timedelta

NEVER = math.inf
now: Callable[[], float] = time.monotonic


def seconds(setting: str, value: object, *, zero: bool = False) -> float | None:
    """Check a duration that the user gave, and return it in seconds."""
    if value is None:
        return None
    number = value.total_seconds() if isinstance(value, timedelta) else value
    least = "zero or more" if zero else "above zero"
    problem = f"{setting}={value!r} is not valid: give seconds or a timedelta, {least}, or None."
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(problem)
    if not (number >= 0 if zero else number > 0):
        raise ValueError(problem)
    return float(number)
