"""One run of one graph: what is running in it, and what LangGraph makes the rest wait for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from deadlockguard._core.activity import Activity
from deadlockguard._core.wait_graph import Gate, Vertex, is_running, owner
from deadlockguard.langgraph import _compat

if TYPE_CHECKING:
    from deadlockguard.langgraph._prepared import PreparedGraph


class Nodes(dict[str, Any]):
    """The guarded nodes of one run. A task finds its graph_run through them."""

    graph_run: GraphRun


class GraphRun:
    """The core's `Plan` for a graph. It reads LangGraph's own state, and only when it is asked."""

    #: LangGraph's runner of the current step, from the first task to the end.
    runner: _compat.Runner | None = None
    #: The notes that must be saved before a node starts, as arguments of `put_writes`.
    unsaved: Sequence[tuple[Any, ...]] = ()

    def __init__(self, prepared: PreparedGraph, root: Activity) -> None:
        self.prepared, self.root = prepared, root
        #: By task id, the latest activity of each task in progress.
        self.running: dict[str, Activity] = {}
        #: The tasks that are parked at an interrupt, and the names of the `@task`s seen.
        self.parked: set[str] = set()
        self.called: set[str] = set()
        #: By interrupt id, the node, task or tool that asked, here or in a subgraph.
        self.askers: dict[str, Activity] = {}
        #: By name, the step in which a fallback last gave the result.
        self.fallen: dict[str, int] = {}
        #: The step in which each node ran, for as long as none has come round.
        self._steps: dict[str, int] | None = {} if prepared.is_acyclic else None
        root.run.plan = self

    def close(self) -> None:
        self.runner, self.askers = None, {}

    def runs_once(self, name: str, step: int) -> bool:
        """Note that a node starts. Its code may hold a `Command` that makes a loop after all."""
        steps = self._steps
        if steps is not None and steps.setdefault(name, step) != step:
            self._steps = None
        return self._steps is not None

    def knows(self, name: str) -> bool:
        return name in self.called or name in self.prepared.holders

    def before(self, name: str) -> list[Vertex] | None:
        runner = self.runner
        if runner is None:
            return [] if self.root.over else None
        tasks = _compat.tasks(runner)
        holders = self.prepared.holders.get(name, set())
        ways: list[Vertex] = []
        for task in tasks:
            if task.name == name or task.name in holders:
                way = self._in_this_step(task, name)
                if way is None:
                    return None
                ways += way
        if name in self.called:  # whatever is running may call it again
            callers = [a for running in self._activities() for a in running.family()]
            pending = [t for t in tasks if self._is_pending(t)]
            if not callers or (pending and self.slot() is None):
                return None
            ways += [owner(caller) for caller in callers if is_running(caller)]
        if holders & self.prepared.handlers:  # a handler starts within the step that failed
            return None
        if holders & self._later(tasks):
            if not (barrier := self._barrier(name)).blockers:
                return None
            ways.append(Gate(name, [barrier]))
        return ways

    def _in_this_step(self, task: Any, name: str) -> list[Vertex] | None:
        activity = self.running.get(task.id)
        if activity is None:
            if not self._is_pending(task):
                return []
            slot = self.slot(task.input)
            return None if slot is None else [Gate(name, [slot])]
        if not is_running(activity):  # it is between attempts
            return None
        if task.name == name or activity.work.kind == "router":
            return []
        inner = [child.run.plan for child in list(activity.children) if child.work.kind == "run"]
        plan = inner[0] if inner and task.name in self.prepared.subgraphs else None
        return plan.before(name) if plan is not None and plan.knows(name) else None

    def _is_pending(self, task: Any) -> bool:
        return not task.writes and task.id not in self.running and task.id not in self.parked

    def _later(self, tasks: list[Any]) -> set[str]:
        """The nodes that may start after this step, or when it is resumed."""
        topology = self.prepared.topology
        if not topology.nodes:  # it has no builder to read
            return set(self.prepared.nodes)
        waiting = topology.deferred | {task.name for task in tasks if task.id in self.parked}
        names = {task.name for task in tasks if task.name in self.prepared.nodes}
        return waiting | topology.may_run_after(names | waiting)

    def _activities(self) -> list[Activity]:
        return [activity for activity in list(self.running.values()) if is_running(activity)]

    def _barrier(self, name: str) -> Gate:
        fix = f"{name} cannot start until this step is over. Add an edge from it to what needs it."
        return Gate("step barrier", [owner(a) for a in self._activities()], fix=fix)

    def slot(self, queued: Any = ...) -> Gate | None:
        """What keeps a task from starting, if every slot is taken. `queued` is its input."""
        runner = self.runner
        slots = _compat.slots(runner) if runner else None
        if runner is None or slots is None or len(self.running) < slots:
            return None
        pooled = _compat.pooled(runner)
        holders = [a for task in pooled if (a := self.running.get(task.id)) and is_running(a)]
        if len(holders) < slots or not any(queued is ... or t.input is queued for t in pooled):
            return None
        fix = f"work that waits holds every slot. Set max_concurrency in the config above {slots}."
        label = "max_concurrency" if _compat.max_concurrency(runner) else "pool slot"
        return Gate(label, [owner(holder) for holder in holders], any_of=True, fix=fix)
