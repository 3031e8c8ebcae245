"""Finds the user's code inside LangChain's and LangGraph's runnables."""

from collections.abc import Iterable
from types import FunctionType
from typing import Any

from langchain_core.runnables import Runnable, RunnableSequence
from langchain_core.runnables.base import RunnableBindingBase
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command, interrupt

from deadlockguard._model.topology import Habits
from deadlockguard._static.code import named_by, returns_only_data, unwrapped
from deadlockguard._static.uses import uses

_PAUSING = {"interrupt", "GraphInterrupt", "NodeInterrupt"}
_LEAVING = {"PARENT", Command.PARENT, "ParentCommand"}
_FRAMEWORKS = ("langchain.", "langchain_", "langgraph.")
_METHODS = ("invoke", "ainvoke", "_run", "_arun")
_HOLDERS = ("coroutine", "steps", "steps__", "bound", "runnable", "fallbacks")


def result_maker(runnable: Any) -> object:
    """Return the part of `runnable` whose result is its own."""
    bases = type(runnable).__mro__  # isinstance is slow on these abstract classes
    if RunnableBindingBase in bases:
        return result_maker(runnable.bound)
    return result_maker(runnable.last) if RunnableSequence in bases else runnable


def is_graph(thing: object) -> bool:
    return Pregel in type(thing).__mro__


def functions_of(runnable: Any) -> list[object]:
    """Return the sync and async functions that make `runnable`'s result; none if unknown."""
    if ToolNode in type(runnable).__mro__:
        return []
    func, afunc = _field(runnable, "func"), _field(runnable, "afunc")
    if func is None or afunc is None:
        return [func or afunc] if func or afunc else []
    return [func] if getattr(afunc, "__wrapped__", None) is func else [func, afunc]


def _field(runnable: object, name: str) -> object:
    """Without `__getattr__`, which a wrapping runnable passes on, and which may raise."""
    return getattr(runnable, "__dict__", {}).get(name)


def is_plain(function: object) -> bool:
    """Tell quickly whether `function` is certain to return no `Command`."""
    own, *fallbacks = unwrapped(function)
    return not fallbacks and isinstance(own, FunctionType) and returns_only_data(own.__code__)


def is_prebuilt(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_FRAMEWORKS)


def graphs_named_by(functions: list[object]) -> list[Any]:
    graphs: list[object] = []
    for function in functions:
        if isinstance(own := unwrapped(function)[0], FunctionType):
            graphs += filter(is_graph, named_by(own))
    return graphs


def habits_of(runnables: list[object]) -> tuple[Habits, bool]:
    """Return what the code in `runnables` may do, and whether it mentions `Command`."""
    names, raises, reads_terminal = uses(runnables, _parts)
    pauses = reads_terminal or not names.isdisjoint(_PAUSING)
    return Habits(pauses, not names.isdisjoint(_LEAVING), raises), "Command" in names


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
    if ToolNode in type(thing).__mro__:
        wrappers = [value for value in vars(thing).values() if type(value) is FunctionType]
        return [*thing.tools_by_name.values(), *wrappers, None]
    if functions := functions_of(thing):
        return [*functions, _field(thing, "coroutine")]
    bases = [base for base in type(thing).__mro__ if not base.__module__.startswith(_FRAMEWORKS)]
    own_methods = [vars(base).get(name) for base in bases for name in _METHODS]
    return [*(_field(thing, name) for name in _HOLDERS), *own_methods]
