"""Makes a process known to the other workers once it runs guarded code, if a Redis is named.

The client may block, so publishing happens on a delivery thread.
"""

import importlib
import logging
import os
import threading
from contextlib import suppress
from types import ModuleType

from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._model.durations import NEVER
from deadlockguard._model.incident import Incident
from deadlockguard.errors import GuardError

VARIABLE = "DEADLOCKGUARD_REDIS_URL"


class Sharing:
    def __init__(self) -> None:
        #: This is true if a Redis was named in code.
        self.configured = False
        self.has_joined = False
        #: This is the Redis package's `_membership` module, once that is loaded.
        self.membership: ModuleType | None = None
        #: A child that is forked in the middle of an import could never finish it.
        self._importing = threading.Lock()
        self.before_fork, self.after_fork = self._importing.acquire, self._importing.release

    def in_child(self) -> None:
        self.has_joined = False

    def load(self) -> ModuleType:
        # This goes by way of the package. A thread that began with the submodule would take
        # Python's import locks in the other order from one that is making a shared lock.
        with self._importing:
            package = importlib.import_module("deadlockguard.redis")
            self.membership = package._membership
        return package


def is_wanted() -> bool:
    return runtime.part(Sharing).configured or bool(os.environ.get(VARIABLE))


def prepare() -> None:
    """Import the client when code is guarded.

    Left to the delivery thread, it would take from the first call's time, race with the user's own
    imports of redis-py, and not be done before a short program ends.
    """
    if is_wanted():
        with suppress(GuardError):  # It is logged when publishing starts.
            runtime.part(Sharing).load()


def lock_class(name: str) -> type:
    shared: type = getattr(runtime.part(Sharing).load(), f"Shared{name}")
    return shared


def join(now: float = 0.0) -> float:
    sharing = runtime.part(Sharing)
    with mutex:
        if not sharing.has_joined and is_wanted():
            sharing.has_joined = True
            runtime.delivery.post(join, publish)
    return NEVER


def publish(incident: Incident | None = None) -> None:
    try:
        if is_wanted():
            runtime.part(Sharing).load()._membership.current().publish(incident)
    except GuardError as error:
        if incident is None:  # Once is enough.
            runtime.delivery.log(logging.ERROR, f"Nothing is published to Redis. {error}")


def expire_leases(now: float) -> float:
    membership = runtime.part(Sharing).membership
    due: float = NEVER if membership is None else membership.expire_leases(now)
    return due
