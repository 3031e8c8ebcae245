"""Finds the threads that are parked at an interrupt for too long, and gives their defaults."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.types import Command, Interrupt, StateSnapshot

from deadlockguard._core import reporting, run_blocks
from deadlockguard._core.activity import current
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import DEFAULT, UNSET, Policy
from deadlockguard._waits import people
from deadlockguard.langgraph import _compat, _outline
from deadlockguard.langgraph._interrupts import NOTE, note_id
from deadlockguard.langgraph._scopes import Scope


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
    sweep = _Sweep(app, config)
    for checkpoint in app.checkpointer.list(sweep.among):
        sweep.see(checkpoint)
    for thread in sweep.parked():
        saved = app.checkpointer.get_tuple(thread)
        due = sweep.due(saved, app.get_state(thread, subgraphs=True))
        for claim in sweep.claims(saved, due):
            app.checkpointer.put_writes(*claim)
        won = sweep.won(app.checkpointer.get_tuple(thread), due)
        with run_blocks.run(app.get_name(), on_incident=sweep.on_incident):
            if answers := _answers(won):
                try:
                    _resumed(won, app.invoke(answers, sweep.config_of(thread), **options))
                except Exception as error:  # one thread's failure must not hold up the rest
                    _resumed(won, error=error)
    return sweep.found


async def aresume_overdue(app: Any, config: Any = None, **options: Any) -> list[Overdue]:
    """`resume_overdue`, for an async checkpointer or graph."""
    sweep = _Sweep(app, config)
    async for checkpoint in app.checkpointer.alist(sweep.among):
        sweep.see(checkpoint)
    for thread in sweep.parked():
        saved = await app.checkpointer.aget_tuple(thread)
        due = sweep.due(saved, await app.aget_state(thread, subgraphs=True))
        for claim in sweep.claims(saved, due):
            await app.checkpointer.aput_writes(*claim)
        won = sweep.won(await app.checkpointer.aget_tuple(thread), due)
        async with run_blocks.run(app.get_name(), on_incident=sweep.on_incident):
            if answers := _answers(won):
                try:
                    _resumed(won, await app.ainvoke(answers, sweep.config_of(thread), **options))
                except Exception as error:
                    _resumed(won, error=error)
    return sweep.found


class _Sweep:
    """One call's decisions, apart from its sync or async input and output."""

    def __init__(self, app: Any, config: Any) -> None:
        scope: Scope | None = getattr(app, _outline.GUARD, None)
        if scope is None or not isinstance(app.checkpointer, BaseCheckpointSaver):
            raise TypeError(
                "Overdue interrupts are found in a guarded graph that has a checkpointer: give "
                "guard(builder.compile(checkpointer=...), human_timeout=...)."
            )
        self._scope, self._config, self._token = scope, config or {}, uuid.uuid4().hex
        self._places = {place.path: place.work for place in _outline.places(app, scope)}
        self._latest: dict[str, tuple[str, bool]] = {}
        thread_id = self._config.get("configurable", {}).get("thread_id")
        self.among = None if thread_id is None else _thread(thread_id)
        self.on_incident = scope.settings.on_incident
        self.found: list[Overdue] = []

    def see(self, checkpoint: CheckpointTuple) -> None:
        at = checkpoint.config["configurable"]
        latest = self._latest.get(at["thread_id"], ("", False))[0]
        if not at.get("checkpoint_ns") and at["checkpoint_id"] > latest:
            asks = any(write[1] == _compat.INTERRUPT for write in checkpoint.pending_writes or ())
            self._latest[at["thread_id"]] = at["checkpoint_id"], asks

    def parked(self) -> list[Any]:
        return [_thread(thread_id) for thread_id, (_, asks) in self._latest.items() if asks]

    def due(self, saved: CheckpointTuple | None, state: StateSnapshot) -> list[Overdue]:
        if saved is None:
            return []
        due, notes = [], _notes(saved)
        began = datetime.fromisoformat(saved.checkpoint["ts"]).timestamp()
        for path, interrupt in dict(_questions(state, ())).values():
            # Without a note, the time is that of the step in which it was asked.
            asked, *asker = notes.get(note_id("asked", interrupt.id)) or (began, *path)
            policy, waited = self._policy(tuple(asker)), time.time() - asked
            is_open = note_id("answered", interrupt.id) not in notes
            if is_open and policy.human_timeout and waited >= policy.human_timeout:
                thread_id = saved.config["configurable"]["thread_id"]
                due.append(Overdue(thread_id, "/".join(asker), interrupt, waited, policy))
        self.found += due
        return due

    def _policy(self, path: tuple[str, ...]) -> Policy:
        """The node's own, then those of the nodes around it, and only then the whole graph's."""
        own, wide = DEFAULT, self._scope.settings.policy
        for end in range(1, len(path) + 1):
            if work := self._places.get(path[:end]):
                own, wide = work.own.over(own), work.scope.settings.policy.over(wide)
        return own.over(wide)

    def claims(self, saved: Any, due: list[Overdue]) -> list[tuple[Any, ...]]:
        return [(saved.config, [(NOTE, self._token)], _claim_id(item)) for item in due]

    def won(self, saved: CheckpointTuple | None, due: list[Overdue]) -> list[Overdue]:
        """Those that no earlier call has dealt with, here or in another process."""
        notes = _notes(saved) if saved else {}
        return [item for item in due if notes.get(_claim_id(item)) == self._token]

    def config_of(self, thread: Any) -> Any:
        configurable = self._config.get("configurable", {}) | thread["configurable"]
        metadata = self._config.get("metadata", {}) | {"needs_review": True}
        return {**self._config, "configurable": configurable, "metadata": metadata}


def _thread(thread_id: str) -> Any:
    return {"configurable": {"thread_id": thread_id}}


def _notes(saved: CheckpointTuple) -> dict[str, Any]:
    return {key: value for key, to, value in saved.pending_writes or () if to == NOTE}


def _questions(
    state: StateSnapshot, above: tuple[str, ...]
) -> Iterator[tuple[str, tuple[tuple[str, ...], Interrupt]]]:
    """By id, the open interrupts with the nodes that they came through, the asking one last."""
    for task in state.tasks:
        path = (*above, task.name)
        if task.name in state.next or task.result is None:
            yield from ((each.id, (path, each)) for each in task.interrupts)
            if isinstance(task.state, StateSnapshot):
                yield from _questions(task.state, path)


def _has_default(item: Overdue) -> bool:
    return item.policy.person.default is not UNSET


def _claim_id(item: Overdue) -> str:
    return note_id("answered" if _has_default(item) else "reported", item.interrupt.id)


def _answers(won: list[Overdue]) -> Command[Any] | None:
    """Record each one's incident, and return the command that gives the defaults."""
    for item in won:
        name = item.node.rpartition("/")[2]
        item.incident = people.unanswered(name, item.policy, item.waited, current())
        if not _has_default(item):  # it stays parked, and a person may still answer
            item.incident.victim, item.incident.steps = None, []
            reporting.publish(item.incident)
    defaults = {item.interrupt.id: item.policy.person.default for item in filter(_has_default, won)}
    return Command(resume=defaults) if defaults else None


def _resumed(won: list[Overdue], result: Any = None, error: Exception | None = None) -> None:
    for item in filter(_has_default, won):
        item.resumed, item.result, item.error = True, result, error
