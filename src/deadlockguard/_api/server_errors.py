"""Lets a client of LangGraph Server read the headline of our errors.

The server sends `str(error)` for a few built-in classes, and "An internal error occurred" for the
rest. Neither will do, since our text has file names and stacks that are meant for the log. Nor can
our errors be `RuntimeError`s, which it would show: CrewAI runs a Flow again when it catches one.
So the function by which the server turns an error into JSON is wrapped, for our errors only.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from deadlockguard.errors import IncidentError


def show_headlines() -> None:
    """Wrap the server's serializer, once, if this process is such a server."""
    serde: Any = sys.modules.get("langgraph_api.serde")
    default = getattr(serde, "default", None)
    if default is not None and not isinstance(default, _WithHeadlines):
        serde.default = _WithHeadlines(default)


class _WithHeadlines:
    def __init__(self, default: Callable[[object], object]) -> None:
        self._default = default

    def __call__(self, obj: object) -> object:
        if isinstance(obj, IncidentError):
            return {"error": type(obj).__name__, "message": obj.incident.headline}
        return self._default(obj)
