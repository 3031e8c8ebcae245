"""Every name of CrewAI's that it does not promise to keep. `check` fails if one has gone."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import crewai
from crewai import Agent, Crew, Task

from deadlockguard.errors import GuardError


def _unsupported(fault: str) -> GuardError:
    return GuardError(
        f"deadlockguard cannot guard crewai {crewai.__version__}: {fault}. "
        "Upgrade deadlockguard, or install crewai 1.15.44."
    )


try:
    from crewai.agents.agent_builder.base_agent import BaseAgent
    from crewai.agents.agent_executor import AgentExecutor
    from crewai.agents.cache.cache_handler import CacheHandler
    from crewai.core.providers.human_input import SyncHumanInputProvider
    from crewai.events.event_bus import crewai_event_bus
    from crewai.events.event_context import _event_id_stack
    from crewai.events.stream_context import _stream_sinks
    from crewai.flow.runtime import Flow, _condition_satisfied, _iter_condition_events
    from crewai.tools.agent_tools.base_agent_tools import BaseAgentTool
    from crewai.tools.tool_failure import active_tool_failures
    from crewai.utilities.i18n import get_i18n
except ImportError as error:
    raise _unsupported(str(error)) from error

__all__ = ["AgentExecutor", "BaseAgent", "BaseAgentTool", "Flow", "active_tool_failures"]

#: The classes that we extend. An executor is also a Flow, so it comes first.
KINDS: dict[str, type] = {
    "executor": AgentExecutor,
    "flow": Flow,
    "crew": Crew,
    "task": Task,
    "agent": BaseAgent,
    "cache": CacheHandler,
}

#: By kind and by our word for it, a private method that we wrap and its first parameters.
METHODS: dict[str, dict[str, tuple[str, ...]]] = {
    "crew": {
        "run_tasks": ("_execute_tasks", "tasks"),
        "arun_tasks": ("_aexecute_tasks", "tasks"),
        "join_tasks": ("_process_async_tasks", "futures"),
        "ajoin_tasks": ("_aprocess_async_tasks", "pending_tasks"),
        "context": ("_get_context", "task", "task_outputs"),
        "store": ("_store_execution_log", "task", "output"),
        "result": ("_create_crew_output", "task_outputs"),
    },
    "task": {
        "run": ("_execute_core", "agent", "context", "tools"),
        "arun": ("_aexecute_core", "agent", "context", "tools"),
        "run_in_thread": ("_execute_task_async", "agent", "context", "tools", "future"),
    },
    "agent": {"before_retry": ("_check_execution_error", "e")},
    "executor": {
        "step": ("_execute_method", "method_name", "method"),
        "native_tools": ("_setup_native_tools",),
        "planner": ("_ensure_step_executor",),
        "review": ("_handle_human_feedback", "formatted_answer"),
        "areview": ("_ahandle_human_feedback", "formatted_answer"),
    },
    "flow": {
        "start": ("_execute_start_method", "start_method_name"),
        "listener": ("_execute_single_listener", "listener_name"),
        "method": ("_execute_method", "method_name", "method"),
        "feedback": ("_run_human_feedback_step", "method_name", "feedback_definition"),
        "feedback_provider": ("_resolve_feedback_provider", "feedback_definition"),
        "input_provider": ("_resolve_input_provider",),
        "outcome": ("_collapse_to_outcome", "feedback", "outcomes"),
    },
}

#: The steps of an agent's executor that call its model. The first does so to force an answer.
FORCED_ANSWER = "ensure_force_final_answer"
MODEL_STEPS = (FORCED_ANSWER, "call_llm_and_parse", "call_llm_native_tools")

#: The other names that this module uses.
_ATTRIBUTES: list[tuple[Any, tuple[str, ...]]] = [
    (AgentExecutor, MODEL_STEPS),
    (Agent, ("_original_role",)),
    (Task, ("_get_output_format", "_output_content", "_save_file")),
    (Flow, ("_definition", "_methods", "_pending_events", "_fired_or_listeners")),
    (Flow, ("_completed_methods", "_request_human_feedback")),
    (SyncHumanInputProvider, ("_prompt_input", "_prompt_input_async")),
    (crewai_event_bus, ("_pending_futures",)),
]


@cache
def check() -> None:
    for kind, methods in METHODS.items():
        owner = Agent if kind == "agent" else KINDS[kind]
        for name, *expected in methods.values():
            method = getattr(owner, name, None)
            found = (
                [p for p in inspect.signature(method).parameters if p != "self"] if method else []
            )
            if method is None or found[: len(expected)] != expected:
                raise _unsupported(f"it has no {owner.__name__}.{name}({', '.join(expected)})")
    for owner, names in _ATTRIBUTES:
        for name in names:
            if not hasattr(owner, name):
                raise _unsupported(f"it has no {name} in {owner!r}")


def notes(model: Any) -> dict[str, Any]:
    """Where we keep our own state on one of CrewAI's objects. Dumps and checkpoints omit it."""
    kept: dict[str, Any] = model.__pydantic_private__
    return kept


