"""Says what the adapter can do on the installed CrewAI.

Only `TASKS` is required for crews, and only `FLOWS` for Flows. When any other capability is off,
its methods are not wrapped, one warning says what is lost, and the rest works. A capability is
on if each method that it wraps takes the arguments that we read, and its probe runs.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

from deadlockguard.crewai import _compat
from deadlockguard.crewai._compat import need

_log = logging.getLogger("deadlockguard")


@dataclass(frozen=True)
class Method:
    """A method of CrewAI's, with the first parameters that our handler relies on."""

    owner: str
    name: str
    parameters: tuple[str, ...] = ()
    #: The public name of the feature that it serves. A release without that needs no such method.
    serves: str | None = None

    def __str__(self) -> str:
        return f"{self.owner}.{self.name}"

    def is_needed(self) -> bool:
        if self.serves is None:
            return True
        owner, _, attribute = self.serves.partition(".")
        found = _compat.find(owner)
        return hasattr(found, attribute) if attribute else found is not None

    def check(self) -> None:
        method = getattr(need(self.owner), self.name, None)
        if isinstance(method, property):
            return
        found = list(inspect.signature(method).parameters) if callable(method) else []
        found = found[found[:1] == ["self"] :]
        # Another library's wrapper may show no more of the signature than this.
        is_opaque = found[:1] == ["args"]
        if not callable(method) or not (is_opaque or self._leads(found)):
            raise AttributeError(f"it has no {self}({', '.join(self.parameters)})")

    def _leads(self, found: list[str]) -> bool:
        return tuple(found[: len(self.parameters)]) == self.parameters


def _method(path: str, *parameters: str, serves: str | None = None) -> Method:
    owner, name = path.split(".")
    return Method(owner, name, parameters, serves)


def _optional(path: str, *parameters: str) -> Method:
    """Describe a public method that only some releases have."""
    return _method(path, *parameters, serves=path)


@dataclass(eq=False)
class Capability:
    name: str
    #: What the user loses when it is off.
    loss: str
    methods: tuple[Method, ...] = ()
    #: This tries what the handlers do besides wrapping, and raises if that fails.
    probe: Callable[[], object] = lambda: None
    within: Capability | None = None

    @cached_property
    def fault(self) -> str | None:
        """Why it is off, or None if it is on."""
        if self.within is not None and not self.within.is_on:
            return self.within.fault
        try:
            for method in filter(Method.is_needed, self.methods):
                method.check()
            self.probe()
        except Exception as error:
            return str(error)
        return None

    @property
    def is_on(self) -> bool:
        return self.fault is None

    def require(self, what: str) -> None:
        if self.fault is not None:
            raise _compat.unsupported(what, self.fault)


def _has(owner: str, *names: str) -> None:
    cls = need(owner)
    for name in names:
        if not hasattr(cls, name):
            raise AttributeError(f"it has no {owner}.{name}")


def _probe_flows() -> None:
    if _compat.RELEASE < (1, 15):
        raise AttributeError("its Flows predate the ones that we support")
    _has("Flow", "flow_definition")


def _probe_flow_losses() -> None:
    _has("Flow", "_pending_events", "_fired_or_listeners", "_completed_methods")
    both = {"and": ["a", "b"]}
    if _compat.is_met(both, {"a"}) or not _compat.is_met(both, {"a", "b"}):
        raise ValueError("its conditions have another form")


def _probe_review() -> None:
    _has("SyncHumanInputProvider", "_prompt_input", "_prompt_input_async")
    need("reset_provider")(need("set_provider")(need("get_provider")()))


def _probe_flow_questions() -> None:
    need("ConsoleProvider")
    _has("Flow", "_request_human_feedback")


def _probe_failure_events() -> None:
    if "started_event_id" not in need("BaseEvent").model_fields:
        raise AttributeError("its events do not say which event they end")
    _compat.set_open_events(_compat.open_events())


_TASK = ("agent", "context", "tools")

