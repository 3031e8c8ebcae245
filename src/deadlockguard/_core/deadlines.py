"""The watchdog's round of the live activities: deadlines, silence and blocked event loops."""

from __future__ import annotations

from contextlib import nullcontext

from deadlockguard._core import blocked_loops, reporting, stopping, watchdog
from deadlockguard._core.activity import QUIET, Activity, live, within
from deadlockguard._core.runtime import mutex
from deadlockguard._core.wait_graph import Owner, View, is_running, waits, who
from deadlockguard._cpython import concurrency, stacks
from deadlockguard._model.durations import NEVER
from deadlockguard._model.incident import Incident, Kind, Party
from deadlockguard._model.wording import seconds
from deadlockguard._waits.lock_queue import holdings
from deadlockguard._waits.plain import claims
from deadlockguard.errors import StallError

#: Seconds of silence that are reported where no `idle_timeout` is set.
STALL = 300.0
_LONGEST_CHAIN = 20

#: The activities that were silent in the last round.
silent: list[Activity] = []


def _patrol(now: float) -> float:
    due, quietest = NEVER, now
    overdue = []
    silent.clear()
    for activity in reversed(list(live)):  # children first: their stop is their caller's progress
        if activity.pauses or activity.fenced:
            continue
        if now - activity.progress >= QUIET:
            silent.append(activity)
        elif activity.progress < quietest:
            quietest = activity.progress
        limit = _limit(activity)
        if limit <= now:
            overdue.append(activity)
        elif limit < due:
            due = limit
        elif due == NEVER:
            due = now + QUIET
    if (silent or overdue) and stacks.debugger_is_stopped():
        for activity in {*silent, *overdue}:
            _excuse(activity, now - activity.progress, now)
    with concurrency.one_reading() if len(overdue) > 1 else nullcontext():
        for activity in overdue:
            if _limit(activity) <= now and not activity.fenced:
                _enforce(activity, now)
            if not activity.fenced:
                due = min(due, max(_limit(activity), now + blocked_loops.BLOCKING), now + QUIET)
    # One round serves all that have fallen silent since the last, however many they are.
    return due if due == NEVER else min(due, max(quietest + QUIET, now + QUIET / 4))


def _limit(activity: Activity) -> float:
    idle = activity.work.policy.idle_timeout
    if idle is None:
        reported = activity.seen is not None and activity.seen.get("stall") == activity.progress
        idle = NEVER if reported else STALL
    return min(activity.deadline, activity.progress + idle)


def _excuse(activity: Activity, lost: float, now: float) -> None:
    """Give back time that was not the activity's own."""
    with mutex:
        activity.deadline += lost
        activity.progress = now


def _enforce(activity: Activity, now: float) -> None:
    if activity.moved and activity.wake is None:
        return  # its result is ready, and a busy caller has yet to collect it
    blocker = blocked_loops.blocker_of(activity, now)
    if blocker is not None and not within(blocker, activity) and _wait_out(activity, blocker, now):
        return
    if any(stacks.blocked_in(stacks.frames_in(a)) == "a prompt" for a in _leaves(activity)):
        _excuse(activity, QUIET, now)  # it waits for a person, in `input()`
        return
    policy = activity.work.policy
    if activity.deadline <= now:
        setting = "run_timeout" if activity.work.kind == "run" else "timeout"
        whose = "its fallback is " if activity.work.kind == "fallback" else ""
        time_out(activity, f"{whose}past its {setting} of {seconds(policy.timeout or 0)}", now)
        return
    silence = now - activity.progress
    detail = f"no progress for {seconds(silence)}"
    if policy.idle_timeout is not None:
        incident = describe("stall", activity, f"{detail} (idle_timeout)", silence, now)
        with mutex:
            if _limit(activity) <= now:  # it may have made progress meanwhile, and committed
                _stop(activity, incident)
    elif _first_time(activity, "stall", activity.progress) and _leaves(activity) == [activity]:
        reporting.report(describe("stall", activity, detail, silence, now), activity)


