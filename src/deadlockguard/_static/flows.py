"""Builds the topology of a CrewAI Flow, whether it came from a class or from `flow.yaml`.

Labels, and the inner parts of a nested condition, become signal nodes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from deadlockguard._model.findings import Finding, listed, ring
from deadlockguard._model.graphs import cycle_through, loops
from deadlockguard._model.topology import START, Habits, Join, Option, Place, Route, Topology

_MOST_GUESSES = 100

Condition = str | Mapping[str, list[Any]]
"""An event's name, or {"and": [conditions]}, or {"or": [conditions]}."""


@dataclass(frozen=True)
class FlowMethod:
    name: str
    start: bool | Condition | None = None
    listen: Condition | None = None
    is_router: bool = False
    returns: tuple[str | None, ...] = ()
    """The labels seen in its code. None is a return that sends nothing."""
    read: bool = False
    """Those are all that it can return."""
    declared: tuple[str, ...] = ()
    asks_person: bool = False
    place: Place | None = None
    may_start: bool = False
    """The kickoff may run it, although its `start` has a condition."""

    @property
    def labels(self) -> list[str]:
        return [label for label in dict.fromkeys(self.returns + self.declared) if label]


def flow_topology(
    methods: list[FlowMethod], resumable: bool = False, or_fires_once: bool = True
) -> Topology:
    """In early releases of CrewAI 1, an or_() listener runs for each of its triggers."""
    return _FlowBuilder(methods, resumable, or_fires_once).topology


def _split(condition: Mapping[str, list[Any]]) -> tuple[bool, list[Condition]]:
    """Return whether all parts are needed, and the parts."""
    return ("and" in condition), condition["and" if "and" in condition else "or"]


def _events(condition: bool | Condition | None) -> Iterator[str]:
    if isinstance(condition, str):
        yield condition
    elif isinstance(condition, Mapping):
        for part in _split(condition)[1]:
            yield from _events(part)


