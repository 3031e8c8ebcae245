"""Reaches the parts of CrewAI that differ between releases, or that it does not promise to keep.

Importing this module fails only for a CrewAI that is too old to support at all. Every other name
is looked up when it is used, and `_capabilities` says which of them work in this release.
"""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Callable
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import crewai

from deadlockguard.errors import GuardError

VERSION: str = getattr(crewai, "__version__", "0")
RELEASE = tuple(map(int, re.findall(r"\d+", VERSION)[:2]))

if RELEASE < (1, 6):
    raise GuardError(
        f"deadlockguard cannot guard or validate crewai {VERSION}. Upgrade to crewai 1.6 or later "
        "for crews, and to 1.15 or later for Flows. @agent_endpoint works with any release."
    )

#: Where each name has lived, the newest place first.
_MODULES = {
    "AgentExecutor": ("agents.agent_executor", "experimental.agent_executor"),
    "BaseAgent": ("agents.agent_builder.base_agent",),
    "BaseAgentTool": ("tools.agent_tools.base_agent_tools",),
    "BaseEvent": ("events.base_events",),
    "BaseTool": ("tools",),
    "CacheHandler": ("agents.cache.cache_handler",),
    "ConditionalTask": ("tasks.conditional_task",),
    "ConsoleProvider": ("flow.async_feedback.providers",),
    "CrewAIEventsBus": ("events.event_bus",),
    "CrewAgentExecutor": ("agents.crew_agent_executor",),
    "CrewStructuredTool": ("tools.structured_tool",),
    "Flow": ("flow.runtime", "flow.flow"),
    "HumanFeedbackPending": ("flow",),
    "Memory": ("memory.unified_memory",),
    "SyncHumanInputProvider": ("core.providers.human_input",),
    "ToolExecutionFailedError": ("tools.tool_failure",),
    "ToolFailure": ("tools.tool_failure",),
    "ToolFailureRecord": ("tools.tool_failure",),
    "_condition_satisfied": ("flow.runtime",),
    "_event_id_stack": ("events.event_context",),
    "get_i18n": ("utilities.i18n",),
    "get_provider": ("core.providers.human_input",),
    "is_inside_event_loop": ("utilities.agent_utils",),
    "reset_provider": ("core.providers.human_input",),
    "sanitize_tool_name": ("utilities.string_utils",),
    "set_provider": ("core.providers.human_input",),
}


@cache
def find(name: str) -> Any:
    """Return one of CrewAI's classes, functions or variables, or None if this release lacks it."""
    for module in _MODULES.get(name, ("",)):
        try:
            return getattr(importlib.import_module(f"crewai.{module}".rstrip(".")), name)
        except (ImportError, AttributeError):
            continue
    return None


def need(name: str) -> Any:
    """Return what `find` does, and raise if that is nothing."""
    if (found := find(name)) is None:
        raise AttributeError(f"it has no {name}")
    return found


BaseAgent: Any = find("BaseAgent") or crewai.Agent
Flow: Any = find("Flow") or crewai.Flow


def notes(model: Any) -> dict[str, Any]:
    """Return where we keep our own state on one of CrewAI's objects. Dumps omit that place."""
    if getattr(model, "__pydantic_private__", None) is None:
        object.__setattr__(model, "__pydantic_private__", {})
    kept: dict[str, Any] = model.__pydantic_private__
    return kept


def note(model: Any, key: str) -> Any:
    """Read one of the `notes` of any object, and leave the object as it is."""
    kept = getattr(model, "__pydantic_private__", None)
    return kept.get(key) if isinstance(kept, dict) else None


# Events

Scope = tuple[tuple[str, str], ...]


def open_events() -> Scope:
    """Return the id and type of each event that has begun in this context and not yet ended."""
    scope: Scope = need("_event_id_stack").get()
    return scope


def set_open_events(scope: Scope) -> None:
    need("_event_id_stack").set(scope)


@cache
def waits_for_handlers() -> bool:
    """Whether a crew waits for its event handlers before it announces its result."""
    maker = inspect.unwrap(crewai.Crew._create_crew_output)
    return "flush" in getattr(getattr(maker, "__code__", None), "co_names", ())


def has_lost_its_threads(bus: Any) -> bool:
    """Whether the event bus was started in the process that this one was forked from."""
    thread = getattr(bus, "_loop_thread", None)
    return thread is not None and not thread.is_alive()


# Crews, tasks and tools


def manager_role(crew: Any) -> str:
    """Return the role of the manager that a crew makes from its `manager_llm`."""
    if (texts := find("get_i18n")) is None:
        return "Crew Manager"
    return str(texts(crew.prompt_file).retrieve("hierarchical_manager_agent", "role"))


