"""What a compiled function shows without its source: its place, and the names that it uses."""

import builtins
import dis
import inspect
import os
from functools import lru_cache, partial
from itertools import pairwise
from types import CodeType, FunctionType

from deadlockguard._api.endpoint import endpoint_of
from deadlockguard._core.orchestrator import RoundRobin
from deadlockguard._model.topology import Place

MISSING = object()
MOST_CACHED = 16_384

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DICT_MAKERS = {"BUILD_MAP", "BUILD_CONST_KEY_MAP", "DICT_UPDATE"}


def look_up(function: FunctionType, name: str) -> object:
    """Return what a name that is not local means inside `function`, or `MISSING`."""
    free = function.__code__.co_freevars
    if name in free and function.__closure__:
        try:
            return function.__closure__[free.index(name)].cell_contents
        except ValueError:  # not assigned yet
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


@lru_cache(maxsize=MOST_CACHED)
def returns_only_data(code: CodeType) -> bool:
    """Tell whether every return is a dict display, a constant or the untouched first argument.

    That is most nodes, and it holds also for those typed at a prompt, which have no source.
    """
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        return False
    steps = list(dis.get_instructions(code))
    argument = code.co_varnames[0] if code.co_argcount else None
    if any("STORE_FAST" in step.opname and str(argument) in step.argrepr for step in steps):
        argument = None
    return all(
        not step.is_jump_target
        and (
            before.opname in _DICT_MAKERS
            or before.opname == "LOAD_CONST"
            or (before.opname == "LOAD_FAST" and before.argval == argument)
        )
        for before, step in pairwise(steps)
        if step.opname == "RETURN_VALUE"
    )


@lru_cache(maxsize=MOST_CACHED)
def names_in(code: CodeType) -> frozenset[str]:
    nested = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    dunders = (c for c in code.co_consts if isinstance(c, str) and c.startswith("__"))
    return frozenset(code.co_names).union(dunders, *nested)
