"""A run: the incidents, values and activities of one invoke, kickoff or block."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast

from deadlockguard._core.work import PASSED_ON

if TYPE_CHECKING:
    from weakref import ReferenceType

    from deadlockguard._core.activity import Activity
    from deadlockguard._core.settings import Settings
    from deadlockguard._core.wait_graph import Vertex, Wait
    from deadlockguard._model.incident import Incident
    from deadlockguard._model.policy import Policy


T = TypeVar("T")

#: The runs in which an activity has ended, each with when to review its `expecting` waits.
stirred: dict[Run, float] = {}


class _OnFirstUse(Generic[T]):
    """Like `cached_property`, but two threads that race for it get the same object."""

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
        """Whether this run, or one nested in it, is what would start an activity called `name`."""

    def before(self, name: str) -> list[Vertex] | None:
        """For each way that `name` may yet start, what must finish first.

        Empty if it will never start again. None if nothing is known to be in its way.
        """


class Run:
    """One invoke, kickoff, `with run()` block or outermost guarded call.

    `incidents` holds those of the run and of all that it started. `needs_review` is true once a
    default has answered in place of a person. The rest is for the guard.
    """

    # Most runs are one short call, so whatever they may not need starts as a class attribute.
    incidents: _OnFirstUse[list[Incident]] = _OnFirstUse(list)
    needs_review = False
    #: By name, the activities in progress here or in a nested run.
    members: _OnFirstUse[dict[str, dict[Activity, None]]] = _OnFirstUse(dict)
    #: By name, the strand that called the last activity to end. A task would keep its result.
    ended: _OnFirstUse[dict[str, int | ReferenceType[Any]]] = _OnFirstUse(dict)
    is_block = False
    on_incident: Callable[[Incident], object] | None = None
    plan: Plan | None = None
    #: The limits that an enclosing graph passes on to this run's leaves.
    lent: Policy | None = None
    #: Whether this run, or one around it, has a `run_timeout`.
    bounded = False
    #: The loop detector's state.
    laps: Any = None
    #: How many turns each stuck orchestrator's stand-in has taken, and `lent` before the first.
    stand_ins: dict[str, tuple[int, Policy | None]] | None = None
    #: The values provided in this run itself, and those provided in runs nested in it.
    values: dict[str, Any] | None = None
    lifted: dict[str, Any] | None = None
    #: By name, the activities whose latest result came from a fallback.
    fallbacks: dict[str, Incident] | None = None
    #: By label, waits that may be decided when an activity here ends or a value is provided.
    expecting: dict[str, dict[Wait, None]] | None = None

    def __init__(self, root: Activity, parent: Run | None, settings: Settings | None) -> None:
        self.name: str = root.name
        self.root, self.parent, self.settings = root, parent, settings
        if parent is not None:
            self.lent, self.bounded = parent._passed_on(), parent.bounded
        if settings is not None:
            self.on_incident = settings.on_incident
            self.bounded |= settings.run_timeout is not None and root.work.policy.in_place

    def _passed_on(self) -> Policy | None:
        if self.settings is None or not any(map(self.settings.policy.sets, PASSED_ON)):
            return self.lent
        limits = self.settings.policy.only(*PASSED_ON)
        return limits if self.lent is None else limits.over(self.lent)

    def forget_fallback(self, name: str) -> None:
        """A real result of `name` has taken the place of any fallback's."""
        for run in self.lineage():
            if run.fallbacks:
                run.fallbacks.pop(name, None)

    def lineage(self) -> Iterator[Run]:
        """This run and those around it, innermost first."""
        run: Run | None = self
        while run is not None:
            yield run
            run = run.parent

    def __repr__(self) -> str:
        return f"<Run {self.name!r}, {len(self.incidents)} incidents>"
