"""Finds loops in a table of links. The one module that uses networkx."""

from __future__ import annotations

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter


def loops(links: dict[str, list[str]]) -> list[list[str]]:
    """Return each group of keys that can all reach each other, in the order of the keys."""
    if _is_acyclic(links):
        return []
    # Importing it takes longer than checking most graphs, and a healthy one seldom gets here.
    import networkx as nx

    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_edges_from((a, b) for a, targets in links.items() for b in targets if b in links)
    position = {node: index for index, node in enumerate(links)}.__getitem__
    groups = (sorted(group, key=position) for group in nx.strongly_connected_components(graph))
    found = [group for group in groups if len(group) > 1 or group[0] in links[group[0]]]
    return sorted(found, key=lambda group: position(group[0]))


def _is_acyclic(links: dict[str, list[str]]) -> bool:
    try:
        TopologicalSorter(links).prepare()
    except CycleError:
        return False
    return True


def cycle_through(node: str, links: dict[str, list[str]], loop: Iterable[str]) -> list[str]:
    """Return a shortest cycle that starts at `node` and stays within its `loop`."""
    unseen = set(loop) - {node}
    came_from: dict[str, str] = {}
    queue = [node]
    for last in queue:
        if node in links[last]:
            break
        for target in links[last]:
            if target in unseen:
                unseen.remove(target)
                came_from[target] = last
                queue.append(target)
    cycle = [last]
    while cycle[-1] != node:
        cycle.append(came_from[cycle[-1]])
    return cycle[::-1]
