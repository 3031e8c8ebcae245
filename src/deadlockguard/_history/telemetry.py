"""The guard in OpenTelemetry: an event on the span of each incident, and four metrics.

Guarantees:
- OpenTelemetry is looked up and never imported. Whoever has configured it has imported it.
- None of it runs on the watchdog or under the mutex. Incidents come on a delivery thread, a
  duration on the thread of its call, and the rest is read by OpenTelemetry's own collector.
- Broken telemetry costs a run nothing, and each metric has a bounded number of series.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from deadlockguard._core.runtime import runtime, stuck_threads

if TYPE_CHECKING:
    from deadlockguard._model.incident import Incident

#: Each metric tells this many names apart, and counts any later ones as `OTHER`.
MAX_NAMES = 200
OTHER = "_OTHER"

_ON_THE_EVENT = ("id", "kind", "chain", "victim", "run", "detail", "fix", "time_to_detect")
_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


def mark_span(incident: Incident) -> None:
    """Add an event to the current span as an incident is detected, before the span is over."""
    if trace := sys.modules.get("opentelemetry.trace"):
        with suppress(Exception):
            span = trace.get_current_span()
            if span.is_recording():
                fields = {name: getattr(incident, name) for name in _ON_THE_EVENT}
                graph = incident.labels.get("graph")
                span.add_event("deadlockguard.incident", _attributes(**fields, graph=graph))


class Metrics:
    """The instruments. Those that are made before a provider is set follow it once it is."""

    def __init__(self) -> None:
        self._module: Any = None
        self._incidents: Any = None
        self._durations: Any = None
        self._names: dict[str, set[str]] = {"incidents": set(), "durations": set(), "live": set()}
        self._seen_live: set[tuple[str, str]] = set()
        self.in_child()

    def in_child(self) -> None:
        self._connecting = threading.Lock()

    def connect(self) -> None:
        """Make the instruments, once the program has imported OpenTelemetry's metrics."""
        if self._module is not None or "opentelemetry.metrics" not in sys.modules:
            return
        module = sys.modules["opentelemetry.metrics"]
        # The module lacks the function while another thread is still importing it.
        if hasattr(module, "get_meter") and self._connecting.acquire(blocking=False):
            self._module = module
            with suppress(Exception):
                self._create(module.get_meter("deadlockguard"))

    def count(self, incident: Incident) -> None:
        """Count an incident whose outcome is known."""
        self.connect()
        if self._incidents is not None:
            name, graph = (
                incident.victim or "".join(incident.chain[-1:]),
                incident.labels.get("graph"),
            )
            name = self._bounded("incidents", f"{graph}/{name}" if graph else name)
            self._incidents.add(
                1, _attributes(kind=incident.kind, action=incident.action, name=name)
            )

    def _create(self, meter: Any) -> None:
        self._incidents = meter.create_counter(
            "deadlockguard.incidents", "{incident}", "Incidents, by kind, action and name."
        )
        meter.create_observable_up_down_counter(
            "deadlockguard.activities", [self._live], "{activity}", "Guarded calls in flight."
        )
        meter.create_observable_up_down_counter(
            "deadlockguard.stuck_threads",
            [lambda options: [self._module.Observation(stuck_threads())]],
            "{thread}",
            "Threads that are still blocked in abandoned calls.",
        )
        advice = "explicit_bucket_boundaries_advisory"  # It is new in OpenTelemetry 1.30.
        takes_advice = advice in inspect.signature(meter.create_histogram).parameters
        self._durations = meter.create_histogram(
            "deadlockguard.duration",
            "s",
            "Durations of healthy calls.",
            **({advice: _SECONDS} if takes_advice else {}),
        )
        runtime.durations.listener = self._record

    def _record(self, kind: str, name: str, seconds: float) -> None:
        try:
            name = self._bounded("durations", name)
            self._durations.record(
                seconds, {"deadlockguard.kind": kind, "deadlockguard.name": name}
            )
        except Exception:
            return

    def _live(self, options: object) -> list[Any]:
        counts = Counter(
            (activity.work.kind, self._bounded("live", activity.qualified_name))
            for activity in runtime.live.copy()
        )
        self._seen_live |= counts.keys()  # A series must fall to zero, and not just vanish.
        return [
            self._module.Observation(counts[kind, name], _attributes(kind=kind, name=name))
            for kind, name in self._seen_live.copy()
        ]

    def _bounded(self, metric: str, name: str) -> str:
        names = self._names[metric]
        if name not in names:
            if len(names) >= MAX_NAMES:
                return OTHER
            names.add(name)
        return name


def _attributes(**values: Any) -> dict[str, Any]:
    return {f"deadlockguard.{key}": v for key, v in values.items() if v not in (None, "")}
