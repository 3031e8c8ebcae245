"""A run holds the incidents, values and activities of one invoke, kickoff or block."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast

from deadlockguard._core import clock
from deadlockguard._core.runtime import runtime
from deadlockguard._core.work import PASSED_ON
from deadlockguard._model.usage import Ledger, Usage

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity
    from deadlockguard._core.settings import Settings
    from deadlockguard._core.wait_graph import Vertex, Wait
    from deadlockguard._model.incident import Incident
    from deadlockguard._model.policy import Policy

T = TypeVar("T")


class _OnFirstUse(Generic[T]):
    """This is like `cached_property`, but two threads that race for it get the same object."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, run: object, owner: object = None) -> T:
        return cast(T, self if run is None else vars(run).setdefault(self._name, self._make()))


class Plan(Protocol):
    """What an adapter knows of the work that its run has yet to start.

    Both methods are called under the mutex, from any thread: they must not block or run user code.
    """

    def knows(self, name: str) -> bool:
        """Tell whether this run, or one nested in it, would start an activity called `name`."""

    def before(self, name: str) -> list[Vertex] | None:
        """Return, for each way that `name` may yet start, what must finish first.

        The list is empty if it will never start again, and None if nothing is in its way.
        """


class Run:
    """One invoke, kickoff, `with run()` block or outermost guarded call.

    - `incidents` holds those of the run and of all that it started.
    - `usage` counts its model calls, their tokens and their cost.
    - `needs_review` is true once a default has answered in place of a person.
    - `labels` are copied into each of its incidents.
    """

    # Most runs are one short call, so whatever they may not need starts as a class attribute.
    name: str
    incidents: _OnFirstUse[list[Incident]] = _OnFirstUse(list)
    needs_review = False
    labels: Mapping[str, Any] = MappingProxyType({})

    #: By name, these are the activities in progress here or in a nested run.
    members: _OnFirstUse[dict[str, dict[Activity, None]]] = _OnFirstUse(dict)
    #: By name, this is the caller of the last activity to end. A task is held weakly.
    ended: _OnFirstUse[dict[str, int | weakref.ReferenceType[Any]]] = _OnFirstUse(dict)
    ledger: _OnFirstUse[Ledger] = _OnFirstUse(Ledger)
    _yet_to_return: _OnFirstUse[set[str]] = _OnFirstUse(set)
    _parts: _OnFirstUse[dict[type, Any]] = _OnFirstUse(dict)
    #: This is the `Work.identity` of the graph, crew or Flow around its activities.
    identity: str | None = None
    on_incident: Callable[[Incident], object] | None = None
    plan: Plan | None = None
    #: An enclosing graph passes these limits on to this run's leaves.
    inherited: Policy | None = None
    #: A run around this one has a `run_timeout` but stays on its thread, so leaves must move.
    bounded = False
    #: The loop detector keeps its state here.
    laps: Any = None
    #: For each stuck orchestrator, this is its stand-in's turns, and `inherited` before the first.
    stand_ins: dict[str, tuple[int, Policy | None]] | None = None
    #: These are the values provided in this run itself, and those provided in runs nested in it.
    values: dict[str, Any] | None = None
    nested_values: dict[str, Any] | None = None
    #: By name, these are the activities whose latest result came from a fallback.
    fallbacks: dict[str, Incident] | None = None
    #: By label, these waits may be decided when an activity here ends or a value is provided.
    expecting: dict[str, dict[Wait, None]] | None = None

    def __init__(self, root: Activity, parent: Run | None, settings: Settings | None) -> None:
        self.name = root.name
        self.root, self.parent, self.settings = root, parent, settings
        if parent is not None:
            self.inherited, self.bounded = parent._passed_on(), parent.bounded
            self.identity = parent.identity
        if settings is not None:
            self.on_incident = settings.on_incident
            self.identity = root.work.identity or root.work.title or self.identity
            self.bounded |= settings.run_timeout is not None and root.work.policy.in_place

    @property
    def usage(self) -> Usage:
        return self.ledger.usage()

    @property
    def is_block(self) -> bool:
        return self.root.work.kind == "block"

    def _passed_on(self) -> Policy | None:
        if self.settings is None or not any(map(self.settings.policy.sets, PASSED_ON)):
            return self.inherited
        limits = self.settings.policy.only(*PASSED_ON)
        return limits if self.inherited is None else limits.over(self.inherited)

    def part(self, kind: type[T]) -> T:
        """Return a feature's state for this run, which is made by calling `kind` when needed."""
        found: T | None = self._parts.get(kind)
        return self._parts.setdefault(kind, kind()) if found is None else found

    def with_root(self, failed: Activity, successor: Activity) -> Run:
        """Let a fresh attempt take the place of one that may have been the root."""
        if self.root is failed:
            self.root = successor
        return self

    def add(self, activity: Activity) -> None:
        run: Run | None = self
        while run is not None:
            run.members.setdefault(activity.name, {})[activity] = None
            run = run.parent

    def remove(self, activity: Activity) -> None:
        caller = activity.caller
        held = caller if isinstance(caller, int) else weakref.ref(caller)
        run: Run | None = self
        while run is not None:
            run.ended[activity.name] = held
            run.members.get(activity.name, {}).pop(activity, None)
            if run.expecting:
                # By then the framework has started whatever follows.
                soon = runtime.runs_to_review[run] = clock.now() + 0.01
                runtime.watchdog.wake_by(soon)
            run = run.parent

    def mark_fallback(self, name: str, incident: Incident, *, is_running: bool = False) -> None:
        """Note that a fallback gave the latest result of `name`.

        With `is_running`, it is the result that the activity of that name is about to return.
        """
        if is_running:
            self._yet_to_return.add(name)
        for run in self.lineage():
            run.fallbacks = run.fallbacks or {}
            run.fallbacks[name] = incident

    def forget_fallback(self, name: str) -> None:
        """Note that a real result of `name` has taken the place of any fallback's."""
        if self.fallbacks and name in self._yet_to_return:
            self._yet_to_return.discard(name)
            return
        for run in self.lineage():
            if run.fallbacks:
                run.fallbacks.pop(name, None)

    def lineage(self) -> Iterator[Run]:
        """Yield this run and those around it, innermost first."""
        run: Run | None = self
        while run is not None:
            yield run
            run = run.parent

    def __repr__(self) -> str:
        return f"<Run {self.name!r}, {len(self.incidents)} incidents>"
