"""What becomes of laps that repeat: a stop on proof, a report on suspicion, or a wait."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, NoReturn

from deadlockguard._core import clock, deadlines, reporting, stopping
from deadlockguard._loops import stamps
from deadlockguard._loops.laps import Branch, Lap, Sentence, Streak, is_agents_call
from deadlockguard._model.incident import Incident, Step
from deadlockguard.errors import Abandoned, LivelockError, StallError

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity
    from deadlockguard._model.policy import Policy

_GROWING_LAPS, _WIDE = 5, 100  # a fan-out is runaway after so many wider laps, at so many steps
_LEAST_SLEEP = 0.002  # seconds
_PLAIN_SLEEP = 0.1  # seconds in a step that no framework's own work explains
_NAMES_SHOWN = 12

_EXACT, _ALIKE = 0, 1  # the two fingerprints of a lap's prompts

_SUSPICIONS = {"counter": "that differ only by a counter", "no model": "with no model call"}
_WAY_OUT = "give the loop a way out. If it is meant to repeat, raise max_repeats or set it to None."
_PROGRESS = "check that the loop makes progress. To cap it, set max_steps."


def end_lap(branch: Branch, activity: Activity) -> None:
    """Close the lap that `activity` follows, and decide what its loop deserves."""
    if branch.sentence is not None:  # a whole lap, and the step with the fallback never came
        branch.sentence.waits_for_fallback = False
    lap = branch.close_lap(activity.name)
    _time(branch, lap)
    if branch.growth >= _GROWING_LAPS and lap.width >= _WIDE:
        detail = f"grown to {lap.width} steps a lap"
        _report(branch, "growth", activity, _incident([lap], activity, detail, _PROGRESS))
    if branch.alike.repeats > 1:
        _judge(branch, activity)
    elif branch.reported:
        branch.reported &= {"growth"}
    if branch.conversation is not None and branch.sentence is None:
        _judge_meaning(branch, activity)


def carry_out(branch: Branch, activity: Activity) -> None:
    """Stop this step, if it is the one that the branch's sentence falls on."""
    sentence = branch.sentence
    assert sentence is not None
    if activity.name not in sentence.names:
        branch.sentence = None  # it has left the loop after all
        return
    if not sentence.falls_on(activity):
        return
    branch.sentence, branch.answered = None, sentence.keys
    stop(activity, sentence.incident, past_fallback=sentence.past_fallback)


def stop(activity: Activity, incident: Incident, *, past_fallback: bool = False) -> NoReturn:
    """Raise an incident. `past_fallback` passes over the fallback of the activity itself."""
    error = (StallError if incident.kind == "stall" else LivelockError)(incident)
    incident.victim = activity.name
    if past_fallback:
        for caller in list(activity.lineage())[1:]:
            if caller.work.policy.fallback is not None and not caller.over:
                incident.victim = caller.name
                stopping.stop(caller, error)
                raise Abandoned
        error.final = True
    if not incident.steps:
        incident.steps.append(Step("stopped"))
    reporting.record(incident, activity)
    raise error


def _judge(branch: Branch, activity: Activity) -> None:
    is_exact = branch.exact.repeats > 1
    streak = branch.exact if is_exact else branch.alike
    laps = branch.loop(streak.period)
    limit = _limit("max_repeats", laps, activity)
    is_back = is_exact and branch.answered.issuperset(lap.exact for lap in laps)
    is_due = is_back or (limit is not None and streak.repeats >= limit)
    idle = _limit("idle_timeout", laps, activity)
    waited = branch.began - branch.same_since
    is_late = is_exact and waited >= (deadlines.STALL if idle is None else idle)
    has_model = any(lap.model_calls for lap in laps)
    topic = "counter" if not is_exact else "" if has_model else "no model"
    if not is_late and (not is_due or topic in branch.reported):
        return
    rounds = min(streak.repeats, int(limit or streak.repeats))
    if not _prompts_repeat(branch, streak, rounds, _ALIKE):
        return
    if not _prompts_repeat(branch, streak, rounds, _EXACT):
        topic, is_late = "counter", False
    if _is_polling(branch, streak):
        if is_late:
            _bound_polling(branch, activity, laps, waited, idle is not None, is_back)
    elif is_due and topic:
        detail = f"{streak.repeats} laps {_SUSPICIONS[topic]}"
        _report(branch, topic, activity, _incident(laps, activity, detail, _PROGRESS))
    elif is_due:
        detail = f"{streak.repeats} laps" + " more after its fallback" * is_back
        incident = _incident(laps, activity, detail, _WAY_OUT)
        incident.time_to_detect = waited
        branch.sentence = Sentence(incident, laps, past_fallback=is_back)


def _bound_polling(
    branch: Branch, activity: Activity, laps: list[Lap], waited: float, stops: bool, is_back: bool
) -> None:
    detail = f"has polled for {waited:.1f} s with no change" + (" (idle_timeout)" * stops)
    fix = "check on what it waits for" + (", or allow more time." if stops else ".")
    incident = _incident(laps, activity, detail, fix)
    incident.kind, incident.time_to_detect = "stall", waited
    if stops:
        branch.sentence = Sentence(incident, laps, past_fallback=is_back)
    else:
        _report(branch, "polling", activity, incident)


