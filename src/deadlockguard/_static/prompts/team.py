"""Works out whom a wait is for: a named agent, a person, or whoever makes the thing awaited."""

from collections.abc import Mapping

from deadlockguard._static.prompts.grammar import Phrase
from deadlockguard._static.prompts.makers import Makers
from deadlockguard._static.prompts.names import PEOPLE, Names
from deadlockguard._static.prompts.script import PromptClause, job
from deadlockguard._static.prompts.words import SEND, pattern, stems, words

_HUMAN = pattern(r"\b(?:human|(?:a|real) person)\b")
# "The user confirms" names a person, and "the user stories" does not.
_PERSON = pattern(
    rf"""\b(?:{PEOPLE})s?(?:'s|\W*$|,| (?:to|ha(?:s|ve)|\w+ed|input|(?:approv|confirm|repl|respon
    |answer|say|give|provid|sign|send|upload|pick|choose|accept|agree|ask|tell)\w*)\b)"""
)
_IS_PERSON = pattern(
    r"(?:^\W*|[(\[]|\b(?:are|am|is|by) (?:the|an?) )(?:real )?(?:human|person(?! who| in))\b"
)
_EVERYONE = pattern(
    r"""\b(?:every(?:one|body)|(?:all|every|each of|the) (?:the )?others?\b
    |each other (?:agent|team)|all (?:the )?agents)"""
)
# "Until you have checked it" waits for nobody, but "until you have received it" does.
_OWN_ACT = pattern(
    r"""^\W*(?:(?:you|I)\b(?!(?:'ve| have| are)? (?:been|receiv|get|got|hear|see|told|given|know
    |hold|read)| have (?!\w+ed\b|sent|written|made|done|run))
    |(?!receiv|get|hear|see|read|review)\w+ing (?:the|it|a|your)\b)"""
)
_SOURCE = pattern(r"\b(?:from|by)\b(.+)")
_RECIPIENT = pattern(r"\b(?:to|for|with) (?:the|your) .*")
_WAITER = pattern(
    r"""^\W*((?:(?!you|I )\w+ ){1,4}?)
    (?:(?:is|are|will|won't|must|should|can|cannot|can't|has|does)\b|$)"""
)
_WORKER = pattern(r"^\W*the ((?:\w+ ){1,3}?)(?:starts|begins|can|may|only)\b")


class Team:
    """The agents, what each is called and what each makes."""

    def __init__(self, scripts: Mapping[str, list[PromptClause]]) -> None:
        self.scripts = scripts
        self.named = Names(scripts)
        self._makers = Makers(scripts)
        self._jobs = {agent: job(steps) for agent, steps in scripts.items()}
        self._people = {agent for agent, steps in scripts.items() if _is_person(agent, steps)}

    def is_about_another(self, agent: str, wait: Phrase) -> bool:
        """Whether the prompt of `agent` only tells of another agent's wait."""
        match = _WAITER.search(wait.subject) or _WORKER.search(wait.held)
        named = self.named(match[1]) if match else set()
        return bool(named) and agent not in named

    def awaited(self, agent: str, until: str) -> set[str]:
        """Return the other agents whom `agent` needs for the event `until`."""
        if _OWN_ACT.search(until):
            return set()
        if _EVERYONE.search(until):
            return self.scripts.keys() - {agent}
        source = _SOURCE.search(until)
        for text in (source[1] if source else "", _RECIPIENT.sub("", until)):
            named = self.named(text) - {agent}
            if _HUMAN.search(text) or (_PERSON.search(text) and not named):
                return self._people & named or self._people - {agent}
            if named:
                return named
        return self._makers(until, agent)

    def event(self, until: str, awaited: str) -> frozenset[str]:
        """Return the stems of what `awaited` is to do: its job, if `until` does not say."""
        event = stems(self.named.without(until, awaited))
        return event if event - {SEND} else event | self._jobs[awaited]


def _is_person(agent: str, steps: list[PromptClause]) -> bool:
    says_so = any(_IS_PERSON.search(step.action) for step in steps[:2])
    return says_so or not {"human", "person", "user"}.isdisjoint(words(agent))
