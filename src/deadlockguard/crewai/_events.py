"""Sees each event that CrewAI emits inside guarded work, before anything else does.

CrewAI announces everything that it is about to do. An event is therefore progress, and an event of
abandoned work unwinds that work instead of being emitted.
"""

from __future__ import annotations

import concurrent.futures
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from deadlockguard._core import contexts, reporting
from deadlockguard._core.activity import Activity, current, heartbeat
from deadlockguard._cpython import stacks
from deadlockguard._model.incident import Incident, Party
from deadlockguard.crewai import _compat, _kickoffs, _models, _side_work
from deadlockguard.crewai._assignments import Assignment
from deadlockguard.crewai._steps import (
    Kickoff,
    Step,
    is_guarded,
    kickoff_here,
    report_dropped,
    step_around,
)
from deadlockguard.crewai._wrapping import Proceed, cover

_TOKENS = ("llm_stream_chunk", "llm_thinking_chunk")
_STARTS = ("crew_kickoff_started", "flow_started")


def emit(bus: Any, proceed: Proceed, /, source: Any, event: Any, *args: Any, **kwargs: Any) -> Any:
    activity = current()
    if event.type in ("lite_agent_execution_started", "flow_started"):
        _kickoffs.warn_if_bypassed(getattr(source, "original_agent", source))
    if activity is None or not is_guarded():
        return proceed(source, event, *args, **kwargs)
    if not (event.type in _TOKENS and _models.hear_token(event)):
        heartbeat()
    future = proceed(source, event, *args, **kwargs)
    if (step := step_around(Step)) is not None:
        step.events.note(activity, source, event)
    _hear(activity, source, event)
    if future is not None and (kickoff := step_around(Kickoff)) is not None:
        _keep_until_done(kickoff, future)
        if event.type in _STARTS and _compat.has_lost_its_threads(bus):
            _await_in_forked_child(future)
    return future


def _hear(activity: Activity, source: Any, event: Any) -> None:
    if event.type == "llm_call_started":
        cover(source)  # its class may be new, and then its later calls are seen
    elif event.type == "llm_call_completed":
        _models.hear_completion(event)
    elif event.type == "llm_guardrail_completed" and isinstance(activity.work, Assignment):
        activity.work.hear_guardrail(activity, event.success)
    elif event.type == "a2a_delegation_completed" and event.status == "failed":
        fix = "look for the cause in the remote agent's own log."
        report_dropped([activity.name, "a remote agent"], "whose A2A task failed", fix)


def _await_in_forked_child(future: concurrent.futures.Future[Any]) -> None:
    """CrewAI is about to wait for handlers that run on threads which a fork did not copy."""
    if (kickoff := kickoff_here()) is not None:
        name = "CrewAI's event bus, which lost its threads in a fork"
        _side_work.run_bounded(kickoff, name, lambda: concurrent.futures.wait([future]))


def _keep_until_done(kickoff: Kickoff, future: concurrent.futures.Future[Any]) -> None:
    kickoff.unhandled.add(future)
    future.add_done_callback(kickoff.unhandled.discard)


@contextmanager
def watching_handlers(kickoff: Kickoff | None) -> Iterator[None]:
    """In this block CrewAI waits 30 s for its event handlers, and then gives up without a word."""
    waits = kickoff is not None and _compat.waits_for_handlers()
    earlier = list(kickoff.unhandled) if kickoff is not None and waits else []
    yield
    if kickoff is not None and not all(future.done() for future in earlier):
        _report_stuck_handlers(kickoff)


def _report_stuck_handlers(kickoff: Kickoff) -> None:
    root = kickoff.activity
    threads = [t for t, _ in contexts.owners(root) if isinstance(t, int)] if root else []
    stacks_of = [stacks.frames_of(thread) for thread in threads]
    stuck = [f for f in stacks_of if any(x.f_code.co_name == "_call_handlers" for x in f)]
    if not stuck:  # they have only just returned, or are async
        return
    incident = Incident(
        "stall",
        [kickoff.name, "an event handler"],
        detail="which has not returned",
        parties=[Party("an event handler", site=stacks.best_site(frames)) for frames in stuck],
        fix="make the handler return: CrewAI waits for it after every task, and at exit.",
    )
    reporting.report(incident, current())