def _judge_meaning(branch: Branch, activity: Activity) -> None:
    conversation, lap, exact = branch.conversation, branch.laps[-1], branch.exact
    assert conversation is not None
    repeats = branch.alike.repeats > 1
    if not lap.model_calls or (repeats and not _prompts_repeat(branch, branch.alike, 2, _ALIKE)):
        conversation.start_afresh()  # draining a queue
    elif exact.repeats > 1 and _is_polling(branch, exact):
        conversation.start_afresh()
    elif _limit("max_repeats", [lap], activity) is not None and (trouble := conversation.tell(lap)):
        incident = _incident([lap], activity, trouble.detail, _WAY_OUT)
        if trouble.strikes == 1:
            incident.steps.append(Step("corrected"))
            reporting.report(incident, activity)
        else:
            incident.detail += ", even after a correction"
            incident.latest = trouble.latest
            branch.sentence = Sentence(incident, [lap], past_fallback=trouble.strikes > 2)


def _time(branch: Branch, lap: Lap) -> None:
    now = clock.now()
    lap.wall, branch.began = now - branch.began, now
    if branch.exact.repeats == 1:
        branch.same_since = now - lap.wall
    if branch.alike.repeats > 1:  # a system call, so only where it may be needed
        cpu = time.process_time()
        lap.cpu, branch.cpu_began = cpu - branch.cpu_began if branch.cpu_began else None, cpu
    else:
        branch.cpu_began = 0.0


def _is_polling(branch: Branch, streak: Streak) -> bool:
    """Whether the laps mostly sleep in a node or tool, and not in a model or the framework."""
    period = streak.period
    laps = branch.loop(min(len(branch.laps) // period, streak.repeats) * period)
    rounds = [laps[start : start + period] for start in range(0, len(laps), period)]
    timed = [laps for laps in rounds if all(lap.cpu is not None for lap in laps)] or rounds[-1:]
    # A busy machine only ever adds to a time, so the low ones tell the truth.
    asleep, model, cpu = (
        sorted(each)[len(each) // 4] for each in zip(*map(_times, timed), strict=True)
    )
    return bool(asleep > max(model, _LEAST_SLEEP, cpu / 2 if asleep < _PLAIN_SLEEP else 0))


def _times(laps: list[Lap]) -> tuple[float, float, float]:
    """Seconds asleep, in models and on the processor."""
    model = sum(lap.model_time for lap in laps)
    cpu = sum(lap.cpu or 0.0 for lap in laps)
    asleep = sum(lap.own_time for lap in laps)
    if asleep < _PLAIN_SLEEP:
        asleep = min(asleep, sum(lap.wall for lap in laps) - model - cpu)
    return asleep, model, cpu


def _prompts_repeat(branch: Branch, streak: Streak, rounds: int, how: int) -> bool:
    """Whether the models were asked the same in the loop's last `rounds`.

    A step that takes its work from outside and returns nothing shows its progress only here.
    """
    period, laps = streak.period, branch.laps
    # A prompt that quotes the history takes a lap or two to hold every word of the loop.
    settled = min(len(laps), max(2, rounds - 2) * period)
    return all(
        _asked(laps[-back])[how] == _asked(laps[-back - period])[how]
        for back in range(1, settled - period + 1)
    )


def _asked(lap: Lap) -> tuple[int, int]:
    if lap.asked is None:
        text = stamps.without_times("\n".join(lap.prompts))
        texts = text, stamps.without_counters(text)
        exact, alike = (hash(frozenset(stamps.words_in(each))) for each in texts)
        lap.asked, lap.prompts = (exact, alike), ()
    return lap.asked


def limit_for(field: str, policies: Iterable[Policy], activity: Activity) -> float | None:
    """A setting for a whole loop: the most lenient that its steps have of their own, if any has."""
    own = [policy for policy in policies if policy.sets(field)]
    values = [getattr(policy, field) for policy in own or [_enclosing(field, activity)]]
    return None if None in values else max(values)


def _limit(field: str, laps: list[Lap], activity: Activity) -> float | None:
    return limit_for(field, (policy for lap in laps for policy in lap.policies), activity)


def _enclosing(field: str, activity: Activity) -> Policy:
    """The nearest policy that sets a field: a task's binds its tools, and a node's its subgraph."""
    for caller in activity.lineage():
        work, outer = caller.work, caller.run.parent
        if work.own.sets(field):
            return work.own
        is_guarded_apart = outer is None or outer.settings is not work.opens
        if work.opens and work.opens.policy.sets(field) and is_guarded_apart:
            return work.opens.policy
    return activity.work.policy


def _incident(laps: list[Lap], activity: Activity, detail: str, fix: str) -> Incident:
    names = [name for lap in laps for name in lap.turns][:_NAMES_SHOWN]
    if is_agents_call(activity) and activity.parent is not None:
        names = [activity.parent.name, *dict.fromkeys(names)]
    return Incident("livelock", [*names, names[0]], detail=detail, fix=fix)


def _report(branch: Branch, topic: str, activity: Activity, incident: Incident) -> None:
    if topic not in branch.reported:
        branch.reported |= {topic}
        reporting.report(incident, activity)
