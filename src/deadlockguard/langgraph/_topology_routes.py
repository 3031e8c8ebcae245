"""Turns what a router or a `Command` node may return into a route, by LangGraph's semantics."""

from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from langgraph.constants import END, START
from langgraph.types import Command, Send

from deadlockguard._model.topology import Option, Route
from deadlockguard._static.returns import Built, Instance, Items, Known, Vague, Value, returned_by
from deadlockguard.langgraph._topology_code import code_alone, is_frameworks_own

_LABELS = (str, int, Enum, type(None))


class UnknownLabel(NamedTuple):
    """A label that leads nowhere."""

    raises: bool
    certain: bool


@dataclass(slots=True)
class Decision:
    """Collects the options of one router, or of one node's own `Command`s."""

    nodes: Container[str]
    path_map: Mapping[Hashable, str] | None = None
    is_router: bool = False
    options: dict[Option, None] = field(default_factory=dict)
    unknown: dict[Hashable, UnknownLabel] = field(default_factory=dict)
    read: bool = True
    several: bool = False
    """Some return is a list whose items are not all known."""
    repeats: bool = False
    jumps: bool = False
    """A `Command` with a `goto` was seen."""
    hands_over: list[Value] = field(default_factory=list)
    """The `goto` of each `Command` for the parent graph."""

    def read_node(self, returns: list[Value]) -> None:
        for value in returns:
            if isinstance(value, Items):  # Every Command in a list takes effect.
                parts = [part for item in value.items for part in item]
                gotos = [goto for part in parts for goto in self._gotos(part)]
                self.add(Items([gotos], fixed=False))
            else:
                for goto in self._gotos(value):
                    self.add(goto)

    def _gotos(self, value: Value) -> list[Value]:
        if value is Vague.DATA or (isinstance(value, Known) and not callable(value.value)):
            return [Known(END)]
        if not isinstance(value, Built):
            return [Vague.ANYTHING]
        if value.cls is Send:
            self.jumps = True
            return [value]
        self.jumps = self.jumps or "goto" in value.keywords
        gotos = value.keywords.get("goto", [Known(END)])
        graphs = value.keywords.get("graph", [Known(None)])
        if not all(isinstance(graph, Known) for graph in graphs):
            return [Vague.ANYTHING]
        leaving = [isinstance(graph, Known) and graph.value == Command.PARENT for graph in graphs]
        if any(leaving):
            self.hands_over += gotos
        return [Known(END)] if all(leaving) else gotos

    def add(self, value: Value) -> None:
        """Take one thing that may be returned as the choice of targets."""
        if not isinstance(value, Items):
            if (targets := self._targets(value)) is not None:
                self.options[targets] = None
            return
        picks = [[self._targets(part) for part in item] for item in value.items]
        together = [node for item in picks for pick in item for node in pick or ()]
        self.options[tuple(dict.fromkeys(together))] = None
        self.several = self.several or any(None in item for item in picks)
        if not value.fixed or any(len(item) > 1 for item in picks):
            self.options[()] = None

    def _targets(self, value: Value) -> Option | None:
        if isinstance(value, Items):
            return tuple(n for item in value.items for v in item for n in self._targets(v) or ())
        if isinstance(value, Built) and value.cls is Send:
            self.repeats = True
            names = value.args[0] if value.args else value.keywords.get("node", [Vague.ANYTHING])
            picks = [self._resolve(name, None, sent=True) for name in names]
            if len(picks) > 1:  # One of them, which is all that can be said for certain.
                self.options[()] = None
            return None if None in picks else tuple(node for pick in picks for node in pick or ())
        return self._resolve(value, self.path_map, sent=False)

    def _resolve(
        self, value: Value, path_map: Mapping[Hashable, str] | None, sent: bool
    ) -> Option | None:
        if not isinstance(value, Known) or not isinstance(value.value, _LABELS):
            self.read = False
            return None
        label: Any = value.value
        if path_map and label in path_map:
            label = path_map[label]
        elif label is None:  # Mostly the end of an if-elif chain that is in fact complete.
            return ()
        elif path_map or (self.is_router and label == (END if sent else START)):
            return self._unknown(label, UnknownLabel(True, value.certain))
        if label == END:
            return ()
        name = label if sent else f"{label}"  # LangGraph formats it into a channel's name.
        if name not in self.nodes:
            return self._unknown(label, UnknownLabel(False, value.certain))
        return (name,)

    def _unknown(self, label: Hashable, stray: UnknownLabel) -> Option:
        self.unknown[label] = max(stray, self.unknown.get(label, stray))
        return ()

    def route(self, declared: Iterable[str], *, open_if_unread: bool) -> Route:
        """Combine the options that were read with the targets that are `declared`."""
        listed: dict[Option, None] = {(n,) if n in self.nodes else (): None for n in declared}
        if self.read:
            unused = [option for option in listed if option not in self.options]
            if unused:
                taken = {node for option in self.options for node in option}
                unused = [option for option in unused if taken.isdisjoint(option)]
            return Route(tuple(self.options), True, False, self.repeats, tuple(unused))
        options = self.options | listed
        if self.several:
            options = dict.fromkeys([tuple(dict.fromkeys(n for o in options for n in o)), ()])
        is_open = open_if_unread and not listed
        return Route(
            tuple(options if listed else options | {(): None}), False, is_open, self.repeats
        )


def possible_returns(functions: list[object]) -> list[Value]:
    if not functions:
        return [Vague.ANYTHING]
    return [value for function in functions for value in _returns_of(function)]


def _returns_of(function: object) -> list[Value]:
    owner: Any = type(function.__self__) if type(function) is MethodType else None
    if (bare := code_alone(function)) and (owner is None or is_frameworks_own(owner)):
        return _returns_of_code(bare, owner)
    return returned_by(function, [Vague.DATA], (Command, Send))


@lru_cache(maxsize=1024)
def _returns_of_code(function: FunctionType, owner: type | None) -> list[Value]:
    args: list[Value] = [Known(Instance(owner)), Vague.DATA] if owner else [Vague.DATA]
    return returned_by(function, args, (Command, Send))
