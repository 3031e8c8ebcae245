"""Gathers what a piece of code mentions, along with the helpers and objects that it reaches.

This is the one walker over the user's objects. It finds the `interrupt()` three calls down, and the
subgraph that a method reaches through `self`. It runs none of the user's code, and follows only the
attributes that some code on the way has named. It may find too much, which only softens a finding.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from deadlockguard._cpython import bytecode, stacks
from deadlockguard._static.code import named_by, unwrapped

_MOST_OBJECTS = 1000
_STOPPING = {"exit", "quit", "_exit", "request_drain"}
_READING = {"input", "getpass", "stdin"}
# These words mean a person only beside such a library: a model is prompted and asked too.
_ASKING = {"prompt", "prompt_async", "confirm", "ask", "ask_async"}
_TERMINAL_LIBRARIES = {"click", "typer", "rich", "prompt_toolkit", "questionary", "inquirer"}

Parts = Callable[[object], Iterable[object]]
"""Opens a framework's containers. It returns nothing for any other object."""


class Uses(NamedTuple):
    names: set[str]
    """These are global names and attributes, and the real names of functions and classes."""
    raises: bool
    """It raises, or stops the run some other way."""
    reads_terminal: bool
    objects: list[object]
    """Everything that was met, with the roots first."""


def uses(roots: Iterable[object], parts: Parts = lambda _: (), owner: type | None = None) -> Uses:
    """`owner` is the class of `self`, where the roots are unbound methods."""
    walk = _Walk(parts)
    walk.add(roots, given=True)
    walk.add([owner], given=False)
    walk.run()
    names = walk.names
    libraries = walk.libraries | {name.partition(".")[0] for name in names}
    asks = bool(names & _ASKING and libraries & _TERMINAL_LIBRARIES)
    raises = walk.raises or bool(names & _STOPPING)
    return Uses(names, raises, asks or bool(names & _READING), [*walk.seen.values()])


def mentions(name: str, roots: Iterable[object], parts: Parts) -> bool:
    """Tell whether `name` is among the names of `uses`, and stop as soon as it is found."""
    walk = _Walk(parts)
    walk.add(roots, given=True)
    walk.run(until=name)
    return name in walk.names


class _Walk:
    """An object is `given` if it is a root or part of one, rather than named by some code."""

    def __init__(self, parts: Parts) -> None:
        self.names = {"__call__", "__wrapped__"}
        self.raises = False
        self.libraries: set[str] = set()
        self._queue: deque[tuple[object, bool]] = deque()
        self._namespaces: list[tuple[Mapping[str, object], bool]] = []
        self._parts = parts
        self.seen: dict[int, object] = {}
        self._packages: set[str] = set()
        self._classes: set[tuple[int, bool]] = set()
        # These names have been looked up in this many of the namespaces.
        self._followed: set[str] = set()
        self._searched = 0

    def add(self, things: Iterable[object], given: bool) -> None:
        for thing in things:
            is_new = id(thing) not in self.seen and len(self.seen) < _MOST_OBJECTS
            if is_new and thing is not None and type(thing) not in (str, int, float, bool):
                self.seen[id(thing)] = thing
                self._queue.append((thing, given))

    def run(self, until: str | None = None) -> None:
        while self._queue and until not in self.names:
            self._visit(*self._queue.popleft())
            if not self._queue:
                self._follow_attributes()

    def _follow_attributes(self) -> None:
        """The code just read may name further attributes of the objects met before it."""
        fresh = self.names - self._followed
        for index, (fields, given) in enumerate(self._namespaces):
            wanted = fresh if index < self._searched else self.names
            if named := fields.keys() & wanted:
                self.add(map(fields.get, sorted(named)), given)
        self._followed |= fresh
        self._searched = len(self._namespaces)

    def _visit(self, thing: Any, given: bool) -> None:
        kind = type(thing)  # isinstance would wake a lazy proxy.
        if kind is FunctionType:
            self._read(thing, given)
        elif thing is input:
            self.names.add("input")
        elif inside := [*self._parts(thing)]:
            self.add(inside, given=True)
        elif kind is MethodType:
            self.add([thing.__func__], given)
            self.add([thing.__self__], given=False)
        elif issubclass(kind, partial):
            self.add([thing.func, *thing.args, *thing.keywords.values()], given)
        elif kind in (staticmethod, classmethod, property):
            self.add([thing.fget if kind is property else thing.__func__], given)
        elif kind in (dict, list, tuple):
            with suppress(RuntimeError):  # Another thread has changed it.
                self.add(islice(thing.values() if kind is dict else thing, _MOST_OBJECTS), given)
        elif issubclass(kind, type):
            self.names.add(thing.__name__)
            bases = [base for base in thing.__mro__[:-1] if (id(base), given) not in self._classes]
            self._classes.update((id(base), given) for base in bases)
            self._namespaces += ((vars(base), given) for base in bases)
        else:
            with suppress(AttributeError):
                self._namespaces.append((object.__getattribute__(thing, "__dict__"), given))
            if kind is not ModuleType:
                self.add([kind], given)

    def _read(self, function: FunctionType, given: bool) -> None:
        if (inner := unwrapped(function))[0] is not function:
            self.add(inner, given)
            return
        code = function.__code__
        self.names.add(code.co_name)
        self.add([getattr(function, "__wrapped__", None)], given)
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        self.libraries.add(package)
        if given:
            self._packages.add(package)
        # Every library raises somewhere, so one is read only if the code in question is part of it.
        if package in self._packages or stacks.origin(code.co_filename) == "user":
            names = bytecode.names_in(code)
            if "input" in names and bytecode.is_only_attribute_of("state", "input", code):
                names -= {"input"}  # It is a field, which asks nobody.
            self.names |= names
            self.raises = self.raises or bytecode.raises(code)
            self.add([*named_by(function), *(function.__defaults__ or ())], given=False)
