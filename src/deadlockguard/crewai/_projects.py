"""What `@agent_endpoint` needs on the methods of a `@CrewBase` class or a Flow.

The decorator works on any release of CrewAI, so the rest of the adapter is loaded only for an
agent or a task, whose work it must guard.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from deadlockguard._core.settings import Settings
from deadlockguard._model.policy import Policy

Member = TypeVar("Member")


def rewrapped(method: Any, wrap: Callable[[Any], Any]) -> Any:
    """Copy what `@agent`, `@task`, `@listen` and the like return, around a new function."""
    twin, function = copy.copy(method), method.unwrap()
    wrapped = wrap(function)
    vars(twin).update({name: wrapped for name, held in vars(method).items() if held is function})
    return twin


def is_maker(project: type, name: str) -> bool:
    """Whether a method of a `@CrewBase` class is an `@agent` or a `@task`."""
    method = inspect.getattr_static(project, name, None)
    return hasattr(method, "is_agent") or hasattr(method, "is_task")


def give_policy(member: Member, policy: Policy) -> Member:
    """Guard the work of an agent or a task, in whatever crew it is put."""
    from deadlockguard.crewai._attached import attach
    from deadlockguard.crewai._guarding import checked

    return attach(member, checked(member, Settings(**vars(policy))))
