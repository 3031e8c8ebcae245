"""The LangGraph adapter."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deadlockguard.langgraph._builder import GuardedStateGraph
    from deadlockguard.langgraph._middleware import GuardMiddleware
    from deadlockguard.langgraph._overdue import Overdue, aresume_overdue, resume_overdue

__all__ = ["GuardMiddleware", "GuardedStateGraph", "Overdue", "aresume_overdue", "resume_overdue"]

# Validation needs none of these, and only the middleware needs `langchain`.
_LAZY = {
    "GuardMiddleware": "_middleware",
    "GuardedStateGraph": "_builder",
    "Overdue": "_overdue",
    "aresume_overdue": "_overdue",
    "resume_overdue": "_overdue",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
