"""What an activity remembers of the model calls that it, or the work under it, has made."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from deadlockguard._core import diagnosis
from deadlockguard._core.activity import Activity
from deadlockguard._model.incident import Incident, Party

if TYPE_CHECKING:
    from deadlockguard._providers.exchanges import Exchange


@dataclass(slots=True)
class CallHistory:
    """It passes from an activity to its retries."""

    #: These are its failed requests that a client may be about to send again.
    failed: dict[object, Exchange] = field(default_factory=dict)
    #: These are its timed-out requests, of which it is not yet known what followed them.
    timeouts: list[Incident] = field(default_factory=list)
    #: By name, the agents under it that have called a model, and whether each has wrapped up.
    agents: dict[str, bool] = field(default_factory=dict)
    #: By agent, the replies that will be reported if they turn out to be the last.
    last_replies: dict[str, list[tuple[Incident, Activity]]] = field(default_factory=dict)
    reports_at_end: bool = False
    #: In observe mode, these are the budgets that have been reported.
    reported: set[str] = field(default_factory=set)


def history_of(activity: Activity) -> CallHistory:
    return activity.part(CallHistory)


def agent_of(activity: Activity) -> Activity:
    """Return the activity itself, unless an adapter made it for just one model call."""
    while activity.work.kind == "model" and activity.parent is not None:
        activity = activity.parent
    return activity


def chain_of(activity: Activity) -> list[str]:
    names = dict.fromkeys((agent_of(activity).name, activity.name))
    return diagnosis.titled(activity, list(names))


def party_of(activity: Activity, note: str) -> Party:
    found = diagnosis.waiting_for(activity)
    return Party(activity.name, site=found.site, note=note)
