"""Makes a process known to the other workers once it runs guarded code, if a Redis is named.

The client may block, so publishing happens on a delivery thread.
"""

import importlib
import logging
import os
import threading
from contextlib import suppress
from types import ModuleType

from deadlockguard._core import delivery, reporting, watchdog
from deadlockguard._core.runtime import mutex
from deadlockguard._model.durations import NEVER
from deadlockguard._model.incident import Incident
from deadlockguard.errors import GuardError

VARIABLE = "DEADLOCKGUARD_REDIS_URL"

#: Whether a Redis was named in code.
configured = False
_joined_as = 0
#: A child that is forked in the middle of an import could never finish it.
_importing = threading.Lock()


def is_wanted() -> bool:
    return configured or bool(os.environ.get(VARIABLE))


def prepare() -> None:
    """Import the client when code is guarded.

    Left to the delivery thread, it would take from the first call's time, race with the user's own
    imports of redis-py, and not be done before a short program ends.
    """
    if is_wanted():
        with suppress(GuardError):  # it is logged when publishing starts
            _membership()


def _membership() -> ModuleType:
    # By way of the package: a thread that began with the submodule would take Python's import
    # locks in the other order from one that is making a shared lock.
    with _importing:
        membership: ModuleType = importlib.import_module("deadlockguard.redis")._membership
    return membership


def join(now: float = 0.0) -> float:
    global _joined_as
    with mutex:
        if _joined_as != os.getpid() and is_wanted():
            _joined_as = os.getpid()
            if _publish not in reporting.listeners:
                reporting.listeners.append(_publish)
            delivery.post(join, _publish)
    return NEVER


def _publish(incident: Incident | None = None) -> None:
    try:
        if is_wanted():
            _membership().current().publish(incident)
    except GuardError as error:
        if incident is None:  # once is enough
            delivery.log(logging.ERROR, f"Nothing is published to Redis. {error}")


watchdog.duties.insert(0, join)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire,
        after_in_parent=_importing.release,
        after_in_child=_importing.release,
    )
