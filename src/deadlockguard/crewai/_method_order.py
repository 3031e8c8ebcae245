"""Tells the wait-for graph what a Flow has started and may yet start.

CrewAI runs a Flow as a tree of calls: each method's call also makes those of its listeners, some
at once and some in turn. When every leaf of that tree is inside a method, nothing can start until
one of those methods ends.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from typing import Any, cast

from deadlockguard._core.activity import Activity, is_running
from deadlockguard._core.wait_graph import Gate, Vertex, owner
from deadlockguard._cpython import pools
from deadlockguard._model.topology import Topology
from deadlockguard.crewai import _compat
from deadlockguard.crewai._attached import Guard
from deadlockguard.crewai._steps import Step
from deadlockguard.crewai._topology import read_flow

_TOPOLOGY = "_deadlockguard_topology"


@dataclass(eq=False)
class MethodCall:
    name: str
    parent: MethodCall | None
    children: int = 0
    step: Step | None = None
    is_sync: bool = False

    @property
    def activity(self) -> Activity | None:
        activity = self.step.activity if self.step else None
        return activity if activity is not None and is_running(activity) else None

    def follows_from(self, other: MethodCall) -> bool:
        call = self.parent
        while call is not None and call is not other:
            call = call.parent
        return call is other


call_here: ContextVar[MethodCall | None] = ContextVar("deadlockguard_flow_call", default=None)


def topology_of(flow: Any) -> Topology:
    """A Flow's methods are fixed, so they are read once."""
    notes = _compat.notes(flow)
    if _TOPOLOGY not in notes:
        notes[_TOPOLOGY] = read_flow(flow)
    return cast(Topology, notes[_TOPOLOGY])


class MethodOrder:
    def __init__(self, flow: Any, guard: Guard) -> None:
        self.flow, self.guard = flow, guard
        self.methods: dict[str, Any] = _compat.definition(flow).methods
        routers = [method for method in self.methods.values() if method.router]
        self._feed_routers = {name for r in routers for name in _compat.triggers(r.listen)}
        conditions = (method.listen or method.start for method in self.methods.values())
        self._listened_to = {name for c in conditions for name in _compat.triggers(c)}
        self.topology = topology_of(flow)
        self._loop = asyncio.get_running_loop()
        self._calls: dict[MethodCall, None] = {}
        #: For each method that has ended, what it last raised.
        self.outcomes: dict[str, BaseException | None] = {}
        #: The async methods that were cut short.
        self.cancelled: set[str] = set()
        #: For each label with a listener, this is the method that returned it.
        self.labels: dict[str, str] = {}
        #: The routers that have returned a label without one.
        self.unheard: set[str] = set()
        #: The Flow has been stopped, and no method may start any more.
        self.is_over = False
        self.last_calls: dict[str, MethodCall] = {}

    def routes(self, name: str) -> bool:
        return bool(self.methods[name].router) or name in self._feed_routers

    def note_result(self, name: str, result: object) -> None:
        self.outcomes[name] = None
        label = result.value if isinstance(result, Enum) else result
        if isinstance(label, str) and label in self._listened_to:
            self.labels[label] = name
        elif label is not None and self.methods[name].router:
            self.unheard.add(name)

    def follow(self, name: str, work: Awaitable[Any]) -> Awaitable[Any]:
        """Enter a call in the tree now, although the event loop will start it later."""
        parent = call_here.get()
        call = MethodCall(name, parent if parent in self._calls else None)
        self._calls[call] = None
        self.last_calls[name] = call
        if call.parent is not None:
            call.parent.children += 1
        return self._followed(call, work)

    async def _followed(self, call: MethodCall, work: Awaitable[Any]) -> Any:
        outer = call_here.get()
        call_here.set(call)
        try:
            return await work
        finally:
            call_here.set(outer)
            if call.parent is not None:
                call.parent.children -= 1
            del self._calls[call]

    def knows(self, name: str) -> bool:
        return name in self.methods

    def before(self, name: str) -> list[Vertex] | None:
        leaves = [call for call in list(self._calls) if not call.children]
        running = [(call, activity) for call in leaves if (activity := call.activity)]
        in_pool = [owner(activity) for call, activity in running if call.is_sync]
        queued = [
            call for call in leaves if call.is_sync and not (call.step and call.step.activity)
        ]
        threads = pools.default_pool_size(self._loop)  # on which CrewAI runs sync methods
        is_full = threads is not None and len(in_pool) >= threads
        if is_full and queued and len(running) + len(queued) == len(leaves):
            fix = "make the methods that wait async, so that they hold no thread."
            return [Gate("a pool thread", in_pool, any_of=True, fix=fix)]
        if not running or len(running) < len(leaves):
            return None
        if name in self.outcomes and not self._may_run_again(name, leaves):
            return []
        fix = f"have the method that waits listen to {name} instead."
        blockers = [owner(activity) for _, activity in running]
        return [Gate("method order", blockers, any_of=True, fix=fix)]

    def _may_run_again(self, name: str, leaves: list[MethodCall]) -> bool:
        unfinished = (self.methods.keys() - self.outcomes.keys()) | {call.name for call in leaves}
        return name in self.topology.may_run_after(unfinished | {name})
