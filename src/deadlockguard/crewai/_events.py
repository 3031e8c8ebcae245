"""Listens, in place, to the events that CrewAI emits inside guarded work.

CrewAI announces everything that it is about to do, so this is the fence: an event of abandoned
work unwinds that work instead of being emitted. It is also how crews and agents are found that
user code starts without a guard.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from crewai import Crew
from crewai.events import crewai_event_bus
from crewai.events.types import agent_events as agents
from crewai.events.types import flow_events as flows
from crewai.events.types.crew_events import CrewKickoffFailedEvent
from crewai.events.types.llm_events import LLMCallFailedEvent
from crewai.events.types.task_events import TaskFailedEvent
from crewai.events.types.tool_usage_events import ToolUsageErrorEvent

from deadlockguard._core.activity import Activity, current, heartbeat
from deadlockguard._loops import live
from deadlockguard.crewai import _compat, _seams
from deadlockguard.errors import GuardError, IncidentError

#: For each event that begins something, the event that says it failed and the fields they share.
_FAILURES: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "crew_kickoff_started": (CrewKickoffFailedEvent, ("crew_name",)),
    "task_started": (TaskFailedEvent, ("task",)),
    "agent_execution_started": (agents.AgentExecutionErrorEvent, ("agent", "task")),
    "lite_agent_execution_started": (agents.LiteAgentExecutionErrorEvent, ("agent_info",)),
    "tool_usage_started": (ToolUsageErrorEvent, ("tool_name", "tool_args", "agent_role")),
    "llm_call_started": (LLMCallFailedEvent, ("call_id", "model")),
    "flow_started": (flows.FlowFailedEvent, ("flow_name",)),
    "method_execution_started": (flows.MethodExecutionFailedEvent, ("flow_name", "method_name")),
}
_MODEL_ENDS = ("llm_call_completed", "llm_call_failed")

_Begun = dict[str, tuple[Activity, Any, Any, _compat.Scope]]


def listen() -> None:
    """From now on in this context. Outside guarded work the listener does nothing."""
    _compat.put_sink_first(_hear)


def is_guarded() -> bool:
    """Whether this code runs inside guarded work. A `run()` block alone guards nothing."""
    activity = current()
    while activity is not None and activity.work.kind == "block":
        activity = activity.parent
    return activity is not None


def _hear(source: Any, event: Any) -> None:
    activity, kind = current(), event.type
    if activity is None or not is_guarded():
        return
    heartbeat()
    if kind in _FAILURES:
        _begun(activity)[event.event_id] = activity, source, event, _compat.open_events()
        if isinstance(source, Crew | _compat.AgentExecutor):
            _seams.extend(source)
    elif event.started_event_id:
        _begun(activity).pop(event.started_event_id, None)
    if activity.work.kind != "model":  # which reports its own calls
        if kind == "llm_call_started":
            live.model_started(activity, event.messages)
        elif kind in _MODEL_ENDS:
            live.model_finished(activity)


def _begun(activity: Activity) -> _Begun:
    """The events that have begun and not ended, kept with the outermost run."""
    outermost = [run for run in activity.run.lineage() if not run.is_block][-1:] or [activity.run]
    begun: _Begun = vars(outermost[0]).setdefault("crewai_events", {})
    return begun


def tidy(stopped: Activity, scope: _compat.Scope) -> None:
    """Put this context's open events back to `scope`, and end those of abandoned work.

    Otherwise traces and the console would show that work as running for ever, and keep it alive.
    """
    _compat.set_open_events(scope)
    begun = _begun(stopped)
    for key, (activity, source, event, its_scope) in reversed(list(begun.items())):
        if activity.fenced and begun.pop(key, None) is not None:
            verdicts = (a.verdicts[0] for a in activity.lineage() if a.verdicts)
            errors = (verdict for verdict in verdicts if isinstance(verdict, IncidentError))
            error = next(errors, GuardError("The work was abandoned."))
            copy_context().run(_emit_failure, source, event, its_scope, error)


def _emit_failure(source: Any, started: Any, scope: _compat.Scope, error: Exception) -> None:
    failure, shared = _FAILURES[started.type]
    fields = {name: getattr(started, name) for name in shared}
    _compat.set_open_events(scope)
    reason = error if isinstance(started, flows.FlowEvent) else str(error)
    crewai_event_bus.emit(source, failure(error=reason, **fields))
