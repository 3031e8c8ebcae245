"""The exceptions that the guard raises."""

from __future__ import annotations

TYPE_CHECKING = False  # Importing `typing` would slow the start of `deadlockguard run`.
if TYPE_CHECKING:
    from typing import Any

    from deadlockguard._model.findings import Report
    from deadlockguard._model.incident import Incident


class GuardError(Exception):
    """The base of every error that the guard raises."""


class IncidentError(GuardError):
    """An incident that stopped an activity. Fallbacks answer these and nothing else."""

    #: This is set where the run must end, so that no fallback or retry answers it.
    final = False

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident.headline)
        self.incident = incident
        if incident.action in ("reported", "stopped"):
            incident.error = self

    def __str__(self) -> str:
        return str(self.incident)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.incident,)


class DeadlockError(IncidentError):
    """The activity was the victim of a set of waits that none could satisfy."""


class StallError(IncidentError, TimeoutError):
    """The activity passed a deadline, or waited for something that will never come."""


class LivelockError(IncidentError):
    """The activity went round a loop without making progress."""


class BudgetError(IncidentError):
    """A model call was refused, because `max_model_calls`, `max_tokens` or `max_cost` is spent."""


class InvalidGraphError(GuardError, ValueError):
    """Validation found a structure that cannot do its work."""

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)


class Abandoned(BaseException):
    """Unwinds work whose result nobody is waiting for any more.

    It is no `Exception`, so that neither `except Exception` nor a framework's retries catch it.
    The activity that was stopped turns it back into its own error.
    """
