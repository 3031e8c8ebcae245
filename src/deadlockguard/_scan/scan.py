"""Finds loops, wait cycles and divergence in a recorded conversation."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from itertools import chain, combinations
from typing import Any

from deadlockguard._loops.circling import Circling, Likeness, Loop
from deadlockguard._loops.embeddings import Model, ModelError
from deadlockguard._loops.turns import Turn, jaccard, read_turn
from deadlockguard._model.graphs import cycle_through, loops
from deadlockguard._scan.divergence import Divergence
from deadlockguard._scan.entries import BadInput, Entry, OutOfTime, read_entry, unwrapped
from deadlockguard._scan.meaning import Meaning
from deadlockguard._scan.verdict import Coverage, Sign, Verdict

#: The share of the budget after which reading stops. The rest is for the answer.
READING = 0.9
_EMBEDDING = 0.5  # the share that the model may use, loading included
#: Characters read at each end of a long turn, before and after half the budget is gone.
_READ, _SKIMMED = 500_000, 2000
_TROUBLED = ("looping", "stuck", "repeating", "contradicting")
_RESTING = ("idle", "done", "finished", "completed")
_ALL_PAIRS = 50  # agents
_CANDIDATES = 250  # neighbours that one term may suggest
_TURNS_SHOWN = 40


def scan(
    entries: Iterable[Any],
    *,
    objective: str | None = None,
    semantic: Model | None = None,
    budget: float | timedelta = 10.0,
) -> Verdict:
    """Read a conversation once, in order, and say whether its agents are stuck.

    `entries` are `{"agent_id", "state", "output", "blocked_on"}` dicts, or OpenAI-style or
    LangChain messages. `semantic` is True, False, a model's name or folder, or a LangChain
    `Embeddings`; left out, the default model is used if it can be. `budget` is in seconds.
    """
    seconds = budget.total_seconds() if isinstance(budget, timedelta) else budget
    if not seconds > 0:
        raise ValueError(f"budget must be more than 0 seconds, not {budget!r}")
    if isinstance(entries, str | bytes) or not isinstance(entries, Iterable):
        raise BadInput(f"expected a list of entries, not {type(entries).__name__}")
    began = time.monotonic()
    coverage = Coverage()
    likeness = _likeness(semantic, coverage, seconds * _EMBEDDING, began + seconds * READING)
    reading = _Reading(objective, likeness)
    for number, entry in _in_time(entries, coverage, began + seconds * READING):
        _shorten(entry, _READ if time.monotonic() < began + seconds / 2 else _SKIMMED, coverage)
        reading.feed(number, entry)
    findings = reading.findings()
    matrix = _matrix(list(reading.last_turns.values()), likeness, coverage, began + seconds * 0.95)
    if coverage.turns_skimmed:
        coverage.notes.append(f"The middle of {coverage.turns_skimmed} long turns was left unread.")
    if coverage.turns_unembedded:
        coverage.notes.append(
            f"{coverage.turns_unembedded} turns were left unembedded, and compared by words alone."
        )
    return Verdict(findings, matrix, coverage)


def _likeness(
    model: Model | None, coverage: Coverage, allowance: float, deadline: float
) -> Likeness | None:
    if model is False:
        return None
    try:
        meaning = Meaning(True if model is None else model, coverage, allowance, deadline)
    except ModelError as error:
        if model is not None:
            raise
        coverage.notes.append(f"Only words were compared. {error}")
        return None
    return meaning.likeness if coverage.model else None


def _in_time(
    values: Iterable[Any], coverage: Coverage, deadline: float
) -> Iterator[tuple[int, Entry]]:
    try:
        for value in [values] if isinstance(values, Mapping) else values:
            for item in unwrapped(value):
                if time.monotonic() > deadline:
                    raise OutOfTime
                coverage.entries_read += 1
                yield coverage.entries_read, read_entry(item, coverage.entries_read)
    except OutOfTime:
        coverage.read_to_end = False
        coverage.notes.append(
            f"The budget ran out: whatever follows entry {coverage.entries_read} was left unread."
        )


def _shorten(entry: Entry, kept: int, coverage: Coverage) -> None:
    if entry.text and len(entry.text) > 2 * kept:
        entry.text = f"{entry.text[:kept]} {entry.text[-kept:]}"
        coverage.turns_skimmed += 1


class _Reading:
    def __init__(self, objective: str | None, likeness: Likeness | None) -> None:
        self._circling = Circling(likeness)
        self._divergence = Divergence(objective, likeness)
        self._latest: dict[str, tuple[int, Entry]] = {}
        self._loops: dict[frozenset[str], Sign] = {}
        self.last_turns: dict[str, Turn] = {}

    def feed(self, number: int, entry: Entry) -> None:
        text, entry.text = entry.text, None
        self._latest[entry.agent] = number, entry
        if text is None:
            return
        turn, words = read_turn(number, entry.agent, text)
        self.last_turns[entry.agent] = turn
        if words:
            self._divergence.feed(turn)
        # An agent that is blocked or at rest repeats its last output with every heartbeat.
        is_heartbeat = entry.blocked_on or entry.state in _RESTING
        if not is_heartbeat and (loop := self._circling.feed(turn, words)):
            self._note(loop)

    def findings(self) -> list[Sign]:
        signs = list(self._wait_cycles())
        for agent, (number, entry) in self._latest.items():
            if entry.state in _TROUBLED:
                message = f"{agent} reports that it is {entry.state}"
                signs.append(Sign("reported_state", [agent], [number], message))
        signs += self._loops.values()
        for agent, away in self._divergence.strays():
            message = f"{agent} has left the objective and stayed away"
            signs.append(Sign("divergence", [agent], [turn.number for turn in away], message))
        return signs

    def _note(self, loop: Loop) -> None:
        verb = "goes" if len(loop.agents) == 1 else "go"
        message = f"{' and '.join(loop.agents)} {verb} round in circles, and nothing new arrives"
        sign = self._loops.setdefault(
            frozenset(loop.agents), Sign("loop", loop.agents, [], message)
        )
        sign.turns = sorted({*sign.turns, *(turn.number for turn in loop.turns)})[:_TURNS_SHOWN]

    def _wait_cycles(self) -> Iterator[Sign]:
        waits = {agent: [*entry.blocked_on] for agent, (_, entry) in self._latest.items()}
        for members in loops(waits):
            cycle = cycle_through(min(members), waits, members)
            agents = list(dict.fromkeys(cycle + sorted(members)))
            turns = sorted(self._latest[agent][0] for agent in agents)
            yield Sign("wait_cycle", agents, turns, f"Wait cycle: {' → '.join([*cycle, cycle[0]])}")


def _matrix(
    turns: list[Turn], likeness: Likeness | None, coverage: Coverage, deadline: float
) -> dict[str, float]:
    """How alike the agents' latest turns are."""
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
    """Each agent's nearest neighbour, sought only among those that share a term with it."""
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
