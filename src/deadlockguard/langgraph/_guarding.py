"""`guard` for a compiled graph.

The guarded graph is a copy of the same class with the same nodes, so drawing it and reading or
editing its state are as they were. It only carries its settings, which `_start` finds when it runs.
"""

from __future__ import annotations

import sys
from typing import Any

from deadlockguard._core.settings import Settings
from deadlockguard._model.text import kind_of
from deadlockguard.langgraph import _compat, _outline
from deadlockguard.langgraph._compat import Capability
from deadlockguard.langgraph._install import wrap_graphs
from deadlockguard.langgraph._location import Location, keys_of
from deadlockguard.langgraph._prepared import prepare
from deadlockguard.langgraph._topology_code import is_graph
from deadlockguard.langgraph._wrapping import GUARD, unguarded_copy


class _Outermost(Location):
    def __reduce__(self) -> tuple[Any, ...]:
        return _outermost, (self.settings,)  # The process that loads it may not have the wrappers.


def _outermost(settings: Settings) -> Location:
    wrap_graphs()
    return _Outermost((settings,))


def guard(app: Any, settings: Settings) -> Any:
    if not is_graph(app):
        raise TypeError(
            f"guard() takes a compiled graph, and this is {kind_of(app)}. For a builder, call "
            "compile() first, or use deadlockguard.langgraph.GuardedStateGraph."
        )
    if earlier := vars(app).get(GUARD):
        settings = settings.over(earlier.settings)
    guarded = unguarded_copy(app)
    location = vars(guarded)[GUARD] = _outermost(settings)
    if settings.mode != "off":
        prepare(guarded, location, validate=True)
        if settings.per:
            _check_per(guarded, location)
    return guarded


def _check_per(graph: Any, location: Location) -> None:
    """Refuse a `per` key that names nothing."""
    settings, known = location.settings, set()
    for entry in _outline.entries(graph, location, with_direct_tools=True):
        known.update(keys_of(entry.path, entry.work.alias))
    for key in settings.per.keys() - known:
        _compat.require(Capability.TASKS, f"per[{key!r}]")
    # A node may load its MCP tools as it runs. Then a key is reported if the run never matches it.
    if "langchain_mcp_adapters" not in sys.modules or not _outline.may_load_tools(graph, location):
        settings.check_per(known)
    location.matched.update(known)
