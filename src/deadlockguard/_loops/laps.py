"""Cuts a branch's steps into laps, and counts how often they have come round unchanged.

A lap ends when one of its steps starts again. Its fingerprint is the sum of its steps', so the
order in which parallel steps finish does not matter. A loop may span several such laps, as when
an agent alternates two calls of one tool: that is its period.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from deadlockguard._core import clock
from deadlockguard._loops.fingerprint import Ends, unique

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity
    from deadlockguard._loops.semantic import Conversation
    from deadlockguard._model.incident import Incident
    from deadlockguard._model.policy import Policy

LONGEST_PERIOD = 32
_HANDING_OVER = 0.05  # seconds that starting child steps may take on a busy machine
_PROMPTS_KEPT = 64


class Tally:
    """What a step, with everything under it, or a lap has done."""

    # Most stay as they start, so they are class attributes until they are set.
    #: The sums of the fingerprints, with round counters and without.
    exact = alike = 0
    #: A round counter was met in a text.
    worded = False
    model_calls = 0
    #: Seconds in model calls, and in steps' own code, where they may have slept.
    model_time = own_time = 0.0
    prompts: tuple[str, ...] = ()
    #: The policies given to single steps, which win over the whole graph's.
    policies: frozenset[Policy] = frozenset()

    def absorb(self, other: Tally) -> None:
        self.exact += other.exact
        self.alike += other.alike
        self.own_time += other.own_time
        if other.worded:
            self.worded = True
        if other.policies:
            self.policies |= other.policies
        if other.model_calls:
            self.model_calls += other.model_calls
            self.model_time += other.model_time
            self.prompts = (self.prompts + other.prompts)[:_PROMPTS_KEPT]


class Step(Tally):
    """The loop detector's record of one activity."""

    #: Whether an adapter reports its output. The others only hold branches, or are nested in.
    reports = False
    branch: Branch | None = None
    #: The nearest reporting step around it.
    outer: Step | None = None
    state: Any = None
    arguments: Any = None
    kind = ""
    #: When it began, and the seconds that its child steps and model calls account for.
    began = accounted = 0.0
    has_children = False
    #: Its children's branches.
    branches: dict[Hashable, Branch] | None = None
    #: The model calls that it made itself: how many, those in progress, and since when.
    own_calls = open_calls = 0
    calling_since = 0.0
    #: Those of them that no lap of its tools has taken yet.
    unclaimed: Tally | None = None
    #: How often it is nested in itself, and how often with the same input.
    level = repeats = 0
    given: Any = None
    input_key: int | None = None
    calls_before = 0

    def end(self) -> None:
        """Account for its time, and pass what it did on to the step around it."""
        seconds = clock.now() - self.began
        own = seconds - self.accounted
        if own > (_HANDING_OVER if self.has_children else 0):
            self.own_time += own
        if self.outer is not None:
            self.outer.absorb(self)
            self.outer.accounted += seconds
            self.outer.has_children = True


class Lap(Tally):
    #: Its steps: those started, and those that have not finished.
    width = unfinished = 0
    #: Seconds on the clock and on the processor.
    wall = 0.0
    cpu: float | None = None
    has_fallback = False
    #: The fingerprints of its prompts, once somebody has asked.
    asked: tuple[int, int] | None = None

    def __init__(self) -> None:
        #: Its steps by name, in order, each with the turn in which it started.
        self.turns: dict[str, Hashable] = {}
        #: With `semantic`: what each agent said, and the agents that called a model.
        self.said: dict[str, list[str]] = {}
        self.speakers: set[str] = set()

    def mark_new(self) -> None:
        """Make it unlike any other lap."""
        self.exact += unique()
        self.alike += unique()


class Streak:
    """Follows a sequence of keys, and knows how often its end has repeated, for any period."""

    __slots__ = ("_keys", "_matches", "period", "repeats")

    def __init__(self) -> None:
        self._keys: deque[int] = deque(maxlen=LONGEST_PERIOD)
        #: By period, how many keys running have equalled the one that far back.
        self._matches: dict[int, int] = {}
        self.period = self.repeats = 1

    def add(self, key: int) -> None:
        keys, before = self._keys, self._matches
        self._matches = {}
        self.period = self.repeats = 1
        if key in keys:
            for period, earlier in enumerate(keys, 1):
                if earlier == key:
                    matches = self._matches[period] = before.get(period, 0) + 1
                    if matches // period >= self.repeats:
                        self.period, self.repeats = period, matches // period + 1
        keys.appendleft(key)


