"""Reads one agent's prompt as steps, and decides which of its work a wait holds up."""

from dataclasses import dataclass
from functools import cached_property

from deadlockguard.static.prompts.grammar import Phrase, clauses, read_wait
from deadlockguard.static.prompts.words import likeness, pattern, sentences, stems

_NUMBER = pattern(r"^\W*(?:\d+[.)]|(?:step|pass|phase|round|stage|turn) (?:\d+|one|two|three)\b)")
_THEN = pattern(
    r"""^\W*(?:(?:and |only )?then|next|second(?:ly)?|finally|later|after(?:wards?| that| which
    | \w+ing)|(?:in|on|for) the (?:second|next|final)|once (?:you have|you've|that is|it is) \w+)\b"""
)
_AT_ONCE = pattern(
    r"""\b(?:straight ?away|right away|immediately|at once|up ?front|unprompted|without (?:waiting
    |being)|(?:start|begin|open|kick \w* ?off) (?:by|with)|first(?:,|\W*$| thing)|regardless
    |meanwhile|in the meantime|while (?:you )?wait\w*|now|on your own|at the (?:start|outset))(?!\w)
    |^\W*first\b"""
)
_HANDS_OVER = pattern(
    r"""(?:^\W*|\b(?:and|then|always|first) |, )(?:send|give|hand|share|pass|submit|post|tell|forward
    |deliver|assign|delegate|dispatch|propose|circulate|ask|brief|offer)\b"""
)
_EVERYTHING = pattern(
    r"\b(?:anything|nothing|(?:any|no) (?:work|action)|start\w*|begin\w*|idle|first(?! \w))\b"
)
_LAST_STEP = pattern(
    r"""\b(?:publi[sc]|merg|deploy|final|releas|ship|launch|clos[ei]|revis|archiv|go(?:es|ing)? live
    |print|second\b|next|again|updat|polish|incorporat|fix|appl[yi])"""
)
_DESCRIBES = pattern(r"^\W*(?:you|your|I|we|this agent)\b")


@dataclass(frozen=True, eq=False)
class Step:
    """One clause of a prompt."""

    sentence: str
    text: str
    wait: Phrase | None

    @property
    def action(self) -> str:
        """What the agent does in this step, leaving out what it waits for."""
        return self.wait.held if self.wait else self.text

    @cached_property
    def work(self) -> frozenset[str]:
        return stems(self.action)

    @cached_property
    def in_sequence(self) -> bool:
        return bool(_NUMBER.search(self.sentence) or _THEN.search(self.text))

    @cached_property
    def at_once(self) -> bool:
        return not self.wait and not self.in_sequence and bool(_AT_ONCE.search(self.text))

    @cached_property
    def hands_over(self) -> bool:
        return not self.wait and bool(_HANDS_OVER.search(self.text))


def read_steps(prompt: str) -> list[Step]:
    """Return the clauses of `prompt` in order."""
    return [
        Step(sentence, clause, read_wait(clause))
        for sentence in sentences(prompt)
        for clause in clauses(_NUMBER.sub("", sentence))
        if clause.strip()
    ]


def holds_up(steps: list[Step], at: int, event: frozenset[str], is_last: bool) -> bool:
    """Whether the wait in `steps[at]` keeps its agent from bringing about `event`.

    An order to wait holds up all of an agent's work, unless the prompt shows that the event comes
    sooner. That is what tells a deadlock from an exchange in two passes.
    """
    step, before = steps[at], steps[:at]
    held = _held_by(steps, at)
    action = " ".join(s.action for s in held)
    inside, earlier, later = (_best(event, part) for part in (held, before, steps[at + 1 :]))
    is_late = bool(_LAST_STEP.search(action))
    is_total = bool(_EVERYTHING.search(action)) and not is_late

    done = [s for s in before if step.in_sequence or s.wait or (s.hands_over and not is_total)]
    done += [s for s in steps if s.at_once and s not in held]
    if (score := _best(event, done)) and score >= inside and score // 2 >= later // 2:
        return False
    if event and not inside + later and any(s.hands_over or s.at_once for s in done):
        return False  # the event is that opening move, in other words
    if step.wait and not step.wait.firm:
        return is_total or inside > earlier
    if is_total or not event:
        return True
    if is_late:
        return is_last or max(inside, later) > earlier
    if not step.work and len(held) > 1 and earlier > later:
        # "Draft the plan. Wait for comments. Answer them." is a sequence; "You draft plans" is not.
        return earlier > _best(event, [s for s in before if not _DESCRIBES.search(s.text)])
    return True


def is_last_step(event: str) -> bool:
    """Whether `event` is the kind of thing that ends a job, such as publishing."""
    return bool(_LAST_STEP.search(event))


def _held_by(steps: list[Step], at: int) -> list[Step]:
    """A wait that names no work holds up the rest of its sentence, or else the next clause."""
    step = steps[at]
    if step.work:
        return [step]
    if at and steps[at - 1].sentence is step.sentence and step.text.lstrip().startswith("only"):
        return steps[at - 1 : at + 1]
    return steps[at : at + 2]


def _best(event: frozenset[str], steps: list[Step]) -> int:
    return max((likeness(event, step.work) for step in steps), default=0)
