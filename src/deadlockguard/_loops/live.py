"""What the adapters and the model providers report of a run in progress.

They hold no policy on loops. Laps are counted in two ways, and one judge serves both:

- The steps of a graph or Flow form a branch under their parent, and go round when a name returns.
- Code that calls a model and then its tools in a loop of its own, as a CrewAI agent or a program
  on a provider's SDK does, holds a conversation. Each of its model calls ends a lap.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import TYPE_CHECKING, Any

from deadlockguard._core.runtime import runtime
from deadlockguard._loops import nesting, outputs, prompts
from deadlockguard._loops.fingerprint import unique
from deadlockguard._loops.judging import WRAP_UP as WRAP_UP
from deadlockguard._loops.judging import Advice as Advice
from deadlockguard._loops.judging import Loop
from deadlockguard._loops.laps import Branch, StepRecord, Tally
from deadlockguard._loops.rule import is_wait
from deadlockguard._loops.shapes import fields_of
from deadlockguard._loops.sleepers import Sleepers
from deadlockguard._loops.totals import totals_of
from deadlockguard._model.messages import as_text
from deadlockguard._model.policy import DEFAULT

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity
    from deadlockguard._model.messages import Message
    from deadlockguard._model.usage import Charge

_MOST_CONVERSATIONS = 64  # One activity's code may hold this many at a time.


def prepare(semantic: object) -> None:
    """Check the `semantic` setting and load its model, so that neither fails in a run."""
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
    """A step or a tool begins. This raises the error that stops a loop.

    `arguments` are part of the lap. `state` is not, but it shows what is new in the output. Steps
    that share a `turn` are siblings, and each `branch` under one parent counts its own laps.
    `once` says that nothing under its parent will come round, so its output is read only if it is
    part of a lap further out.
    """
    if activity.mode == "off":
        return
    parent, totals = activity.parent, totals_of(activity.run)
    outer = _open_record(parent)
    step = StepRecord()
    step.is_open, step.kind, step.outer, step.arguments = True, activity.work.kind, outer, arguments
    step.state = state if type(state) is dict else fields_of(state)
    if step.state is not None:
        step.shows_state = True
    if outer is not None and outer.state:  # A tool may return a history that it was not given.
        step.state = {**outer.state, **step.state} if step.state else outer.state
    if not (step.kind == "tool" and outer is not None and outer.kind == "node"):
        totals.count_step(activity)
    nesting.check(activity, step, state if arguments is None else arguments)
    is_in_a_lap = outer is not None and (outer.branch or outer.outer) is not None
    if parent is not None and _is_call(activity):
        for around in _branches_at(_host_of(parent).lap):
            _watch_for_sleep(activity, step, around.loop)
    elif parent is not None and (is_in_a_lap or not once):
        with totals.mutex:
            step.branch = _enter(_branch_of(parent, branch), activity, turn, is_in_a_lap)
        if step.branch is not None:
            _watch_for_sleep(activity, step, step.branch.loop)
    activity.lap = step


def finished(activity: Activity, *results: Any) -> None:
    """A step or a tool has ended with these outputs, or with this exception."""
    step: StepRecord | None = activity.lap
    if step is None or not step.is_open or activity.fenced:
        return
    slept = step.is_watched and runtime.part(Sleepers).has_slept(activity)
    is_call = _is_call(activity)
    if is_call:
        outputs.read_call(activity.name, step, results[0], slept=slept)
    elif step.branch is not None:
        reader = step.branch.reader_of(activity.name)
        outputs.read_step(reader, step, results, waits=slept or is_wait(activity.name))
    if activity.note:  # A heartbeat with a new note is progress that the output need not show.
        step.aside += hash(activity.note)
    if activity.work.own is not DEFAULT:
        step.policies |= {activity.work.own}
    step.is_open = False
    step.state = step.arguments = step.given = step.branches = step.unclaimed = None
    if step.branch is None and step.outer is None and not is_call:
        return
    with totals_of(activity.run).mutex:
        if step.branch is not None:
            step.branch.add(activity.name, step)
        if step.outer is not None:
            step.outer.absorb(step)
            step.outer.runs_tools |= is_call and step.outer.kind == "node"
        if is_call and activity.parent is not None:
            _unclaimed(_host_of(activity.parent)).absorb(step)


def nested(activity: Activity | None, arguments: Any) -> None:
    """A decorated function begins inside another activity. This raises if it recurs without end."""
    if activity is None:
        return
    step = StepRecord()
    nesting.check(activity, step, arguments)
    if step.level:
        totals_of(activity.run).count_step(activity)
    activity.lap = step


def person_answered(activity: Activity | None) -> None:
    """A person's input is never a repeat, so every count around this activity starts again."""
    for caller in activity.lineage() if activity else ():
        step: StepRecord | None = caller.lap
        if step is not None:
            with totals_of(caller.run).mutex:
                for branch in _branches_at(step):
                    branch.lap.mark_new()
                    if branch.loop is not None:
                        branch.loop.start_afresh()
            step.repeats, step.input_key = 0, unique()


