"""Finds loops in a table of links, in linear time and without recursion."""

from collections.abc import Iterable
from itertools import islice

Links = dict[str, list[str]]


def reverse(links: Links) -> Links:
    """Turn round the links that stay within the table."""
    backwards: Links = {node: [] for node in links}
    for node, targets in links.items():
        for target in targets:
            if target in backwards:
                backwards[target].append(node)
    return backwards


def forward_order(links: Links, roots: Iterable[str]) -> list[str]:
    """Order what `roots` lead to, so that only a link that closes a loop points backwards."""
    finished = []
    unseen = set(links)
    stack = [("", iter(roots))]
    while stack:
        for target in stack[-1][1]:
            if target in unseen:
                unseen.remove(target)
                stack.append((target, iter(links[target])))
                break
        else:
            finished.append(stack.pop()[0])
    return finished[-2::-1]


def loops(links: Links) -> list[list[str]]:
    """Return each group of keys that can all reach each other, in the order of the keys.

    This is Kosaraju's algorithm. networkx has it too, but importing networkx can take longer than
    the half second that `deadlockguard check` has for a config file.
    """
    backwards = reverse(links)
    leader: dict[str, str] = {}
    for root in forward_order(links, links):
        stack = [root]
        while stack:
            if (node := stack.pop()) not in leader:
                leader[node] = root
                stack += backwards[node]
    groups: Links = {}
    for node in links:
        groups.setdefault(leader[node], []).append(node)
    return [group for group in groups.values() if len(group) > 1 or group[0] in links[group[0]]]


def distinct_cycles(links: Links, most: int) -> list[list[str]]:
    """Return up to `most` cycles, overlapping ones too, each from its earliest key."""
    looping = {node: links[node] for loop in loops(links) for node in loop}
    if not looping:
        return []
    import networkx as nx

    position = {node: index for index, node in enumerate(links)}
    graph = nx.DiGraph([(position[a], position[b]) for a in looping for b in looping[a]])
    cycles = []
    for cycle in islice(nx.simple_cycles(graph), most):
        first = cycle.index(min(cycle))
        cycles.append(cycle[first:] + cycle[:first])
    names = list(links)
    return [[names[index] for index in cycle] for cycle in sorted(cycles)]


def cycle_through(node: str, links: Links, loop: Iterable[str]) -> list[str]:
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
