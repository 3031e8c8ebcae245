"""Builds the wait graph of a team from the wording of its prompts."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import groupby, islice
from operator import itemgetter

from deadlockguard._static.prompts.escapes import has_way_out, standing_ways_out
from deadlockguard._static.prompts.grammar import Phrase
from deadlockguard._static.prompts.order import WaitInContext, event_of
from deadlockguard._static.prompts.rings import PromptWait
from deadlockguard._static.prompts.script import PromptClause, read_steps
from deadlockguard._static.prompts.team import Team
from deadlockguard._static.prompts.words import SEND, pattern, stems

# A wait is weighed against each wait of the agent awaited and the steps around that one.
# Both are capped, so time grows with the length of the prompts and not with its square.
MOST_WAITS = 30
NEARBY_STEPS = 60

# A prompt with more clauses than this is a manual. Some sentence in it will always read a little
# like a wait, and some word in that will always be another agent's too, so it must be more exact.
LONG_PROMPT = 50

_TELLS_TO_WAIT = pattern(
    r"""\b(?:wait(?:s|ing)?|(?<!/)await(?! them| it)|until|till|hold off|only (?:after|once)
    |(?:before|prior to) (?:you )?(?:start|begin)\w*)\b
    |\b(?:not|never|cannot|don't|can't) (?:start|begin|proceed)\b"""
)
_EITHER = pattern(r"\b(?:or|any of|one of|at least one)\b")
_PRONOUN = pattern(
    r"""^\W*(?:(?:they|he|she|their|his|her)\b|(?:the|an?) (?:reply|answer|response)\W*$
    |(?:(?:you|I)(?:'ve| have)? (?:have|get|got|received?|seen?) )?
    (?:it|them|that|this|those|these|both|one|then)
    (?:\W*$|'s| (?:is|are|has|have|arrives?|exists?|lands?|comes?|first|to \w+)\b))"""
)
_ANYONE = pattern(
    r"\b(?:any(?:one|body)|(?:any|another)(?: other)? (?:agent|teammate|wait)|ever)\b"
)


def read_waits(prompts: Mapping[str, str]) -> list[PromptWait]:
    """Return the waits that have no way out, each linked to the waits that it is behind."""
    team = Team({agent: read_steps(prompt) for agent, prompt in prompts.items()})
    found = {agent: list(islice(_waits_of(agent, team), MOST_WAITS)) for agent in prompts}
    gates = {agent: _gates(team.scripts[agent], own) for agent, own in found.items()}
    every = [wait for own in found.values() for _, wait in own]
    for wait in every:
        event = event_of(wait.until, team.event(wait.until, wait.awaited))
        for gate, obstacles in gates[wait.awaited]:
            if gate.holds_up(event):
                wait.behind += obstacles
    return every


def _gates(
    steps: list[PromptClause], found: list[tuple[int, PromptWait]]
) -> list[tuple[WaitInContext, list[PromptWait]]]:
    """Group an agent's waits by the step that orders them."""
    waiting = {steps[at] for at, _ in found}
    gates = []
    for at, group in groupby(found, key=itemgetter(0)):
        start = max(0, at - NEARBY_STEPS)
        gate = WaitInContext(steps[start : at + NEARBY_STEPS], at - start, waiting)
        gates.append((gate, [wait for _, wait in group]))
    return gates


def _waits_of(agent: str, team: Team) -> Iterator[tuple[int, PromptWait]]:
    """Yield an agent's waits for its teammates, each with the index of its step."""
    steps = team.scripts[agent]
    excused = cache(lambda: _excused(steps, team))
    for at, step in enumerate(steps):
        if not step.wait or team.is_about_another(agent, step.wait):
            continue
        if len(steps) > LONG_PROMPT and not (step.wait.firm and _TELLS_TO_WAIT.search(step.text)):
            continue
        readings = ((u, team.awaited(agent, u)) for u in _readings(step.wait, steps[at - 1 : at]))
        until, awaited = next((reading for reading in readings if reading[1]), ("", set()))
        if not awaited or _is_bounded(steps[at : at + 6], until, awaited, team):
            continue
        others = sorted(awaited - excused())[:MOST_WAITS]
        waits = [PromptWait(agent, other, step.sentence, until) for other in others]
        for wait in waits:
            wait.alternatives = waits if _EITHER.search(until) else []
            yield at, wait


def _readings(wait: Phrase, previous: list[PromptClause]) -> Iterator[str]:
    """In "ask the editor for notes and wait for them", the wait is for what was just said."""
    yield wait.until
    if wait.firm and _PRONOUN.search(wait.until):
        said = [step.wait.until if step.wait else step.text for step in previous]
        yield from (f"the {text}" for text in [*wait.held.split(",")[:-1], *said])


def _is_bounded(steps: list[PromptClause], until: str, awaited: set[str], team: Team) -> bool:
    thing = stems(until) - {SEND}
    texts = [step.text for step in steps]
    return has_way_out(texts, lambda text: bool(team.named(text) & awaited or stems(text) & thing))


def _excused(steps: list[PromptClause], team: Team) -> set[str]:
    """Return the agents that a rule anywhere in the prompt lets this one stop waiting for."""
    whom = ", ".join(standing_ways_out([step.text for step in steps]))
    return set(team.scripts) if _ANYONE.search(whom) else team.named(whom)
