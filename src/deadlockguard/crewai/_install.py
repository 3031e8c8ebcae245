"""Guards the crews, agents and Flows that nobody passed to `guard`.

This module can be imported beside any release of CrewAI, and loads the adapter when it is called.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from deadlockguard._api import wiring
from deadlockguard._api.exports import adapter
from deadlockguard._core.runtime import runtime
from deadlockguard._core.settings import Settings
from deadlockguard.errors import GuardError


def install(settings_for: Callable[[], Settings | None]) -> None:
    """From now on, guard every kickoff with what `settings_for` returns as it begins."""
    handlers = _handlers()
    from deadlockguard.crewai import _capabilities, _kickoffs

    wiring.connect()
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
