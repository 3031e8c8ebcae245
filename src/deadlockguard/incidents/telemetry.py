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
    from deadlockguard.incidents.record import Incident


def record(incident: Incident) -> None:
    """Report an incident whose outcome is known. Call it in the context of its activity."""
    # Telemetry that is broken, or half imported, must not cost the run its recovery.
    if trace := sys.modules.get("opentelemetry.trace"):
        with suppress(Exception):
            span = trace.get_current_span()
            if span.is_recording():
                span.add_event("deadlockguard.incident", _details(incident), int(incident.at * 1e9))
    if metrics := sys.modules.get("opentelemetry.metrics"):
        with suppress(Exception):
            _counter(metrics).add(1, _labels(incident))


# Until a provider is set, the API keeps every meter that it hands out, to connect it later.
@cache
def _counter(metrics: ModuleType) -> Any:
    return metrics.get_meter("deadlockguard").create_counter(
        "deadlockguard.incidents", unit="{incident}", description="Incidents, by kind and action."
    )


def _labels(incident: Incident) -> dict[str, Any]:
    """The attributes with few values. Names would make a time series each."""
    return {"deadlockguard.kind": incident.kind, "deadlockguard.action": incident.action}


def _details(incident: Incident) -> dict[str, Any]:
    names = ("id", "chain", "victim", "run", "detail", "fix", "time_to_detect", "time_to_recover")
    values = {f"deadlockguard.{name}": getattr(incident, name) for name in names}
    return _labels(incident) | {k: v for k, v in values.items() if v not in (None, "")}
