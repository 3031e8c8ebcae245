"""Finds the threads that are parked at an interrupt for too long, and gives their defaults."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.types import Command, Interrupt, StateSnapshot

from deadlockguard._api.guarding import SwitchedOff
from deadlockguard._core import reporting, run_blocks
from deadlockguard._core.activity import current
from deadlockguard._core.runtime import runtime
from deadlockguard._core.work import Work
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import DEFAULT, UNSET, Mode, Policy
from deadlockguard._waits import people
from deadlockguard.langgraph import _compat, _outline
from deadlockguard.langgraph._identity import UNNAMED, identity_of_unnamed
from deadlockguard.langgraph._interrupts import note_id, question_of
from deadlockguard.langgraph._location import Location
from deadlockguard.langgraph._marks import mark_once, notes_of
from deadlockguard.langgraph._parked import parked_threads
from deadlockguard.langgraph._saver_io import AsyncIO, SaverIO, SyncIO, finish
from deadlockguard.langgraph._start import outermost_location
from deadlockguard.langgraph._wrapping import GUARD


@dataclass
class Overdue:
    """One interrupt that has had no answer within its `human_timeout`.

    `resumed` says whether this call gave its default. If so, `result` is what the run returned,
    or `error` what it raised.
    """

    thread_id: str
    node: str
    interrupt: Interrupt
    waited: float
    policy: Policy = field(repr=False)
    resumed: bool = False
    result: Any = None
    error: Exception | None = None
    incident: Incident | None = None


def resume_overdue(app: Any, config: Any = None, **options: Any) -> list[Overdue]:
    """List the overdue interrupts of a guarded graph, and resume those that have a default.

    `config` and `options`, such as `context`, go to `invoke`. A `thread_id` limits the search.
    """
    if _is_off(app):
        return []
    sweep = _Sweep(app, config, SyncIO)
    for thread_id in finish(sweep.threads()):
        if won := finish(sweep.claim(thread_id)):
            with sweep.run(thread_id):
                finish(sweep.resume(thread_id, won, options))
    return sweep.found


async def aresume_overdue(app: Any, config: Any = None, **options: Any) -> list[Overdue]:
    """`resume_overdue`, for an async checkpointer or graph."""
    if _is_off(app):
        return []
    sweep = _Sweep(app, config, AsyncIO)
    for thread_id in await sweep.threads():
        if won := await sweep.claim(thread_id):
            async with sweep.run(thread_id):
                await sweep.resume(thread_id, won, options)
    return sweep.found


def _is_off(app: Any) -> bool:
    """`guard` has then left the graph unguarded, which must not make a scheduler fail."""
    runtime.read_environment()
    is_unguarded = runtime.installed is None and not hasattr(app, GUARD)
    return runtime.mode() == "off" or (is_unguarded and app in runtime.part(SwitchedOff))


class _Sweep:
    """The steps of one call of `resume_overdue` or `aresume_overdue`."""

    def __init__(self, app: Any, config: Any, io: type[SaverIO]) -> None:
        own, saver = getattr(app, GUARD, None), getattr(app, "checkpointer", None)
        location: Location | None = outermost_location(own, runtime.installed, None)
        if location is None or not isinstance(saver, BaseCheckpointSaver):
            raise TypeError(
                "Overdue interrupts are found in a guarded graph that has a checkpointer: give "
                "guard(builder.compile(checkpointer=...), human_timeout=...)."
            )
        self._app, self._io = app, io(saver)
        self._location, self._config = location, config or {}
        self._places = {place.path: place.work for place in _outline.entries(app, location)}
        self.found: list[Overdue] = []

    async def threads(self) -> list[str]:
        only = self._config.get("configurable", {}).get("thread_id")
        return await parked_threads(self._io) if only is None else [str(only)]

    async def claim(self, thread_id: str) -> list[Overdue]:
        """Return the thread's overdue interrupts that no other call has dealt with, or will."""
        thread = {"configurable": {"thread_id": thread_id}}
        saved = await self._io.call(self._io.saver, "get_tuple", thread)
        if saved is None:
            return []
        due = self._due(saved, await self._io.call(self._app, "get_state", thread, subgraphs=True))
        self.found += due
        notes = notes_of(saved)
        questions = [(item, question_of(item.interrupt.id, notes)) for item in due]
        marks = {_mark(item, asked): note_id("person", asked) for item, asked in questions}
        if marks.keys() <= notes.keys():
            return []
        won = await mark_once(self._io, saved, marks)
        return [item for item, asked in questions if _mark(item, asked) in won]

    def run(self, thread_id: str) -> Any:
        name, on_incident = self._app.get_name(), self._location.settings.on_incident
        graph = identity_of_unnamed(self._app) if name == UNNAMED else name
        labels = {"graph": graph, "thread_id": thread_id}
        return run_blocks.run(name, on_incident=on_incident, labels=labels)

    async def resume(self, thread_id: str, won: list[Overdue], options: dict[str, Any]) -> None:
        for item in won:
            _record(item)
        answered = list(filter(_gets_default, won))
        if not answered:
            return
        answers: Command[Any] = Command(
            resume={item.interrupt.id: item.policy.person.default for item in answered}
        )
        config = self._config | {
            "configurable": self._config.get("configurable", {}) | {"thread_id": thread_id},
            "metadata": self._config.get("metadata", {}) | {"needs_review": True},
        }
        result = error = None
        try:
            result = await self._io.call(self._app, "invoke", answers, config, **options)
        except Exception as raised:  # One thread's failure must not hold up the rest.
            error = raised
        for item in answered:
            item.resumed, item.result, item.error = True, result, error

    def _due(self, saved: CheckpointTuple, state: StateSnapshot) -> list[Overdue]:
        due, notes = [], notes_of(saved)
        began = datetime.fromisoformat(saved.checkpoint["ts"]).timestamp()
        for path, interrupt in dict(_questions(state, (), _asking_again(saved))).values():
            question = question_of(interrupt.id, notes)
            # Without a note, the time is that of the step in which it was asked.
            asked, *asker = notes.get(note_id("asked", question)) or (began, *path)
            policy, waited = self._policy(tuple(asker)), time.time() - asked
            is_open = note_id("answered", question) not in notes
            is_late = policy.human_timeout and waited >= policy.human_timeout
            if is_open and is_late and _mode(policy) != "off":
                thread_id = saved.config["configurable"]["thread_id"]
                due.append(Overdue(thread_id, "/".join(asker), interrupt, waited, policy))
        return due

    def _policy(self, path: tuple[str, ...]) -> Policy:
        """The node's own policy wins, then those of the nodes around it, then the graph's."""
        own, wide = DEFAULT, self._location.settings.policy
        for end in range(1, len(path) + 1):
            if work := self._places.get(path[:end]):
                own, wide = work.own.over(own), work.location.settings.policy.over(wide)
        return own.over(wide)


