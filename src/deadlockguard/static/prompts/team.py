"""Works out whom a wait is for: by name, by title, or by who makes the thing awaited."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile

from deadlockguard.static.prompts.script import Step
from deadlockguard.static.prompts.words import APPROVE, SEND, pattern, stems, words

_LONGEST_NAME = 8  # words
_GENERIC = frozenset("the an agent bot assistant ai senior junior chief expert specialist".split())
_QUALIFIERS = frozenset("who that for at in on with to".split())
_PLACEHOLDER = re.compile(r"\{[^{}]*\}")
_TITLE = pattern(
    r"""(?:\b(?:you are|you're|I am|I'm|act as|acting as|known as|(?:also|are) called|call you|name is|go by|role is
    |you play)|^\W*as) (?!\w+ing\b|not\b|\w+ed\b)(?P<title>[\w' -]+?(?:, (?:the|our) [\w' -]+?)?)
    (?=\s(?:who|that|for|at|in|on|of|with|and|to|responsible|\w+ing the)\b|[^\w' -]|$)"""
)
_PEOPLE = "human|person|user|operator|customer|client|owner|stakeholder|requester|someone|admin"
_PERSON = pattern(rf"\bhuman\b|\b(?:{_PEOPLE})s?(?:'s|\W*$| (?:to|\w+s|have|\w+ed|approval|input)\b)")
_DOER = pattern(rf"(?!{_PEOPLE})\w{{3,}}(?:er|or|ist|yst|ect)")
_IS_PERSON = pattern(r"^\W*human\b|\b(?:you are|I am|this is) (?:the|an?) (?:real )?(?:human|person)\b")
_EVERYONE = pattern(r"\b(?:every(?:one|body)|(?:all|every|each|the) (?:the )?others?\b|all (?:the )?agents)")
_OWN_ACT = pattern(
    r"""^\W*(?:(?:you|I)\b(?!(?:'ve| have| are| has)? (?:been|receiv|get|got|hear|see|told|given|know|hold|read)
    | have (?!\w+ed\b|sent|written|made|done|run))|\w+ing\b(?<!ceiving)(?<!getting)(?<!hearing)(?<!seeing) (?:the|it|a|your)\b)"""
)
_SOURCE = pattern(r"\b(?:from|by)\b(.+)")
_RECIPIENT = pattern(r"\b(?:to|for|with) (?:the|your) .*")
_INPUTS = pattern(
    r"""\b(?:from|using|based on|against|according to|(?:use|read|take|given|receive|need)s?)\b[^,]*?(?=,|\band\b|\bto\b|$)"""
)
_SUBJECT = pattern(
    r"^\W*((?:(?!you|I )\w+ ){1,4}?)(?:(?:is|are|will|won't|must|should|can|cannot|can't|has|does)\b|$)"
)
_NO_THING = pattern(r"^\W*(?:\w+ed|told|done|necessary|possible|in doubt)(?:\W*$|\W+(?:by|from|with|to|and)\b)")
_MAKES = pattern(
    r"""\b(?:(?:produce|deliver|own|write|create|prepare|publish|issue|build|draft|generate|provide
    |supply|maintain|compile)s?|responsible|deliverable|output|job|in charge)\b"""
)
_LAUNCHES = pattern(r"(?:^\W*|\band |, )(?:run|start|trigger|take|call|kick off|execute) ((?:\w+ ?){1,3})")
_PARTS = pattern(r",|\b(?:and|or)\b")


class Team:
    """The agents, with indexes of what each is called and what each makes."""

    def __init__(self, scripts: Mapping[str, list[Step]]) -> None:
        self.scripts = scripts
        self._names: dict[tuple[str, ...], set[str]] = defaultdict(set)
        self._makers: dict[str, Counter[str]] = defaultdict(Counter)
        self._launched = {
            agent: stems(" ".join(m[1] for s in steps if not s.wait for m in _LAUNCHES.finditer(s.text)))
            for agent, steps in scripts.items()
        }
        self._people = {a for a, steps in scripts.items() if _is_person(a, steps)}
        for agent in scripts:
            self._names[_name(agent)].add(agent)
        exact = set(self._names)
        for agent, steps in scripts.items():
            for title in [agent, *(m["title"] for s in steps for m in _TITLE.finditer(s.text))]:
                for short in _short_forms(_name(title), title == agent) - exact:
                    self._names[short].add(agent)
            for stem, weight in _products(agent, steps).items():
                self._makers[stem][agent] = weight

    def named(self, text: str) -> set[str]:
        """Return the agents that `text` names."""
        return {agent for name in self._mentions(text) for agent in self._names[name]}

    def namer(self, agents: list[str]) -> Callable[[str], bool]:
        return lambda text: not self.named(text).isdisjoint(agents)

    def is_about_another(self, agent: str, subject: str) -> bool:
        """Whether a clause that opens with `subject` tells of another agent's wait."""
        match = _SUBJECT.search(subject)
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
            if _PERSON.search(text) and (not named or "human" in words(text)):
                return sorted(self._people - {agent})
            if named:
                return sorted(named)
        if _NO_THING.search(until) or not self._launched[agent].isdisjoint(stems(until)):
            return []
        makers = (self._maker(agent, stems(part) - {SEND}) for part in _PARTS.split(until))
        return sorted({maker for maker in makers if maker})

    def event(self, until: str, awaited: str) -> frozenset[str]:
        """Return the stems of what `awaited` is to do, without the words that only name it."""
        said = _singulars(until)
        for name in self._mentions(until):
            for word in name if awaited in self._names[name] else ():
                said.remove(word)
        return stems(" ".join(said))

    def _mentions(self, text: str) -> Iterator[tuple[str, ...]]:
        """Yield the names in `text`, the longest at each place."""
        said, start = _singulars(text), 0
        while start < len(said):
            ends = range(min(start + _LONGEST_NAME, len(said)), start, -1)
            end = next((end for end in ends if tuple(said[start:end]) in self._names), None)
            if end:
                yield tuple(said[start:end])
            start = end or start + 1

    def _maker(self, agent: str, thing: frozenset[str]) -> str | None:
        scores: Counter[str] = Counter()
        for stem in thing:
            scores.update(self._makers.get(stem, ()))
        del scores[agent]
        (best, score), (_, second), *_ = [*scores.most_common(2), ("", 0), ("", 0)]
        known = sum(best in self._makers.get(stem, ()) for stem in thing)
        return best if score > second and 3 * known >= len(thing) else None


def _singulars(text: str) -> list[str]:
    return [word.removesuffix("s") if len(word) > 4 else word for word in words(text)]


def _name(title: str) -> tuple[str, ...]:
    return tuple(_singulars(_PLACEHOLDER.sub(" ", title)) or _singulars(title))


def _short_forms(name: tuple[str, ...], is_key: bool) -> set[tuple[str, ...]]:
    """A "senior data analyst" is also "the data analyst" and "the analyst"."""
    head = takewhile(lambda word: word not in _QUALIFIERS, name[:_LONGEST_NAME])
    core = tuple(word for word in head if word not in _GENERIC)
    forms = {core[start:] for start in range(len(core))}
    forms |= {(word,) for word in core if _DOER.fullmatch(word)}
    if is_key:
        forms |= {core[:end] for end in range(1, len(core)) if end > 1 or len(core[0]) < 4}
    return {form for form in forms if stems(" ".join(form)) and not form[0].isdigit()}


def _is_person(agent: str, steps: list[Step]) -> bool:
    return "human" in words(agent) or any(_IS_PERSON.search(step.text) for step in steps)


def _products(agent: str, steps: list[Step]) -> dict[str, int]:
    """Weigh the stems of an agent's work. What it waits for or works from is not its product."""
    weights = dict.fromkeys(stems(re.sub(r"(?:er|or)\b", "", " ".join(words(agent)))), 2)
    untils = (stems(step.wait.until) for step in steps if step.wait)
    consumed = {stem for until in untils if APPROVE not in until for stem in until}
    for index, step in enumerate(steps):
        weight = 4 if _MAKES.search(step.action) else 3 if index < 2 or step.wait else 2
        # Far into a long prompt, a passing mention says nothing of who makes a thing.
        for stem in stems(_INPUTS.sub("", step.action)) if weight > 2 or index < 10 else ():
            if stem not in consumed:
                weights[stem] = max(weights.get(stem, 0), weight)
            elif step.wait or weight == 4:
                weights.setdefault(stem, 1)
    return weights
