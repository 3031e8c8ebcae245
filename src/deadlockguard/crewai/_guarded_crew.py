"""The `Crew` subclass that guards itself."""

from __future__ import annotations

from typing import Any

from crewai import Crew

from deadlockguard._core.settings import KEYWORDS
from deadlockguard._model.policy import reject_unknown
from deadlockguard.crewai._guarding import build_guarded


class GuardedCrew(Crew):
    """A `Crew` that also takes the keywords of `guard`."""

    def __init__(self, /, **data: Any) -> None:
        reject_unknown(data, [*KEYWORDS, *type(self).model_fields])  # a Crew ignores a misspelling

        def build(theirs: dict[str, Any]) -> Crew:
            Crew.__init__(self, **theirs)
            return self

        build_guarded(type(self), data, build)

    def copy(self, *args: Any, **kwargs: Any) -> Crew:  # type: ignore[override]
        """Return a guarded copy. CrewAI's own copy is a plain `Crew`, whatever the original is."""
        copy, cls = super().copy(*args, **kwargs), type(self)
        parts = ("model_fields", "__private_attributes__")
        if all(getattr(cls, part).keys() == getattr(Crew, part).keys() for part in parts):
            object.__setattr__(copy, "__class__", cls)
        return copy
