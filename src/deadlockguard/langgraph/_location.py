"""A location in a guarded graph, which decides the policy of whatever runs there."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from deadlockguard._core.activity import Activity
from deadlockguard._core.settings import Settings
from deadlockguard._core.work import Work
from deadlockguard._model.policy import DEFAULT, Policy

#: Only this many parts of a path are kept, since an agent that calls itself has no end of them.
_DEEPEST = 12


@dataclass(frozen=True)
class Location:
    #: These are the settings of the guarded graphs around it, innermost first.
    guards: tuple[Settings, ...]
    path: tuple[str, ...] = ()
    #: This is true if what runs here makes a result that decides a route.
    routes: bool = False
    #: The locations under one outermost graph share this cache of the graphs that have run there.
    prepared: dict[Any, Any] = field(default_factory=dict, compare=False)
    #: They also share the `per` keys that have named something so far.
    matched: set[object] = field(default_factory=set, compare=False)

    @property
    def settings(self) -> Settings:
        return self.guards[0]

    def inside(self, name: str, *, routes: bool = False) -> Location:
        path = (*self.path, name)[-_DEEPEST:]
        return Location(self.guards, path, routes, self.prepared, self.matched)

    def under(self, settings: Settings) -> Location:
        """Return the location of a graph that runs here and has a guard of its own."""
        guards = (settings, *(guard for guard in self.guards if guard is not settings))
        return Location(guards, self.path, self.routes, self.prepared, self.matched)

    def own(self, endpoint: Work | None = None, alias: str | None = None) -> Policy:
        """Return the policy that its decorator and `per` give to this location alone."""
        policy = DEFAULT if endpoint is None else endpoint.own
        for guard in self.guards:
            if guard.per:
                keys = keys_of(self.path, alias)
                self.matched.update(guard.per.keys() & keys)
                policy = guard.own(*keys, decorator=policy)
        return policy

    def __deepcopy__(self, memo: object) -> Location:
        return self


def keys_of(path: tuple[str, ...], alias: str | None = None) -> list[str]:
    """Return the `per` keys for a path, from the least specific to the most."""
    keys = ["/".join(path[start:]) for start in reversed(range(len(path)))]
    return keys if alias is None else [*keys_of((*path[:-1], alias)), *keys]


def location_of(activity: Activity | None) -> Location | None:
    """Return the location of the innermost node, task or tool that `activity` is or is inside."""
    while activity is not None:
        location: Location | None = getattr(activity.work, "location", None)
        if location is not None:
            return location
        activity = activity.parent
    return None