class _FlowBuilder:
    def __init__(self, methods: list[FlowMethod], resumable: bool, or_fires_once: bool) -> None:
        self._or_fires_once = or_fires_once
        self._methods = {method.name: method for method in methods}
        self._listeners: dict[str, list[FlowMethod]] = {}
        for method in methods:
            for event in dict.fromkeys([*_events(method.listen), *_events(method.start)]):
                self._listeners.setdefault(event, []).append(method)
        routers = [method for method in methods if method.is_router]
        self._senders: dict[str, dict[str, None]] = {}
        for router in routers:
            for label in router.labels:
                self._senders.setdefault(label, {})[router.name] = None
        known = self._senders.keys() | self._methods.keys()
        self._unsent = [event for event in self._listeners if event not in known]
        # Of routers that share a trigger, only the last one's label reaches further routers.
        self._ignored_by_routers: dict[str, set[str]] = {}
        for listeners in self._listeners.values():
            for router in [method for method in listeners if method.is_router][:-1]:
                for label in router.labels:
                    self._ignored_by_routers.setdefault(label, set()).add(router.name)
        # A start's condition is tested only on labels, and not on those of a starting router.
        self._restarting = {
            label
            for label, senders in self._senders.items()
            if label not in self._methods and not any(self._methods[s].start for s in senders)
        }
        self.topology = Topology(
            "flow",
            list(self._methods),
            routed={router.name for router in routers},
            racing={name for method in methods for name in self._racers(method)},
            resumable=resumable,
            habits=lambda node: Habits(node in self._methods and self._methods[node].asks_person),
            place=lambda node: self._methods[node].place if node in self._methods else None,
        )
        starts = [method.name for method in methods if method.start is True]
        perhaps = [m.name for m in methods if m.may_start and m.name not in starts]
        self.topology.edges[START] = starts or [method.name for method in methods if method.start]
        for name in perhaps if starts else ():
            self._link(START, name, sure=False)
        for method in methods:
            if method.listen is not None:
                self._connect(method.listen, method.name, self._sure_events(method))
            if isinstance(method.start, str | Mapping):
                self._connect(method.start, method.name, self._restarting)
        for router in routers:
            self._add_router(router)
        self.topology.findings += self._lost_triggers()

    def _fires_once(self, method: FlowMethod) -> bool:
        """An or_() listener that has run is armed again only by a router's label."""
        if method.is_router or not isinstance(method.listen, Mapping) or not self._or_fires_once:
            return False
        needs_all, parts = _split(method.listen)
        return not needs_all and len(parts) > 1

    def _racers(self, listener: FlowMethod) -> set[str]:
        """Return the methods that start together and feed this or_() listener alone."""
        started: dict[str, set[str]] = {}
        for name in _events(listener.listen) if self._fires_once(listener) else ():
            rival = self._methods.get(name)
            heard_by = sum(not (m.is_router or m.start) for m in self._listeners[name])
            if rival and not rival.is_router and heard_by == 1:
                for trigger in _events(rival.listen):
                    started.setdefault(trigger, set()).add(name)
        return {name for rivals in started.values() if len(rivals) > 1 for name in rivals}

    def _node_of(self, event: str) -> str:
        """Events are one namespace: a label that is a method's name triggers its listeners."""
        if event in self._methods and event not in self._senders:
            return event
        node = repr(event)
        if self._add_signal(node) and event in self._methods:
            self.topology.edges.setdefault(event, []).append(node)
        return node

    def _add_signal(self, node: str) -> bool:
        is_new = node not in self.topology.signals
        if is_new:
            self.topology.signals.add(node)
            self.topology.nodes.append(node)
        return is_new

    def _sure_events(self, method: FlowMethod) -> set[str]:
        """Return the events that start `method` every time, and not just the first."""
        events = set(_events(method.listen))
        if self._fires_once(method):
            return {event for event in events if event not in self._methods}
        return {e for e in events if not (method.is_router and e in self._ignored_by_routers)}

    def _connect(self, condition: Condition, target: str, sure: set[str]) -> None:
        if isinstance(condition, str):
            self._link(self._node_of(condition), target, condition in sure)
            return
        needs_all, parts = _split(condition)
        if not needs_all or len(parts) == 1:
            for part in parts:
                self._connect(part, target, sure)
            return
        sources = []
        for part in parts:
            if isinstance(part, str):
                sources.append(self._node_of(part))
            else:
                sources.append(self._add_part(part, target))
                self._connect(part, sources[-1], sure)
        if not sure.issuperset(part for part in parts if isinstance(part, str)):
            whole = self._add_part(condition, target)
            self._link(whole, target, sure=False)
            target = whole
        self.topology.joins.append(Join(tuple(dict.fromkeys(sources)), target))

    def _add_part(self, condition: Mapping[str, list[Any]], target: str) -> str:
        owner = self.topology.owners.get(target, target)
        node = (
            f"{owner}'s {'and' if 'and' in condition else 'or'}_({listed([*_events(condition)])})"
        )
        while not self._add_signal(node):
            node += "'"
        self.topology.owners[node] = owner
        return node

    def _link(self, source: str, target: str, sure: bool) -> None:
        if not sure:
            self.topology.routes.setdefault(source, []).append(Route(((target,), ())))
        elif self.topology.edges.setdefault(source, [])[-1:] != [target]:
            self.topology.edges[source].append(target)

    def _add_router(self, router: FlowMethod) -> None:
        seen = dict.fromkeys(map(self._option, router.returns))
        declared = dict.fromkeys(map(self._option, router.declared))
        if router.read:
            route = Route(tuple(seen), unused=tuple(o for o in declared if o not in seen))
        else:
            options = seen | (declared or {(): None})
            route = Route(
                tuple(options),
                read=False,
                open=not declared,
                closed=bool(declared) and not self._unsent,
            )
        self.topology.routes.setdefault(router.name, []).append(route)

    def _option(self, label: str | None) -> Option:
        return (self._node_of(label),) if label in self._listeners else ()

    def _lost_triggers(self) -> Iterator[Finding]:
        for label, senders in self._senders.items():
            if label not in self._listeners:
                # A router's own name may be what carries the Flow on.
                ending = (r for r in senders if self._unsent or r not in self._listeners)
                yield from (self._unheard(router, label) for router in ending)
            elif senders.keys() <= self._ignored_by_routers.get(label, set()):
                skipped = (m for m in self._listeners[label] if m.is_router and m.listen == label)
                yield from (self._skipped(router.name, label, [*senders]) for router in skipped)
        yield from self._single_laps()

    def _unheard(self, router: str, label: str) -> Finding:
        message = f"{router} returns {label!r}, which nothing listens to: that branch ends there."
        fix = f"Add a method with @listen({label!r}), or return None where the Flow should end."
        if close := get_close_matches(label, self._unsent[:_MOST_GUESSES], n=1):
            fix = f"Did you mean {close[0]!r}? Nothing sends that."
        return self.topology.finding("unknown-target", "warning", [router], message, fix)

    def _skipped(self, router: str, label: str, senders: list[str]) -> Finding:
        message = (
            f"{router} never hears {label!r} from {listed(senders)}: of routers that share a "
            "trigger, CrewAI passes only the last one's label on to further routers."
        )
        fix = f"Put a @listen({label!r}) method before {router}, or merge the sibling routers."
        return self.topology.finding("unreachable", "warning", [router, *senders], message, fix)

    def _single_laps(self) -> Iterator[Finding]:
        plain = {name: m for name, m in self._methods.items() if not m.is_router}
        links = {name: [m.name for m in self._listeners.get(name, ())] for name in plain}
        everything = self.topology.successors()
        in_routed_loop = {
            node
            for loop in (loops(everything) if loops(links) else ())
            if not self.topology.routed.isdisjoint(loop)
            for node in loop
        }
        for loop in loops(links):
            once = next((name for name in loop if self._fires_once(plain[name])), None)
            if once and once not in in_routed_loop:
                cycle = cycle_through(once, links, set(loop))
                message = f"{ring(cycle)} makes one lap only: an or_() listener fires once."
                fix = f"Close the loop with a @router whose label {once} listens to."
                yield self.topology.finding("unreachable", "warning", cycle, message, fix, cycle)
