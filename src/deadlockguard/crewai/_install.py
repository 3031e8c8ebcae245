"""Guards the crews, agents and Flows that nobody passed to `guard`.

This module can be imported beside any release of CrewAI, and loads the adapter when it is called.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from deadlockguard._api.exports import adapter
from deadlockguard._core.runtime import runtime
from deadlockguard.crewai import _wrapping
from deadlockguard.errors import GuardError

if TYPE_CHECKING:
    from deadlockguard._core.settings import Settings

#: Work begins in the methods whose names hold one of these words. A copy must keep its names.
_BEGINNINGS = ("kickoff", "replay", "resume", "copy")


def wrap_entry_points(before_run: Callable[[], None]) -> None:
    """Have `before_run` called as each kickoff begins, in time for it to call `install`.

    The other public methods get their wrappers now too, since a program may keep a bound one.
    """
    from deadlockguard.crewai import _capabilities, _compat

    for method in (each for capability in _capabilities.ALL for each in capability.methods):
        if not method.name.startswith("_") and (cls := _compat.find(method.owner)):
            begins = any(word in method.name for word in _BEGINNINGS)
            if inspect.isfunction(getattr(cls, method.name, None)):
                _wrapping.wrap_early(cls, method.name, before_run if begins else lambda: None)


def install(settings_for: Callable[[], Settings | None]) -> None:
    """From now on, guard every kickoff with what `settings_for` returns as it begins."""
    from deadlockguard._api import wiring

    wiring.connect()
    handlers = _handlers()
    from deadlockguard.crewai import _capabilities, _kickoffs

    _capabilities.TASKS.require("crews and agents")
    runtime.part(_kickoffs.Installed).settings_for = settings_for
    handlers.wrap_crewai()


def _handlers() -> Any:
    adapter("crewai", "_compat")  # for an old release, its clear error comes before any other
    return adapter("crewai", "_handlers")


@cache
def listen() -> None:
    """From now on, guard the kickoffs that guarded code makes, or say once why we cannot."""
    try:
        handlers = _handlers()
    except GuardError as error:
        message = "Crews, agents and Flows inside guarded code run unguarded. %s"
        logging.getLogger("deadlockguard").warning(message, error)
    else:
        handlers.wrap_crewai()
