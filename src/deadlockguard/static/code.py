"""What a compiled function shows without its source: its place, and the things that it uses."""

import builtins
import dis
import inspect
import os
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice, pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from deadlockguard.static.topology import Place

MISSING = object()

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MOST_OBJECTS = 1000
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
    values = [scope[name] for name in _names(code) if name in scope]
    return values + [look_up(function, name) for name in code.co_freevars]


def unwrapped(function: object) -> list[object]:
    """Look through our own decorator: return the user's function, then any fallbacks."""
    fallbacks: list[object] = []
    while (
        isinstance(function, FunctionType)
        and function.__code__.co_filename.startswith(_OUR_FOLDER)
        and hasattr(function, "__wrapped__")
    ):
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


@lru_cache(maxsize=4096)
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


class Uses(NamedTuple):
    names: set[str]
    """Global names, attributes and string constants, and the real names of aliased callables."""
    raises: bool


def uses(root: object, parts: Callable[[object], Iterable[object]] = lambda _: ()) -> Uses:
    """Gather what `root` mentions, with the helpers, objects and collections that it reaches.

    `parts` opens a framework's containers. A library's code is read only if `root` is part of it.
    """
    names: set[str] = set()
    raises = False
    home: str | None = None
    seen = {id(root): root}
    queue = [root]
    for thing in islice(queue, _MOST_OBJECTS):
        if isinstance(thing, FunctionType):
            code = thing.__code__
            names.add(code.co_name)
            folder = os.path.dirname(code.co_filename)
            if code.co_filename.startswith(_OUR_FOLDER):
                inside = [*filter(lambda part: part is not thing, unwrapped(thing))]
            elif folder == (home := home or folder) or not folder.startswith(_LIBRARY_FOLDERS):
                names |= _names(code)
                raises = raises or _raises(code)
                inside = [*named_by(thing), *(thing.__defaults__ or ())]
            else:
                inside = [getattr(thing, "__wrapped__", None)]
        else:
            inside = [*parts(thing)] or _contents(thing, names)
        for part in inside:
            if not isinstance(part, str | int | None) and id(part) not in seen:
                seen[id(part)] = part
                queue.append(part)
    return Uses(names, raises)


def _contents(thing: object, names: set[str]) -> list[object]:
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, staticmethod | classmethod):
        return [thing.__func__]
    if isinstance(thing, dict | list | tuple):
        with suppress(RuntimeError):  # changed by another thread meanwhile
            return [*islice(thing.values() if isinstance(thing, dict) else thing, _MOST_OBJECTS)]
    if isinstance(thing, type):
        names.add(thing.__name__)
    wanted = [*names] if isinstance(thing, ModuleType) else [*names, "__call__", "__wrapped__"]
    # An object's methods may use attributes that no code seen so far names.
    fields = inspect.getattr_static(thing, "__dict__", None) and getattr(thing, "__dict__", {})
    held = (
        [] if isinstance(thing, type | ModuleType) else [*filter(callable, (fields or {}).values())]
    )
    found = (inspect.getattr_static(thing, name, None) for name in wanted)
    return [*found, *held]


@lru_cache(maxsize=4096)
def _names(code: CodeType) -> frozenset[str]:
    nested = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    dunders = (c for c in code.co_consts if isinstance(c, str) and c.startswith("__"))
    return frozenset(code.co_names).union(dunders, *nested)


@lru_cache(maxsize=4096)
def _raises(code: CodeType) -> bool:
    return dis.opmap["RAISE_VARARGS"] in code.co_code[::2]
