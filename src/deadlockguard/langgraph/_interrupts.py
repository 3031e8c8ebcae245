"""`interrupt()` as a wait for a person, up to the moment at which the run is parked.

A checkpoint does not say when a question was asked, or that somebody is answering it. So where
there is a `human_timeout`, we keep notes beside it: pending writes under ids that are no task's,
which LangGraph ignores. Checkpoints outlive releases, so the ids and values of notes never change:

- "asked" holds the time of a question and the path of the node that asked it.
- "answered" says that a person's answer or a default has started.
- "person" says that a run has brought an answer. It stands where a default overwrote "answered".
- "reported" says that an overdue question that gets no default has had its incident.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Container
from typing import TYPE_CHECKING, Any

from langgraph.errors import GraphInterrupt

from deadlockguard._core.activity import Activity, within
from deadlockguard._model.policy import UNSET
from deadlockguard._waits import people
from deadlockguard.langgraph import _compat, _dropped
from deadlockguard.langgraph._graph_run import GraphRun
from deadlockguard.langgraph._location import location_of

if TYPE_CHECKING:
    from deadlockguard.langgraph._task_context import Config

NOTE = "__deadlockguard__"


def note_id(subject: str, question: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{NOTE}{subject}{question}"))


def question_of(interrupt_id: str, notes: Container[str], *, is_next: bool = False) -> str:
    """Return the name that notes give to an interrupt's latest question, or to its next one.

    Before LangGraph 1.2, all the questions that one node asks have the same id. The first is known
    by that id, and later ones are numbered.
    """
    number = 0
    while note_id("asked", f"{interrupt_id}#{number + 1}") in notes:
        number += 1
    number += is_next
    return f"{interrupt_id}#{number}" if number else interrupt_id


def note_questions(graph_run: GraphRun, activity: Activity, pause: GraphInterrupt) -> None:
    """Note who asked, as an interrupt leaves each activity on its way to the thread's graph."""
    runner, asked = graph_run.runner, pause.args[0] if pause.args else ()
    if runner is None or not asked:
        return
    for run in activity.run.lineage():
        if isinstance(run.plan, GraphRun):
            for interrupt in asked:
                run.plan.askers.setdefault(interrupt.id, activity)
            if not (run.plan.runner and _compat.is_nested(run.plan.runner)):
                break
    if _compat.is_nested(runner) or activity.work.kind != "node":
        return
    if _compat.checkpoint_of(runner)[0] is None:
        _dropped.lost_interrupt(activity)
    elif graph_run.prepared.times_people:
        for interrupt in asked:
            _note_asked(graph_run, runner, interrupt.id)


def _note_asked(graph_run: GraphRun, runner: _compat.Runner, interrupt_id: str) -> None:
    outermost = graph_run.prepared.location
    location = location_of(graph_run.askers.get(interrupt_id)) or outermost
    was_answered = interrupt_id in _compat.being_answered(runner)
    question = question_of(interrupt_id, _compat.written_keys(runner), is_next=was_answered)
    note = [time.time(), *location.path[len(outermost.path) :]]
    _compat.write_once(runner, note_id("asked", question), (NOTE, note))


def was_swallowed(graph_run: GraphRun, activity: Activity) -> bool:
    """Tell whether a subgraph's interrupt came as far as `activity`, which has now returned."""
    askers = list(graph_run.askers.values())
    return any(asker.run is not activity.run and within(asker, activity) for asker in askers)


def notes_of_answers(runner: _compat.Runner, graph_run: GraphRun) -> list[tuple[Any, ...]]:
    """Return the notes that keep defaults away from the questions that a new run answers."""
    ids = _compat.being_answered(runner)
    if not ids or _compat.is_nested(runner) or not graph_run.prepared.times_people:
        return []
    saver, at = _compat.checkpoint_of(runner)
    questions = [question_of(each, _compat.written_keys(runner)) for each in ids]
    keys = [note_id(subject, each) for each in questions for subject in ("person", "answered")]
    return [(saver, at, [(NOTE, "person")], key) for key in keys]


def save_notes(graph_run: GraphRun) -> None:
    for saver, *note in graph_run.unsaved:
        saver.put_writes(*note)
    graph_run.unsaved = ()


async def asave_notes(graph_run: GraphRun) -> None:
    for saver, *note in graph_run.unsaved:
        await saver.aput_writes(*note)
    graph_run.unsaved = ()


def in_vain(activity: Activity, config: Config, error: BaseException) -> Any:
    """Return UNSET if `error` is no question, or if the run may be parked for it.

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
        runner = run.plan.runner if isinstance(run.plan, GraphRun) else None
        for need in needs:
            if runner and _compat.has_run(runner, need):
                run.ended.setdefault(need, 0)
    return bool(needs)
