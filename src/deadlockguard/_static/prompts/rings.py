"""The wait graph, and the rings in it that can never end.

Its nodes are waits, not agents: two agents may wait for each other at different points of a
healthy exchange.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from deadlockguard._static.cycles import cycle_through, loops


@dataclass(eq=False)
class Wait:
    """One agent's wait for another."""

    agent: str
    awaited: str
    quote: str
    until: str = ""
    # The waits that keep `awaited` from answering.
    behind: list["Wait"] = field(default_factory=list, repr=False)
    # The waits that end with this one, as in "wait for A or B".
    alternatives: list["Wait"] = field(default_factory=list, repr=False)


def rings(waits: list[Wait]) -> list[list[Wait]]:
    """Return a short ring from each knot of waits, starting at the first in `waits`."""
    stuck = _never_ending(waits)
    keys = {wait: str(index) for index, wait in enumerate(waits) if wait in stuck}
    links = {key: [keys[b] for b in wait.behind if b in stuck] for wait, key in keys.items()}
    found: dict[frozenset[str], list[Wait]] = {}
    for loop in loops(links):
        ring = [waits[int(key)] for key in cycle_through(loop[0], links, loop)]
        found.setdefault(frozenset(wait.agent for wait in ring), ring)
    return list(found.values())


def _never_ending(waits: list[Wait]) -> set[Wait]:
    """Strike out each wait that can be answered, and then those that were only behind it."""
    obstacles = {wait: len(wait.behind) for wait in waits}
    ahead = defaultdict(list)
    for wait in waits:
        for obstacle in wait.behind:
            ahead[obstacle].append(wait)
    stuck = set(waits)
    ending = [wait for wait in waits if not wait.behind]
    while ending:
        if (wait := ending.pop()) in stuck:
            stuck.remove(wait)
            ending += wait.alternatives
            for other in ahead[wait]:
                obstacles[other] -= 1
                if not obstacles[other]:
                    ending.append(other)
    return stuck
