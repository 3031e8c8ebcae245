"""Locks, one wait-for graph and heartbeats, shared by the workers that use one Redis."""

from deadlockguard.redis._leases import Lease
from deadlockguard.redis._locks import SharedLock, SharedSemaphore
from deadlockguard.redis._membership import configure

__all__ = ["Lease", "SharedLock", "SharedSemaphore", "configure"]