# Events

Scope = tuple[tuple[str, str], ...]


def put_sink_first(sink: Callable[[Any, Any], None]) -> None:
    """Call `sink` in place for each event in this context, before anything else sees the event."""
    sinks = _stream_sinks.get()
    if not sinks or sinks[0] is not sink:
        _stream_sinks.set((sink, *sinks))


def open_events() -> Scope:
    """The id and type of each event that has begun in this context and not yet ended."""
    return _event_id_stack.get()


def set_open_events(scope: Scope) -> None:
    _event_id_stack.set(scope)


def running_handlers() -> list[Any]:
    return list(crewai_event_bus._pending_futures)


# Crews, tasks and tools


def manager_role(crew: Crew) -> str:
    """The role of the manager that a crew makes from its `manager_llm`."""
    return get_i18n(crew.prompt_file).retrieve("hierarchical_manager_agent", "role")


def role_template(agent: Any) -> str:
    """Its role as it was written, before a kickoff's inputs were filled in."""
    return str(agent._original_role or agent.role).strip()


def output_format(task: Task) -> Any:
    return task._get_output_format()


def save_output_file(task: Task, output: Any) -> None:
    task._save_file(task._output_content(output))


def wrap_tools(executor: Any, call: Callable[..., Any]) -> None:
    """Have an executor use `call(tool, function, **arguments)`. The user's tools stay as is."""
    for tool in executor.tools:
        if getattr(tool.func, "func", None) is not call:
            tool.func = partial(call, tool._original_tool or tool, tool.func)
    native = vars(executor).get("_available_functions", {})
    for name, function in native.items():
        if isinstance(function, MethodType):
            native[name] = partial(call, function.__self__, function)


def tool_function(tool: Any) -> Any:
    return getattr(tool, "func", None) or tool._run


# People


def reading_with(read: Callable[..., str], method: Any) -> Any:
    """A copy of one of CrewAI's prompts that calls `read` where it would call `input`."""
    function = getattr(method, "__func__", method)
    if not isinstance(function, FunctionType) or not function.__module__.startswith("crewai."):
        return method
    names = function.__globals__ | {"input": read}
    twin = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    return MethodType(twin, method.__self__) if isinstance(method, MethodType) else twin


def is_console(provider: object) -> bool:
    return type(provider) is SyncHumanInputProvider


def review_prompt() -> Any:
    return SyncHumanInputProvider._prompt_input


def reviewer(prompt: Callable[[Any], Any], aprompt: Callable[[Any], Any]) -> Any:
    """CrewAI's rounds of review, with the person's replies from these functions of the crew."""
    provider = SyncHumanInputProvider()
    vars(provider).update(_prompt_input=prompt, _prompt_input_async=aprompt)
    return provider


def feedback_prompt(flow: Any) -> Any:
    return flow._request_human_feedback


# Flows and projects


def definition(flow: Any) -> Any:
    return flow._definition if isinstance(flow, Flow) else flow.flow_definition()


def flow_function(flow: Any, name: str) -> Any:
    method: Any = getattr(flow, name, None) if isinstance(flow, type) else flow._methods.get(name)
    while hasattr(method, "unwrap"):
        method = method.unwrap()
    return method


def triggers(condition: Any) -> list[str]:
    return list(_iter_condition_events(condition)) if isinstance(condition, str | dict) else []


def is_met(condition: Any, events: set[str]) -> bool:
    return _condition_satisfied(condition, events)


def has_completed(flow: Any, name: str) -> bool:
    """Also in the run that this one has resumed."""
    return name in flow._completed_methods


def has_fired(flow: Any, name: str) -> bool:
    """Whether an `or_` listener is spent, and ignores its triggers."""
    return name in flow._fired_or_listeners


def heard_by(flow: Any, name: str) -> set[str]:
    """The events that a method has seen since it was last triggered."""
    pending: dict[str, set[str]] = flow._pending_events
    return pending.get(name, set()) | pending.get(f"start:{name}", set())


def rewrapped(method: Any, wrap: Callable[[Any], Any]) -> Any:
    """A copy of what `@agent`, `@task`, `@listen` and the like return, around a new function."""
    twin = copy.copy(method)
    twin._meth = wrap(method.unwrap())
    return twin


def is_maker(project: type, name: str) -> bool:
    """Whether a method of a `@CrewBase` class is an `@agent` or a `@task`."""
    method = inspect.getattr_static(project, name, None)
    return hasattr(method, "is_agent") or hasattr(method, "is_task")