def _asking_again(saved: CheckpointTuple) -> set[str]:
    """Return the tasks that have had an answer and written nothing since but another question.

    Before LangGraph 1.2, a thread's state shows these as finished.
    """
    channels = defaultdict(set)
    for task_id, channel, _ in saved.pending_writes or ():
        channels[task_id].add(channel)
    asking = {_compat.INTERRUPT, _compat.RESUME}
    return {task_id for task_id, written in channels.items() if written == asking}


def _questions(
    state: StateSnapshot, above: tuple[str, ...], asking_again: set[str]
) -> Iterator[tuple[str, tuple[tuple[str, ...], Interrupt]]]:
    """Yield each open interrupt by its id, with the path of the node that asked it."""
    for task in state.tasks:
        path = (*above, task.name)
        if task.name in state.next or task.result is None or task.id in asking_again:
            yield from ((each.id, (path, each)) for each in task.interrupts)
            if isinstance(task.state, StateSnapshot):
                yield from _questions(task.state, path, asking_again)


def _mode(policy: Policy) -> Mode:
    return runtime.mode(policy.mode if policy.sets("mode") else None)


def _gets_default(item: Overdue) -> bool:
    return item.policy.person.default is not UNSET and _mode(item.policy) == "enforce"


def _mark(item: Overdue, question: str) -> str:
    return note_id("answered" if _gets_default(item) else "reported", question)


def _record(item: Overdue) -> None:
    name = item.node.rpartition("/")[2]
    if _mode(item.policy) == "observe" and item.policy.person.default is not UNSET:
        with run_blocks.Block(Work(name, "block", Policy(mode="observe")), None, {}):
            item.incident = people.unanswered(name, item.policy, item.waited, current())
        return
    item.incident = people.unanswered(name, item.policy, item.waited, current())
    if not _gets_default(item):  # The thread stays parked, and a person may still answer.
        item.incident.victim, item.incident.steps, item.incident.would_have = None, [], None
        reporting.publish(item.incident)
