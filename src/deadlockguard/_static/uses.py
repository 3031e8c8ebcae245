"""Gathers what a piece of code mentions, along with the helpers and objects that it reaches.

This finds the `interrupt()` three calls down. It may find too much, which only softens a finding.
"""

import dis
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from deadlockguard._static.code import named_by, names_in, unwrapped

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MOST_OBJECTS = 1000
_STOPPING = {"exit", "quit", "_exit", "request_drain"}
_READING = {"input", "getpass", "stdin"}
# These words mean a person only beside such a library: a model is prompted and asked too.
_ASKING = {"prompt", "prompt_async", "confirm", "ask", "ask_async"}
_TERMINAL_LIBRARIES = {"click", "typer", "rich", "prompt_toolkit", "questionary", "inquirer"}
_RAISE = dis.opmap["RAISE_VARARGS"]

Parts = Callable[[object], Iterable[object]]
"""Opens a framework's containers. It returns nothing for any other object."""


class Uses(NamedTuple):
    names: set[str]
    """Global names and attributes, and the real names of functions and classes."""
    raises: bool
    """It raises, or stops the run some other way."""
    reads_terminal: bool


def uses(roots: Iterable[object], parts: Parts = lambda _: (), owner: type | None = None) -> Uses:
    """`owner` is the class of `self`, where the roots are unbound methods."""
    walk = _Walk(parts)
    walk.add(roots, given=True)
    walk.add([owner], given=False)
    while walk.queue:
        while walk.queue:
            walk.visit(*walk.queue.pop(0))
        # The code just read may name further attributes of the objects met before it.
        for fields, given in walk.namespaces:
            walk.add([fields[name] for name in walk.names if name in fields], given)
    names = walk.names
    libraries = walk.libraries | {name.partition(".")[0] for name in names}
    asks = bool(names & _ASKING and libraries & _TERMINAL_LIBRARIES)
    return Uses(names, walk.raises or bool(names & _STOPPING), asks or bool(names & _READING))


class _Walk:
    """An object is `given` if it is a root or part of one, rather than named by some code."""

    def __init__(self, parts: Parts) -> None:
        self.names = {"__call__", "__wrapped__"}
        self.raises = False
        self.libraries: set[str] = set()
        self.queue: list[tuple[object, bool]] = []
        self.namespaces: list[tuple[Mapping[str, object], bool]] = []
        self._parts = parts
        self._seen: dict[int, object] = {}
        self._packages: set[str] = set()

    def add(self, things: Iterable[object], given: bool) -> None:
        for thing in things:
            is_new = id(thing) not in self._seen and len(self._seen) < _MOST_OBJECTS
            if is_new and thing is not None and type(thing) not in (str, int, float, bool):
                self._seen[id(thing)] = thing
                self.queue.append((thing, given))

    def visit(self, thing: Any, given: bool) -> None:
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
            with suppress(RuntimeError):  # changed by another thread meanwhile
                self.add(islice(thing.values() if kind is dict else thing, _MOST_OBJECTS), given)
        elif issubclass(kind, type):
            self.names.add(thing.__name__)
            self.namespaces += ((vars(base), given) for base in thing.__mro__[:-1])
        else:
            with suppress(AttributeError):
                self.namespaces.append((object.__getattribute__(thing, "__dict__"), given))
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
        if package in self._packages or not code.co_filename.startswith(_LIBRARY_FOLDERS):
            self.names |= names_in(code) - ({"input"} if _input_is_a_field(code) else set())
            self.raises = self.raises or _RAISE in code.co_code[::2]
            self.add([*named_by(function), *(function.__defaults__ or ())], given=False)


def _input_is_a_field(code: CodeType) -> bool:
    """Tell whether `input` appears only as `state.input`, which asks nobody."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    if "input" not in code.co_names or any("input" in names for names in inner):
        return False
    steps = pairwise(dis.get_instructions(code))
    return all(owner.argval == "state" for owner, step in steps if step.argval == "input")
