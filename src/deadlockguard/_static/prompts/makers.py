"""Finds the agent that makes a thing, for waits that name no agent."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from deadlockguard._static.prompts.script import PromptClause, job
from deadlockguard._static.prompts.words import APPROVE, SEND, pattern, stems, words

# How strongly a word in a prompt says that the agent makes the thing.
_MENTIONED, _MAIN_WORK, _DECLARED = 2, 3, 4
_OPENING_STEPS = 10  # further into a prompt, a passing mention says nothing
_MOST_MAKERS = 20  # a word in more agents' work than this tells none of them apart

_MAKES = pattern(
    r"""\b(?:(?:produce|deliver|own|write|create|prepare|publish|issue|build|draft|generate|provide
    |supply|maintain|set|make|choose|compile)s?|responsible|deliverable|output|job|in charge)\b"""
)
_INPUTS = pattern(
    r"""\b(?:from|using|based on|against|according to|about|copy of|(?<!responsible )for
    |(?:use|read|take|given|receive|need)s?)\b[^,]*?(?=,|\band\b|\bto\b|$)"""
)
_LAUNCHES = pattern(
    r"(?:^\W*|\band |, )(?:run|start|trigger|take|call|kick off|execute) ((?:\w+\b ?){1,3})"
)
_NO_THING = pattern(
    r"^\W*(?:\w+ed|told|done|necessary|possible|in doubt)(?:\W*$|\W+(?:by|from|with|to|and)\b)"
)
_END_OF_NOUN = pattern(
    r"""(?<!you)(?<!have)(?<!there)(?<!there is) (?:is|are|has|have(?! the| an?)|to|in|for|from
    |that|on)\b|(?<=s) the"""
)
_LIST = pattern(r",|\b(?:and|or)\b")


class Makers:
    """What each agent makes, and what it only sets going and then waits for."""

    def __init__(self, scripts: Mapping[str, list[PromptClause]]) -> None:
        self._weights: dict[str, Counter[str]] = defaultdict(Counter)
        self._launched = {agent: _launched(steps) for agent, steps in scripts.items()}
        for agent, steps in scripts.items():
            for stem, weight in _products(agent, steps).items():
                self._weights[stem][agent] = weight

    def __call__(self, text: str, waiter: str) -> set[str]:
        """Return the agents other than `waiter` that make the things in `text`."""
        if _NO_THING.search(text) or self._launched[waiter] & stems(text):
            return set()
        return {maker for part in _LIST.split(text) if (maker := self._maker(part, waiter))}

    def _maker(self, text: str, waiter: str) -> str | None:
        thing = stems(text) - {SEND}
        scores: Counter[str] = Counter()
        for stem in thing:
            if len(weights := self._weights.get(stem, ())) <= _MOST_MAKERS:
                scores.update(weights)
        del scores[waiter]
        (best, score), (_, second), *_ = [*scores.most_common(2), ("", 0), ("", 0)]
        known = {stem for stem in thing if best in self._weights.get(stem, ())}
        # One shared word is not enough: the sales export is not the sales report.
        is_same = known & _noun(text) or 2 * len(known) > len(thing) or score >= 2 * _MAIN_WORK
        return best if score > max(second, _MENTIONED) and is_same else None


def _noun_phrase(text: str) -> list[str]:
    phrase = _END_OF_NOUN.split(text.strip(), maxsplit=1)[0]
    return [word for word in words(phrase) if stems(word) - {SEND}]


def _noun(text: str) -> frozenset[str]:
    """Return what a phrase is about: in "the sales export is ready", the export."""
    said = _noun_phrase(text)
    # A last word in -s may be a verb.
    return stems(" ".join(said[-2:] if said and said[-1].endswith("s") else said[-1:]))


def _launched(steps: list[PromptClause]) -> frozenset[str]:
    return stems(" ".join(run for s in steps if not s.wait for run in _LAUNCHES.findall(s.text)))


def _products(agent: str, steps: list[PromptClause]) -> dict[str, int]:
    """Weigh the stems of an agent's work. What it waits for or works from is not its product."""
    weights = dict.fromkeys(stems(re.sub(r"(?:er|or)\b", "", " ".join(words(agent)))), _MAIN_WORK)
    main = job(steps)
    events = [s.wait.until for s in steps if s.wait and APPROVE not in stems(s.wait.until)]
    awaited = {stem for event in events for stem in stems(event)}
    # To wait for the test plan does not rule out making the project plan.
    kinds = {
        stem: stems(said[0])
        for said in map(_noun_phrase, events)
        for word in said[1:]
        for stem in stems(word)
    }
    for at, step in enumerate(steps):
        if _MAKES.search(step.action):
            weight = _DECLARED
        elif step.wait or step.work == main:
            weight = _MAIN_WORK
        elif at < _OPENING_STEPS:
            weight = _MENTIONED
        else:
            continue
        made = stems(_INPUTS.sub("", step.action))
        for stem in made:
            if stem not in awaited or not kinds.get(stem, made) <= made:
                weights[stem] = max(weights.get(stem, 0), weight)
    return weights