TASKS = Capability(
    "tasks",
    "crews and agents are not guarded",
    (
        _method("Crew.kickoff"),
        _method("Crew.kickoff_async"),
        _optional("Crew.akickoff"),
        _method("Crew.replay"),
        _method("Crew.copy"),
        _method("Task._execute_core", *_TASK),
        _method("Task._aexecute_core", *_TASK, serves="Crew.akickoff"),
        _method("Task.execute_async"),
        _method("Task.__setattr__"),
        _method("Task.copy"),
        _method("Agent.execute_task", "task", "context"),
        _optional("Agent.aexecute_task", "task", "context"),
        _method("Agent.kickoff"),
        _method("Agent.kickoff_async"),
        _method("Agent.create_agent_executor"),
        _method("Agent.copy"),
    ),
)
FLOWS = Capability(
    "Flows",
    "they cannot be guarded, though the crews inside them can",
    (
        _method("Flow.kickoff"),
        _method("Flow.kickoff_async"),
        _optional("Flow.resume_async"),
        _method("Flow._execute_method", "method_name", "method"),
        _method("Flow.state"),
    ),
    _probe_flows,
)
BOUND_KICKOFFS = Capability(
    "kickoffs that were looked up earlier",
    "a `crew.kickoff` that was stored before anything was guarded runs unguarded",
    (_method("Crew._execute_tasks"), _method("Crew._aexecute_tasks", serves="Crew.akickoff")),
    within=TASKS,
)
MODELS = Capability(
    "model calls",
    "they are not named, and a looping agent is not corrected",
    (_method("BaseLLM.call", "messages"), _optional("BaseLLM.acall", "messages")),
)
TOKEN_COUNTS = Capability(
    "token counts",
    "those of an LLM class of your own are estimated",
    (_method("BaseLLM._track_token_usage_internal", "usage_data"),),
    within=MODELS,
)
TOOLS = Capability(
    "tool calls",
    "they are not named, and take no policy or tool_timeout",
    (
        _method("BaseTool.run"),
        _method("CrewStructuredTool.invoke", "input"),
        _method("CrewStructuredTool.ainvoke", "input"),
    ),
)
PARALLEL_TOOLS = Capability(
    "parallel tool calls",
    "one that is stuck can keep the error of another from being raised",
    (_method("AgentExecutor._should_parallelize_native_tool_calls", serves="AgentExecutor"),),
    within=TOOLS,
)
EVENTS = Capability(
    "events",
    "streamed tokens are not progress, and stopped work may still emit events",
    (_method("CrewAIEventsBus.emit", "source", "event"),),
)
FAILURE_EVENTS = Capability(
    "failure events",
    "traces show stopped work as still running",
    probe=_probe_failure_events,
    within=EVENTS,
)
LISTENERS = Capability(
    "event handlers",
    "a timeout does not bound them",
    (
        _method("CrewAIEventsBus._call_handlers", "source", "event", "handlers"),
        _method("CrewAIEventsBus._acall_handlers", "source", "event", "handlers"),
    ),
)
ASYNC_TASKS = Capability(
    "async tasks",
    "a blocked one can hide the error of another",
    (
        _method("Task._execute_task_async", *_TASK, "future"),
        _method("Crew._process_async_tasks", "futures"),
        _method("Crew._aprocess_async_tasks", "pending_tasks", serves="Crew.akickoff"),
    ),
)
PARTIAL_RESULTS = Capability(
    "partial results",
    "later tasks are not told that a result is a fallback's, and a last task cannot be skipped",
    (
        _method("Crew._get_context", "task", "task_outputs"),
        _method("Crew._store_execution_log", "task", "output"),
        _method("Crew._create_crew_output", "task_outputs"),
    ),
)
OUTPUT_FILES = Capability(
    "output files",
    "a fallback's result is not written to its task's output_file",
    probe=lambda: _has("Task", "_save_file"),
)
TOOL_CACHE = Capability(
    "the tool cache",
    "the result of a tool's fallback may be cached",
    (_method("CacheHandler.add", "tool", "input", "output"),),
)
AGENT_RETRIES = Capability(
    "agents' retries",
    "CrewAI may redo a task after one of our errors in a callback",
    (_method("Agent._check_execution_error", "e"),),
)
EXECUTION_TIME = Capability(
    "max_execution_time",
    "it may leave the agent's work running",
    (
        _method("Agent._execute_with_timeout"),
        _method("Agent._execute_without_timeout"),
    ),
)
FORCED_ANSWERS = Capability(
    "forced answers",
    "an answer that is forced at max_iter is not reported",
    probe=_compat.demand_for_an_answer,
    within=MODELS,
)
SETUP = Capability(
    "set-up",
    "a timeout does not bound MCP start-up, knowledge loading, planning or conditions",
    (
        _method("Crew._prepare_tools", "agent", "task", "tools"),
        _method("Crew._handle_crew_planning"),
        _method("Agent.get_mcp_tools"),
        _method("Agent.get_platform_tools"),
        _method("Agent.set_knowledge"),
        _method("ConditionalTask.should_execute"),
    ),
)
MEMORY = Capability(
    "memory saves",
    "a timeout does not bound them",
    (_method("Memory._submit_save", "fn", serves="Memory"),),
)
REVIEWS = Capability(
    "human_input",
    "human_timeout does not bound it",
    (
        _method("AgentExecutor._handle_human_feedback", "formatted_answer"),
        _method("AgentExecutor._ahandle_human_feedback", "formatted_answer"),
    ),
    _probe_review,
)
FLOW_QUESTIONS = Capability(
    "human_feedback and Flow.ask",
    "human_timeout does not bound them",
    (
        _method("Flow.ask"),
        _method("Flow._resolve_input_provider"),
        _method("Flow._run_human_feedback_step", "method_name", "feedback_definition"),
        _method("Flow._resolve_feedback_provider", "feedback_definition"),
        _method("Flow._collapse_to_outcome", "feedback", "outcomes"),
    ),
    _probe_flow_questions,
    within=FLOWS,
)
METHOD_ORDER = Capability(
    "method order",
    "a wait for a later Flow method is not seen as a deadlock",
    (
        _method("Flow._execute_start_method", "start_method_name"),
        _method("Flow._execute_single_listener", "listener_name"),
    ),
    within=FLOWS,
)
FLOW_LOSSES = Capability(
    "dropped work in Flows", "it is not reported", probe=_probe_flow_losses, within=FLOWS
)

ALL = tuple(value for value in list(globals().values()) if isinstance(value, Capability))


@cache
def warn_once() -> None:
    """Name, in one warning, every capability that is off and what is lost with it."""
    off = [c for c in ALL if not c.is_on and (c.within is None or c.within.is_on)]
    if off:
        lines = "".join(f"\n  {c.name}: {c.loss} ({c.fault})" for c in off)
        message = "On crewai %s, these parts of deadlockguard are off:%s\n%s"
        _log.warning(message, _compat.VERSION, lines, _compat.advice())
