"""`interrupt()` as a wait for a person, up to the moment at which the run is parked.

A checkpoint does not say when a question was asked, or that somebody is answering it. So where
there is a `human_timeout`, we keep notes beside it: pending writes under ids that are no task's,
which LangGraph ignores. A checkpointer keeps the first write under an id, so a note is also a lock.
"""

from __future__ import annotations

import time
import uuid
from typing import TYPE_CHECKING, Any

from langgraph.errors import GraphInterrupt

from deadlockguard._core.activity import Activity, within
from deadlockguard._model.policy import UNSET
from deadlockguard._waits import people
from deadlockguard.langgraph import _compat, _dropped
from deadlockguard.langgraph._schedule import Schedule
from deadlockguard.langgraph._scopes import scope_around

if TYPE_CHECKING:
    from deadlockguard.langgraph._visits import Config

NOTE = "__deadlockguard__"


def note_id(subject: str, interrupt_id: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{NOTE}{subject}{interrupt_id}"))


def note_questions(schedule: Schedule, activity: Activity, pause: GraphInterrupt) -> None:
    """An interrupt passes through each activity from its own to a node of the thread's graph."""
    runner, asked = schedule.runner, pause.args[0] if pause.args else ()
    if runner is None or not asked:
        return
    for run in activity.run.lineage():
        if isinstance(run.plan, Schedule):
            for interrupt in asked:
                run.plan.askers.setdefault(interrupt.id, activity)
            if not (run.plan.runner and _compat.is_nested(run.plan.runner)):
                break
    if _compat.is_nested(runner) or activity.work.kind != "node":
        return
    if _compat.checkpoint_of(runner)[0] is None:
        _dropped.lost_interrupt(activity)
    elif schedule.level.times_people:
        for interrupt in asked:
            scope = scope_around(schedule.askers.get(interrupt.id)) or schedule.level.scope
            path = scope.path[len(schedule.level.scope.path) :]
            _compat.write_once(runner, note_id("asked", interrupt.id), (NOTE, [time.time(), *path]))


def was_swallowed(schedule: Schedule, activity: Activity) -> bool:
    """Whether a subgraph's interrupt came as far as `activity`, which has now returned."""
    askers = list(schedule.askers.values())
    return any(asker.run is not activity.run and within(asker, activity) for asker in askers)


def notes_of_answers(runner: _compat.Runner, schedule: Schedule) -> list[tuple[Any, ...]]:
    """A run starts. If it brings a person's answers, no default may be given for them as well."""
    ids = _compat.being_answered(runner)
    if not ids or _compat.is_nested(runner) or not schedule.level.times_people:
        return []
    saver, at = _compat.checkpoint_of(runner)
    return [(saver, at, [(NOTE, "person")], note_id("answered", each)) for each in ids]


def save_notes(schedule: Schedule) -> None:
    for saver, *note in schedule.unsaved:
        saver.put_writes(*note)
    schedule.unsaved = ()


async def asave_notes(schedule: Schedule) -> None:
    for saver, *note in schedule.unsaved:
        await saver.aput_writes(*note)
    schedule.unsaved = ()


def in_vain(activity: Activity, config: Config, error: BaseException) -> Any:
    """UNSET if `error` is no question, or if the run may be parked for it.

    But if the person needs what cannot be made while it is parked, that is a deadlock, and this
    returns their default or raises.
    """
    return people.ask(_park) if _has_needs(activity, config, error) else UNSET


async def ain_vain(activity: Activity, config: Config, error: BaseException) -> Any:
    return await people.aask(_park) if _has_needs(activity, config, error) else UNSET


def _park(still_wanted: object) -> Any:
    return UNSET


def _has_needs(activity: Activity, config: Config, error: BaseException) -> bool:
    asked, answered = _compat.questions(config["configurable"])
    is_own_question = isinstance(error, GraphInterrupt) and asked > answered
    needs = people.policy_here().person.needs if is_own_question else ()
    for run in activity.run.lineage() if needs else ():
        runner = run.plan.runner if isinstance(run.plan, Schedule) else None
        for need in needs:
            if runner and _compat.has_run(runner, need):
                run.ended.setdefault(need, 0)
    return bool(needs)
