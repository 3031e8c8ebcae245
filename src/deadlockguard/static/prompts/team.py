"""Works out whom a wait is for: by name, by title, or by who makes the thing awaited."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import takewhile

from deadlockguard.static.prompts.grammar import Phrase
from deadlockguard.static.prompts.script import Step, job
from deadlockguard.static.prompts.words import APPROVE, SEND, pattern, stems, words

_LONGEST_NAME = 8  # words
_MOST_MAKERS = 20  # a word in more agents' work than this tells none of them apart
_GENERIC = frozenset("the an agent bot assistant ai senior junior chief expert specialist".split())
_QUALIFIERS = frozenset("who that for at in on with to".split())
_IN_FULL = {
    "dev": "developer",
    "devs": "developer",
    "eng": "engineer",
    "mgr": "manager",
    "dr": "doctor",
    "physician": "doctor",
}
_PLACEHOLDER = re.compile(r"\{[^{}]*\}")
_TITLE = pattern(
    r"""(?:\b(?:you are|you're|I am|I'm|act as|acting as|known as|(?:also|are) called|call you|name is|go by|role is
    |you play)|^\W*as) (?!\w+ing\b|not\b|\w+ed\b)(?P<title>[\w' -]+?(?:, (?:the|our) [\w' -]+?)?)
    (?=\s(?:who|that|for|at|in|on|of|with|and|to|responsible|\w+ing the)\b|[^\w' -]|$)"""
)
_PEOPLE = "human|person|user|operator|customer|client|owner|stakeholder|requester|someone|admin"
_PERSON = pattern(
    rf"""\bhuman\b|\b(?:{_PEOPLE})s?(?:'s|\W*$|,| (?:to|ha(?:s|ve)|\w+ed|input|(?:approv|confirm|repl
    |respon|answer|say|give|provid|sign|send|upload|pick|choose|accept|agree|ask|tell)\w*)\b)"""
)
_HUMAN = pattern(r"\b(?:human|(?:a|real) person)\b")
_DOER = pattern(rf"(?!{_PEOPLE})\w{{3,}}(?:er|or|ist|yst|ect)")
_IS_PERSON = pattern(r"(?:^\W*|[(\[]|\b(?:are|am|is|by) (?:the|an?) )(?:real )?(?:human|person(?! who| in))\b")
_EVERYONE = pattern(r"\b(?:every(?:one|body)|(?:all|every|each|the) (?:the )?others?\b|all (?:the )?agents)")
_OWN_ACT = pattern(
    r"""^\W*(?:(?:you|I)\b(?!(?:'ve| have| are| has)? (?:been|receiv|get|got|hear|see|told|given|know|hold|read)
    | have (?!\w+ed\b|sent|written|made|done|run))|\w+ing\b(?<!ceiving)(?<!getting)(?<!hearing)(?<!seeing)(?<!reading)(?<!reviewing) (?:the|it|a|your)\b)"""
)
_SOURCE = pattern(r"\b(?:from|by)\b(.+)")
_RECIPIENT = pattern(r"\b(?:to|for|with) (?:the|your) .*")
_INPUTS = pattern(
    r"""\b(?:from|using|based on|against|according to|about|copy of|(?<!responsible )for|(?:use|read|take|given|receive|need)s?)\b[^,]*?(?=,|\band\b|\bto\b|$)"""
)
_SUBJECT = pattern(
    r"^\W*((?:(?!you|I )\w+ ){1,4}?)(?:(?:is|are|will|won't|must|should|can|cannot|can't|has|does)\b|$)"
)
_OTHERS_WORK = pattern(r"^\W*the ((?:\w+ ){1,3}?)(?:starts|begins|can|may|only)\b")
_NO_THING = pattern(r"^\W*(?:\w+ed|told|done|necessary|possible|in doubt)(?:\W*$|\W+(?:by|from|with|to|and)\b)")
_MAKES = pattern(
    r"""\b(?:(?:produce|deliver|own|write|create|prepare|publish|issue|build|draft|generate|provide
    |supply|maintain|set|make|choose|compile)s?|responsible|deliverable|output|job|in charge)\b"""
)
_LAUNCHES = pattern(r"(?:^\W*|\band |, )(?:run|start|trigger|take|call|kick off|execute) ((?:\w+ ?){1,3})")
_PHRASE_END = pattern(r"(?<!you)(?<!have)(?<!there)(?<!there is) (?:is|are|has|have(?! the| an?)|to|in|for|from|that|on)\b|(?<=s) the")
_PARTS = pattern(r",|\b(?:and|or)\b")


class Team:
    """The agents, with indexes of what each is called and what each makes."""

    def __init__(self, scripts: Mapping[str, list[Step]]) -> None:
        self.scripts = scripts
        self._names: dict[str, set[str]] = defaultdict(set)
        self._makers: dict[str, Counter[str]] = defaultdict(Counter)
        self._launched = {
            agent: stems(" ".join(m[1] for s in steps if not s.wait for m in _LAUNCHES.finditer(s.text)))
            for agent, steps in scripts.items()
        }
        self._people = {a for a, steps in scripts.items() if _is_person(a, steps)}
        for agent in scripts:
            self._names["".join(_name(agent))].add(agent)
        exact = set(self._names)
        for agent, steps in scripts.items():
            for title in [agent, *(m["title"] for s in steps for m in _TITLE.finditer(s.text))]:
                for short in _short_forms(_name(title), title == agent) - exact:
                    self._names[short].add(agent)
            for stem, weight in _products(agent, steps).items():
                self._makers[stem][agent] = weight

    def named(self, text: str) -> set[str]:
        """Return the agents that `text` names."""
        return {agent for name in self._mentions(text) for agent in self._names["".join(name)]}

    def is_about_another(self, agent: str, wait: Phrase) -> bool:
        """Whether the prompt of `agent` only tells of another agent's wait."""
        match = _SUBJECT.search(wait.subject) or _OTHERS_WORK.search(wait.held)
        named = self.named(match[1]) if match else set()
        return bool(named) and agent not in named

    def awaited(self, agent: str, until: str) -> list[str]:
        """Return the other agents whom `agent` needs for the event `until`."""
        if _OWN_ACT.search(until):
            return []
        if _EVERYONE.search(until):
            return [other for other in self.scripts if other != agent]
        source = _SOURCE.search(until)
        for text in (source[1] if source else "", _RECIPIENT.sub("", until)):
            named = self.named(text) - {agent}
            if _HUMAN.search(text) or (_PERSON.search(text) and not named):
                return sorted(self._people & named or self._people - {agent})
            if named:
                return sorted(named)
        if _NO_THING.search(until) or not self._launched[agent].isdisjoint(stems(until)):
            return []
        makers = (self._maker(agent, part) for part in _PARTS.split(until))
        return sorted({maker for maker in makers if maker})

    def event(self, until: str, awaited: str) -> frozenset[str]:
        """Return the stems of what `awaited` is to do, without the words that only name it."""
        said = _singulars(until)
        for name in self._mentions(until):
            for word in name if awaited in self._names["".join(name)] else ():
                said.remove(word)
        return stems(" ".join(said))

    def _mentions(self, text: str) -> Iterator[tuple[str, ...]]:
        """Yield the names in `text`, the longest at each place."""
        said, start = _singulars(text), 0
        while start < len(said):
            ends = range(min(start + _LONGEST_NAME, len(said)), start, -1)
            end = next((end for end in ends if "".join(said[start:end]) in self._names), None)
            if end:
                yield tuple(said[start:end])
            start = end or start + 1

    def _maker(self, agent: str, text: str) -> str | None:
        """Return the one other agent whose work has most in common with the thing in `text`."""
        thing = stems(text) - {SEND}
        scores: Counter[str] = Counter()
        for stem in thing:
            if len(makers := self._makers.get(stem, ())) <= _MOST_MAKERS:
                scores.update(makers)
        del scores[agent]
        (best, score), (_, second), *_ = [*scores.most_common(2), ("", 0), ("", 0)]
        known = {stem for stem in thing if best in self._makers.get(stem, ())}
        is_same_thing = known & _head(text) or 2 * len(known) > len(thing)
        return best if score > second and is_same_thing else None


def _head(text: str) -> frozenset[str]:
    """Return the noun that a phrase is about: in "the sales export is ready", the export."""
    phrase = _PHRASE_END.split(text.strip(), maxsplit=1)[0]
    said = [word for word in words(phrase) if stems(word) - {SEND}]
    # A last word in -s may be a verb.
    return stems(" ".join(said[-2:] if said and said[-1].endswith("s") else said[-1:]))


def _singulars(text: str) -> list[str]:
    said = (word.removesuffix("s") if len(word) > 4 else word for word in words(text))
    return [_IN_FULL.get(word, word) for word in said]


def _name(title: str) -> tuple[str, ...]:
    return tuple(_singulars(_PLACEHOLDER.sub(" ", title)) or _singulars(title))


def _short_forms(name: tuple[str, ...], is_key: bool) -> set[str]:
    """A "senior data analyst" is also "the data analyst" and "the analyst"."""
    head = takewhile(lambda word: word not in _QUALIFIERS, name[:_LONGEST_NAME])
    core = tuple(word for word in head if word not in _GENERIC)
    forms = {core[start:] for start in range(len(core))}
    forms |= {(word,) for word in core if _DOER.fullmatch(word)}
    if is_key:
        forms |= {core[:end] for end in range(1, len(core)) if end > 1 or len(core[0]) < 4}
        if len(core) > 1:
            forms.add(("".join(word[0] for word in core),))
    return {"".join(form) for form in forms if stems("".join(form)) and not form[0].isdigit()}


def _is_person(agent: str, steps: list[Step]) -> bool:
    says_so = any(_IS_PERSON.search(step.action) for step in steps[:2])
    return says_so or not {"human", "person", "user"}.isdisjoint(words(agent))


def _products(agent: str, steps: list[Step]) -> dict[str, int]:
    """Weigh the stems of an agent's work. What it waits for or works from is not its product."""
    weights = dict.fromkeys(stems(re.sub(r"(?:er|or)\b", "", " ".join(words(agent)))), 2)
    main = job(steps)
    untils = (stems(step.wait.until) for step in steps if step.wait)
    consumed = {stem for until in untils if APPROVE not in until for stem in until}
    for index, step in enumerate(steps):
        weight = 4 if _MAKES.search(step.action) else 3 if step.work == main or step.wait else 2
        # Far into a long prompt, a passing mention says nothing of who makes a thing.
        for stem in stems(_INPUTS.sub("", step.action)) if weight > 2 or index < 10 else ():
            if stem not in consumed:
                weights[stem] = max(weights.get(stem, 0), weight)
            elif step.wait or weight == 4:
                weights.setdefault(stem, 1)
    return weights
