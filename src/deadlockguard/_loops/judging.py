"""What becomes of laps without news: the loop is named, its agents are told, and it is stopped.

Guarantees:
- Only stale laps lead to a correction or a stop. Suspect laps are at most reported.
- A loop is named once and its agents are told once, until it has made up for its stale laps.
- A loop is stopped only as its next lap begins, so a run that was about to leave it is let go.
- An incident says `corrected` only if a model call has taken the correction.
- Where the activity only observes, nothing is corrected or stopped.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from deadlockguard._core import clock, deadlines, reporting, stopping
from deadlockguard._loops.laps import Branch, Lap, Tally
from deadlockguard._loops.news import LapMemory
from deadlockguard._loops.rule import NAMED_AT, NAMED_AT_END, Judgement, StaleCount
from deadlockguard._model.incident import Action, Incident, Party, Step
from deadlockguard.errors import Abandoned, LivelockError, StallError

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity
    from deadlockguard._loops.semantic import Replies
    from deadlockguard._model.policy import Policy

REFOCUS = (
    "You are going round in circles: the last turns repeat earlier ones and bring nothing new. "
    "Refocus on the objective. If something is missing, state an assumption and proceed."
)
WRAP_UP = (
    "Stop here and call no more tools. Give your final answer from what you already have, "
    "and say what you could not find out or finish."
)

_GROWING_LAPS, _WIDE = 5, 100  # A fan-out is runaway after so many wider laps, at so many steps.
_NAMES_SHOWN = 12
_CUT_OFF_AT = 3  # A framework's limit has ended a loop if this many laps were stale.

#: The prebuilt agents give these names to the node that calls the model.
_ANY_AGENTS = ("model", "agent")
_CHECK_TOOLS = "find out why these calls get nowhere, and tell the agent what to do instead."
_CHECK_LOOP = "give the loop a way out."
_IF_MEANT = " If it is meant to repeat, raise max_repeats or set it to None."
_CHECK_PROGRESS = "check that the loop makes progress. To cap it, set max_steps."


@dataclass(frozen=True, slots=True)
class Advice:
    """Words to add to one model call. With `last`, that call must also be offered no tools."""

    text: str
    incident: Incident
    last: bool = False


@dataclass(slots=True)
class _PendingStop:
    incident: Incident
    #: The stop waits for a step of the loop that has a fallback.
    waits_for_fallback: bool
    #: A fallback has had its chance, and did not end the loop.
    past_fallback: bool


class Loop:
    """The judge of one branch that has come round."""

    def __init__(self, branch: Branch, talk: Replies | None, rejecter: str | None = None) -> None:
        """`rejecter` names the guardrail whose rejections are the laps, if they are such."""
        self._is_conversation = branch.is_conversation
        self._talk, self._rejecter = talk, rejecter
        self._memory = LapMemory()
        self._laps = self._growth = 0
        self._has_reported_growth = False
        #: These are the laps that a fallback was meant to end, and how many have come back since.
        self._answered: set[int] = set()
        self._returns = 0
        self._has_wrapped_up = False
        self._advice: Advice | None = None
        self._to_advise: set[str] = set()
        self.last = Lap()
        self.start_afresh()

    def start_afresh(self) -> None:
        self.count = StaleCount()
        self._stop: _PendingStop | None = None
        self._reported: set[str] = set()
        self._keys: set[int] = set()
        #: These are the steps, the speakers and the cost of the laps without news.
        self._names: dict[str, None] = {}
        self._speakers: dict[str, None] = {}
        self._wasted = Tally()
        self._has_fallback = False
        self._since: float | None = None
        self._polling_since: float | None = None

    # Judging

    def end_lap(self, lap: Lap, activity: Activity) -> None:
        """Judge the lap that `activity` follows, and decide what its loop deserves."""
        if self._advice is not None:
            self._settle_advice(activity)
        if self._stop is not None:  # A whole lap has passed, and the fallback's step never came.
            self._stop.waits_for_fallback = False
        judgement = self._memory.judge(lap)
        if self._talk is not None:
            judgement = self._with_meaning(self._talk, lap, judgement)
        self.count.add(judgement)
        self._growth = self._growth + 1 if 0 < self.last.width < lap.width else 0
        self._laps += 1
        self.last = lap
        if self._growth >= _GROWING_LAPS and lap.width >= _WIDE:
            self._report_growth(lap, activity)
        if judgement.kind == "progress":
            self._returns, self._polling_since = 0, None
            if self.count.suspect == 1 and self._since is not None:
                self.start_afresh()
            return
        self._remember(lap, judgement)
        if judgement.kind == "polling":
            self._bound_polling(lap, activity)
        else:
            self._escalate(judgement, activity)

    def _with_meaning(self, talk: Replies, lap: Lap, judgement: Judgement) -> Judgement:
        """Return the judgement after `semantic`, which may also find earlier laps stale."""
        is_talk = lap.replies and not (lap.calls or lap.quoted_calls or lap.aside)
        if not is_talk or judgement.kind == "polling" or self._memory.had_input:
            talk.interrupt()
            return judgement
        laps, stale = talk.hear(lap.speakers), Judgement("stale")
        for _ in range(self.count.stale, laps):
            self.count.add(stale)
        return stale if laps else judgement

    def _remember(self, lap: Lap, judgement: Judgement) -> None:
        self._since = self._since or lap.began
        self._names.update(dict.fromkeys(lap.turns))
        self._speakers.update(dict.fromkeys(lap.speakers))
        self._has_fallback |= lap.has_fallback
        cost = Tally()
        cost.charges, cost.policies = lap.charges, lap.policies
        self._wasted.absorb(cost)
        key = hash(judgement.causes or (lap.output, lap.prompt) * (self._talk is None))
        self._returns = self._returns + 1 if key in self._answered else 0
        if len(self._keys) < 1_000:
            self._keys.add(key)

    def _escalate(self, judgement: Judgement, activity: Activity) -> None:
        limit = limit_for("max_repeats", self._wasted.policies, activity)
        if limit is None:
            return
        count, named_at = self.count, max(2, min(NAMED_AT, limit // 2))
        is_stale = judgement.kind == "stale"
        if is_stale and (count.stale >= limit or self._returns >= 2):
            self._end(activity)
        elif is_stale and count.stale >= named_at:
            if self._is_first("stale"):
                self._name(activity)
        elif count.suspect >= (named_at if judgement.causes else limit) and not self._reported:
            self._reported.add("suspect")
            reporting.report(self._incident(activity, is_proof=False), activity)

    def _name(self, activity: Activity) -> None:
        incident = self._incident(activity)
        if not activity.setting("correct"):
            reporting.report(incident, activity)
        elif activity.observes:
            reporting.observe(incident, activity, would_have="corrected")
        else:
            self._offer(Advice(self._correction(), incident))

    def _end(self, activity: Activity) -> None:
        is_back = self._returns >= 2
        if activity.observes and not self._is_first("stop"):
            return
        incident = self._incident(activity, " after its fallback" if is_back else "")
        incident.fix += _IF_MEANT
        wraps_up = self.count.tools and activity.setting("wrap_up") and not self._has_wrapped_up
        if activity.observes:
            reporting.observe(incident, activity, would_have="fallback" if wraps_up else None)
        elif wraps_up:
            self._has_wrapped_up = True
            self._offer(Advice(WRAP_UP, incident, last=True))
        else:
            self._stop = _PendingStop(incident, self._has_fallback and not is_back, is_back)

    def _bound_polling(self, lap: Lap, activity: Activity) -> None:
        self._polling_since = self._polling_since or lap.began
        waited = clock.now() - self._polling_since
        idle = limit_for("idle_timeout", self._wasted.policies, activity)
        if waited < (deadlines.STALL if idle is None else idle):
            return
        detail = f"has polled for {waited:.1f} s with no change"
        incident = Incident("stall", self._chain(activity), detail=detail, time_to_detect=waited)
        incident.fix = "check on what it waits for."
        if idle is not None:
            incident.detail += " (idle_timeout)"
            incident.fix = "check on what it waits for, or allow more time."
        if idle is not None and not activity.observes:
            is_back = bool(self._returns)
            self._stop = _PendingStop(incident, self._has_fallback and not is_back, is_back)
        elif self._is_first("polling"):
            (reporting.report if idle is None else reporting.observe)(incident, activity)

    def _report_growth(self, lap: Lap, activity: Activity) -> None:
        if not self._has_reported_growth:
            self._has_reported_growth = True
            names, detail = [*lap.turns][:_NAMES_SHOWN], f"grown to {lap.width} steps a lap"
            incident = Incident("livelock", [*names, names[0]], detail=detail, fix=_CHECK_PROGRESS)
            reporting.report(incident, activity)

    def _is_first(self, topic: str) -> bool:
        is_first = topic not in self._reported
        self._reported.add(topic)
        return is_first

    # Acting

    def _offer(self, advice: Advice) -> None:
        self._advice, self._to_advise = advice, set(self._speakers)

    def advice_for(self, name: str | None, activity: Activity) -> Advice | None:
        """Return, once, what the models under the step `name` are to be told."""
        advice = self._advice
        if advice is None or not (self._is_conversation or name in self._to_advise):
            return None
        self._to_advise.discard(name or "")
        if self._is_conversation:
            self._advice = None
        if not advice.incident.steps:
            action: Action = "fallback" if advice.last else "corrected"
            advice.incident.steps.append(Step(action))
            reporting.report(advice.incident, activity)
        return advice

    def _settle_advice(self, activity: Activity) -> None:
        """A correction that no model call could take is still a finding."""
        advice, self._advice = self._advice, None
        if advice is not None and not advice.last and not advice.incident.steps:
            reporting.report(advice.incident, activity)

    def stop_if_due(self, activity: Activity) -> None:
        """Stop this step, if its loop is to be stopped and the stop falls on it."""
        pending = self._stop
        if pending is None:
            return
        if not self._is_conversation and activity.name not in self._names:
            self._stop = None  # It has left the loop after all.
        elif not pending.waits_for_fallback or activity.work.policy.fallback is not None:
            self._answered = self._keys if activity.work.policy.fallback is not None else set()
            self._returns = 0
            self.start_afresh()
            is_inside = self._is_conversation
            stop(activity, pending.incident, pending.past_fallback, from_outside=is_inside)

    def name_at_limit(self, activity: Activity, limit: str) -> bool:
        """A framework's limit has ended this branch. Return whether an incident names a loop."""
        self._settle_advice(activity)
        is_proof = self.count.stale >= max(2, min(_CUT_OFF_AT, self._laps))
        if not is_proof and self.count.suspect < NAMED_AT_END:
            return False
        if self._reported <= {"polling"} and self._is_limited(activity):
            self._reported.add("stale")
            incident = self._incident(activity, f", until {limit} ended it", is_proof=is_proof)
            reporting.report(incident, activity)
        return bool(self._reported - {"polling"})

    def name_at_answer(self, activity: Activity) -> None:
        """An agent has answered, perhaps straight out of a loop that was not yet named."""
        is_loop = self.count.ends_in_loop and self.count.tools and not self.last.answers
        if is_loop and not self._reported and self._is_limited(activity):
            self._reported.add("suspect")
            reporting.report(self._incident(activity, ", and then gave up"), activity)

    def _is_limited(self, activity: Activity) -> bool:
        return limit_for("max_repeats", self._wasted.policies, activity) is not None

    # Wording

    def _incident(self, activity: Activity, ending: str = "", *, is_proof: bool = True) -> Incident:
        count, agent = self.count, self._agent(activity)
        detail = f"{count.suspect} laps"
        fix = _CHECK_LOOP if is_proof else _CHECK_PROGRESS
        if count.tools:
            detail += f": {count.describe(agent)}"
            fix = _CHECK_TOOLS if is_proof else fix
        elif self._rejecter is not None:
            detail += f": {self._rejecter} rejected {'' if is_proof else 'almost '}the same answer"
            fix = f"check that the agent can meet what {self._rejecter} asks for, and is told how."
        elif self._talk is not None and self._talk.finding is not None:
            detail += f" {self._talk.finding.detail}"
        elif not is_proof and self._memory.doubt:
            detail += f" {self._memory.doubt}"
        incident = Incident("livelock", self._chain(activity), detail=detail + ending, fix=fix)
        incident.time_to_detect = clock.now() - (self._since or self.last.began)
        incident.latest = self._latest_reply()
        if self._wasted.charges:
            note = f"spent {self._wasted.usage()} on laps without news"
            incident.parties.append(Party(agent, note=note))
        return incident

    def _latest_reply(self) -> str | None:
        finding = self._talk.finding if self._talk else None
        replies = (finding and self.last.speakers.get(finding.agent)) or self.last.replies
        return replies[-1] if replies else None

    def _chain(self, activity: Activity) -> list[str]:
        names = [*self._names][:_NAMES_SHOWN]
        if self._is_conversation:
            names = [activity.name, *([self._rejecter] if self._rejecter else self.count.tools)]
        return [*names, names[0]]

    def _agent(self, activity: Activity) -> str:
        """Name the agent. The node that calls its model is usually just `model` or `agent`."""
        if self._is_conversation:
            return activity.name
        if self.last.model_step is not None and self.count.tools:
            if activity.run.root.work.title is None and self.last.model_step not in _ANY_AGENTS:
                return self.last.model_step  # Its caller's node would be another agent's.
            callers = (a for a in activity.lineage() if a is not activity)
            names = (a.name for a in callers if a.work.kind != "block" and a.name != "LangGraph")
            return next(names, self.last.model_step)
        return " and ".join([*(self._speakers or self._names)][:_NAMES_SHOWN])

    def _correction(self) -> str:
        if self.count.tools:
            return (
                f"{self.count.describe('You')}. Doing so again will not help. Try a different "
                "approach, or state an assumption and proceed, or say what you could not do."
            )
        return self._talk.finding.advice if self._talk and self._talk.finding else REFOCUS


