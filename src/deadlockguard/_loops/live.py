"""What the adapters report of a run in progress. They hold no policy on loops: it is all here.

A loop is only ever stopped in `started`, as its next lap begins, so a run that was about to leave
it is let go.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from deadlockguard._core import clock
from deadlockguard._loops import judging, limits
from deadlockguard._loops.fingerprint import Ends, Fingerprint, unique
from deadlockguard._loops.laps import Branch, Step, Tally, is_agents_call
from deadlockguard._loops.shapes import fields_of, is_message, speaker_of
from deadlockguard._model.policy import DEFAULT

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity


def prepare(semantic: object) -> None:
    """Check the `semantic` setting, and load its model, so that neither fails in a run."""
    from deadlockguard._loops.semantic import Semantic

    Semantic.of(semantic).load()


def started(
    activity: Activity,
    *,
    state: Any = None,
    arguments: Any = None,
    turn: Hashable = None,
    branch: Hashable = None,
    once: bool = False,
) -> None:
    """A step begins. Raises the incident that stops a loop.

    `arguments` are part of the lap. `state` is not: it shows what is new in the output. Steps
    that share a `turn` are siblings, and each `branch` under one parent counts its own laps.
    `once` says that nothing under its parent will come round, so its output is read only if it is
    part of a lap further out.
    """
    parent = activity.parent
    outer = _step_around(parent)
    step = Step()
    step.reports, step.outer, step.arguments = True, outer, arguments
    step.state = state if type(state) is dict else fields_of(state)
    if outer is not None and outer.state:  # a tool may return a history that it was not given
        step.state = {**outer.state, **step.state} if step.state else outer.state
    if not (activity.work.kind == "tool" and outer is not None and outer.kind == "node"):
        limits.count_step(activity)
    step.kind = activity.work.kind
    limits.check_nesting(activity, step, state if arguments is None else arguments)
    if parent is not None and not (once and (outer is None or outer.branch is None)):
        _join_lap(activity, step, parent, turn, branch)
        step.began = clock.now()
    activity.lap = step


def finished(activity: Activity, *outputs: Any) -> None:
    """A step has ended with these outputs, or with this exception."""
    step: Step | None = activity.lap
    if step is None or not step.reports or activity.fenced:
        return
    if step.branch is not None:
        _add_to_lap(activity, step, step.branch, outputs)
    step.reports = False
    step.state = step.arguments = step.given = step.branches = None


def model_started(activity: Activity | None, prompt: Any = None) -> None:
    """A model is called. `prompt` is a text or a list of messages."""
    if activity is None:
        return
    limits.totals_of(activity.run).top.model_calls += 1
    call = Tally()
    call.model_calls, call.prompts = 1, _asked(prompt)
    _count_for_routers(activity, call)
    step = _step_around(activity)
    if step is None:
        return
    step.absorb(call)
    step.own_calls += 1
    if step.unclaimed is None:
        step.unclaimed = Tally()
    if step.kind != "node":
        call.prompts = ()  # an agent's later prompts hold its tools' results, and reminders
    step.unclaimed.absorb(call)
    if not step.open_calls:
        step.calling_since = clock.now()
    step.open_calls += 1


def model_finished(activity: Activity | None) -> None:
    step = _step_around(activity)
    if step is None or not step.open_calls:
        return
    step.open_calls -= 1
    if not step.open_calls:
        spent = clock.now() - step.calling_since
        step.model_time += spent
        step.accounted += spent
        if step.unclaimed is not None:
            step.unclaimed.model_time += spent


def person_answered(activity: Activity | None) -> None:
    """A person's input is never a repeat: every count around this activity starts again."""
    for caller in activity.lineage() if activity else ():
        step: Step | None = caller.lap
        if step is not None:
            for branch in [step.branch, *(step.branches or {}).values()]:
                if branch is not None:
                    branch.start_afresh()
            step.repeats, step.input_key = 0, unique()


def correction(activity: Activity) -> str | None:
    """The message for an agent that is going round in circles, once."""
    for caller in activity.lineage():
        step: Step | None = caller.lap
        if step is not None:
            for branch in [step.branch, *(step.branches or {}).values()]:
                conversation = branch.conversation if branch else None
                if conversation and (message := conversation.message_for(caller.name)):
                    return message
    return None


