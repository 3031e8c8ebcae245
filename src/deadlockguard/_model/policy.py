"""What the user asks of one activity: its limits, its rank and its way out."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Final, Literal, TypedDict, get_args

from deadlockguard._model.durations import Duration, Limit, limit, seconds

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Marker(enum.Enum):
    SKIP = "SKIP"
    UNSET = "UNSET"

    def __repr__(self) -> str:
        return self.value


Mode = Literal["enforce", "observe", "off"]

#: This fallback yields an empty result.
SKIP: Final = Marker.SKIP
UNSET: Final = Marker.UNSET


# This is no dataclass, because that module would be a fifth of the start-up of `deadlockguard run`.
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

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A Person cannot be changed: make a new one.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Person) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.name, self.needs))

    def __repr__(self) -> str:
        return f"Person(name={self.name!r}, needs={self.needs!r}, default={self.default!r})"


class BudgetFields(TypedDict, total=False):
    max_model_calls: int | None
    max_tokens: int | None
    max_cost: float | None
    prices: Mapping[str, Any] | None
    wrap_up: bool


class PolicyFields(BudgetFields, total=False):
    timeout: Limit | None
    model_timeout: Limit | None
    tool_timeout: Limit | None
    idle_timeout: Duration | None
    human_timeout: Duration | None
    fallback: Callable[..., Any] | Marker | None
    priority: int
    retries: int
    max_repeats: int | None
    correct: bool
    mode: Mode
    in_place: bool
    person: Person


class Policy:
    """The limits and recovery of an activity. A field left out is taken from a wider policy."""

    timeout: float | None = None
    model_timeout: float | None = None
    tool_timeout: float | None = None
    idle_timeout: float | None = None
    human_timeout: float | None = None
    fallback: Any = None
    priority: int = 0
    retries: int = 0
    max_repeats: int | None = 25
    correct: bool = True
    wrap_up: bool = False
    max_model_calls: int | None = None
    max_tokens: int | None = None
    max_cost: float | None = None
    prices: Mapping[str, Any] | None = None
    mode: Mode = "enforce"
    in_place: bool = False
    person: Person = Person()

    def __init__(self, **fields: Unpack[PolicyFields]) -> None:
        reject_unknown(fields, _CHECKS)
        vars(self).update({name: _CHECKS[name](name, value) for name, value in fields.items()})

    def sets(self, field: str) -> bool:
        """Tell whether `field` was given, even as None."""
        return field in vars(self)

    def over(self, wider: Policy) -> Policy:
        """Return this policy, with its gaps filled from `wider`."""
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


_flag = partial(_instance, bool, "True or False")


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= 0


def _dollars(setting: str, value: object) -> object:
    if value is None or (_is_amount(value) and value):
        return value
    raise ValueError(f"{setting}={value!r} is not valid: give US dollars, above zero, or None.")


def _prices(setting: str, value: object) -> object:
    def is_price(price: object) -> bool:
        return isinstance(price, tuple | list) and len(price) == 2 and all(map(_is_amount, price))

    if value is None or (isinstance(value, Mapping) and all(map(is_price, value.values()))):
        return value
    raise ValueError(
        f"{setting} is not valid: give US dollars for a million input and output tokens of each "
        'model, such as {"my-model": (0.5, 1.5)}.'
    )


def checked_mode(setting: str, value: Any) -> Any:
    if value in get_args(Mode):
        return value
    raise ValueError(f'{setting}={value!r} is not valid: give "enforce", "observe" or "off".')


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "timeout": limit,
    "model_timeout": limit,
    "tool_timeout": limit,
    "idle_timeout": seconds,
    "human_timeout": seconds,
    "fallback": _fallback,
    "priority": whole_number,
    "retries": partial(whole_number, least=0),
    "max_repeats": partial(whole_number, least=2, optional=True),
    "correct": _flag,
    "wrap_up": _flag,
    "max_model_calls": partial(whole_number, least=1, optional=True),
    "max_tokens": partial(whole_number, least=1, optional=True),
    "max_cost": _dollars,
    "prices": _prices,
    "mode": checked_mode,
    "in_place": _flag,
    "person": partial(_instance, Person, "a deadlockguard.Person"),
}

DEFAULT: Final = Policy()
