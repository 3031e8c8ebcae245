"""Lists the deadline of each node, tool and task of a graph, for `check --require-timeouts`."""

from __future__ import annotations

from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from langgraph.graph import StateGraph

from deadlockguard._core.settings import Settings
from deadlockguard.langgraph import _compat, _outline
from deadlockguard.langgraph._location import Location


def deadlines(app: Any) -> dict[str, float | None]:
    """Map the path of each entry with code of its own to the seconds that bound it, or None."""
    graph, settings = app, getattr(app, "_guard_settings", None) or Settings()
    if isinstance(app, StateGraph):  # Compiling it would change it, and may fail.
        graph = SimpleNamespace(nodes=_compat.nodes_of(app))
    limits: dict[tuple[str, ...], float | None] = {}
    found: dict[str, float | None] = {}
    for entry in _outline.entries(graph, Location((settings,))):
        policy, guards = entry.work.policy, entry.work.location.guards
        native = entry.timeout and (entry.timeout.run_timeout or entry.timeout.idle_timeout)
        candidates = [
            policy.timeout,
            policy.idle_timeout,
            *(g.policy.timeout for g in guards if not policy.sets("timeout")),
            *(g.policy.idle_timeout for g in guards if not policy.sets("idle_timeout")),
            limits.get(entry.path[:-1]),
            *(guard.run_timeout for guard in guards),
            native.total_seconds() if isinstance(native, timedelta) else native,
        ]
        limit = next(filter(None, candidates), None)
        # What lies inside an entry is bound by that one's limit only if its clock keeps running.
        limits[entry.path] = (
            limits.get(entry.path[:-1]) if entry.work.pauses_for_children else limit
        )
        if not entry.is_holder:
            found["/".join(entry.path)] = limit
    return found
