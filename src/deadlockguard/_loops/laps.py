"""Cuts the steps under one parent into laps, and gathers what each lap did.

A lap ends when one of its steps starts again. Its fingerprints are sums over its steps, so the
order in which parallel steps finish does not matter. What a step did is also passed on to the step
around it, so a subagent's progress is its caller's progress too.

All of these objects are changed only under the mutex of their outermost run.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from deadlockguard._core import clock
from deadlockguard._loops.fingerprint import StepReader, unique
from deadlockguard._model.usage import Charge, Usage

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity
    from deadlockguard._loops.judging import Loop
    from deadlockguard._loops.rule import Call
    from deadlockguard._model.policy import Policy

_KEPT = 256  # A tally keeps this many calls, texts and charges.
_QUICK = 0.01  # A lap is quick under this many seconds, and no more than that passes unread.
_READ_FIRST = 3  # This many quick laps are read before any is skipped.


class Tally:
    """What a model call, a step with everything under it, or a lap has done."""

    # Most fields stay as they start, so they are class attributes until they are set.
    #: These are the fingerprints of the steps' outputs, with round counters and without.
    output = output_alike = 0
    #: These are the fingerprints of the prompts, with times and round counters and without.
    prompt = prompt_alike = 0
    #: This is the fingerprint of progress that no model sees, such as the note of a heartbeat.
    aside = 0
    model_calls = 0
    #: A model was asked something, as opposed to being given the results of its tool calls.
    asks = False
    #: A model answered without calling a tool.
    answers = False
    #: A step was given the state of its graph or Flow, so its output shows all that it changed.
    shows_state = False
    #: A round counter was met in a text.
    counts_in_words = False
    #: A step was seen asleep, or said that a job is pending.
    waits = False
    #: These tool calls ran as activities, and these were read from the messages to a model.
    calls: tuple[Call, ...] = ()
    quoted_calls: tuple[Call, ...] = ()
    #: These are the texts that the models were given, and those that they gave.
    prompts: tuple[str, ...] = ()
    replies: tuple[str, ...] = ()
    charges: tuple[Charge | Usage, ...] = ()
    #: These policies were given to single steps, and win over that of the whole graph.
    policies: frozenset[Policy] = frozenset()

    def absorb(self, other: Tally) -> None:
        self.output += other.output
        self.output_alike += other.output_alike
        self.aside += other.aside
        self.shows_state |= other.shows_state
        if other.counts_in_words or other.waits or other.policies:
            self.counts_in_words |= other.counts_in_words
            self.waits |= other.waits
            self.policies |= other.policies
        if other.model_calls or other.calls or other.replies or other.charges:
            self._absorb_calls(other)

    def _absorb_calls(self, other: Tally) -> None:
        self.model_calls += other.model_calls
        self.prompt += other.prompt
        self.prompt_alike += other.prompt_alike
        self.asks |= other.asks
        self.answers |= other.answers
        self.prompts = _latest(self.prompts, other.prompts)
        self.replies = _latest(self.replies, other.replies)
        self.calls += other.calls
        self.quoted_calls += other.quoted_calls
        if len(self.calls) > _KEPT or len(self.quoted_calls) > _KEPT:
            self.calls = self.quoted_calls = ()
            self.mark_new()
        self.charges += other.charges
        if len(self.charges) > _KEPT:
            self.charges = (self.usage(),)

    def mark_new(self) -> None:
        """Make it unlike any other, because what happened is not fully known."""
        self.aside += unique()

    def usage(self) -> Usage:
        return sum((c if isinstance(c, Usage) else c.usage() for c in self.charges), Usage())


def _latest(some: tuple[str, ...], more: tuple[str, ...]) -> tuple[str, ...]:
    return (some + more)[-_KEPT:]


class StepRecord(Tally):
    """What the loop detector keeps on one activity."""

    #: An adapter reports this activity's output. Other records only hold branches or nesting.
    is_open = False
    kind = ""
    branch: Branch | None = None
    #: This is the nearest open record around it.
    outer: StepRecord | None = None
    state: Any = None
    arguments: Any = None
    #: It called a model itself, and not through a step under it.
    calls_model = False
    #: A tool ran directly under it, so the model calls under it may be only that tool's.
    runs_tools = False
    #: The watchdog looks whether it is asleep.
    is_watched = False
    #: These are the branches of its children, and of the conversations that its own code holds.
    branches: dict[Hashable, Branch] | None = None
    #: This is what has happened since its last model call.
    unclaimed: Tally | None = None
    #: It is nested in itself `level` times, and `repeats` of those had the same input.
    level = repeats = 0
    given: Any = None
    input_key: int | None = None
    #: These were the run's counts of model calls and of new prompts when it began.
    calls_before = prompts_before = 0


class Lap(Tally):
    #: This many steps have started, and this many of them have not finished.
    width = unfinished = 0
    has_fallback = False
    #: This is the one step that called a model itself, where the lap is a single agent's.
    model_step: str | None = None

    def __init__(self) -> None:
        self.began = clock.now()
        #: These are its steps by name, in order, each with the turn in which it started.
        self.turns: dict[str, Hashable] = {}
        #: These are the steps that called a model, each with the replies that it got.
        self.speakers: dict[str, tuple[str, ...]] = {}


class Sampling:
    """Leaves laps unread while a loop is quick, brings news and calls no model or tool.

    Only in such a loop is reading a lap a noticeable share of the work. If it then gets stuck, it
    is found out a few laps late. A model's call outlasts the time that may pass unread.
    """

    _quick_laps = _width = _steps_to_skip = 0
    _until = 0.0

    def after(self, lap: Lap, *, is_healthy: bool) -> None:
        now = clock.now()
        is_plain = is_healthy and not (lap.model_calls or lap.calls or lap.waits)
        # A fan-out that widens must be seen lap by lap.
        is_quick = is_plain and lap.width == self._width and now - lap.began < _QUICK
        self._quick_laps, self._width = self._quick_laps + 1 if is_quick else 0, lap.width
        self._steps_to_skip = (self._quick_laps - _READ_FIRST) * lap.width
        self._until = now + _QUICK

    def skips_step(self) -> bool:
        self._steps_to_skip -= 1
        return self._steps_to_skip >= 0 and clock.now() < self._until


class Branch:
    """The steps that follow each other under one parent, or the turns of one conversation."""

    #: This is made when the first lap ends, which in most branches is never.
    loop: Loop | None = None

    def __init__(self, *, is_conversation: bool = False) -> None:
        self.is_conversation = is_conversation
        self.lap, self.sampling = Lap(), Sampling()
        self._readers: dict[str, StepReader] = {}
        self._running: dict[str, Activity] = {}
        #: The first lap's steps are also kept apart, because some only lead up to the loop.
        self._opening: list[tuple[str, StepRecord]] | None = []

    def reader_of(self, name: str) -> StepReader:
        return self._readers.get(name) or self._readers.setdefault(name, StepReader(name))

    def comes_round(self, name: str, turn: Hashable) -> bool:
        """Tell whether this step begins a new lap, and is no sibling of one in the current lap."""
        turns = self.lap.turns
        if name not in turns:
            return False
        if turn is not None:
            return turn != turns[name]
        return name not in self._running or self._running[name].fenced

    def enter(self, activity: Activity, turn: Hashable) -> None:
        lap = self.lap
        if not lap.width:  # Steps may have been skipped since the last lap ended.
            lap.began = clock.now()
        lap.turns[activity.name] = turn
        lap.width += 1
        lap.unfinished += 1
        if activity.work.policy.fallback is not None:
            lap.has_fallback = True
        if turn is None:
            self._running[activity.name] = activity

    def add(self, name: str, step: StepRecord) -> None:
        """Count a finished step in the current lap."""
        self.lap.absorb(step)
        self.lap.unfinished -= 1
        if step.calls_model or (step.model_calls and not step.runs_tools):
            self._note_speaker(name, step)
        self._running.pop(name, None)
        if self._opening is not None:
            self._opening.append((name, step))

    def _note_speaker(self, name: str, step: StepRecord) -> None:
        lap = self.lap
        lap.speakers[name] = _latest(lap.speakers.get(name, ()), step.replies)
        lap.model_step = name if step.calls_model and len(lap.speakers) == 1 else None

    def close_lap(self, name: str | None = None) -> Lap:
        """End the current lap, because the step `name` has come round."""
        lap, self.lap = self.lap, Lap()
        if self._opening and name is not None:
            _drop_lead_in(lap, name, self._opening)
        self._opening = None
        if lap.unfinished:
            lap.mark_new()
        return lap


def _drop_lead_in(lap: Lap, name: str, steps: list[tuple[str, StepRecord]]) -> None:
    """Take out the steps that ran before `name` first did, so that the first lap counts."""
    first = lap.turns[name]
    for earlier, turn in list(lap.turns.items()):
        if earlier == name or (turn is not None and turn == first):
            break
        del lap.turns[earlier]
    for earlier, step in steps:
        if earlier not in lap.turns:
            lap.output -= step.output
            lap.output_alike -= step.output_alike
            lap.prompt -= step.prompt
            lap.prompt_alike -= step.prompt_alike
