"""What a deadlock is, who its victim is, and how priority is inherited.

These are written over any kind of vertex, so that waits in this process, waits read from stacks
and waits shared between workers all answer to the same rules.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from deadlockguard._model.graphs import reach, reverse, strike_out

V = TypeVar("V", bound=Hashable)

#: This is `(any_of, blockers)`. A vertex goes on when any one of its blockers does, or when all do.
#: One that has no blockers is free.
Need = tuple[bool, Sequence[V]]
FREE: Need = (False, ())  # type: ignore[type-arg]

#: A waiter gains one point of priority in this many seconds.
AGEING = 5.0


def find_deadlock(start: V, needs: Callable[[V], Need[V]]) -> dict[V, Sequence[V]]:
    """Return the deadlock that `start` is in or behind, as each member's blockers. Empty if none.

    A cycle is not enough: a semaphore's waiter goes on if any one holder does. What merely waits
    behind the deadlock is left out, since failing it would free nobody.
    """
    path: dict[V, Sequence[V]] = {}
    vertex = start
    while vertex not in path:  # Most waits have one blocker each, and need no search.
        any_of, blockers = needs(vertex)
        if not blockers:
            return {}
        if len(blockers) > 1:
            if any_of and _is_plainly_free(blockers[0], needs):
                return {}  # A wait for a semaphore need not read all its holders.
            stuck = _stuck(vertex, needs)
            return _knot(vertex, stuck) if vertex in stuck else {}
        path[vertex] = blockers
        vertex = blockers[0]
    while (first := next(iter(path))) != vertex:
        del path[first]
    return path


def _is_plainly_free(vertex: V, needs: Callable[[V], Need[V]]) -> bool:
    """Tell whether a few steps lead to something that is running. If not, it may still be free."""
    for _ in range(8):
        any_of, blockers = needs(vertex)
        if not blockers or (len(blockers) > 1 and not any_of):
            return not blockers
        vertex = blockers[0]
    return False


def _stuck(start: V, needs: Callable[[V], Need[V]]) -> dict[V, Sequence[V]]:
    blockers_of: dict[V, Sequence[V]] = {}
    waiters: dict[V, list[V]] = defaultdict(list)
    missing: dict[V, int] = {}
    unread = [start]
    while unread:
        vertex = unread.pop()
        if vertex not in blockers_of:
            any_of, blockers = needs(vertex)
            blockers_of[vertex] = blockers
            missing[vertex] = min(1, len(blockers)) if any_of else len(blockers)
            for blocker in blockers:
                waiters[blocker].append(vertex)
            unread.extend(blockers)
    free = strike_out(missing, waiters.get)
    return {
        vertex: [blocker for blocker in blockers if blocker not in free]
        for vertex, blockers in blockers_of.items()
        if vertex not in free
    }


def _knot(start: V, stuck: Mapping[V, Sequence[V]]) -> dict[V, Sequence[V]]:
    """Descend to a part of `stuck` whose members all wait for each other and for nothing else."""
    waiters = reverse(stuck)
    while True:
        ahead, behind = reach([start], stuck.get), reach([start], waiters.get)
        further = [vertex for vertex in ahead if vertex not in behind]
        if not further:
            return {vertex: stuck[vertex] for vertex in ahead}
        start = further[-1]


def is_one_cycle(deadlock: Mapping[V, Sequence[V]]) -> bool:
    return len(deadlock) == sum(map(len, deadlock.values()))


class Standing(NamedTuple):
    """A candidate's claim to be spared. The least is the victim."""

    priority: int
    #: This is 0 if it has a fallback or retries, 1 if a caller has them, and otherwise 2.
    helpless: int
    #: This is its start time, negated.
    age: float


def choose_victim(candidates: Mapping[V, Standing]) -> tuple[V, str]:
    """Pick the lowest priority, then one that can recover, then the newest, and say why."""
    victim, *others = sorted(candidates, key=candidates.__getitem__)
    if not others:
        return victim, "the only one that can give way"
    chosen, runner_up = candidates[victim], candidates[others[0]]
    if chosen.priority < runner_up.priority:
        return victim, "lowest priority"
    if chosen.helpless < runner_up.helpless:
        return victim, "it has a fallback or retries"
    return victim, "most recently started"


def inherited_priority(
    waiter: V, priority: Callable[[V], int], behind: Callable[[V], Iterable[V]]
) -> int:
    """Return the highest priority of `waiter` and of all that wait, at any remove, behind it.

    It is worked out when needed and never stored, so there is no boost to take back.
    """
    return max(map(priority, reach([waiter], behind)))


def rank(priority: int, waited: float) -> float:
    """Return a waiter's place in a queue: the highest is served first."""
    return priority + waited / AGEING
