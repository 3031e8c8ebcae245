"""Says how alike the agents' latest turns are."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from itertools import chain, combinations

from deadlockguard._loops.circling import Likeness
from deadlockguard._loops.turns import Turn, jaccard
from deadlockguard._scan.verdict import Coverage

_ALL_PAIRS = 50  # With more agents than this, each is paired only with its nearest neighbour.
_CANDIDATES = 250  # One term may suggest this many neighbours.


def similarity_matrix(
    turns: list[Turn], likeness: Likeness | None, coverage: Coverage, deadline: float
) -> dict[str, float]:
    if len(turns) > _ALL_PAIRS:
        return _nearest(turns, coverage, deadline)
    pairs = {f"{a.agent}-{b.agent}": (a, b) for a, b in combinations(turns, 2)}
    if likeness is not None:
        cosines = {key: c for key, pair in pairs.items() if (c := likeness(*pair)) is not None}
        if len(cosines) == len(pairs):
            coverage.similarity = "cosine"
            return {key: round(max(0.0, cosine), 3) for key, cosine in cosines.items()}
    return {key: round(jaccard(a.terms, b.terms), 3) for key, (a, b) in pairs.items()}


def _nearest(turns: list[Turn], coverage: Coverage, deadline: float) -> dict[str, float]:
    """Find each agent's nearest neighbour among those that share a term with it."""
    users: defaultdict[bytes, list[Turn]] = defaultdict(list)
    for turn in turns:
        for term in turn.terms:
            users[term].append(turn)
    places = {turn: place for place, turn in enumerate(turns)}
    matrix = {}
    for turn, place in places.items():
        if time.monotonic() > deadline:
            coverage.notes.append(f"Neighbours were found for the first {place} agents only.")
            break
        shared = Counter(chain.from_iterable(users[term][:_CANDIDATES] for term in turn.terms))
        del shared[turn]
        ranks = [
            (count / (len(turn.terms) + len(other.terms) - count), -places[other])
            for other, count in shared.items()
        ]
        nearest = -max(ranks)[1] if ranks else (place + 1) % len(turns)
        one, other = (turns[each] for each in sorted((place, nearest)))
        matrix[f"{one.agent}-{other.agent}"] = round(jaccard(one.terms, other.terms), 3)
    return matrix
