"""The wait graph, and the rings in it that can never end.

Its nodes are waits, not agents: two agents may wait for each other at different points of a
healthy exchange.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from deadlockguard._model.graphs import cycle_through, loops, strike_out


@dataclass(eq=False)
class PromptWait:
    """One agent's wait for another."""

    agent: str
    awaited: str
    quote: str
    until: str = ""
    # The waits that keep `awaited` from answering.
    behind: list["PromptWait"] = field(default_factory=list, repr=False)
    # The waits that end with this one, as in "wait for A or B".
    alternatives: list["PromptWait"] = field(default_factory=list, repr=False)


def rings(waits: list[PromptWait]) -> list[list[PromptWait]]:
    """Return a short ring from each knot of waits, starting at the first in `waits`."""
    stuck = _never_ending(waits)
    links = {wait: wait.behind for wait in waits if wait in stuck}
    found: dict[frozenset[str], list[PromptWait]] = {}
    for loop in loops(links):
        ring = cycle_through(loop[0], links, set(loop))
        found.setdefault(frozenset(wait.agent for wait in ring), ring)
    return list(found.values())


def _never_ending(waits: list[PromptWait]) -> set[PromptWait]:
    """Strike out each wait that can be answered, and then those that were only behind it."""
    # A wait ends with its own answer or with an alternative. Its answer stands in the search as
    # its position, and needs all that it is behind.
    missing: dict[PromptWait | int, int] = dict.fromkeys(waits, 1)
    waiters: defaultdict[PromptWait | int, list[PromptWait | int]] = defaultdict(list)
    for answer, wait in enumerate(waits):
        missing[answer], waiters[answer] = len(wait.behind), [wait]
        waiters[wait] += (other for other in wait.alternatives if other in missing)
        for obstacle in wait.behind:
            waiters[obstacle].append(answer)
    ended = strike_out(missing, waiters.get)
    return {wait for wait in waits if wait not in ended}
