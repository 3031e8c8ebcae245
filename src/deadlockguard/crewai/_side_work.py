"""Names the work that a kickoff does outside its tasks and methods, and bounds it.

Each piece gets the `timeout` and `idle_timeout` of the whole crew or Flow, as a task would. If the
kickoff needs the piece, a stop ends the kickoff. Event handlers and memory saves run in the
background, so a stop ends only them, and they outlive a kickoff that is stopped.
"""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

from crewai import Crew

from deadlockguard._core.activity import Activity, active, here
from deadlockguard._core.settings import Settings
from deadlockguard._core.work import Args, Kwargs
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import DEFAULT, SKIP, Policy
from deadlockguard.crewai._attached import (
    guard_of,
    has_remote_tools,
    per_keys,
    policy_of,
    tool_keys,
)
from deadlockguard.crewai._names import keep_name, name_of
from deadlockguard.crewai._steps import Kickoff, Step, kickoff_here, kickoff_of, step_around
from deadlockguard.crewai._task_order import TaskOrder
from deadlockguard.crewai._wrapping import Proceed
from deadlockguard.errors import IncidentError

_LIMITS = ("timeout", "idle_timeout", "in_place")
_CALLBACKS = ("before_kickoff_callbacks", "after_kickoff_callbacks")


def _limits(kickoff: Kickoff) -> Policy:
    passed_on = kickoff.activity.run.inherited if kickoff.activity else None
    return kickoff.guard.settings.policy.over(passed_on or DEFAULT).only(*_LIMITS)


def _is_limited(kickoff: Kickoff) -> bool:
    limits = _limits(kickoff)
    return limits.timeout is not None or limits.idle_timeout is not None


def _step(kickoff: Kickoff, name: str, own: Policy = DEFAULT) -> Step:
    return Step(name, "setup", own, Settings(**vars(_limits(kickoff))))


def run_bounded(
    kickoff: Kickoff | None, name: str, function: Proceed, /, *args: Any, **kwargs: Any
) -> Any:
    if kickoff is None:
        return function(*args, **kwargs)
    return _step(kickoff, name).run(function, args, kwargs)


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


# What the kickoff waits for


@contextmanager
def bounded_callbacks(kickoff: Kickoff) -> Iterator[None]:
    """Bound a crew's kickoff callbacks. CrewAI calls them straight from these two lists."""
    lists = [getattr(kickoff.app, field) for field in _CALLBACKS] if _is_limited(kickoff) else []
    originals: dict[int, Any] = {}
    for callbacks in lists:
        for place, callback in enumerate(callbacks):
            callbacks[place] = _bounded_callback(callback)
            originals[id(callbacks[place])] = callback
    try:
        yield
    finally:
        for callbacks in lists:
            callbacks[:] = [originals.get(id(callback), callback) for callback in callbacks]