def nested(activity: Activity | None, arguments: Any) -> None:
    """A decorated function begins inside another activity. Raises if it recurs without end."""
    if activity is None:
        return
    step = Step()
    limits.check_nesting(activity, step, arguments)
    if step.level:
        limits.count_step(activity)
    activity.lap = step


def _count_for_routers(activity: Activity, call: Tally) -> None:
    """A router runs when its node's step has finished, and is still part of that step's lap."""
    for caller in activity.lineage():
        step: Step | None = caller.lap
        if step is not None and step.branch is not None and not (step.reports or caller.over):
            with step.branch.mutex:
                step.branch.lap.absorb(call)


def _step_around(activity: Activity | None) -> Step | None:
    while activity is not None:
        step: Step | None = activity.lap
        if step is not None and step.reports:
            return step
        activity = activity.parent
    return None


def _join_lap(
    activity: Activity, step: Step, parent: Activity, turn: Hashable, key: Hashable
) -> None:
    branch = step.branch = _branch_of(parent, key, activity)
    # An agent's tools go round with its model calls, and those of one call are siblings.
    agent = step.outer if is_agents_call(activity) else None
    if agent is not None and turn is None:
        turn = agent.own_calls
    with branch.mutex:
        if branch.comes_round(activity.name, turn):
            judging.end_lap(branch, activity)
        if branch.sentence is not None:
            judging.carry_out(branch, activity)
        branch.enter(activity, turn)
        if agent is not None and agent.unclaimed is not None:
            branch.lap.absorb(agent.unclaimed)
            agent.unclaimed = None


def _branch_of(parent: Activity, key: Hashable, child: Activity) -> Branch:
    host: Step | None = parent.lap
    if host is not None and host.branches is not None and key in host.branches:
        return host.branches[key]
    branch = Branch()
    if semantic := limits.totals_of(child.run).semantic:
        from deadlockguard._loops.semantic import Conversation

        branch.conversation = Conversation(semantic)
    with limits.creating:
        host = parent.lap = parent.lap or Step()
        host.branches = host.branches or {}
        return host.branches.setdefault(key, branch)


def _add_to_lap(activity: Activity, step: Step, branch: Branch, outputs: tuple[Any, ...]) -> None:
    _fingerprint(activity, step, outputs, branch.ends.setdefault(activity.name, {}))
    if activity.work.own is not DEFAULT:
        step.policies |= {activity.work.own}
    step.end()
    with branch.mutex:
        branch.add(activity.name, step)
        if branch.conversation is not None:
            branch.conversation.hear(activity, step, outputs, branch.lap)


def _fingerprint(activity: Activity, step: Step, outputs: tuple[Any, ...], ends: Ends) -> None:
    ended = ends.copy()
    try:
        seen = Fingerprint(activity.name).read(step.arguments, outputs, step.state, ends)
        if seen.sampled and limits.totals_of(activity.run).top.has_sampled(seen.exact):
            seen = Fingerprint(activity.name, in_full=True)
            seen.read(step.arguments, outputs, step.state, ended)
    except Exception:
        # The user's own objects may raise when they are read, or be changed by another thread.
        step.exact = step.alike = unique()
        return
    # A heartbeat with a new note is progress that the output need not show.
    note = hash(activity.note) if activity.note else 0
    # Hashed with what its children did, so that a sum says which step did what.
    step.exact = hash((seen.exact, step.exact, note))
    step.alike = hash((seen.alike, step.alike, note))
    if seen.worded:
        step.worded = True


def _asked(prompt: Any) -> tuple[str, ...]:
    """The parts of a prompt that may hold the work in hand, without reading the history."""
    if isinstance(prompt, str):
        return (prompt,)
    if not isinstance(prompt, list) or not prompt:
        return ()
    messages = filter(is_message, (*prompt[:2], prompt[-1]))
    return tuple(_shown(m) for m in messages if speaker_of(m) not in ("ai", "assistant", "tool"))


def _shown(message: Any) -> str:
    """A message's content, with its pictures and files."""
    return str(message["content"] if type(message) is dict else message.content)
