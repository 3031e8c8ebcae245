"""Delegation is a wait, so one to an agent that is waiting for the delegator could never end."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

from deadlockguard._core import clock, reporting
from deadlockguard._core.activity import Activity
from deadlockguard._model.incident import Incident, Party, Step


def refusal(delegator: Activity, is_coworker: Callable[[Activity], bool]) -> str | None:
    """Refuse a delegation that would close a cycle: report it, and return what to tell the model.

    `is_coworker` says whether an activity is the work of the agent that is being asked.
    """
    callers = [a for a in delegator.lineage() if a.work.kind == "agent"]
    closes_at = next((index for index, a in enumerate(callers) if is_coworker(a)), None)
    if closes_at is None:
        return None
    cycle, now = callers[closes_at::-1], clock.now()
    coworker, asker = cycle[0].name, cycle[-1].name
    parties = [Party(a.name, [], b.name, now - b.timer.started) for a, b in pairwise(cycle)]
    chain = [*(activity.name for activity in cycle), coworker]
    incident = Incident(
        "deadlock",
        chain,
        victim=asker,
        parties=[*parties, Party(asker, [], coworker)],
        reason="its delegation would close the cycle",
        fix=f"give {asker} what it needs from {coworker} with the work that is delegated to it.",
        steps=[Step("refused")],
    )
    if delegator.observes:
        reporting.observe(incident, delegator)
        return None
    reporting.report(incident, delegator)
    return (
        f"Refused: {coworker} is waiting for your answer ({' → '.join(chain)}), and so cannot take "
        "this on. Do not ask again. Do the work yourself with what you have, state any assumption "
        "that you make, and give your final answer."
    )
