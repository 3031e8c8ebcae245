"""What `deadlockguard check` reads and writes."""

from deadlockguard._cli.check.command import add_arguments, run

__all__ = ["add_arguments", "run"]
