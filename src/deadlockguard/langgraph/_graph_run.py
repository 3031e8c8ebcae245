"""One run of one graph: what is running in it, and what LangGraph makes the rest wait for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from deadlockguard._core.activity import Activity, active, is_running
from deadlockguard._core.runtime import runtime
from deadlockguard._core.wait_graph import Gate, Vertex, owner
from deadlockguard._cpython import pools
from deadlockguard._model.incident import Incident
from deadlockguard.errors import Abandoned, GuardError
from deadlockguard.langgraph import _compat

if TYPE_CHECKING:
    from deadlockguard.langgraph._prepared import PreparedGraph


#: A pending write to this channel, which LangGraph ignores, lists the results that fallbacks gave.
FALLBACKS = "__deadlockguard_fallbacks__"
_BEFORE_EVERY_STEP = -2


class Nodes(dict[str, Any]):
    """The guarded nodes of one run. This class marks the copy of a graph that is running."""


def current_graph_run() -> GraphRun:
    """Return the run to which a task that is starting belongs, or unwind if that was stopped."""
    caller = active.get()
    if caller is not None and caller.fenced:
        raise Abandoned
    run = caller.run if caller is not None else None
    while run is not None and type(run.plan) is not GraphRun:
        run = run.parent
    if run is None:
        raise GuardError("A node of a guarded graph was started without the context of its run.")
    return run.plan  # type: ignore[return-value]


class GraphRun:
    """The core's `Plan` for a graph. It reads LangGraph's own state, and only when it is asked."""

    #: This is LangGraph's runner of the current step, from the first task to the end.
    runner: _compat.Runner | None = None
    #: These notes must be saved before a node starts. Each is the arguments of `put_writes`.
    unsaved: Sequence[tuple[Any, ...]] = ()
    #: If the thread's last turn broke off, these are the pending writes of its last step.
    unfinished: Sequence[tuple[str, str, Any]] | None = None
    _has_read_checkpoint = False

    def __init__(self, prepared: PreparedGraph, root: Activity, resumes: bool) -> None:
        self.prepared, self.root, self._resumes = prepared, root, resumes
        #: This maps the id of each task in progress to its latest activity.
        self.running: dict[str, Activity] = {}
        #: These are the ids of the tasks that are parked at an interrupt.
        self.parked: set[str] = set()
        #: These are the names of the `@task`s that have been called.
        self.called: set[str] = set()
        #: This maps an interrupt's id to the node, task or tool that asked, here or in a subgraph.
        self.askers: dict[str, Activity] = {}
        #: This maps a name to the step in which a fallback last gave its result.
        self.fallen: dict[str, int] = {}
        #: This maps each node to the step in which it ran, for as long as none has come round.
        self._steps: dict[str, int] | None = {} if prepared.is_acyclic else None
        root.run.plan = self

    def note_checkpoint(self, saved: Any) -> None:
        """Learn from the checkpoint that the run starts with how the last run ended."""
        if saved is not None and not self._has_read_checkpoint:
            triggers = {_compat.SENDS, *self.prepared.graph.trigger_to_nodes}
            has_next = not triggers.isdisjoint(saved.checkpoint.get("updated_channels") or ())
            writes = list(saved.pending_writes or ())
            kinds = {channel for _, channel, _ in writes}
            is_parked = kinds & {_compat.INTERRUPT, _compat.RESUME, _compat.ERROR} == {
                _compat.INTERRUPT
            }
            self.unfinished = writes if has_next and not is_parked else None
            if self._resumes:
                self._recall_fallbacks(writes)
        self._has_read_checkpoint = True

    def _recall_fallbacks(self, writes: list[tuple[str, str, Any]]) -> None:
        for name in {name for _, to, names in writes if to == FALLBACKS for name in names}:
            self.root.run.mark_fallback(name, Incident("timeout", [name], detail="before a resume"))
            self.fallen[name] = _BEFORE_EVERY_STEP

    def close(self) -> None:
        self.runner, self.unfinished, self.askers = None, None, {}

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
        if name in self.called:  # Whatever is running may call it again.
            callers = [a for running in self._activities() for a in running.family()]
            pending = [t for t in tasks if self._is_pending(t)]
            if not callers or (pending and self.slot() is None):
                return None
            ways += [owner(caller) for caller in callers if is_running(caller)]
        if holders & self.prepared.handlers:  # A handler starts within the step that failed.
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
        if not is_running(activity):  # It is between attempts.
            return None
        if task.name == name or activity.work.kind == "router":
            return []
        inner = [child.run.plan for child in list(activity.children) if child.work.kind == "run"]
        plan = inner[0] if inner and task.name in self.prepared.subgraphs else None
        return plan.before(name) if plan is not None and plan.knows(name) else None

    def _is_pending(self, task: Any) -> bool:
        return not task.writes and task.id not in self.running and task.id not in self.parked

    def _later(self, tasks: list[Any]) -> set[str]:
        """Return the nodes that may start after this step, or when it is resumed."""
        topology = self.prepared.topology
        if not topology.nodes:  # It has no builder to read.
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
        """Return what keeps the task with the input `queued` waiting, if every slot is taken."""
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

    def executor_thread(self) -> Gate | None:
        """Return what keeps a sync function waiting, if guarded work fills the loop's executor."""
        loop = _compat.event_loop(self.runner) if self.runner else None
        size = pools.default_pool_size(loop) if loop else None
        if loop is None or size is None:
            return None
        threads = list(getattr(pools.default_pool(loop), "_threads", ()))
        found = [runtime.innermost.get(thread.ident) for thread in threads]
        holders = [holder for holder in found if holder is not None and is_running(holder)]
        if len(holders) < size:
            return None
        fix = (
            "sync code that waits holds every thread of the event loop's executor. Make the "
            f"callers async, or give set_default_executor a pool of more than {size} threads."
        )
        return Gate("pool slot", [owner(holder) for holder in holders], any_of=True, fix=fix)