def stop(
    activity: Activity, incident: Incident, past_fallback: bool, *, from_outside: bool = False
) -> NoReturn:
    """End an activity with an incident.

    `past_fallback` passes over the activity's own fallback. `from_outside` is for a caller deep in
    a model's client, which would retry an error or wrap it in one of its own.
    """
    error = (StallError if incident.kind == "stall" else LivelockError)(incident)
    victim = activity if from_outside else None
    if past_fallback:
        callers = list(activity.lineage())[1:]
        answering = [a for a in callers if a.work.policy.fallback is not None and not a.over]
        victim, error.final = (answering[0], False) if answering else (victim, True)
    incident.victim = (victim or activity).name
    if victim is not None and stopping.stop(victim, error):
        raise Abandoned
    incident.steps[:] = [Step("stopped")]
    reporting.record(incident, activity)
    raise error


def limit_for(field: str, policies: Iterable[Policy], activity: Activity) -> Any:
    """Return a whole loop's setting: the most lenient that its steps were given, if any was."""
    values = [getattr(policy, field) for policy in policies if policy.sets(field)]
    if not values:
        return _enclosing(field, activity)
    return None if None in values else max(values)


def _enclosing(field: str, activity: Activity) -> Any:
    """A task's own setting binds its tools, and a node's binds its subgraph."""
    for caller in activity.lineage():
        work, outer = caller.work, caller.run.parent
        if work.own.sets(field):
            return getattr(work.own, field)
        is_guarded_apart = outer is None or outer.settings is not work.opens
        if work.opens and work.opens.policy.sets(field) and is_guarded_apart:
            return getattr(work.opens.policy, field)
    return activity.setting(field)
