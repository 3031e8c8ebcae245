"""Reads one agent's prompt as a list of steps."""

from dataclasses import dataclass
from functools import cached_property

from deadlockguard._static.prompts.grammar import Phrase, clauses, read_wait
from deadlockguard._static.prompts.words import pattern, sentences, stems, without_code

_NUMBER = pattern(r"^\W*(?:\d+[.)]|(?:step|pass|phase|round|stage|turn) (?:\d+|one|two|three)\b)")
_THEN = pattern(
    r"""^\W*(?:(?:and |only )?then|next|second(?:ly)?|finally|later|after(?:wards?| that| which
    | \w+ing)|(?:in|on|for) the (?:second|next|final)|once (?:you have|you've|that is|it is) \w+
    )\b"""
)
_AT_ONCE = pattern(
    r"""\b(?:straight ?away|right away|immediately|at once|up ?front|unprompted|without (?:waiting
    |being)|(?:start|begin|open|kick \w* ?off) (?:by|with)|first(?:,|\W*$| thing)|regardless
    |meanwhile|in the meantime|while (?:you )?wait\w*|now|on your own|at the (?:start|outset))(?!\w)
    |^\W*first\b"""
)
_HANDS_OVER = pattern(
    r"""(?:^\W*|\b(?:and|then|always|first) |, )(?:send|give|hand|share|pass|submit|post|tell
    |forward|deliver|assign|delegate|dispatch|propose|circulate|ask|brief|offer|show|present
    |request)\b"""
)
_INTRODUCES = pattern(r"^\W*(?:you are|you're|your name|I am)\b|^#|^\W*\w+\W*$")


@dataclass(frozen=True, eq=False)
class PromptClause:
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


def read_steps(prompt: str) -> list[PromptClause]:
    """Return the clauses of `prompt` in order."""
    return [
        PromptClause(sentence, clause, read_wait(clause))
        for sentence in sentences(without_code(prompt))
        for clause in clauses(_NUMBER.sub("", sentence))
        if clause.strip()
    ]


def job(steps: list[PromptClause]) -> frozenset[str]:
    """Return the agent's first piece of work, which is what a bare "wait for X" waits for."""
    return next((s.work for s in steps if s.work and not _INTRODUCES.search(s.text)), frozenset())
