"""Ends the events of work that was stopped.

CrewAI ends an event in an `except Exception`, which abandoned work never reaches. Traces and the
console would then show that work as running for ever, and keep its objects alive.
"""

from __future__ import annotations

import importlib
from contextvars import copy_context
from typing import Any

from crewai.events import crewai_event_bus

from deadlockguard._core.activity import Activity
from deadlockguard.crewai import _compat
from deadlockguard.crewai._capabilities import FAILURE_EVENTS
from deadlockguard.errors import GuardError, IncidentError

#: For each event that begins something, the event that says it failed and the fields they share.
_FAILURES: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "crew_kickoff_started": ("crew", "CrewKickoffFailedEvent", ("crew_name",)),
    "task_started": ("task", "TaskFailedEvent", ("task",)),
    "agent_execution_started": ("agent", "AgentExecutionErrorEvent", ("agent", "task")),
    "lite_agent_execution_started": ("agent", "LiteAgentExecutionErrorEvent", ("agent_info",)),
    "tool_usage_started": (
        "tool_usage",
        "ToolUsageErrorEvent",
        ("tool_name", "tool_args", "agent_role"),
    ),
    "llm_call_started": ("llm", "LLMCallFailedEvent", ("call_id", "model")),
    "flow_started": ("flow", "FlowFailedEvent", ("flow_name",)),
    "method_execution_started": (
        "flow",
        "MethodExecutionFailedEvent",
        ("flow_name", "method_name"),
    ),
}


def scope_here() -> _compat.Scope:
    return _compat.open_events() if FAILURE_EVENTS.is_on else ()


class OpenEvents:
    """The events that have begun and not ended, in one outermost kickoff."""

    def __init__(self) -> None:
        self._begun: dict[str, tuple[Activity, Any, Any, _compat.Scope]] = {}

    def note(self, activity: Activity, source: Any, event: Any) -> None:
        """Take account of an event that has just been emitted."""
        if not FAILURE_EVENTS.is_on:
            return
        if event.type in _FAILURES:
            self._begun[event.event_id] = activity, source, event, _compat.open_events()
        else:
            self._begun.pop(getattr(event, "started_event_id", ""), None)

    def end_abandoned(self, scope: _compat.Scope, interrupted: Activity | None = None) -> None:
        """End the events of abandoned work, and put this context's open events back to `scope`."""
        if not FAILURE_EVENTS.is_on:
            return
        _compat.set_open_events(scope)
        for key, (activity, source, event, its_scope) in reversed(list(self._begun.items())):
            is_abandoned = activity.fenced or activity is interrupted
            if is_abandoned and self._begun.pop(key, None) is not None:
                copy_context().run(_emit_failure, source, event, its_scope, _cause(activity))


def _cause(activity: Activity) -> Exception:
    verdicts = (caller.verdict for caller in activity.lineage())
    errors = (verdict for verdict in verdicts if isinstance(verdict, IncidentError))
    return next(errors, GuardError("The work was abandoned."))


def _emit_failure(source: Any, started: Any, scope: _compat.Scope, error: Exception) -> None:
    family, name, shared = _FAILURES[started.type]
    try:
        failure = getattr(importlib.import_module(f"crewai.events.types.{family}_events"), name)
    except (ImportError, AttributeError):
        return  # this release does not announce such a failure either
    fields = {field: getattr(started, field) for field in shared}
    _compat.set_open_events(scope)
    crewai_event_bus.emit(
        source, failure(error=error if family == "flow" else str(error), **fields)
    )
