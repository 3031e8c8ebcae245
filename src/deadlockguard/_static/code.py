"""Finds where a function is written, and the objects that its names stand for."""

import builtins
import inspect
import os
from functools import partial
from types import CodeType, FunctionType

from deadlockguard._core.orchestrator import RoundRobin
from deadlockguard._core.work import endpoint_of
from deadlockguard._cpython.bytecode import names_in
from deadlockguard._model.topology import Place

MISSING = object()

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def look_up(function: FunctionType, name: str) -> object:
    """Return what a name that is not local means inside `function`, or `MISSING`."""
    free = function.__code__.co_freevars
    if name in free and function.__closure__:
        try:
            return function.__closure__[free.index(name)].cell_contents
        except ValueError:  # It has not been assigned yet.
            return MISSING
    value = function.__globals__.get(name, MISSING)
    return vars(builtins).get(name, MISSING) if value is MISSING else value


def named_by(function: FunctionType) -> list[object]:
    """Return the values of the enclosing and global names that `function` uses."""
    code, scope = function.__code__, function.__globals__
    values = [scope[name] for name in names_in(code) if name in scope]
    return values + [look_up(function, name) for name in code.co_freevars]


def unwrapped(function: object) -> list[object]:
    """Look through our own decorator: return the user's function, then any fallbacks."""
    fallbacks: list[object] = []
    while (
        isinstance(function, FunctionType)
        and function.__code__.co_filename.startswith(_OUR_FOLDER)
        and hasattr(function, "__wrapped__")
    ):
        work = endpoint_of(function)
        if work and callable(fallback := work.own.fallback):
            fallbacks.append(MISSING if isinstance(fallback, RoundRobin) else fallback)
        function = function.__wrapped__
    return [function, *fallbacks]


def place_of(function: object) -> Place | None:
    while isinstance(function, partial):
        function = function.func
    if not callable(function):
        return None
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if not isinstance(code, CodeType) or code.co_filename.startswith("<"):
        return None
    return Place(code.co_filename, code.co_firstlineno)