def _bounded_callback(callback: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(callback)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        return run_bounded(kickoff_here(), _name_of(callback), callback, *args, **kwargs)

    return bounded


def load_knowledge(agent: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    kickoff = kickoff_here() if agent.knowledge_sources else None
    return run_bounded(kickoff, f"{name_of(agent)}'s knowledge", proceed, *args, **kwargs)


def plan(crew: Crew, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    names = [name_of(task) for task in crew.tasks]
    result = run_bounded(kickoff_of(crew), "planning", proceed, *args, **kwargs)
    for task, name in zip(crew.tasks, names, strict=False):
        keep_name(task, name)  # the model's plan is now part of its description
    return result


def decide(task: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    return run_bounded(kickoff_here(), f"{name_of(task)}'s condition", proceed, *args, **kwargs)


def prepare_tools(
    crew: Crew, proceed: Proceed, /, agent: Any, task: Any, *args: Any, **kwargs: Any
) -> Any:
    """Fetch remote tools under the task's limits. If that is stopped, so is the task."""
    kickoff = kickoff_of(crew) if has_remote_tools(agent) else None
    order = here().run.plan if kickoff else None
    if kickoff is None or not isinstance(order, TaskOrder):
        return proceed(agent, task, *args, **kwargs)
    policy = policy_of(kickoff.guard, agent, task).over(kickoff.guard.settings.policy)
    step = _step(kickoff, f"{name_of(task)}'s tools", policy.only(*_LIMITS, "retries"))
    try:
        return step.run(proceed, (agent, task, *args), kwargs)
    except IncidentError as error:
        order.failed_starts[id(task)] = error
        return []


def start_mcp_servers(agent: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    return _fetch_tools(agent, "MCP start-up", functools.partial(proceed, *args, **kwargs))


def fetch_platform_tools(agent: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    return _fetch_tools(agent, "platform apps", functools.partial(proceed, *args, **kwargs))


def _fetch_tools(agent: Any, name: str, fetch: Proceed) -> Any:
    kickoff = step_around(Kickoff)
    if kickoff is None:
        return fetch()
    tools = Step(name, "setup").run(fetch, (), {})
    tasks = [task for task in getattr(kickoff.app, "tasks", ()) if task.agent is agent]
    users = [name_of(user) for user in (agent, *tasks)]
    keys = kickoff.remote_keys.setdefault(id(agent), [])
    keys += [key for tool in tools for key in tool_keys(tool, users)]
    if name == "MCP start-up" or not agent.mcps:  # CrewAI fetches the apps first
        _warn_of_unmatched_keys(kickoff, agent)
    return tools


def _warn_of_unmatched_keys(kickoff: Kickoff, agent: Any) -> None:
    """`guard` could not check the keys of `per`. We can, once all the remote tools are known."""
    app, own = kickoff.app, guard_of(kickoff.app)
    if own is None or kickoff.has_checked_keys or not (isinstance(app, Crew) or app is agent):
        return
    agents = [task.agent for task in app.tasks] if isinstance(app, Crew) else [app]
    if any(id(a) not in kickoff.remote_keys for a in agents if has_remote_tools(a)):
        return
    kickoff.has_checked_keys = True
    known = {*per_keys(app), *(key for keys in kickoff.remote_keys.values() for key in keys)}
    for key in own.settings.per:
        if isinstance(key, str) and key not in known:
            message = "per has the key %r, which matches no task, agent or tool of %s."
            logging.getLogger("deadlockguard").warning(message, key, kickoff.name)


# What runs in the background


def _limiting_kickoff() -> Kickoff | None:
    """Return the kickoff whose limits bound the background work that this code starts."""
    activity = active.get()  # the kickoff may be over by now, which `current` would hide
    works = (caller.work for caller in activity.lineage()) if activity else ()
    kickoff = next((work for work in works if isinstance(work, Kickoff)), None)
    return kickoff if kickoff is not None and _is_limited(kickoff) else None


class BackgroundStep(Step):
    """A run of its own, since it may begin after the kickoff that caused it has returned."""

    outlives_caller = True

    def __init__(self, kickoff: Kickoff, name: str) -> None:
        assert kickoff.activity is not None
        self.root = kickoff.activity
        own = Policy(mode=self.root.mode, fallback=SKIP).over(_limits(kickoff))
        super().__init__(name, "run", own)
        self.limit_name = "timeout"
        self.opens = Settings(on_incident=kickoff.guard.settings.on_incident)

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        activity.run.labels = self.root.labels

    def skipped(self, args: Args, incident: Incident) -> list[Any]:
        return []  # these are the records that a save has stored, and a handler's result is unused


def _run_beside(step: BackgroundStep, function: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    """Run a step beside the task that caused it, whose clocks and fence it must not share."""

    def run() -> Any:
        active.set(step.root)
        return step.run(function, args, kwargs)

    return copy_context().run(run)


def save_memory(memory: Any, proceed: Proceed, /, fn: Proceed, *args: Any, **kwargs: Any) -> Any:
    if (kickoff := _limiting_kickoff()) is not None:
        fn = functools.partial(_run_beside, BackgroundStep(kickoff, "a memory save"), fn)
    return proceed(fn, *args, **kwargs)


def _split(handlers: Any) -> tuple[frozenset[Any], list[Any]]:
    """Return CrewAI's own handlers, which are quick and many, and then all the others."""
    own = {h for h in handlers if str(getattr(h, "__module__", "")).startswith("crewai.")}
    return frozenset(own), [handler for handler in handlers if handler not in own]


def call_handlers(
    bus: Any, proceed: Proceed, /, source: Any, event: Any, handlers: Any, *args: Any, **kwargs: Any
) -> None:
    # The handlers of a streamed token run inside the model call, whose limits bound them.
    kickoff = None if event.type == "llm_stream_chunk" else _limiting_kickoff()
    if kickoff is None:
        proceed(source, event, handlers, *args, **kwargs)
        return
    own, others = _split(handlers)
    proceed(source, event, own, *args, **kwargs)
    for handler in others:
        step = BackgroundStep(kickoff, f"the event handler {_name_of(handler)}")
        _run_beside(step, proceed, source, event, frozenset([handler]), *args, **kwargs)


async def acall_handlers(
    bus: Any, proceed: Proceed, /, source: Any, event: Any, handlers: Any, *args: Any, **kwargs: Any
) -> None:
    kickoff = _limiting_kickoff()
    if kickoff is None:
        await proceed(source, event, handlers, *args, **kwargs)
        return

    async def bounded(handler: Any) -> None:
        active.set(kickoff.activity)
        step = BackgroundStep(kickoff, f"the event handler {_name_of(handler)}")
        await step.arun(proceed, (source, event, frozenset([handler]), *args), kwargs)

    own, others = _split(handlers)
    await asyncio.gather(proceed(source, event, own, *args, **kwargs), *map(bounded, others))
