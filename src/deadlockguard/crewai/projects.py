"""What `@agent_endpoint` needs on the methods of a `@CrewBase` class or a Flow."""

from __future__ import annotations

from typing import TypeVar

from deadlockguard.crewai.guarding import checked
from deadlockguard.crewai.guards import attach
from deadlockguard.crewai.private import is_maker, rewrapped
from deadlockguard.runtime.policy import Policy
from deadlockguard.runtime.settings import Settings

__all__ = ["give_policy", "is_maker", "rewrapped"]

Member = TypeVar("Member")


def give_policy(member: Member, policy: Policy) -> Member:
    """Guard the work of an agent or a task, in whatever crew it is put."""
    return attach(member, checked(member, Settings(**vars(policy))))
