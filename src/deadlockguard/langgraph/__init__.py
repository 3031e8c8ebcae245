"""The LangGraph adapter."""

import importlib
from typing import TYPE_CHECKING

from deadlockguard._api.exports import on_first_use
from deadlockguard.errors import GuardError

if TYPE_CHECKING:
    from deadlockguard.langgraph._builder import GuardedStateGraph
    from deadlockguard.langgraph._middleware import GuardMiddleware
    from deadlockguard.langgraph._overdue import Overdue, aresume_overdue, resume_overdue

__all__ = ["GuardMiddleware", "GuardedStateGraph", "Overdue", "aresume_overdue", "resume_overdue"]

# Every module of the adapter is imported after this one, so an old release gets this error and
# not a traceback from one of them.
_version = importlib.import_module("langgraph.version").__version__
if _version.startswith("0."):
    raise GuardError(
        f"deadlockguard needs langgraph 1.0 or later, and {_version} is installed. Upgrade it with "
        '`pip install -U "langgraph>=1.0"`, or put @agent_endpoint on its nodes and tools.'
    )

if not TYPE_CHECKING:
    # Validation needs none of these, and only the middleware needs the `langchain` package.
    __getattr__ = on_first_use(
        __name__,
        {
            "_builder": "GuardedStateGraph",
            "_middleware": "GuardMiddleware",
            "_overdue": "Overdue aresume_overdue resume_overdue",
        },
    )
