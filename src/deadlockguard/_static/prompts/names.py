"""Finds the agents that a phrase names, by their keys or by the titles in their prompts."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import takewhile

from deadlockguard._static.prompts.script import PromptClause
from deadlockguard._static.prompts.words import pattern, stems, words

PEOPLE = "human|person|user|operator|customer|client|owner|stakeholder|requester|someone|admin"

_LONGEST_NAME = 8  # words
_GENERIC = pattern("the|an|agent|bot|assistant|ai|senior|junior|chief|expert|specialist")
_QUALIFIER = pattern("who|that|for|at|in|on|with|to")
_DOER = pattern(rf"(?!{PEOPLE})\w{{3,}}(?:er|or|ist|yst|ect)")
_IN_FULL = {"dev": "developer", "devs": "developer", "eng": "engineer", "mgr": "manager"}
_PLACEHOLDER = re.compile(r"\{[^{}]*\}")
_TITLE = pattern(
    r"""(?:\b(?:you are|you're|I am|I'm|act(?:ing)? as|known as|(?:also|are) called|call you
    |name is|go by|role is|you play)|^\W*as) (?!\w+ing\b|not\b|\w+ed\b)
    (?P<title>[\w' -]+?(?:(?:, | \()(?:the|our|an?) [\w' -]+?)?)
    (?=\s(?:who|that|for|at|in|on|of|with|and|to|responsible|\w+ing the)\b
    |(?!, (?:the|our|an?) |\((?:the|our|an?) )[^\w' -]|$)"""
)


class Names:
    """What each agent is called. Spacing and case are ignored: `front_end` is "the frontend"."""

    def __init__(self, scripts: Mapping[str, list[PromptClause]]) -> None:
        self._agents: dict[str, set[str]] = defaultdict(set)
        for agent in scripts:
            self._agents["".join(_name(agent))].add(agent)
        keys = set(self._agents)
        for agent, steps in scripts.items():
            said = ",".join(title for step in steps for title in _TITLE.findall(step.text))
            titles = re.split("[,(]", said)
            for form in _abbreviations(agent).union(*map(_short_forms, [agent, *titles])) - keys:
                if stems(form) and not form[0].isdigit():
                    self._agents[form].add(agent)

    def __call__(self, text: str) -> set[str]:
        """Return the agents that `text` names."""
        return {agent for _, agents in self._scan(text) for agent in agents}

    def without(self, text: str, agent: str) -> str:
        """Return the words of `text` other than those that name `agent`."""
        return " ".join(said for said, agents in self._scan(text) if agent not in agents)

    def _scan(self, text: str) -> Iterator[tuple[str, set[str]]]:
        """Cut `text` into the longest names and single words, each with the agents it names."""
        said, start = _singulars(text), 0
        while start < len(said):
            ends = range(min(start + _LONGEST_NAME, len(said)), start, -1)
            end = next((e for e in ends if "".join(said[start:e]) in self._agents), start + 1)
            yield " ".join(said[start:end]), self._agents.get("".join(said[start:end]), set())
            start = end


def _singulars(text: str) -> list[str]:
    said = (word.removesuffix("s") if len(word) > 4 else word for word in words(text))
    return [_IN_FULL.get(word, word) for word in said]


def _name(title: str) -> list[str]:
    return _singulars(_PLACEHOLDER.sub(" ", title)) or _singulars(title)


def _core(title: str) -> list[str]:
    head = takewhile(lambda word: not _QUALIFIER.fullmatch(word), _name(title)[:_LONGEST_NAME])
    return [word for word in head if not _GENERIC.fullmatch(word)]


def _short_forms(title: str) -> set[str]:
    """A "senior data analyst" is also "the data analyst" and "the analyst"."""
    core = _core(title)
    return {"".join(core[start:]) for start in range(len(core))} | {*filter(_DOER.fullmatch, core)}


def _abbreviations(key: str) -> set[str]:
    """A `qa_engineer` is also "QA", and a `project_manager` is "the PM"."""
    core = _core(key)
    starts = {"".join(core[:end]) for end in range(1, len(core)) if end > 1 or len(core[0]) < 4}
    return starts | {"".join(word[0] for word in core)} if len(core) > 1 else starts
