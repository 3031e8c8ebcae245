"""The record of one incident. It holds names, timings and code locations, and never data."""

from __future__ import annotations

import os
import random
import time
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, cast

from deadlockguard._model import wording

Kind = Literal[
    "deadlock", "timeout", "stall", "livelock", "budget", "dropped_work", "priority_inversion"
]
Action = Literal[
    "reported",  # Nothing was stopped.
    "stopped",  # The victim has been told, and what follows is not known yet.
    "raised",
    "retried",
    "fallback",
    "skipped",
    "default",
    "refused",
    "corrected",
    "serialized",
    "handed_over",
    "observed",  # It would have been acted on, but the mode is "observe".
]


_random = random.Random()


def _new_id() -> str:
    # `os.urandom` would let every other thread run first, and the watchdog makes incidents. The
    # process id keeps a forked child from repeating its parent's numbers.
    return f"{_random.getrandbits(64) ^ os.getpid():016x}"


@dataclass(slots=True)
class Party:
    """One line of the report: an activity, what it holds and what it waits for."""

    name: str
    holds: list[str] = field(default_factory=list)
    waits_for: str | None = None
    waited: float | None = None
    site: str | None = None
    #: This is what else was seen, as a clause: "is blocked in a socket read".
    note: str | None = None
    #: This is "host:pid", where the incident spans processes.
    worker: str | None = None
    #: These are code locations, outermost first.
    stack: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Step:
    """One thing that recovery did, and when, in seconds since the epoch."""

    action: Action
    at: float = field(default_factory=time.time)


@dataclass(eq=False, repr=False)
class Incident:
    """Who waited for whom, and what was done about it. `str()` gives the report."""

    kind: Kind
    chain: list[str]
    victim: str | None = None
    #: This is what the chain alone does not say: "25 laps".
    detail: str = ""
    parties: list[Party] = field(default_factory=list)
    #: These are the names in the chain that are locks, semaphores, values or slots.
    resources: list[str] = field(default_factory=list)
    #: This says why this victim was chosen.
    reason: str = ""
    fix: str = ""
    steps: list[Step] = field(default_factory=list)
    #: These are the seconds from the start of the trouble to its detection.
    time_to_detect: float = 0.0
    #: This is when it was detected, in seconds since the epoch.
    at: float = field(default_factory=time.time)
    #: This is the name of the run.
    run: str | None = None
    id: str = field(default_factory=_new_id)
    #: The user's labels are here, and if known `thread_id`, `run_id`, `graph`, `host` and `pid`.
    labels: dict[str, Any] = field(default_factory=dict)
    #: In observe mode, what would have been done.
    would_have: Action | None = None
    #: This is the user's line at which its error was caught, so that the run went on.
    caught_at: str | None = None

    #: A stopped loop's latest result, for its fallback. It is no field, so it is never stored.
    latest = cast(Any, None)
    #: This is its error, until it is known where that ended. It is no field either.
    error = cast("BaseException | None", None)

    @property
    def action(self) -> Action:
        """The last thing that recovery did."""
        return self.steps[-1].action if self.steps else "reported"

    @property
    def time_to_recover(self) -> float:
        """Seconds from detection to the last step of recovery."""
        return max(0.0, self.steps[-1].at - self.at) if self.steps else 0.0

    @property
    def headline(self) -> str:
        return wording.headline(self)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"action": self.action, "time_to_recover": self.time_to_recover}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Incident:
        """The reverse of `to_dict`."""
        given = {name: data[name] for name in cls.__dataclass_fields__ if name in data}
        given["parties"] = [Party(**party) for party in data.get("parties", ())]
        given["steps"] = [Step(**step) for step in data.get("steps", ())]
        return cls(**given)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "error"}

    def __str__(self) -> str:
        return wording.report(self)

    def __repr__(self) -> str:
        return f"<Incident {self.headline} ({self.action})>"

    def _repr_html_(self) -> str:
        from deadlockguard._model.figures import notebook_html

        return notebook_html(self)
