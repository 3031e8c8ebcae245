"""What `@agent_endpoint` needs on the methods of a `@CrewBase` class or a Flow."""

from __future__ import annotations

from typing import TypeVar

from deadlockguard._core.settings import Settings
from deadlockguard._model.policy import Policy
from deadlockguard.crewai._compat import is_maker, rewrapped
from deadlockguard.crewai._guarding import checked
from deadlockguard.crewai._guards import attach

__all__ = ["give_policy", "is_maker", "rewrapped"]

Member = TypeVar("Member")


def give_policy(member: Member, policy: Policy) -> Member:
    """Guard the work of an agent or a task, in whatever crew it is put."""
    return attach(member, checked(member, Settings(**vars(policy))))
