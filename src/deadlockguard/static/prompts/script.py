"""Reads one agent's prompt as steps, and decides which of its work a wait holds up."""

from dataclasses import dataclass
from functools import cached_property

from deadlockguard.static.prompts.grammar import Phrase, clauses, read_wait
from deadlockguard.static.prompts.words import SEND, likeness, pattern, sentences, stems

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
    |deliver|assign|delegate|dispatch|propose|circulate|ask|brief|offer|show|present|request)\b"""
)
_EVERYTHING = pattern(
    r"\b(?:anything|nothing|(?:any|no) (?:work|action)|start\w*|begin\w*|idle|first(?! \w))\b"
)
_LAST_STEP = pattern(
    r"""\b(?:publi[sc]|merg|deploy|final|releas|ship|launch|clos[ei]|revis|archiv|go(?:es|ing)? live
    |print|second\b|next|again|updat|polish|incorporat|fix|appl[yi])"""
)
_FIRST = pattern(r"^\W*first\b|\bfirst\W*$")
_ANY_WORK = stems(
    "write draft produce create build make send act move hold sit tight stay stand pause block "
    "continue further happen come refrain refuse permit allow able circumstances put step part"
)
_SAME_THING = pattern(r"\b(?:it|them|any|so|one|single|your)\b")
_SENDS_IT = pattern(r"^\W*(?:then )?\w+ (?:it|them|this|that|the result)\b")
_ASIDE = pattern(r"^\W*(?:if|should|never|do not|don't|there)\b")
_INTRODUCES = pattern(r"^\W*(?:you are|you're|I am|#)|^\W*\w+\W*$")
_DESCRIBES = pattern(r"^\W*(?:you|your|I|we|this agent)\b|\b(?:is|are)\b")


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
    def verb(self) -> frozenset[str]:
        return next(filter(None, map(stems, self.action.split())), frozenset())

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
    is_late = is_last_step(action)
    is_total = bool(_EVERYTHING.search(action) or _FIRST.search(step.text)) and not is_late
    source = max(before, key=lambda s: likeness(event, s.work), default=step)
    work = frozenset().union(*(s.work for s in held))
    # In "Grade the essays. Grading follows the lesson", the wait is about the job itself.
    new_work = work - source.work - _ANY_WORK
    restates = bool(source.verb & work and inside >= earlier) or bool(work and not new_work)

    done = _done_before(steps, at, is_total or (restates and not is_late and source.verb <= {SEND}))
    done += [s for s in steps if s.at_once and s not in held]
    if (score := _best(event, done)) and score >= inside and score // 2 >= later // 2:
        return False
    if not (inside or later or is_last) and any(_opens(s, earlier) for s in before[-2:] if s in done):
        return False
    if is_total:
        return True
    if is_late:
        return is_last or max(inside, later) > earlier or work <= source.work
    if step.wait and not step.wait.firm:
        return not before or inside > earlier or (inside > 0 and restates)
    # "Draft the plan. Wait for a price. Order the parts." is a sequence; "You draft plans" is not.
    is_source = earlier > max(later, 1) and not inside and event - {SEND} <= source.work
    comes_first = is_source and not _DESCRIBES.search(source.text)
    is_other_work = new_work and not _SAME_THING.search(step.action)
    return not (comes_first and is_other_work)


def _done_before(steps: list[Step], at: int, covers_job: bool) -> list[Step]:
    """Return the earlier steps that are acts, and not just a description of the job."""
    done = []
    for index, step in enumerate(steps[:at]):
        if steps[at].in_sequence or step.wait:
            done.append(step)
        elif step.hands_over and not covers_job:
            # In "Write the draft. Send it on", the draft is what is sent.
            done += steps[max(0, index - bool(_SENDS_IT.search(step.text))) : index + 1]
    return done


def _opens(step: Step, described: int) -> bool:
    """Whether `step` is an opening move, which may be the awaited event in other words."""
    is_request = described > 1 and "ask" in step.work
    return (step.hands_over or step.at_once) and not is_request


def job(steps: list[Step]) -> frozenset[str]:
    """Return the agent's first piece of work, which is what a bare "wait for X" waits for."""
    return next((s.work for s in steps if s.work and not _INTRODUCES.search(s.text)), frozenset())


def is_last_step(event: str) -> bool:
    """Whether `event` is the kind of thing that ends a job, such as publishing."""
    return bool(_LAST_STEP.search(event))


def _held_by(steps: list[Step], at: int) -> list[Step]:
    """A wait that names no work holds up the rest of its sentence, or else the next clause."""
    step = steps[at]
    if at and steps[at - 1].sentence is step.sentence and not step.action.strip():
        if step.text.lstrip().startswith("only"):
            return steps[at - 1 : at + 1]
    if step.work or _EVERYTHING.search(step.action):
        return [step]
    return [step, *(s for s in steps[at + 1 : at + 2] if not _ASIDE.search(s.text))]


def _best(event: frozenset[str], steps: list[Step]) -> int:
    return max((likeness(event, step.work) for step in steps), default=0)
