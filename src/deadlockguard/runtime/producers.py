"""Whether a named activity can still do its part: what it waits for, or whether it is over."""

from __future__ import annotations

from deadlockguard.runtime import helpers, stacks
from deadlockguard.runtime.activity import Activity
from deadlockguard.runtime.runs import Run
from deadlockguard.runtime.waits import Vertex, View, Wait, is_running, owner, waits

_THOROUGH = View(thorough=True)


def scope_of(name: str, own: Run) -> Run:
    """The nearest run in which `name` runs, has run or is planned."""
    for run in own.lineage():
        if _is_planned(name, run) or name in run.members or _calls(name, run):
            return run
    return own


def _is_planned(name: str, run: Run) -> bool:
    return run.plan is not None and run.plan.knows(name)


def _calls(name: str, run: Run) -> list[Activity]:
    """The activities called `name` that are in progress in a run, or between attempts."""
    root = run.root
    is_root = root.parent is None and root.name == name and root.work.kind not in ("run", "block")
    return [*run.members.get(name, ()), *([root] if is_root else [])]


def ways(name: str, wait: Wait, view: View) -> list[Vertex] | None:
    """The vertices of which any one, by going on, may let `name` do its part.

    None if nothing is known to be in its way. Empty if no call of it is in progress or planned.
    """
    assert wait.activity is not None
    scope = scope_of(name, wait.activity.run)
    planned = _is_planned(name, scope)
    # The plan is read first: work that leaves it has become a member by the time that is read.
    found = scope.plan.before(name) if scope.plan and planned else []
    calls = _calls(name, scope)
    if found is None or not all(map(is_running, calls)):  # one is between attempts
        return None
    if not planned and not calls and name not in scope.ended:
        return None
    found = found + [owner(a) for call in calls for a in call.family() if is_running(a)]
    if view.thorough:
        found += [helper for helper in helpers.owners(scope.root) if _works_for(helper[1], name)]
    return found


def ended_for_good(name: str, wait: Wait) -> bool:
    assert wait.activity is not None
    if ways(name, wait, View()) != [] or ways(name, wait, _THOROUGH) != []:
        return False
    scope = scope_of(name, wait.activity.run)
    if _is_planned(name, scope):
        return True
    # No plan covers a plain function. Its caller may call it again, unless that is now waiting.
    caller = scope.ended[name]
    return (caller in waits and waits[caller].label == wait.label) or stacks.has_stopped(caller)


def _works_for(activity: Activity, name: str) -> bool:
    """Whether a task or thread was started by a call of `name`, which may itself have ended."""
    return not activity.fenced and any(a.name == name for a in activity.lineage())
