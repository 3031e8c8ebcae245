"""What a compiled function shows without its source, on every Python that we support."""

from __future__ import annotations

import dis
import inspect
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

MOST_CACHED = 16_384

_DICT_MAKERS = {"BUILD_MAP", "BUILD_CONST_KEY_MAP", "DICT_UPDATE"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"}
_LOCALS = {"LOAD_FAST", "LOAD_FAST_BORROW"}
_ENTERING = {"SETUP_WITH", "BEFORE_WITH", "BEFORE_ASYNC_WITH"}
_RAISE = dis.opmap["RAISE_VARARGS"]

#: A line and a column.
Position = tuple[int, int]


class Instruction(NamedTuple):
    name: str
    offset: int
    line: int | None
    #: The source that it was compiled from. Python 3.10 does not record these two.
    start: Position | None
    end: Position | None
    #: Whether it calls the `__enter__` or `__aenter__` of a `with` statement.
    enters: bool


def instructions(code: CodeType) -> list[Instruction]:
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    found = []
    follows_enter = False
    for step in dis.get_instructions(code):
        start = end = None
        where = getattr(step, "positions", None)
        if where and None not in where:
            start, end = (where.lineno, where.col_offset), (where.end_lineno, where.end_col_offset)
        enters = follows_enter or step.opname in _ENTERING
        found.append(Instruction(step.opname, step.offset, lines[step.offset], start, end, enters))
        # From Python 3.14, the method is loaded and then called like any other.
        follows_enter = step.opname == "LOAD_SPECIAL" and "enter" in step.argrepr
    return found


@lru_cache(maxsize=MOST_CACHED)
def may_enter(code: CodeType) -> bool:
    """Tell whether the code has a `with` statement or acquires something."""
    return "acquire" in code.co_names or any(step.enters for step in instructions(code))


def is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR))


def raises(code: CodeType) -> bool:
    return _RAISE in code.co_code[::2]


@lru_cache(maxsize=MOST_CACHED)
def returns_only_data(code: CodeType) -> bool:
    """Tell whether every return is a dict display, a constant or the untouched first argument.

    That is true of most nodes, and it can be told of those typed at a prompt, which have no source.
    """
    if is_generator(code):
        return False
    steps = list(dis.get_instructions(code))
    argument = code.co_varnames[0] if code.co_argcount else None
    if any("STORE_FAST" in step.opname and str(argument) in step.argrepr for step in steps):
        argument = None
    return all(
        not step.is_jump_target
        and (
            before.opname in _DICT_MAKERS
            or before.opname in _CONSTANTS
            or (before.opname in _LOCALS and before.argval == argument)
        )
        for before, step in pairwise(steps)
        if step.opname == "RETURN_VALUE"
    )


@lru_cache(maxsize=MOST_CACHED)
def names_in(code: CodeType) -> frozenset[str]:
    """Return the global names and attributes that the code, or code nested in it, mentions."""
    nested = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    dunders = (c for c in code.co_consts if isinstance(c, str) and c.startswith("__"))
    return frozenset(code.co_names).union(dunders, *nested)


def constants_in(code: CodeType) -> list[object]:
    """Return the code's constants, with those inside its tuples and its nested code."""
    constants = list(code.co_consts)
    for constant in constants:
        if isinstance(constant, CodeType):
            constants += constant.co_consts
        elif isinstance(constant, tuple | frozenset):
            constants += constant
    return constants


@lru_cache(maxsize=MOST_CACHED)
def is_only_attribute_of(owner: str, name: str, code: CodeType) -> bool:
    """Tell whether `name` appears in the code, and only ever as `owner.name`."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    if name not in code.co_names or any(name in names for names in inner):
        return False
    steps = list(dis.get_instructions(code))
    places = [index for index, step in enumerate(steps) if step.argval == name]
    return all(index > 0 and _last_loaded(steps[index - 1]) == owner for index in places)


def _last_loaded(step: dis.Instruction) -> object:
    """From Python 3.13, one instruction may load two variables."""
    return step.argval[-1] if "FAST" in step.opname and type(step.argval) is tuple else step.argval
