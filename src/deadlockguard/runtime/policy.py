"""What the user asks of one activity: its limits, its rank and its way out."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, TypedDict, Unpack

from deadlockguard.runtime.clock import Duration, seconds


class Marker(enum.Enum):
    SKIP = "SKIP"
    UNSET = "UNSET"

    def __repr__(self) -> str:
        return self.value


#: The fallback that yields an empty result.
SKIP: Final = Marker.SKIP
UNSET: Final = Marker.UNSET


@dataclass(frozen=True, init=False)
class Person:
    """Someone whom an activity asks.

    `needs` names the values or activities that they must have seen before they answer.
    `default` is their answer once `human_timeout` has passed. Without it, nothing is assumed.
    """

    name: str
    needs: tuple[str, ...]
    default: Any

    def __init__(
        self, name: str = "person", *, needs: str | Iterable[str] = (), default: Any = UNSET
    ) -> None:
        names = (needs,) if isinstance(needs, str) else tuple(needs)
        vars(self).update(name=name, needs=names, default=default)


class PolicyFields(TypedDict, total=False):
    timeout: Duration | None
    idle_timeout: Duration | None
    human_timeout: Duration | None
    fallback: Callable[..., Any] | Marker | None
    priority: int
    retries: int
    max_repeats: int | None
    in_place: bool
    person: Person


class Policy:
    """The limits and recovery of an activity. A field left out is taken from a wider policy."""

    timeout: float | None = None
    idle_timeout: float | None = None
    human_timeout: float | None = None
    fallback: Any = None
    priority: int = 0
    retries: int = 0
    max_repeats: int | None = 25
    in_place: bool = False
    person: Person = Person()

    def __init__(self, **fields: Unpack[PolicyFields]) -> None:
        reject_unknown(fields, _CHECKS)
        vars(self).update({name: _CHECKS[name](name, value) for name, value in fields.items()})

    def sets(self, field: str) -> bool:
        """Whether `field` was given, even as None."""
        return field in vars(self)

    def over(self, wider: Policy) -> Policy:
        """This policy, with its gaps filled from `wider`."""
        return _of(vars(wider) | vars(self))

    def only(self, *fields: str) -> Policy:
        return _of({name: value for name, value in vars(self).items() if name in fields})

    def without(self, *fields: str) -> Policy:
        return _of({name: value for name, value in vars(self).items() if name not in fields})

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A Policy cannot be changed: make a new one.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(vars(self)))

    def __repr__(self) -> str:
        return f"Policy({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def _of(fields: Mapping[str, Any]) -> Policy:
    policy = object.__new__(Policy)
    vars(policy).update(fields)
    return policy


def reject_unknown(given: Iterable[str], valid: Iterable[str]) -> None:
    valid = list(valid)
    for name in given:
        if name not in valid:
            raise TypeError(f"Unknown setting {name!r}. Valid settings: {', '.join(valid)}.")


def whole_number(
    setting: str, value: Any, *, least: int | None = None, optional: bool = False
) -> Any:
    """Check a count or a rank that the user gave, and return it."""
    if value is None and optional:
        return None
    valid = "a whole number" + ("" if least is None else f", {least} or more")
    problem = f"{setting}={value!r} is not valid: give {valid}{', or None' if optional else ''}."
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(problem)
    if least is not None and value < least:
        raise ValueError(problem)
    return value


def _fallback(setting: str, value: object) -> object:
    if value is None or value is SKIP or callable(value):
        return value
    raise TypeError(
        f"{setting}={value!r} is not valid: give a function, deadlockguard.SKIP or None. "
        "For a fixed result, write `lambda: result`."
    )


def _instance(kind: type, valid: str, setting: str, value: object) -> object:
    if isinstance(value, kind):
        return value
    raise TypeError(f"{setting}={value!r} is not valid: give {valid}.")


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "timeout": seconds,
    "idle_timeout": seconds,
    "human_timeout": seconds,
    "fallback": _fallback,
    "priority": whole_number,
    "retries": partial(whole_number, least=0),
    "max_repeats": partial(whole_number, least=2, optional=True),
    "in_place": partial(_instance, bool, "True or False"),
    "person": partial(_instance, Person, "a deadlockguard.Person"),
}

DEFAULT: Final = Policy()
