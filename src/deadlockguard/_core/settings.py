"""The keywords of `guard` and of the guarded subclasses, checked once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from typing_extensions import Unpack

from deadlockguard._core.degrade import Degrade
from deadlockguard._core.runtime import runtime
from deadlockguard._model.durations import Duration, seconds
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import (
    DEFAULT,
    Mode,
    Policy,
    PolicyFields,
    reject_unknown,
    whole_number,
)


class GuardFields(PolicyFields, total=False):
    per: Mapping[Any, Policy] | None
    run_timeout: Duration | None
    max_steps: int | None
    on_incident: Callable[[Incident], object] | None
    acyclic: bool
    allow: Iterable[str]
    degrade: bool | Degrade | None
    semantic: Any


KEYWORDS = tuple(GuardFields.__annotations__)


class Settings:
    """Everything that the user asked of one guarded graph, crew or Flow."""

    def __init__(self, **fields: Unpack[GuardFields]) -> None:
        reject_unknown(fields, KEYWORDS)
        wide = {k: v for k, v in fields.items() if k in PolicyFields.__annotations__}
        allow = fields.get("allow") or ()
        self.policy = Policy(**cast(PolicyFields, wide))
        self.per = _per(fields.get("per"))
        self.run_timeout = seconds("run_timeout", fields.get("run_timeout"))
        self.max_steps: int | None = whole_number(
            "max_steps", fields.get("max_steps"), least=1, optional=True
        )
        self.on_incident = callback(fields.get("on_incident"))
        self.acyclic = bool(fields.get("acyclic"))
        self.allow = (allow,) if isinstance(allow, str) else tuple(allow)
        self.degrade = _degrade(fields.get("degrade"))
        self.semantic = fields.get("semantic") or False
        runtime.hooks.guarding(self)
        self._fields = fields.copy()
        if "allow" in fields:
            self._fields["allow"] = self.allow  # It may have been an iterator.

    @property
    def mode(self) -> Mode:
        """The mode in force, once the environment and `install` have had their say."""
        return runtime.mode(self.policy.mode if self.policy.sets("mode") else None)

    def over(self, earlier: Settings) -> Settings:
        """Return the settings of something guarded twice. Field by field, the later ones win."""
        fields = earlier._fields | self._fields
        later = {key: own.over(earlier.per.get(key, DEFAULT)) for key, own in self.per.items()}
        fields["per"] = earlier.per | later
        return Settings(**fields)

    def own(self, *keys: object, decorator: Policy = DEFAULT) -> Policy:
        """Return the policy given to one activity, by its decorator and then each `per` key."""
        policy = decorator
        for key in keys:
            if key in self.per:
                policy = self.per[key].over(policy)
        return policy

    def check_per(self, valid: Iterable[object]) -> None:
        """Reject a `per` key that names nothing."""
        known = set(valid)
        for key in self.per:
            if key not in known:
                names = ", ".join(sorted(repr(name) for name in known if isinstance(name, str)))
                shown = key if isinstance(key, str) else getattr(key, "name", None) or type(key)
                raise ValueError(f"per has the unknown key {shown!r}. Valid keys: {names}.")

    def __deepcopy__(self, memo: object) -> Settings:
        return self  # Copies of a crew share its callbacks and its level of degradation.


def callback(value: Any) -> Callable[[Incident], object] | None:
    if value is None or callable(value):
        return cast("Callable[[Incident], object] | None", value)
    raise TypeError(f"on_incident={value!r} is not valid: give a function that takes the incident.")


def _per(value: object) -> dict[object, Policy]:
    if value is None:
        return {}
    if isinstance(value, Mapping) and all(isinstance(own, Policy) for own in value.values()):
        return dict(value)
    raise TypeError('per is not valid: give a dict such as {"name": Policy(timeout=30)}.')


def _degrade(value: object) -> Degrade | None:
    if value is None or isinstance(value, Degrade):
        return value
    if isinstance(value, bool):
        return Degrade() if value else None
    raise TypeError(f"degrade={value!r} is not valid: give True, False or a deadlockguard.Degrade.")