def demand_for_an_answer() -> str:
    """Return the text with which CrewAI makes an agent stop and answer."""
    return str(need("get_i18n")().errors("force_final_answer"))


def written_role(agent: Any) -> str:
    return str(getattr(agent, "_original_role", None) or agent.role)


def written_description(task: Any) -> str:
    return str(getattr(task, "_original_description", None) or task.description)


def save_output_file(task: Any, content: object) -> None:
    task._save_file(content)


def name_for_models(tool: Any) -> str:
    """Return a tool's name as the model has to write it."""
    return str((find("sanitize_tool_name") or str)(tool.name))


def original_tool(structured: Any) -> Any:
    """Return the user's tool, of which an executor makes a `CrewStructuredTool` for each task."""
    original = getattr(structured, "_original_tool", None)
    return structured if original is None else original


def tool_function(tool: Any) -> Any:
    return getattr(tool, "func", None) or getattr(tool, "_run", None)


def is_delegation_tool(tool: object) -> bool:
    return isinstance(tool, find("BaseAgentTool") or ())


# People


def reading_with(read: Callable[..., str], method: Any) -> Any:
    """Return a copy of one of CrewAI's prompts that calls `read` where it would call `input`."""
    function = getattr(method, "__func__", method)
    if not isinstance(function, FunctionType) or not function.__module__.startswith("crewai."):
        return method
    names = function.__globals__ | {"input": read}
    twin = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    return MethodType(twin, method.__self__) if isinstance(method, MethodType) else twin


def asks_at_the_console() -> bool:
    """Whether a task's review would use CrewAI's own prompt, and not a provider of the user's."""
    return type(need("get_provider")()) is need("SyncHumanInputProvider")


def review_prompt() -> Any:
    return need("SyncHumanInputProvider")._prompt_input


def reviewer(prompt: Callable[..., Any], aprompt: Callable[..., Any]) -> Any:
    """Return CrewAI's rounds of review, with the person's replies taken from these functions."""
    provider = need("SyncHumanInputProvider")()
    vars(provider).update(_prompt_input=prompt, _prompt_input_async=aprompt)
    return provider


def feedback_prompt(flow: Any) -> Any:
    return flow._request_human_feedback


# Flows


def is_internal(flow: Any) -> bool:
    """Whether a Flow is part of CrewAI itself, as an agent's executor and a memory's steps are."""
    cls = type(flow)
    packages = ("crewai.agents.", "crewai.memory.", "crewai.experimental.agent_executor")
    marked = getattr(cls, "is_crewai_internal", False)
    return bool(marked) or any(base.__module__.startswith(packages) for base in cls.__mro__)


def definition(flow: Any) -> Any:
    """Return the declared methods and triggers of a Flow class or instance."""
    if RELEASE < (1, 15) or not hasattr(Flow, "flow_definition"):
        raise unsupported("Flows", "it does not describe their methods")
    return getattr(flow, "_definition", None) if _is_built(flow) else flow.flow_definition()


def _is_built(flow: Any) -> bool:
    return not isinstance(flow, type) and hasattr(flow, "_definition")


def flow_function(flow: Any, name: str) -> Any:
    method: Any = (note(flow, "_methods") or {}).get(name) or getattr(flow, name, None)
    while hasattr(method, "unwrap"):
        method = method.unwrap()
    return method


def triggers(condition: Any) -> list[str]:
    """Return the methods and labels that a condition of `@listen` or `@start` mentions."""
    if isinstance(condition, dict):
        parts = (part for branches in condition.values() for part in branches)
        return [trigger for part in parts for trigger in triggers(part)]
    return [condition] if isinstance(condition, str) else []


def is_met(condition: Any, events: set[str]) -> bool:
    return bool(need("_condition_satisfied")(condition, events))


def has_completed(flow: Any, name: str) -> bool:
    """Whether a method has ended, in this run or in the one that it resumed."""
    return name in flow._completed_methods


def has_fired(flow: Any, name: str) -> bool:
    """Whether an `or_` listener has run, and therefore ignores its triggers."""
    return name in flow._fired_or_listeners


def heard_by(flow: Any, name: str) -> set[str]:
    """Return the events that a method has seen since it was last triggered."""
    pending: dict[str, set[str]] = flow._pending_events
    return pending.get(name, set()) | pending.get(f"start:{name}", set())


def unsupported(what: str, reason: str) -> GuardError:
    return GuardError(
        f"deadlockguard cannot guard {what} on crewai {VERSION}: {reason}. {advice()}"
    )


def advice() -> str:
    if RELEASE < (1, 15):
        return "Upgrade to crewai 1.15 or later."
    return "Upgrade deadlockguard, or install crewai 1.15.44."
