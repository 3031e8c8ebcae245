"""Incidents in OpenTelemetry: an event on the current span, and a counter.

OpenTelemetry is looked up and never imported: whoever has configured it has imported it.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deadlockguard._model.incident import Incident

_ON_THE_EVENT = ("id", "kind", "chain", "victim", "run", "detail", "fix", "time_to_detect")


def mark_span(incident: Incident) -> None:
    """Add an event to the current span. That only appends to a list, so it can be done in line.

    It is for the moment of detection: by the time that the outcome is known, the span may be over.
    """
    if trace := sys.modules.get("opentelemetry.trace"):
        with suppress(Exception):  # Broken telemetry must not cost the run its recovery.
            span = trace.get_current_span()
            if span.is_recording():
                span.add_event("deadlockguard.incident", _attributes(incident, *_ON_THE_EVENT))


def count(incident: Incident) -> None:
    """Count an incident whose outcome is known. Names are left out: each would be a time series."""
    if metrics := sys.modules.get("opentelemetry.metrics"):
        _counter(metrics).add(1, _attributes(incident, "kind", "action"))


# Until a provider is set, the API keeps every meter that it hands out, to connect it later.
@cache
def _counter(metrics: ModuleType) -> Any:
    return metrics.get_meter("deadlockguard").create_counter(
        "deadlockguard.incidents", unit="{incident}", description="Incidents, by kind and action."
    )


def _attributes(incident: Incident, *names: str) -> dict[str, Any]:
    values = {f"deadlockguard.{name}": getattr(incident, name) for name in names}
    return {key: value for key, value in values.items() if value not in (None, "")}