def model_started(
    activity: Activity | None,
    messages: Any = None,
    tools: Collection[str] = (),
    *,
    can_advise: bool = True,
) -> Advice | None:
    """A model is called with these messages, in any provider's form, and is offered these tools.

    Return what must be added to this one call, if `can_advise` says that it can be. If the call
    would begin the lap at which a conversation is stopped, this stops it and raises `Abandoned`.
    """
    if activity is None or activity.mode == "off":
        return None
    host, totals = _host_of(activity), totals_of(activity.run)
    messages = messages if isinstance(messages, list) else [messages]
    exchange, is_agent = prompts.last_exchange(messages, tools), host.work.kind == "agent"
    if is_agent:
        exchange = exchange or prompts.last_written_exchange(messages)
    if is_agent and (exchange or _unclaimed(host).calls):
        # The rest of an agent's prompt is its task, its own prose and CrewAI's reminders.
        call = Tally()
        call.quoted_calls = exchange.calls if exchange and not _unclaimed(host).calls else ()
    else:
        call = prompts.read_prompt(messages, exchange)
    call.model_calls = 1
    with totals.mutex:
        totals.count_model_call(call.prompt)
        _count(activity, call)
        if is_agent or exchange is not None:
            _converse(_speaker_of(activity), host, call, None if is_agent else exchange)
        return _advice_for(activity) if can_advise else None


def model_finished(
    activity: Activity | None, reply: Message | None = None, charge: Charge | None = None
) -> None:
    """A model call has ended with this reply, or with None if it failed."""
    if activity is None or activity.mode == "off":
        return
    call, host = Tally(), _host_of(activity)
    call.charges = () if charge is None else (charge,)
    if reply is not None:
        call.answers = not reply.calls
        call.replies = (reply.text if call.answers else "\n".join(map(str, reply.calls)),)
    with totals_of(activity.run).mutex:
        _count(activity, call)
        _unclaimed(host).absorb(call)
        for branch in _branches_at(host.lap) if call.answers else ():
            if branch.loop is not None:
                branch.loop.name_at_answer(_speaker_of(activity))


def rejected(activity: Activity, guardrail: str, answer: Any) -> None:
    """A guardrail has rejected a task's answer. This may stop the task, and raise `Abandoned`."""
    if activity.mode == "off":
        return
    text = as_text(answer)
    with totals_of(activity.run).mutex:
        branch = _branch_of(activity, ("rejections", guardrail), is_conversation=True)
        branch.loop = branch.loop or Loop(branch, None, guardrail)
        lap = branch.lap
        lap.output = lap.output_alike = hash(text)
        lap.model_calls, lap.shows_state, lap.replies = 1, True, (text,)
        branch.loop.end_lap(branch.close_lap(), activity)
        branch.loop.stop_if_due(activity)


def cut_off(activity: Activity, limit: str) -> bool:
    """A limit of the framework, such as "max_iter=25", has ended this graph, agent or task.

    Return whether it was in a loop, which an incident then names. That loop is over, so a last
    model call that the framework makes for an answer is neither corrected nor stopped.
    """
    with totals_of(activity.run).mutex:
        record = _record_of(activity)
        branches, record.branches = record.branches or {}, None
        named = [
            each.loop.name_at_limit(activity, limit) for each in branches.values() if each.loop
        ]
    return any(named)


def _is_call(activity: Activity) -> bool:
    """Tell whether this is a tool, or a delegation from one agent to another."""
    kind, caller = activity.work.kind, activity.parent
    return kind == "tool" or (kind == "agent" and caller is not None and caller.work.kind == kind)


def _open_record(activity: Activity | None) -> StepRecord | None:
    while activity is not None:
        step: StepRecord | None = activity.lap
        if step is not None and step.is_open:
            return step
        activity = activity.parent
    return None


