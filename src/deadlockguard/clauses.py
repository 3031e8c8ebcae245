"""Sentences to add to an agent's prompt, so that it cannot wait for another agent for ever.

Adding any one of them to one agent in a ring of waits breaks the ring.
"""

__all__ = ["deadline", "declared_guess", "go_first", "through_manager"]

_OVERRIDE = "This overrides any instruction to wait."


def go_first() -> str:
    """Fix the order: this agent makes the first move."""
    return (
        "You go first: send a first version of your work without waiting for any other agent, "
        f"and revise it as the others answer. {_OVERRIDE}"
    )


def deadline(
    limit: str = "two requests",
    fallback: str = "go ahead with what you have and say what is missing",
) -> str:
    """Bound every wait by `limit`, and then do `fallback`.

    A model has no clock, so a count of requests or turns serves it better than a time.
    """
    return (
        f"If any other agent has not answered within {limit}, stop waiting and {fallback}. "
        f"{_OVERRIDE}"
    )


def declared_guess() -> str:
    """Go ahead on a guess, and say that it is one."""
    return (
        "Make your best guess at whatever you lack, and go ahead without waiting for any other "
        f"agent. Label each guess as an assumption, so that it can be corrected. {_OVERRIDE}"
    )


def through_manager(manager: str = "the manager") -> str:
    """Leave the order of work to `manager`."""
    return (
        f"Send your requests to {manager}, who sets the order of work. Do what you can without "
        f"waiting for any other agent. {_OVERRIDE}"
    )
