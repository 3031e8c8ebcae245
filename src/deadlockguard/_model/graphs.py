"""Every graph search in the package.

None of them recurses, and each takes time in proportion to the part of the graph that it visits.
`reach`, `cycle_through` and `strike_out` also run during a run, under the mutex, on graphs that are
discovered as they are walked, so they are plain Python. The searches that only run beforehand use
networkx. It is imported on first use, because importing it takes longer than importing all of ours.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import networkx

V = TypeVar("V", bound=Hashable)


def reach(roots: Iterable[V], following: Callable[[V], Iterable[V] | None]) -> dict[V, V]:
    """Return the roots and all that they lead to, nearest first, each with what led to it."""
    came_from = {root: root for root in roots}
    queue = list(came_from)
    for vertex in queue:
        for successor in following(vertex) or ():
            if successor not in came_from:
                came_from[successor] = vertex
                queue.append(successor)
    return came_from


def cycle_through(
    member: V, links: Mapping[V, Sequence[V]], within: Container[V] | None = None
) -> list[V]:
    """Return a shortest cycle that starts at `member`, which must be on one.

    Naming the member's loop as `within` saves searching what lies downstream of that loop.
    """

    def inside(vertex: V) -> list[V]:
        return [target for target in links[vertex] if within is None or target in within]

    came_from = reach([member], links.get if within is None else inside)
    cycle = [next(vertex for vertex in came_from if member in links.get(vertex, ()))]
    while cycle[-1] != member:
        cycle.append(came_from[cycle[-1]])
    return cycle[::-1]


def strike_out(missing: Mapping[V, int], waiters: Callable[[V], Iterable[V] | None]) -> set[V]:
    """Return the vertices that can finish. The others wait, at some remove, for each other.

    A vertex finishes once `missing[vertex]` of the vertices that it waits for have finished. The
    count is 1 where any one of them will do, and their number where it needs them all.
    """
    left = dict(missing)
    finished = [vertex for vertex, count in left.items() if count == 0]
    for vertex in finished:
        for waiter in waiters(vertex) or ():
            left[waiter] -= 1
            if left[waiter] == 0:
                finished.append(waiter)
    return set(finished)


def reverse(links: Mapping[V, Sequence[V]]) -> dict[V, list[V]]:
    """Turn round the links that stay among the keys."""
    backwards: dict[V, list[V]] = {vertex: [] for vertex in links}
    for vertex, targets in links.items():
        for target in targets:
            if target in backwards:
                backwards[target].append(vertex)
    return backwards


def loops(links: Mapping[V, Sequence[V]]) -> list[list[V]]:
    """Return each group of keys that can all reach each other, in the order of the keys."""
    # Most graphs have one loop or none, and their first run need not wait for networkx.
    backwards = reverse(links)
    forwards = reverse(backwards)
    outside = _clear_of_loops(forwards, backwards) | _clear_of_loops(backwards, forwards)
    rest = [vertex for vertex in links if vertex not in outside]
    if all(reach(rest[:1], way.get).keys() >= set(rest) for way in (forwards, backwards)):
        return [rest] if rest else []
    import networkx

    vertices, graph = _numbered(links)
    groups = sorted(
        sorted(group)
        for group in networkx.strongly_connected_components(graph)
        if len(group) > 1 or graph.has_edge(min(group), min(group))
    )
    return [[vertices[number] for number in group] for group in groups]


def _clear_of_loops(links: Mapping[V, Sequence[V]], backwards: Mapping[V, Sequence[V]]) -> set[V]:
    """Return the vertices from which no loop can be reached."""
    return strike_out({vertex: len(targets) for vertex, targets in links.items()}, backwards.get)


def distinct_cycles(links: Mapping[V, Sequence[V]], most: int) -> list[list[V]]:
    """Return up to `most` cycles, overlapping ones too, each from its earliest key."""
    import networkx

    vertices, graph = _numbered(links)
    cycles = []
    for cycle in islice(networkx.simple_cycles(graph), most):
        first = cycle.index(min(cycle))
        cycles.append(cycle[first:] + cycle[:first])
    return [[vertices[number] for number in cycle] for cycle in sorted(cycles)]


def forward_order(links: Mapping[V, Sequence[V]], root: V) -> list[V]:
    """Order what `root` leads to, so that only a link that closes a loop points backwards."""
    import networkx

    vertices, graph = _numbered(links)
    finished = networkx.dfs_postorder_nodes(graph, vertices.index(root))
    return [vertices[number] for number in finished][::-1]


def _numbered(links: Mapping[V, Sequence[V]]) -> tuple[list[V], networkx.DiGraph[int]]:
    """Number the keys, so that networkx's results do not vary with the hashes of strings."""
    import networkx

    number = {vertex: index for index, vertex in enumerate(links)}
    graph: networkx.DiGraph[int] = networkx.DiGraph()
    graph.add_nodes_from(number.values())
    graph.add_edges_from((number[a], number[b]) for a in links for b in links[a] if b in number)
    return list(number), graph