class Branch:
    """The steps that follow each other under one parent."""

    #: Set between a loop's last lap and the step that is stopped for it.
    sentence: Sentence | None = None
    #: The laps of a loop that a fallback has already had its chance to end.
    answered: frozenset[int] = frozenset()
    #: What has been reported of the current loop.
    reported: frozenset[str] = frozenset()
    #: How many laps running have been wider than the one before.
    growth = 0
    conversation: Conversation | None = None
    #: When the current lap began, on the clock and on the processor, and when the streak did.
    cpu_began = same_since = 0.0

    def __init__(self) -> None:
        self.mutex = threading.Lock()
        self.began = clock.now()
        self.lap = Lap()
        self.laps: deque[Lap] = deque(maxlen=2 * LONGEST_PERIOD)
        self.exact, self.alike = Streak(), Streak()
        self.running: dict[str, Activity] = {}
        self.ends: dict[str, Ends] = {}
        #: During the first lap, its steps' fingerprints: some may only lead up to the loop.
        self.opening: dict[str, tuple[int, int]] | None = {}

    def comes_round(self, name: str, turn: Hashable) -> bool:
        """Whether this step begins a new lap, and is no sibling of one in the current lap."""
        turns = self.lap.turns
        if name not in turns:
            return False
        if turn is not None:
            return turn != turns[name]
        return name not in self.running or self.running[name].fenced

    def enter(self, activity: Activity, turn: Hashable) -> None:
        lap = self.lap
        lap.turns[activity.name] = turn
        lap.width += 1
        lap.unfinished += 1
        if activity.work.policy.fallback is not None:
            lap.has_fallback = True
        if turn is None:
            self.running[activity.name] = activity

    def add(self, name: str, step: Step) -> None:
        """Count a finished step in the current lap."""
        lap = self.lap
        lap.absorb(step)
        lap.unfinished -= 1
        self.running.pop(name, None)
        if self.opening is not None:
            exact, alike = self.opening.get(name, (0, 0))
            self.opening[name] = exact + step.exact, alike + step.alike

    def start_afresh(self) -> None:
        with self.mutex:
            self.lap.mark_new()
            self.sentence = None
            if self.conversation is not None:
                self.conversation.start_afresh()

    def close_lap(self, name: str) -> Lap:
        """End the current lap, because `name` has come round."""
        lap, self.lap = self.lap, Lap()
        if lap.unfinished:  # what a step did is not known, so it may have been progress
            lap.mark_new()
        if self.opening is not None:
            _drop_lead_in(lap, name, self.opening)
            self.opening = None
        self.growth = self.growth + 1 if self.laps and lap.width > self.laps[-1].width else 0
        self.laps.append(lap)
        self.exact.add(lap.exact)
        # Counting alone, with no model and no words, is an ordinary `for` loop.
        self.alike.add(lap.alike if lap.model_calls or lap.worded else lap.exact)
        return lap

    def loop(self, period: int) -> list[Lap]:
        return [self.laps[back] for back in range(-period, 0)]


class Sentence:
    """A loop that is to be stopped: at a step that has a fallback, if it has such a step."""

    def __init__(self, incident: Incident, laps: list[Lap], *, past_fallback: bool) -> None:
        self.incident = incident
        self.names = {name for lap in laps for name in lap.turns}
        #: A fallback has had its chance, and did not end the loop.
        self.past_fallback = past_fallback
        self.waits_for_fallback = not past_fallback and any(lap.has_fallback for lap in laps)
        self.keys = frozenset(lap.exact for lap in laps)

    def falls_on(self, activity: Activity) -> bool:
        return not self.waits_for_fallback or activity.work.policy.fallback is not None


def is_agents_call(activity: Activity) -> bool:
    """Whether a model asked for this step: a tool, or a delegation to another agent."""
    kind, caller = activity.work.kind, activity.parent
    return kind == "tool" or (kind == "agent" and caller is not None and caller.work.kind == kind)


def _drop_lead_in(lap: Lap, name: str, steps: dict[str, tuple[int, int]]) -> None:
    """Take out the steps that ran before `name` first did, so that the first lap counts."""
    turns = lap.turns
    first = turns[name]
    for earlier, turn in list(turns.items()):
        if earlier == name or (turn is not None and turn == first):
            break
        del turns[earlier]
        exact, alike = steps.get(earlier, (0, 0))
        lap.exact -= exact
        lap.alike -= alike
