"""Lists the nodes, tools and tasks of a graph at every depth, as far as its code shows them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from langchain_core.runnables import Runnable

from deadlockguard._cpython.stacks import origin
from deadlockguard._model.policy import DEFAULT, Policy
from deadlockguard._static.code import named_by, unwrapped
from deadlockguard.langgraph import _compat
from deadlockguard.langgraph._location import Location
from deadlockguard.langgraph._tools import tool_defaults, tool_node_in
from deadlockguard.langgraph._topology_code import functions_of, is_graph, result_maker
from deadlockguard.langgraph._work import GraphWork

#: The attribute in which a guarded graph keeps its outermost location.
GUARD = "_deadlockguard"
#: The search for what a function uses looks at this many parts of one object, and in all.
_WIDEST, _MOST = 100, 1000


class Entry(NamedTuple):
    path: tuple[str, ...]
    work: GraphWork
    #: Whether it is only a graph or a set of tools, with no code of its own.
    is_holder: bool = False
    #: LangGraph's own `timeout=`.
    timeout: Any = None


def entries(graph: Any, location: Location) -> Iterator[Entry]:
    """Each comes before those inside it. Paths start at `graph`."""
    return _in_graph(graph, location, (), frozenset())


def _in_graph(
    graph: Any, location: Location, path: tuple[str, ...], above: frozenset[int]
) -> Iterator[Entry]:
    if own := getattr(graph, GUARD, None):
        location = location.under(own.settings)
    for name, node in graph.nodes.items():
        if not _compat.has_code(node):
            continue
        here, inside = (*path, name), location.inside(name)
        work = GraphWork("node", inside, _compat.function_of(node.bound))
        maker, tools = result_maker(node.bound), tool_node_in(node.bound)
        yield Entry(here, work, is_graph(node.bound) or tools is not None, node.timeout)
        for tool in tools.tools_by_name.values() if tools else ():
            function = _compat.function_of(tool)
            yield from _in_call("tool", tool.name, function, inside, here, above, work.own)
        used = [maker] if is_graph(maker) else _used_by(functions_of(maker))
        yield from _in_used([*used, *node.subgraphs], inside, here, above | {id(graph)})


def _in_call(
    kind: str,
    name: str,
    function: object,
    location: Location,
    path: tuple[str, ...],
    above: frozenset[int],
    holder: Policy = DEFAULT,
    timeout: Any = None,
) -> Iterator[Entry]:
    here, inside = (*path, name), location.inside(name)
    yield Entry(here, GraphWork(kind, inside, function, tool_defaults(holder)), timeout=timeout)
    if id(function) not in above:
        yield from _in_used(_used_by([function]), inside, here, above | {id(function)})


def _in_used(
    used: list[object], location: Location, path: tuple[str, ...], above: frozenset[int]
) -> Iterator[Entry]:
    for thing in {id(thing): thing for thing in used}.values():
        if is_graph(thing) and id(thing) not in above:
            yield from _in_graph(thing, location, path, above | {id(thing)})
        elif (task := _compat.task_function(thing)) and id(task[0]) not in above:
            name = getattr(task[0], "__name__", type(task[0]).__name__)
            yield from _in_call("task", name, task[0], location, path, above, timeout=task[1])


def _used_by(functions: list[object]) -> list[object]:
    """All that these functions can reach by name, through the user's functions and objects."""
    used = {id(function): function for function in functions}
    queue = list(functions)
    for thing in queue:
        for part in islice(_parts(thing, is_first=any(thing is f for f in functions)), _WIDEST):
            if id(part) not in used and len(used) < _MOST:
                used[id(part)] = part
                queue.append(part)
    return queue


def _parts(thing: Any, *, is_first: bool) -> Iterable[object]:
    kind = type(thing)
    if kind is FunctionType:
        inner = unwrapped(thing)[:1]
        if thing not in inner:  # it is our decorator's wrapper
            return inner
        return named_by(thing) if is_first or origin(thing.__code__.co_filename) == "user" else ()
    if kind is MethodType:
        return thing.__func__, thing.__self__
    if kind is partial:
        return thing.func, *thing.args, *thing.keywords.values()
    if kind in (dict, list, tuple):
        return list(islice(thing.values() if kind is dict else thing, _WIDEST))
    if Runnable in kind.__mro__:
        return [result_maker(thing)]
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if kind.__module__ == "__main__" or (file and origin(file) == "user"):
        return [*getattr(thing, "__dict__", {}).values(), *vars(kind).values()]
    return ()
