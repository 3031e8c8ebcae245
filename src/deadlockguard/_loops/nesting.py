"""Finds a call that is nested in itself, which escapes a count of laps and the framework's limit.

The same input alone proves nothing, because a function may work through a queue that its argument
only names. So a call is stopped only if each level also asks a model what it has been asked
before, if the author gave the call a `max_repeats` of its own, or if Python is about to end it.
"""

from __future__ import annotations

import itertools
import sys
from typing import TYPE_CHECKING, Any

from deadlockguard._core import reporting
from deadlockguard._loops import judging
from deadlockguard._loops.fingerprint import fingerprint_of_input
from deadlockguard._loops.totals import totals_of
from deadlockguard._model.incident import Incident

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity
    from deadlockguard._loops.laps import StepRecord

_REACH = 200  # This many callers are searched for an earlier call of the same name.
_LONGEST_CYCLE = 16
_ROOM = 60  # Reporting an incident and calling a fallback may take this many frames.
_RUNAWAY = 30  # A name that is nested in itself this many times is reported.
# CrewAI gives up on nested crews, silently, at about 20. Plain functions recur far deeper.
_RUNAWAY_BY_KIND = {"task": 15, "function": 100}


def check(activity: Activity, step: StepRecord, given: Any) -> None:
    """Count how deep a call is within itself, and stop it if it goes nowhere."""
    top = totals_of(activity.run).top
    step.given, step.calls_before, step.prompts_before = given, top.model_calls, top.new_prompts
    caller, reach = activity.parent, _REACH
    # A caller that has ended only scheduled this call, so nothing beyond it is nested.
    while caller is not None and not caller.over and reach:
        if caller.lap is not None and _is_same_work(caller, activity):
            return _nest(activity, step)
        caller, reach = caller.parent, reach - 1
    return None


def _is_same_work(one: Activity, other: Activity) -> bool:
    return one.name == other.name and one.work.kind == other.work.kind


def _nest(activity: Activity, step: StepRecord) -> None:
    cycle: list[Activity] = []
    is_same = True
    for caller in itertools.islice(activity.lineage(), 1, _REACH):
        earlier: StepRecord | None = caller.lap
        if earlier is None or caller.work.kind in ("run", "block"):
            continue
        cycle.insert(0, caller)
        if _is_same_work(caller, activity):
            step.level = step.level or earlier.level + 1
            if _input_key(earlier) == _input_key(step):
                # The first level's prompts are always new, so only later ones are news.
                has_news = earlier.repeats > 0 and step.prompts_before > earlier.prompts_before
                step.repeats = (1 if has_news else earlier.repeats + 1) if is_same else 0
                return _judge(activity, step, cycle, step.calls_before > earlier.calls_before)
        # Everything in between must be repeating too, once it has had the chance.
        is_same = is_same and (earlier.repeats > 0 or earlier.level <= 1)
        if len(cycle) > _LONGEST_CYCLE and step.level:
            break
    return _judge(activity, step, cycle[-1:], calls_model=False)


def _judge(activity: Activity, step: StepRecord, cycle: list[Activity], calls_model: bool) -> None:
    own = [caller.work.own for caller in cycle if caller.work.own.sets("max_repeats")]
    limit = judging.limit_for("max_repeats", own, activity)
    if limit is None:
        return
    kind, top = activity.work.kind, totals_of(activity.run).top
    chain = [activity.name, *(a.name for a in cycle if a.name != activity.name), activity.name]
    is_function = kind == "function"
    if step.repeats >= limit and (calls_model or (is_function and (own or _overflows(step)))):
        detail = f"nested in itself {step.repeats} times with the same input"
        fix = "give the call a base case. If it is meant to recur, raise max_repeats."
        incident = Incident("livelock", chain, detail=detail, fix=fix)
        if not activity.observes:
            judging.stop(activity, incident, past_fallback=False)
        if not top.has_observed_nesting:
            top.has_observed_nesting = True
            reporting.observe(incident, activity)
        return
    will_be_stopped = kind != "task" and calls_model and step.repeats > 1
    is_runaway = step.level >= _RUNAWAY_BY_KIND.get(kind, _RUNAWAY) and not will_be_stopped
    if (is_runaway or step.repeats >= limit) and not top.has_reported_nesting:
        top.has_reported_nesting = True
        detail = f"nested in itself {step.level} times"
        fix = "check that the nesting ends. To cap it, set max_steps."
        reporting.report(Incident("livelock", chain, detail=detail, fix=fix), activity)


def _overflows(step: StepRecord) -> bool:
    """Tell whether the stack is nearly full, or would be if no level ran on a thread of its own."""

    def descend(frames: int) -> bool:
        return frames > 0 and descend(frames - 1)

    try:
        return step.repeats >= sys.getrecursionlimit() or descend(_ROOM)
    except RecursionError:
        return True


def _input_key(step: StepRecord) -> int:
    if step.input_key is None:
        step.input_key = fingerprint_of_input(step.given)
    return step.input_key
