"""Learns the order in which locks are taken, and warns of an inversion that has not hung yet."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from deadlockguard._core.delivery import logger
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._cpython import stacks
from deadlockguard._model.text import printable

if TYPE_CHECKING:
    from deadlockguard._waits.locks import Semaphore

#: This bounds both the locks remembered under one lock and the search through them.
_MOST = 256


class _TakenUnder(WeakKeyDictionary["Semaphore", "WeakKeyDictionary[Semaphore, str | None]"]):
    """For each lock, those that were taken while it was held, and where that first happened."""


_taken_under = runtime.part(_TakenUnder)


def note(outer: Semaphore, inner: Semaphore) -> None:
    known = _taken_under.get(outer)
    if known is not None and (inner in known or len(known) >= _MOST):
        return
    site = stacks.calling_site()
    with mutex:
        known = _taken_under.setdefault(outer, WeakKeyDictionary())
        if inner in known:
            return
        known[inner] = site
        earlier = _site_of_order(inner, outer)
    if earlier is not None and runtime.mode() != "off":
        message = (
            f"Lock order: {inner.name} was taken after {outer.name} at {site}, and before it at "
            f"{earlier}. If both happen at once they will deadlock: use one order everywhere."
        )
        logger.warning("%s", printable(message))


def _site_of_order(first: Semaphore, last: Semaphore) -> str | None:
    """Return where `last` was taken after `first`, directly or by way of other locks."""
    queue = [first]
    for lock in queue:
        for later, site in _taken_under.get(lock, {}).items():
            if later is last:
                return site or "an unknown place"
            if len(queue) < _MOST and later not in queue:
                queue.append(later)
    return None
