"""Decides whether a wait holds up the very thing that another agent wants.

An order to wait holds up all of an agent's work, unless the prompt shows that the thing comes
sooner. That is what tells a deadlock from an exchange in two passes: "send a draft; do not publish
until it is approved" holds up the publishing, and not the draft.
"""

from collections.abc import Container
from typing import NamedTuple

from deadlockguard._static.prompts.script import PromptClause
from deadlockguard._static.prompts.words import SEND, likeness, pattern, stems

_EVERYTHING = pattern(
    r"\b(?:anything|nothing|(?:any|no) (?:work|action)|start\w*|begin\w*|commenc\w+|idle)\b"
)
_FIRST = pattern(r"^\W*first\b|\bfirst\W*$")
_LAST_STEP = pattern(
    r"""\b(?:publi(?:sh|cat)|final|revis|archiv|polish|incorporat|apply|go(?:es|ing)? live|second\b
    |next|again\b|(?:(?<!the )|(?=\w+\W*$))(?:merg|deploy|releas|ship|launch|clos[ei]|print|updat
    |fix))"""
)
_ANY_WORK = stems(
    """write draft produce create build make send act move continue further happen come refrain
    refuse permit allow able circumstances put set step part one"""
)
_SAME_THING = pattern(r"\b(?:it|them|any|so|one|single|your)\b")
_SENDS_IT = pattern(r"^\W*(?:then )?\w+ (?:it|them|this|that|the result)\b")
# The verb in "has drafted", "to prepare the return" and "drafts it".
_ACT = pattern(r"\b(?:ha(?:s|ve)(?: been)?|is|are|to) (?!been)(\w+)|(\w+s) (?:it|them|the)\b")
_OBJECT = pattern(r"^\W*(?:\S+ ){1,4}?(?:it|them)\b")
_ASIDE = pattern(r"^\W*(?:if|should|never|do not|don't|there)\b")
_DESCRIBES = pattern(r"^\W*(?:you|your|I|we|this agent)\b|\b(?:is|are)\b")

Stems = frozenset[str]


class Event(NamedTuple):
    """What a wait is for."""

    stems: Stems
    acts: Stems
    """The verbs in it, where it says what is to be done and not just what is to come."""
    is_last: bool


def event_of(until: str, about: Stems) -> Event:
    verbs = " ".join(verb for match in _ACT.findall(until) for verb in match)
    return Event(about, stems(verbs), _is_last_step(until))


def _is_last_step(text: str) -> bool:
    """Whether `text` is the kind of thing that ends a job, such as publishing."""
    return bool(_LAST_STEP.search(text))


class WaitInContext:
    """The wait in `steps[at]`, and the work on either side of it."""

    def __init__(self, steps: list[PromptClause], at: int, gates: Container[PromptClause]) -> None:
        self.step, self.before, self.after = steps[at], steps[:at], steps[at + 1 :]
        self.gates = gates  # the agent's waits for a teammate
        self.held = self._held()
        self.work = frozenset().union(*(step.work for step in self.held))
        action = " ".join(step.action for step in self.held)
        self.is_late = _is_last_step(action)
        says_all = _EVERYTHING.search(action) or _FIRST.search(self.step.text)
        self.is_total = bool(says_all) and not self.is_late

    def holds_up(self, awaited: Event) -> bool:
        """Whether the agent cannot bring about `awaited` while it waits here."""
        if self._holds_only_use(awaited):
            return False
        event, is_last = awaited.stems, awaited.is_last
        inside, earlier = _best(event, self.held), _best(event, self.before)
        source = max(self.before, key=lambda step: likeness(event, step.work), default=self.step)
        # In "Grade the essays. Grading follows the lesson", the wait is about the job itself.
        restates = bool(source.verb & self.work and inside >= earlier) or (
            bool(self.work) and self.work <= source.work | _ANY_WORK
        )
        covers_job = restates and not self.is_late and source.verb <= self.work | {SEND}
        if self._is_done(event, is_last, self._done(self.is_total or covers_job)):
            return False
        if self.is_total:
            return True
        if self.is_late:
            matches_better = max(inside, _best(event, self.after)) > earlier
            return is_last or matches_better or self.work <= source.work
        if self.step.wait and not self.step.wait.firm:
            return not self.before or inside > earlier or (inside > 0 and restates)
        return restates or not self._follows(source, event)

    def _holds_only_use(self, event: Event) -> bool:
        """In "Draft it. Do not sign it until", the wait holds up no one who wants it drafted."""
        use = self.step.verb
        if self.is_total or use <= _ANY_WORK - {SEND} or (use | {SEND}) & event.stems:
            return False
        has_object = _OBJECT.search(self.step.action)
        return any(
            step.verb & event.acts and not step.wait and (has_object or self.work & step.work)
            for step in self.before
            if step.verb.isdisjoint(self.work)
        )

    def _held(self) -> list[PromptClause]:
        """A wait that names no work holds up the clause beside it."""
        step = self.step
        if not step.action.strip() and step.text.lstrip().startswith("only"):
            return [*self.before[-1:], step]
        if step.work or _EVERYTHING.search(step.action):
            return [step]
        return [step, *(s for s in self.after[:1] if not _ASIDE.search(s.text))]

    def _done(self, covers_job: bool) -> list[PromptClause]:
        """Return the steps that are taken without this wait, and do not just describe the job."""
        done = [s for s in self.before + self.after if s.at_once and s not in self.held]
        for at, step in enumerate(self.before):
            if self.step.in_sequence or step in self.gates:
                done.append(step)
            elif step.hands_over and not covers_job:
                # In "Write the draft. Send it on", the draft is what is sent.
                start = max(0, at - 1) if _SENDS_IT.search(step.text) else at
                done += self.before[start : at + 1]
        return done

    def _is_done(self, event: Stems, is_last: bool, done: list[PromptClause]) -> bool:
        score, inside, later = (_best(event, part) for part in (done, self.held, self.after))
        is_described = _best(event, self.before) > 1
        if score >= (2 if is_described else 1) and score >= inside and score // 2 >= later // 2:
            return True
        # An event that the prompt never mentions may be its opening move, in other words.
        is_unknown = not (inside or later or is_last or is_described)
        opening = [s for s in self.before[-2:] if s in done]
        is_second = self.step.in_sequence and any(s in self.gates for s in opening)
        return is_unknown and (is_second or any(s.hands_over or s.at_once for s in opening))

    def _follows(self, source: PromptClause, event: Stems) -> bool:
        """Whether the work held is a new task, after an earlier order that yields `event`.

        "List the parts. Do not assemble until they arrive" is a sequence. "You list parts" is not.
        """
        is_source = event - {SEND} <= source.work and not _DESCRIBES.search(source.text)
        is_best = likeness(event, source.work) > max(_best(event, self.after), 1)
        is_apart = not _best(event, self.held) or bool(source.verb & event - self.work)
        is_named = bool(self.step.work) or self.held[-1].in_sequence
        is_new = bool(self.work) and not _SAME_THING.search(self.step.action)
        return is_source and is_best and is_apart and is_named and is_new


def _best(event: Stems, steps: list[PromptClause]) -> int:
    return max((likeness(event, step.work) for step in steps), default=0)
