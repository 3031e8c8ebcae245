"""What escapes a count of laps and the framework's own limit: nesting, and steps in all."""

from __future__ import annotations

import itertools
import threading
from typing import TYPE_CHECKING, Any

from deadlockguard._core import reporting
from deadlockguard._loops import judging
from deadlockguard._loops.fingerprint import Fingerprint, unique
from deadlockguard._model.incident import Incident
from deadlockguard._model.incident import Step as RecoveryStep
from deadlockguard.errors import LivelockError

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity
    from deadlockguard._core.runs import Run
    from deadlockguard._loops.laps import Step

_REACH = 200  # callers that are searched for an earlier call of the same name
_RUNAWAY = 30  # levels of one name within itself
# CrewAI gives up on nested crews, silently, at about 20. Plain functions recur far deeper.
_RUNAWAY_BY_KIND = {"task": 15, "function": 100}
_UNSEEN = 4  # times max_repeats, for a function whose model calls cannot be seen
_SAMPLES = 4096

creating = threading.Lock()


class Totals:
    """The counts of one run. Those that span nested runs are kept in the outermost, `top`."""

    model_calls = 0
    reported_nesting = False
    #: The incident of having passed `max_steps`, which every later step gets too.
    spent: Incident | None = None

    def __init__(self, run: Run, outer: Totals | None) -> None:
        settings = run.settings
        self.name = run.name
        self.top: Totals = outer.top if outer else self
        self.semantic: Any = (settings and settings.semantic) or (outer and outer.semantic)
        self.max_steps = settings.max_steps if settings else None
        self.steps = itertools.count(1)
        #: The runs, of this one and those around it, that have a `max_steps`.
        self.capped: list[Totals] = [self] if self.max_steps else []
        if outer:
            self.capped += outer.capped
        self._samples: set[int] = set()

    def has_sampled(self, sample: int) -> bool:
        """Whether this sample of a large output has been seen before."""
        if sample in self._samples:
            return True
        if len(self._samples) >= _SAMPLES:
            self._samples.clear()
        self._samples.add(sample)
        return False


def totals_of(run: Run) -> Totals:
    totals: Totals | None = run.laps
    if totals is None:
        inner = run.parent is not None and not run.parent.is_block
        outer = totals_of(run.parent) if run.parent and (inner or run.parent.parent) else None
        with creating:
            totals = run.laps = run.laps or Totals(run, outer)
    return totals


def count_step(activity: Activity) -> None:
    for totals in totals_of(activity.run).capped:
        if totals.max_steps and next(totals.steps) > totals.max_steps:
            _end_run(totals, activity)


def check_nesting(activity: Activity, step: Step, given: Any) -> None:
    """Count how deep a call is within itself, and stop it if its input is always the same."""
    step.given = given
    caller, name, reach = activity.parent, activity.name, _REACH
    # A caller that has ended only scheduled this call, so nothing beyond it is nested.
    while caller is not None and not caller.over and reach:
        if (
            caller.name == name
            and caller.lap is not None
            and caller.work.kind == activity.work.kind
        ):
            return _nest(activity, step)
        caller, reach = caller.parent, reach - 1
    return None


def _nest(activity: Activity, step: Step) -> None:
    top = totals_of(activity.run).top
    step.input_key, step.calls_before = _input_key(step, top), top.model_calls
    lap: list[Activity] = []
    is_same = True
    for caller in itertools.islice(activity.lineage(), 1, _REACH):
        earlier: Step | None = caller.lap
        if earlier is None or caller.work.kind in ("run", "block"):
            continue
        lap.insert(0, caller)
        if caller.name == activity.name and caller.work.kind == activity.work.kind:
            step.level = step.level or earlier.level + 1
            if _input_key(earlier, top) == step.input_key:
                step.repeats = earlier.repeats + 1 if is_same else 0
                return _judge(activity, step, lap, top.model_calls > earlier.calls_before)
        # Everything in between must be repeating too, once it has had the chance.
        is_same = is_same and (earlier.repeats > 0 or earlier.level <= 1)
        if len(lap) > 16 and step.level:
            break
    return _judge(activity, step, lap[-1:], calls_model=False)


def _judge(activity: Activity, step: Step, lap: list[Activity], calls_model: bool) -> None:
    own = [caller.work.own for caller in lap if caller.work.own.sets("max_repeats")]
    limit = judging.limit_for("max_repeats", own, activity)
    if limit is None:
        return
    names = [caller.name for caller in lap if caller.name != activity.name]
    chain = [activity.name, *names, activity.name]
    # A decorated function may call a model in a way that no adapter sees.
    unseen = activity.work.kind == "function" and (bool(own) or step.repeats >= _UNSEEN * limit)
    if step.repeats >= limit and (calls_model or unseen):
        detail = f"nested in itself {step.repeats} times with the same input"
        fix = "give the call a base case. If it is meant to recur, raise max_repeats."
        judging.stop(activity, Incident("livelock", chain, detail=detail, fix=fix))
    top = totals_of(activity.run).top
    is_runaway = step.level >= _RUNAWAY_BY_KIND.get(activity.work.kind, _RUNAWAY)
    if activity.work.kind != "task" and calls_model and step.repeats:
        is_runaway = False  # it is about to be stopped
    if (is_runaway or step.repeats >= limit) and not top.reported_nesting:
        top.reported_nesting = True
        detail = f"nested in itself {step.level} times"
        fix = "check that the nesting ends. To cap it, set max_steps."
        reporting.report(Incident("livelock", chain, detail=detail, fix=fix), activity)


def _input_key(step: Step, top: Totals) -> int:
    if step.input_key is None:
        try:
            seen = Fingerprint("").read(step.given, (), None, {})
            if seen.sampled and top.has_sampled(seen.exact):
                seen = Fingerprint("", in_full=True).read(step.given, (), None, {})
            step.input_key = seen.exact
        except Exception:
            step.input_key = unique()
    return step.input_key


def _end_run(totals: Totals, activity: Activity) -> None:
    with creating:
        incident = totals.spent = totals.spent or Incident(
            "livelock",
            [totals.name, activity.name],
            victim=activity.name,
            detail=f"past max_steps={totals.max_steps}",
            fix="find what keeps the run going, or raise max_steps.",
            steps=[RecoveryStep("stopped")],
        )
    reporting.record(incident, activity)
    error = LivelockError(incident)
    error.final = True  # a fallback would only be followed by another step
    raise error
