"""The loop detector's state for one run, and `max_steps`, which caps the steps of a whole run."""

from __future__ import annotations

import itertools
import threading
from typing import TYPE_CHECKING, Any

from deadlockguard._core import reporting
from deadlockguard._loops.rule import RecentSet
from deadlockguard._model.incident import Incident, Step
from deadlockguard.errors import LivelockError

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity
    from deadlockguard._core.runs import Run


class RunCounts:
    """The counts of one run. Those that span nested runs are kept in the outermost, `top`."""

    model_calls = new_prompts = 0
    has_reported_nesting = has_observed_nesting = False
    _prompts: RecentSet | None = None
    #: Every step past `max_steps` gets this same incident.
    _overrun: Incident | None = None

    def __init__(self, run: Run, outer: RunCounts | None) -> None:
        settings = run.settings
        self._name = run.name
        self.top: RunCounts = outer.top if outer else self
        #: This guards the records, branches and loops of the outermost run.
        self.mutex: threading.RLock = outer.mutex if outer else threading.RLock()
        self.semantic: Any = (settings and settings.semantic) or (outer and outer.semantic)
        self._max_steps = settings.max_steps if settings else None
        self._steps = itertools.count(1)
        self._capped: list[RunCounts] = [self] if self._max_steps else []
        if outer:
            self._capped += outer._capped

    def count_model_call(self, prompt: int) -> None:
        top = self.top
        top._prompts = top._prompts or RecentSet(256)
        top.model_calls += 1
        top.new_prompts += not top._prompts.repeats(prompt)

    def count_step(self, activity: Activity) -> None:
        """Raise if this step takes its run, or one around it, past `max_steps`."""
        for totals in self._capped:
            if totals._max_steps and next(totals._steps) > totals._max_steps:
                totals._end_run(activity)

    def _end_run(self, activity: Activity) -> None:
        with self.mutex:
            is_first = self._overrun is None
            incident = self._overrun = self._overrun or Incident(
                "livelock",
                [self._name, activity.name],
                victim=activity.name,
                detail=f"past max_steps={self._max_steps}",
                fix="find what keeps the run going, or raise max_steps.",
                steps=[Step("stopped")],
            )
        if activity.observes:
            if is_first:
                reporting.observe(incident, activity, would_have="raised")
            return
        reporting.record(incident, activity)
        error = LivelockError(incident)
        error.final = True  # A fallback would only be followed by another step.
        raise error


def totals_of(run: Run) -> RunCounts:
    totals: RunCounts | None = run.laps
    if totals is None:
        # The runs in an outermost `with run()` block are unrelated, so each counts for itself.
        parent = run.parent
        outer = totals_of(parent) if parent and (parent.parent or not parent.is_block) else None
        totals = vars(run).setdefault("laps", RunCounts(run, outer))
    return totals
