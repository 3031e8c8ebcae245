"""Lists the nodes, tools and tasks of a graph at every depth, as far as its code shows them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from deadlockguard._model.policy import DEFAULT, Policy
from deadlockguard.langgraph import _compat, _optional
from deadlockguard.langgraph._location import Location
from deadlockguard.langgraph._tools import tool_defaults, tool_node_in
from deadlockguard.langgraph._topology_code import functions_of, is_graph, result_maker, used_by
from deadlockguard.langgraph._work import GraphWork
from deadlockguard.langgraph._wrapping import GUARD

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool


class Entry(NamedTuple):
    path: tuple[str, ...]
    work: GraphWork
    function: object
    #: This is true if it is only a graph or a set of tools, with no code of its own.
    is_holder: bool = False
    #: This is LangGraph's own `timeout=`.
    timeout: Any = None


def entries(graph: Any, location: Location, *, with_direct_tools: bool = False) -> Iterator[Entry]:
    """Yield each entry before those inside it. Paths start at `graph`.

    A direct tool is one that some code names, and so may call without a `ToolNode`.
    """
    return _Walk(location, (), frozenset(), with_direct_tools).graph(graph)


def may_load_tools(graph: Any, location: Location) -> bool:
    """Tell whether the code of any node or tool uses an MCP client, whose tools come later."""
    used = _used_by([entry.function for entry in entries(graph, location)])
    homes = (thing if type(thing) is FunctionType else type(thing) for thing in used)
    kinds = (thing for thing in used if type(thing) is type)
    return any(str(h.__module__).startswith("langchain_mcp_adapters") for h in (*homes, *kinds))


class _Walk(NamedTuple):
    location: Location
    path: tuple[str, ...]
    #: These are the ids of the graphs and functions that lead here, which must not recur.
    above: frozenset[int]
    with_direct_tools: bool

    def inside(self, name: str) -> _Walk:
        return self._replace(location=self.location.inside(name), path=(*self.path, name))

    def past(self, thing: object) -> _Walk:
        return self._replace(above=self.above | {id(thing)})

    def graph(self, graph: Any) -> Iterator[Entry]:
        walk = self.past(graph)
        if own := vars(graph).get(GUARD):
            walk = walk._replace(location=walk.location.under(own.settings))
        for name, node in graph.nodes.items():
            if _compat.has_code(node):
                yield from walk.inside(name).node(node)

    def node(self, node: Any) -> Iterator[Entry]:
        function, tools = _compat.function_of(node.bound), tool_node_in(node.bound)
        work, maker = GraphWork("node", self.location, function), result_maker(node.bound)
        is_holder = is_graph(node.bound) or tools is not None
        yield Entry(self.path, work, function, is_holder, getattr(node, "timeout", None))
        for tool in tools.tools_by_name.values() if tools else ():
            yield from self.inside(tool.name).tool(tool, tool_defaults(work.own))
        used = [maker] if is_graph(maker) else _used_by(functions_of(maker))
        yield from self.used([*used, *node.subgraphs])

    def tool(self, tool: BaseTool, defaults: Policy = DEFAULT) -> Iterator[Entry]:
        function = _compat.function_of(tool)
        work = GraphWork("tool", self.location, function, defaults, _compat.mcp_name(tool))
        return self.call(Entry(self.path, work, function))

    def call(self, entry: Entry) -> Iterator[Entry]:
        yield entry
        if id(entry.function) not in self.above:
            yield from self.past(entry.function).used(_used_by([entry.function]))

    def used(self, things: list[Any]) -> Iterator[Entry]:
        for thing in {id(thing): thing for thing in things}.values():
            if is_graph(thing) and id(thing) not in self.above:
                yield from self.graph(thing)
            elif (task := _compat.task_function(thing)) and id(task[0]) not in self.above:
                function, timeout = task
                walk = self.inside(getattr(function, "__name__", type(function).__name__))
                work = GraphWork("task", walk.location, function)
                yield from walk.call(Entry(walk.path, work, function, timeout=timeout))
            elif self.with_direct_tools:
                for tool in _tools_in(thing):
                    if id(tool) not in self.above:
                        yield from self.past(tool).inside(tool.name).tool(tool)


def _tools_in(thing: Any) -> Iterable[BaseTool]:
    if node := tool_node_in(thing):
        return node.tools_by_name.values()
    return [thing] if _optional.is_a(thing, "BaseTool") else []


def _used_by(functions: list[object]) -> list[object]:
    return used_by(functions, lambda thing: is_graph(thing) or bool(_compat.task_function(thing)))
