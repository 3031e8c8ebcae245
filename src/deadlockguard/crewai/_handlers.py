"""Lists every method of CrewAI's that we wrap, with its handler.

`_capabilities` says what each method must look like, and what is lost without it.
"""

from __future__ import annotations

from functools import cache

from deadlockguard.crewai import (
    _agents,
    _capabilities,
    _compat,
    _crews,
    _events,
    _flows,
    _kickoffs,
    _models,
    _people,
    _side_work,
    _tasks,
    _tools,
    _wrapping,
)

HANDLERS: dict[str, _wrapping.Handler] = {
    "Crew.kickoff": _crews.kickoff,
    "Crew.replay": _crews.kickoff,
    "Crew.kickoff_async": _kickoffs.arun,
    "Crew.akickoff": _crews.akickoff,
    "Crew._execute_tasks": _crews.kickoff,
    "Crew._aexecute_tasks": _crews.akickoff,
    "Crew.copy": _crews.copy,
    "Crew._process_async_tasks": _crews.join_tasks,
    "Crew._aprocess_async_tasks": _crews.ajoin_tasks,
    "Crew._get_context": _crews.context_for,
    "Crew._store_execution_log": _crews.store_for_replay,
    "Crew._create_crew_output": _crews.result,
    "Crew._prepare_tools": _side_work.prepare_tools,
    "Crew._handle_crew_planning": _side_work.plan,
    "Task._execute_core": _tasks.run,
    "Task._aexecute_core": _tasks.arun,
    "Task.execute_async": _kickoffs.leave_context,
    "Task._execute_task_async": _tasks.run_in_thread,
    "Task.__setattr__": _tasks.set_field,
    "Task.copy": _kickoffs.copy_member,
    "ConditionalTask.should_execute": _side_work.decide,
    "Agent.execute_task": _agents.execute,
    "Agent.aexecute_task": _agents.aexecute,
    "Agent.kickoff": _agents.kickoff,
    "Agent.kickoff_async": _agents.akickoff,
    "Agent.create_agent_executor": _agents.create_executor,
    "Agent.copy": _kickoffs.copy_member,
    "Agent._check_execution_error": _agents.before_retry,
    "Agent._execute_with_timeout": _agents.execute_in_time,
    "Agent._execute_without_timeout": _kickoffs.resume_context,
    "Agent.get_mcp_tools": _side_work.start_mcp_servers,
    "Agent.get_platform_tools": _side_work.fetch_platform_tools,
    "Agent.set_knowledge": _side_work.load_knowledge,
    "AgentExecutor._handle_human_feedback": _people.review,
    "AgentExecutor._ahandle_human_feedback": _people.areview,
    "AgentExecutor._should_parallelize_native_tool_calls": _tools.note_if_parallel,
    "BaseLLM.call": _models.call,
    "BaseLLM.acall": _models.acall,
    "BaseLLM._track_token_usage_internal": _models.count_tokens,
    "BaseTool.run": _tools.run,
    "CrewStructuredTool.invoke": _tools.invoke,
    "CrewStructuredTool.ainvoke": _tools.ainvoke,
    "CacheHandler.add": _tools.cache,
    "Memory._submit_save": _side_work.save_memory,
    "CrewAIEventsBus.emit": _events.emit,
    "CrewAIEventsBus._call_handlers": _side_work.call_handlers,
    "CrewAIEventsBus._acall_handlers": _side_work.acall_handlers,
    "Flow.kickoff": _flows.kickoff,
    "Flow.kickoff_async": _flows.akickoff,
    "Flow.resume_async": _flows.akickoff,
    "Flow._execute_start_method": _flows.follow,
    "Flow._execute_single_listener": _flows.follow,
    "Flow._execute_method": _flows.run_method,
    "Flow.state": _flows.state,
    "Flow._run_human_feedback_step": _flows.await_feedback,
    "Flow.ask": _people.ask,
    "Flow._resolve_input_provider": _people.input_provider,
    "Flow._resolve_feedback_provider": _people.feedback_provider,
    "Flow._collapse_to_outcome": _people.outcome,
}


@cache
def wrap_crewai() -> None:
    """Wrap the methods of each capability that is on, and warn of those that are off."""
    _capabilities.warn_once()
    methods = [m for c in _capabilities.ALL if c.is_on for m in c.methods if m.is_needed()]
    by_class: dict[type, dict[str, _wrapping.Handler]] = {}
    for method in methods:
        by_class.setdefault(_compat.need(method.owner), {})[method.name] = HANDLERS[str(method)]
    # A subclass adds to the handlers of its base, so the base must have them first.
    for cls in sorted(by_class, key=lambda cls: len(cls.__mro__)):
        _wrapping.handle(cls, by_class[cls])
    _wrapping.share(_compat.need("Agent"), _compat.BaseAgent)
