"""Finds the user's code inside LangChain's and LangGraph's runnables."""

import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from langchain_core.runnables import Runnable, RunnableSequence
from langchain_core.runnables.base import RunnableBindingBase
from langgraph.pregel import Pregel
from langgraph.types import Command, interrupt

from deadlockguard._cpython.bytecode import returns_only_data
from deadlockguard._model.topology import Habits
from deadlockguard._static.code import named_by, unwrapped
from deadlockguard._static.uses import mentions, uses
from deadlockguard.langgraph import _optional

_PAUSING = {"interrupt", "GraphInterrupt", "NodeInterrupt"}
_LEAVING = {"PARENT", Command.PARENT, "ParentCommand"}
_FRAMEWORKS = ("langchain.", "langchain_", "langgraph.")
_METHODS = ("invoke", "ainvoke", "_run", "_arun")
_HOLDERS = ("coroutine", "steps", "steps__", "bound", "runnable", "fallbacks")


def result_maker(runnable: Any) -> object:
    """Return the part of `runnable` whose result is its own."""
    bases = type(runnable).__mro__  # `isinstance` is slow on these abstract classes.
    if RunnableBindingBase in bases:
        return result_maker(runnable.bound)
    return result_maker(runnable.last) if RunnableSequence in bases else runnable


def is_graph(thing: object) -> bool:
    return Pregel in type(thing).__mro__


def functions_of(runnable: Any) -> list[object]:
    """Return the sync and async functions that make `runnable`'s result; none if unknown."""
    if _optional.is_a(runnable, "ToolNode"):
        return []
    func, afunc = _field(runnable, "func"), _field(runnable, "afunc")
    if func is None or afunc is None:
        return [func or afunc] if func or afunc else []
    return [func] if getattr(afunc, "__wrapped__", None) is func else [func, afunc]


def _field(runnable: object, name: str) -> object:
    """This avoids `__getattr__`, which a wrapping runnable passes on, and which may raise."""
    return getattr(runnable, "__dict__", {}).get(name)


def is_plain(function: object) -> bool:
    """Tell quickly whether `function` is certain to return no `Command`."""
    own, *fallbacks = unwrapped(function)
    return not fallbacks and isinstance(own, FunctionType) and returns_only_data(own.__code__)


def is_prebuilt(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_FRAMEWORKS)


def is_frameworks_own(thing: FunctionType | type) -> bool:
    return str(thing.__module__).startswith(("langchain.", "langgraph."))


def code_alone(function: object) -> FunctionType | None:
    """Return a function of the framework's own without its closure, and None for any other.

    A graph factory makes such functions anew for each request. What is read from their code alone
    holds for all of them, so it is read once. The user's functions are read each time, because the
    helpers that they call may have been redefined, as happens in a notebook.
    """
    function = function.__func__ if type(function) is MethodType else function
    if type(function) is not FunctionType:
        return None
    module = function.__globals__.get("__name__")
    if module != function.__module__ or not is_frameworks_own(function):
        return None
    return _without_closure(function.__code__, module)


@lru_cache(maxsize=1024)
def _without_closure(code: CodeType, module: str) -> FunctionType:
    empty = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(sys.modules[module]), closure=empty)


def mentions_command(runnables: list[object]) -> bool:
    return mentions("Command", runnables, _parts)


def used_by(functions: list[object], is_boundary: Callable[[object], bool]) -> list[object]:
    """Return all that these functions reach by name. The search does not enter a boundary."""

    def parts(thing: object) -> Iterable[object]:
        if is_boundary(thing):
            return [None]
        return [result_maker(thing), None] if Runnable in type(thing).__mro__ else ()

    return uses(functions, parts).objects


def graphs_named_by(functions: list[object]) -> list[Any]:
    graphs: list[object] = []
    for function in functions:
        if isinstance(own := unwrapped(function)[0], FunctionType):
            graphs += filter(is_graph, named_by(own))
    return graphs


def habits_of(runnables: list[object]) -> Habits:
    """Return what the code in `runnables` may do."""
    names, raises, reads_terminal, _ = uses(runnables, _parts)
    pauses = reads_terminal or not names.isdisjoint(_PAUSING)
    return Habits(pauses, not names.isdisjoint(_LEAVING), raises)


def _parts(thing: Any) -> Iterable[object]:
    if is_graph(thing):
        builder = getattr(thing, "builder", None)
        if builder is None:
            return [node.bound for node in thing.nodes.values()]
        routers = [branch.path for named in builder.branches.values() for branch in named.values()]
        stops = [interrupt] if thing.interrupt_before_nodes or thing.interrupt_after_nodes else []
        return [*(spec.runnable for spec in builder.nodes.values()), *routers, *stops]
    if Runnable not in type(thing).__mro__:
        return ()
    if _optional.is_a(thing, "ToolNode"):
        wrappers = [value for value in vars(thing).values() if type(value) is FunctionType]
        return [*thing.tools_by_name.values(), *wrappers, None]
    if functions := functions_of(thing):
        return [*functions, _field(thing, "coroutine")]
    bases = [base for base in type(thing).__mro__ if not base.__module__.startswith(_FRAMEWORKS)]
    own_methods = [vars(base).get(name) for base in bases for name in _METHODS]
    return [*(_field(thing, name) for name in _HOLDERS), *own_methods]
