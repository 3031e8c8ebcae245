"""The `Flow` subclass that guards itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from crewai.flow import Flow
from pydantic import model_validator

from deadlockguard.crewai._capabilities import FLOWS
from deadlockguard.crewai._guarding import build_guarded

State = TypeVar("State", bound=Any)

FLOWS.require("Flows")


class GuardedFlow(Flow[State]):
    """A `Flow` that also takes the keywords of `guard`."""

    if TYPE_CHECKING:

        def __init__(self, /, **data: Any) -> None: ...

    @model_validator(mode="wrap")
    @classmethod
    def _guard(cls, data: Any, handler: Callable[[Any], Any]) -> Any:
        return build_guarded(cls, data, handler)
