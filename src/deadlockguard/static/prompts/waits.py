"""Builds the wait graph of a team from the wording of its prompts."""

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby, islice
from operator import itemgetter

from deadlockguard.static.prompts.escapes import has_way_out, standing_ways_out
from deadlockguard.static.prompts.grammar import Phrase
from deadlockguard.static.prompts.rings import Wait
from deadlockguard.static.prompts.script import Step, holds_up, is_last_step, job, read_steps
from deadlockguard.static.prompts.team import Team
from deadlockguard.static.prompts.words import SEND, pattern, stems

# A wait is weighed against each wait of the agent awaited and the steps around that one.
# Both are capped, so time grows with the length of the prompts and not with its square.
MOST_WAITS = 30
NEARBY_STEPS = 60

_EITHER = pattern(r"\b(?:or|any of|one of|at least one)\b")
_PRONOUN = pattern(
    r"""^\W*(?:(?:they|he|she|their|his|her)\b|(?:the|an?) (?:reply|answer|response)\W*$
    |(?:(?:you|I)(?:'ve| have)? (?:have|get|got|receive|received|see|seen) )?(?:it|them|that|this|those
    |these|both|one|then)(?:\W*$|'s| (?:is|are|has|have|arrives?|exists?|lands?|comes?|to \w+)\b))"""
)
_ANYONE = pattern(r"\b(?:any(?:one|body)|(?:any|another)(?: other)? (?:agent|teammate|wait)|ever)\b")


def read_waits(prompts: Mapping[str, str]) -> list[Wait]:
    """Return the waits that have no way out, each linked to the waits that it is behind."""
    team = Team({agent: read_steps(prompt) for agent, prompt in prompts.items()})
    found = {agent: list(islice(_waits_of(agent, team), MOST_WAITS)) for agent in prompts}
    every = [wait for own in found.values() for _, wait in own]
    for wait in every:
        steps = team.scripts[wait.awaited]
        event = team.event(wait.until, wait.awaited)
        if event <= {SEND}:
            event |= job(steps)
        is_last = is_last_step(wait.until)
        for at, own in groupby(found[wait.awaited], key=itemgetter(0)):
            start = max(0, at - NEARBY_STEPS)
            if holds_up(steps[start : at + NEARBY_STEPS], at - start, event, is_last):
                wait.behind += [obstacle for _, obstacle in own]
    return every


def _waits_of(agent: str, team: Team) -> Iterator[tuple[int, Wait]]:
    steps = team.scripts[agent]
    excused: set[str] | None = None
    for at, step in enumerate(steps):
        if not step.wait or team.is_about_another(agent, step.wait):
            continue
        until = _spelled_out(step.wait, steps[max(0, at - 1) : at], team)
        awaited = team.awaited(agent, until)
        if not awaited:
            continue
        if excused is None:
            excused = _excused(steps, team)
        later = [s.text for s in steps[at + 1 : at + 6]]
        awaited = [other for other in awaited if other not in excused]
        if awaited and not has_way_out(step.text, later, _concerns(team, awaited, until)):
            waits = [Wait(agent, other, step.sentence, until) for other in awaited[:MOST_WAITS]]
            for wait in waits:
                wait.alternatives = waits if _EITHER.search(until) else []
                yield at, wait


def _spelled_out(wait: Phrase, previous: list[Step], team: Team) -> str:
    """In "ask the editor for notes and wait for them", the wait is for what was just said."""
    if not wait.firm or not _PRONOUN.search(wait.until):
        return wait.until
    said = [wait.held, *(s.wait.until if s.wait else s.text for s in previous)]
    return "the " + next((text for text in said if team.named(text)), said[-1])


def _concerns(team: Team, awaited: list[str], until: str) -> Callable[[str], bool]:
    """Return a test of whether a phrase is about the agents or the thing awaited."""
    thing = stems(until) - {SEND}
    return lambda text: bool(team.named(text).intersection(awaited) or stems(text) & thing)


def _excused(steps: list[Step], team: Team) -> set[str]:
    """Return the agents that a rule anywhere in the prompt lets this one stop waiting for."""
    excused: set[str] = set()
    for whom in standing_ways_out([step.text for step in steps]):
        excused |= set(team.scripts) if _ANYONE.search(whom) else team.named(whom)
    return excused
