"""A `StateGraph` that compiles to a guarded graph."""

from __future__ import annotations

from typing import Any

from langgraph.graph.state import CompiledStateGraph, StateGraph
from langgraph.typing import ContextT, InputT, OutputT, StateT

from deadlockguard._core.settings import KEYWORDS, Settings
from deadlockguard._model.policy import reject_unknown
from deadlockguard.langgraph._guarding import guard

#: `StateGraph` ignores a keyword that it does not know, which would hide a misspelt setting.
_ITS_OWN = ("context_schema", "input_schema", "output_schema", "config_schema", "input", "output")


class GuardedStateGraph(StateGraph[StateT, ContextT, InputT, OutputT]):
    """Takes the keywords of `guard`, here or in `compile`, which validates the graph."""

    def __init__(self, state_schema: type[StateT], *args: Any, **keywords: Any) -> None:
        reject_unknown(keywords, (*KEYWORDS, *_ITS_OWN))
        self._guard_settings = _take_settings(keywords)
        super().__init__(state_schema, *args, **keywords)

    def compile(
        self, *args: Any, **keywords: Any
    ) -> CompiledStateGraph[StateT, ContextT, InputT, OutputT]:
        settings = _take_settings(keywords).over(self._guard_settings)
        return guard(super().compile(*args, **keywords), settings)  # type: ignore[no-any-return]


def _take_settings(keywords: dict[str, Any]) -> Settings:
    return Settings(**{name: keywords.pop(name) for name in KEYWORDS if name in keywords})
