"""A place in a guarded graph, which decides the policy of whatever runs there."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from deadlockguard._core.activity import Activity
from deadlockguard._core.settings import Settings
from deadlockguard._core.work import Work
from deadlockguard._model.policy import DEFAULT, Policy

#: The most parts of a path that are kept. An agent that calls itself has no end of them.
_DEEPEST = 12


@dataclass(frozen=True)
class Location:
    """`guards` are the settings of the guarded graphs around it, innermost first.

    `routes`: what runs here makes a result that decides a route.
    `prepared`: the guarded nodes of each graph met so far, shared by the whole outermost graph.
    """

    guards: tuple[Settings, ...]
    path: tuple[str, ...] = ()
    routes: bool = False
    prepared: dict[Any, Any] = field(default_factory=dict, compare=False)

    @property
    def settings(self) -> Settings:
        return self.guards[0]

    def inside(self, name: str, *, routes: bool = False) -> Location:
        return Location(self.guards, (*self.path, name)[-_DEEPEST:], routes, self.prepared)

    def under(self, settings: Settings) -> Location:
        """The location of a graph with a guard of its own that runs here."""
        others = (guard for guard in self.guards if guard is not settings)
        return replace(self, guards=(settings, *others))

    def own(self, endpoint: Work | None = None) -> Policy:
        """The policy given to this place alone, by its decorator and by `per`."""
        policy = DEFAULT if endpoint is None else endpoint.own
        for guard in self.guards:
            if guard.per:
                policy = guard.own(*keys_of(self.path), decorator=policy)
        return policy

    def __deepcopy__(self, memo: object) -> Location:
        return self


def keys_of(path: tuple[str, ...]) -> list[str]:
    """The `per` keys that name a place, from its bare name to its whole path."""
    return ["/".join(path[start:]) for start in reversed(range(len(path)))]


def location_of(activity: Activity | None) -> Location | None:
    """The location of the innermost node, task or tool that `activity` is, or was called from."""
    for caller in activity.lineage() if activity else ():
        location: Location | None = getattr(caller.work, "location", None)
        if location is not None:
            return location
    return None