def time_out(activity: Activity, detail: str, now: float) -> None:
    _stop(activity, describe("timeout", activity, detail, now - activity.started, now))


def _stop(activity: Activity, incident: Incident) -> None:
    incident.victim = activity.name
    stopping.stop(activity, StallError(incident))


def _leaves(activity: Activity) -> list[Activity]:
    family = [a for a in activity.family() if is_running(a)]
    return [a for a in family if not any(map(is_running, list(a.children)))]


def _first_time(activity: Activity, what: str, occasion: float) -> bool:
    activity.seen = activity.seen or {}
    first = activity.seen.get(what) != occasion
    activity.seen[what] = occasion
    return first


def _wait_out(bystander: Activity, blocker: Activity, now: float) -> bool:
    """Suspect the blocker, and stop the bystander's clocks, for one blockage only."""
    since = blocker.resumed or now
    bystander.seen = bystander.seen or {}
    if bystander.seen.setdefault("blocked since", since) != since:
        return False
    excused_until = bystander.seen.get("excused until", max(since, bystander.started))
    bystander.seen["excused until"] = now
    _excuse(bystander, now - excused_until, now)
    is_spared = not blocker.fenced and _limit(blocker) > now + QUIET
    if is_spared and _first_time(blocker, "loop", since):
        blocked_loops.suspects.append(blocked_loops.Suspect(blocker, bystander, since))
    return True


def _name_blockers(now: float) -> float:
    for found in blocked_loops.confirmed(now):
        detail = f"it keeps {found.bystander.name} from running"
        incident = describe("stall", found.blocker, detail, now - found.since, now)
        reporting.report(incident, found.blocker, found.bystander)
    return now + blocked_loops.PACE if blocked_loops.suspects else NEVER


def describe(kind: Kind, activity: Activity, detail: str, lasted: float, now: float) -> Incident:
    """An incident whose chain leads from `activity` to whatever it is stuck behind."""
    incident = Incident(kind, [], detail=detail, time_to_detect=lasted)
    incident.fix = "find out why that call is slow, or give it a longer limit or a fallback."
    visited: set[Owner] = set()
    at: Owner | None = (activity.runs_on, activity)
    with mutex:
        while at is not None and at not in visited and len(visited) < _LONGEST_CHAIN:
            visited.add(at)
            at = _follow(at, incident, now)
    return incident


def _follow(at: Owner, incident: Incident, now: float) -> Owner | None:
    """Add one owner to the incident, and return the next."""
    strand, activity = at
    party = Party(who(strand, activity))
    incident.chain.append(party.name)
    incident.parties.append(party)
    wait = waits.get(strand)
    if activity is not None:
        frames = stacks.frames_in(activity)
        party.holds = [lock.name for lock in holdings(activity)]
        party.holds += [claim.label for claim in claims.held_in(frames)]
        children = [child for child in list(activity.children) if is_running(child)]
        if children and not (wait and wait.activity is activity):
            child = min(children, key=lambda c: c.progress)
            party.waits_for, party.waited = child.name, now - child.started
            party.site = stacks.site_of(activity)
            return child.runs_on, child
        party.site = stacks.best_site(frames)
        if wait is None:
            party.stack = stacks.trace(frames)
            if (blocker := blocked_loops.blocker_of(activity, now)) and within(activity, blocker):
                party.note = "blocks the event loop"
                incident.fix = "await that call, or move it to a thread with asyncio.to_thread."
            elif blocked := stacks.blocked_in(frames):
                party.note = f"is blocked in {blocked}"
            if wanted := claims.wanted_in(frames):
                party.waits_for, party.waited = wanted.label, now - activity.progress
    if wait is None:
        return None
    party.waits_for, party.waited, party.site = wait.label, now - wait.began, wait.site
    incident.chain.append(wait.label)
    incident.resources.append(wait.label)
    following = next((v for v in wait.needs(View())[1] if isinstance(v, tuple) and v[0]), None)
    if following is None and (holders := wait.holders_elsewhere()):
        incident.chain.append(holders[0].name)
        incident.parties += holders
    return following


watchdog.duties += _patrol, _name_blockers
