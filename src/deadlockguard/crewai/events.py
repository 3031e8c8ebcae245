"""Listens, in place, to the events that CrewAI emits inside guarded work.

CrewAI announces everything that it is about to do, so this is the fence: an event of abandoned
work unwinds that work instead of being emitted. It is also how crews and agents are found that
user code starts without a guard.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

from deadlockguard.crewai import private, seams
from deadlockguard.errors import IncidentError
from deadlockguard.loops import live
from deadlockguard.runtime.activity import Activity, current, heartbeat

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


class Listener:
    def __init__(self) -> None:
        self._open: dict[str, tuple[Activity, Any, Any, private.Scope]] = {}

    def __call__(self, source: Any, event: Any) -> None:
        heartbeat()
        activity, kind = current(), event.type
        if activity is None:
            return
        if kind in _FAILURES:
            self._open[event.event_id] = activity, source, event, private.open_events()
            if isinstance(source, Crew | private.AgentExecutor):
                seams.extend(source)
        elif event.started_event_id:
            self._open.pop(event.started_event_id, None)
        if activity.work.kind != "model":  # which reports its own calls
            if kind == "llm_call_started":
                live.model_started(activity, event.messages)
            elif kind in _MODEL_ENDS:
                live.model_finished(activity)

    def close_abandoned(self) -> None:
        """End what stopped work has begun, so that no trace or console shows it as running."""
        for key, (activity, source, event, scope) in reversed(list(self._open.items())):
            if activity.fenced and self._open.pop(key, None):
                verdicts = (a.verdicts[0] for a in activity.lineage() if a.verdicts)
                error = next((v for v in verdicts if isinstance(v, IncidentError)), None)
                if error is not None:
                    copy_context().run(_emit_failure, source, event, scope, error)


def _emit_failure(source: Any, started: Any, scope: private.Scope, error: Exception) -> None:
    failure, shared = _FAILURES[started.type]
    fields = {name: getattr(started, name) for name in shared}
    private.set_open_events(scope)
    reason = error if isinstance(started, flows.FlowEvent) else str(error)
    crewai_event_bus.emit(source, failure(error=reason, **fields))


def is_listening() -> bool:
    """Whether this code runs inside guarded work."""
    return isinstance(private.first_sink(), Listener) and current() is not None


@contextmanager
def listening() -> Iterator[None]:
    if isinstance(private.first_sink(), Listener):
        yield
        return
    token = private.add_first_sink(Listener())
    try:
        yield
    finally:
        private.remove_sink(token)


def tidy(scope: private.Scope) -> None:
    """After a stop: put this context's open events back to `scope`, and end the others."""
    private.set_open_events(scope)
    listener = private.first_sink()
    if isinstance(listener, Listener):
        listener.close_abandoned()