def _host_of(activity: Activity) -> Activity:
    """Return the activity that outlasts the model calls and tool calls of one conversation."""
    caller: Activity | None = activity
    while caller is not None:
        if caller.work.kind == "agent" or (caller.lap is not None and caller.lap.is_open):
            return caller
        caller = caller.parent
    return activity.run.root


def _speaker_of(activity: Activity) -> Activity:
    return next((caller for caller in activity.lineage() if caller.work.kind != "model"), activity)


def _record_of(activity: Activity) -> StepRecord:
    record: StepRecord = activity.lap or StepRecord()
    activity.lap = record
    return record


def _unclaimed(host: Activity) -> Tally:
    record = _record_of(host)
    record.unclaimed = record.unclaimed or Tally()
    return record.unclaimed


def _branch_of(parent: Activity, key: Hashable, *, is_conversation: bool = False) -> Branch:
    record = _record_of(parent)
    branches = record.branches = record.branches or {}
    if key not in branches:
        branches[key] = Branch(is_conversation=is_conversation)
    return branches[key]


def _branches_at(step: StepRecord | None) -> list[Branch]:
    """Return the branch that a step is part of, and those that it holds."""
    if step is None:
        return []
    held = list(step.branches.values()) if step.branches else []
    return held if step.branch is None else [step.branch, *held]


def _enter(branch: Branch, activity: Activity, turn: Hashable, must_read: bool) -> Branch | None:
    """Return the branch, or None if this step is left out of its laps."""
    if branch.comes_round(activity.name, turn):
        loop, lap = _loop_of(branch, activity), branch.close_lap(activity.name)
        loop.end_lap(lap, activity)
        branch.sampling.after(lap, is_healthy=loop.count.is_clear and not must_read)
    if branch.sampling.skips_step():
        return None
    if branch.loop is not None:
        branch.loop.stop_if_due(activity)
    branch.enter(activity, turn)
    return branch


def _loop_of(branch: Branch, activity: Activity) -> Loop:
    if branch.loop is None:
        talk = None
        if semantic := totals_of(activity.run).semantic:
            from deadlockguard._loops.semantic import Replies

            talk = Replies(semantic)
        branch.loop = Loop(branch, talk)
    return branch.loop


def _count(activity: Activity, call: Tally) -> None:
    """Add a model call to the step that made it. A router's belongs to its node's finished step."""
    for caller in activity.lineage():
        step: StepRecord | None = caller.lap
        if step is not None and step.is_open:
            step.absorb(call)
            step.calls_model = True
            return
        if step is not None and step.branch is not None and not caller.over:
            step.branch.lap.absorb(call)
            step.branch.lap.speakers.setdefault(caller.name, ())


def _converse(
    speaker: Activity, host: Activity, call: Tally, exchange: prompts.LastRound | None
) -> None:
    """End a lap of the conversation that this model call continues."""
    record = _record_of(host)
    branches = record.branches = record.branches or {}
    key, previous = (exchange.key, exchange.previous_key) if exchange else (None, None)
    branch = branches.pop(("conversation", previous), None)
    is_new = branch is None
    if is_new and ("conversation", key) in branches:
        return  # The same request has been sent again.
    for oldest in [k for k, each in branches.items() if each.is_conversation][
        :-_MOST_CONVERSATIONS
    ]:
        del branches[oldest]
    branch = branches["conversation", key] = branch or Branch(is_conversation=True)
    # Each model node of a graph sees one lap only, so a first lap is judged when a second comes.
    if not is_new and branch.loop is None:
        _loop_of(branch, speaker).end_lap(branch.close_lap(), speaker)
    branch.lap.absorb(_unclaimed(host))
    branch.lap.absorb(call)
    branch.lap.shows_state, record.unclaimed = True, None
    if branch.loop is not None:
        branch.loop.end_lap(branch.close_lap(), speaker)
        branch.loop.stop_if_due(speaker)


def _advice_for(activity: Activity) -> Advice | None:
    for caller in activity.lineage():
        for branch in _branches_at(caller.lap):
            name = caller.name if branch is caller.lap.branch else None
            if branch.loop is not None and (advice := branch.loop.advice_for(name, activity)):
                return advice
        if _is_call(caller):  # A tool or a coworker has its own loops, and not its caller's.
            break
    return None


def _watch_for_sleep(activity: Activity, step: StepRecord, loop: Loop | None) -> None:
    """Have the watchdog look at a step if its loop's last lap brought no news."""
    if loop is not None and loop.count.last != "progress":
        step.is_watched = True
        runtime.part(Sleepers).watch(activity, loop_calls_model=loop.last.model_calls > 0)
