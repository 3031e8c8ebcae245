"""Whether a named activity can still do its part: what it waits for, or whether it is over."""

from __future__ import annotations

import threading

from deadlockguard._core import clock, contexts
from deadlockguard._core.activity import Activity, within
from deadlockguard._core.runs import Run
from deadlockguard._core.runtime import runtime
from deadlockguard._core.timer import QUIET
from deadlockguard._core.wait_graph import Vertex, View, Wait, is_running, owner
from deadlockguard._cpython import blocking, pools, stacks
from deadlockguard._cpython.thread_or_task import ThreadOrTask

_THOROUGH = View(thorough=True)
_DEEPEST = 20
_START = threading.Thread.start.__code__


def scope_of(name: str, own: Run) -> Run:
    """Return the nearest run in which `name` runs, has run or is planned."""
    for run in own.lineage():
        if _is_planned(name, run) or name in run.members or _calls(name, run):
            return run
    return own


def _is_planned(name: str, run: Run) -> bool:
    return run.plan is not None and run.plan.knows(name)


def _calls(name: str, run: Run) -> list[Activity]:
    """Return the activities called `name` that are in progress in a run, or between attempts."""
    root = run.root
    is_root = root.parent is None and root.name == name and root.work.kind not in ("run", "block")
    return [*run.members.get(name, ()), *([root] if is_root else [])]


def ways(name: str, wait: Wait, view: View) -> list[Vertex] | None:
    """Return the vertices of which any one, by going on, may let `name` do its part.

    None if nothing is known to be in its way. Empty if no call of it is in progress or planned.
    """
    assert wait.activity is not None
    scope = scope_of(name, wait.activity.run)
    planned = _is_planned(name, scope)
    # The plan is read first: work that leaves it has become a member by the time that is read.
    found = scope.plan.before(name) if scope.plan and planned else []
    calls = _calls(name, scope)
    if found is None or not all(map(is_running, calls)):  # One is between attempts.
        return None
    if not planned and not calls and name not in scope.ended:
        return None
    if not planned and any(within(wait.activity, call) for call in calls):  # noqa: SIM102
        # It waits for another call of its own function, which may be about to start.
        if clock.now() - wait.began < QUIET or _is_busy_above(wait, scope):
            return None
    found = found + [owner(a) for call in calls for a in call.family() if is_running(a)]
    if view.thorough:
        found += [helper for helper in contexts.owners(scope.root) if _works_for(helper[1], name)]
    return found


def ended_for_good(name: str, wait: Wait) -> bool:
    assert wait.activity is not None
    if ways(name, wait, View()) != []:
        return False
    scope = scope_of(name, wait.activity.run)
    # No plan covers a plain function, so whatever called it may call it again.
    if not _is_planned(name, scope) and (
        _may_call(_last_caller(name, scope), wait, has_called=True) or _is_busy_above(wait, scope)
    ):
        wait.review_by(clock.now() + max(clock.now() - wait.began, 0.01))
        return False
    return ways(name, wait, _THOROUGH) == []


def _last_caller(name: str, scope: Run) -> ThreadOrTask:
    caller = scope.ended[name]
    return caller if isinstance(caller, int) else caller() or 0


def _is_busy_above(wait: Wait, scope: Run) -> bool:
    """Tell whether the code that started the waiter may yet start something else."""
    assert wait.activity is not None
    above = [a for a in wait.activity.lineage() if not a.over and within(a, scope.root)]
    return any(_may_call(a.runs_on or a.caller, wait) for a in above if a.work.kind != "run")


def _may_call(
    runs_on: ThreadOrTask, wait: Wait, *, has_called: bool = False, depth: int = 0
) -> bool:
    """Tell whether a thread or task may make another guarded call before `wait` has ended.

    One that is blocked on a queue or an event counts only if it `has_called` the producer before.
    """
    inner = runtime.innermost.get(runs_on)
    if inner is not None and inner.runs_on:
        runs_on = inner.runs_on
    if own := runtime.waits.get(runs_on):
        return own.is_lock or (has_called and own.label != wait.label)
    frames = stacks.frames_of(runs_on)
    if pools.is_idle(frames) if isinstance(runs_on, int) else runs_on.done():
        return False
    parts = contexts.waited_for(runs_on) if depth < _DEEPEST else []
    if not parts:
        is_blocked = blocking.blocked_in(frames) in (*blocking.WAITS_FOR_OTHERS, blocking.FUTURE)
        return has_called or not is_blocked or any(f.f_code is _START for f in frames[-4:])
    going = [part for part in parts if part and _may_call(part, wait, depth=depth + 1)]
    return len(going) == len(parts) or not all(map(_is_one_call, going))


def _is_one_call(runs_on: ThreadOrTask) -> bool:
    """Tell whether it runs nothing but one guarded call, which has begun."""
    return runs_on in runtime.innermost and contexts.is_one_call(runs_on)


def _works_for(activity: Activity, name: str) -> bool:
    """Tell whether a task or thread was started by a call of `name`, which may have ended."""
    return not activity.fenced and any(a.name == name for a in activity.lineage())
