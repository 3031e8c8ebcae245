"""Locks, one wait-for graph and heartbeats, shared by the workers that use one Redis."""

from deadlockguard.redis.leases import Lease
from deadlockguard.redis.locks import SharedLock, SharedSemaphore
from deadlockguard.redis.membership import configure

__all__ = ["Lease", "SharedLock", "SharedSemaphore", "configure"]
