"""A crew's kickoff as a run, by whichever entry point."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from crewai import Crew, Task, TaskOutput

from deadlockguard._core import reporting, stopping
from deadlockguard._core.activity import current, here
from deadlockguard._cpython import concurrency, stacks
from deadlockguard._model.incident import Incident, Party
from deadlockguard.crewai import _compat, _events, _kickoffs, _outputs, _seams
from deadlockguard.crewai._crew_plan import CrewPlan
from deadlockguard.crewai._guards import NO_GUARD, Guard, attach, guard_of
from deadlockguard.crewai._seams import Proceed, around
from deadlockguard.crewai._steps import Kickoff, kickoff_of, report_dropped

around("crew", "kickoff", "replay")(_kickoffs.run)
around("crew", "kickoff_async", "akickoff")(_kickoffs.arun)


@around("crew", "copy")
def _copy(crew: Crew, proceed: Proceed) -> Any:
    copy, guard = proceed(), guard_of(crew)
    if guard is None:
        return copy
    cls = _seams.unguarded_class(crew)
    if not isinstance(copy, cls) and _has_same_parts(cls, type(copy)):
        object.__setattr__(copy, "__class__", cls)  # CrewAI's copy is always a plain Crew
    originals = [*crew.tasks, *crew.agents, crew.manager_agent]
    pairs = zip(originals, [*copy.tasks, *copy.agents, copy.manager_agent], strict=True)
    given = {new: guard.given[old] for old, new in pairs if old in guard.given}
    return attach(copy, Guard(guard.settings, given))


def _has_same_parts(cls: Any, other: Any) -> bool:
    parts = ("model_fields", "__private_attributes__")
    return all(getattr(cls, part).keys() == getattr(other, part).keys() for part in parts)


@around("crew", "run_tasks")
def _run_tasks(crew: Crew, proceed: Proceed, tasks: list[Task], *args: Any, **kwargs: Any) -> Any:
    if kickoff := kickoff_of(crew):
        with _planned(kickoff, tasks):
            return proceed(tasks, *args, **kwargs)
    if not (guard_of(crew) or _events.is_guarded()):
        return proceed(tasks, *args, **kwargs)
    return _hidden(crew).run(_run_tasks, (crew, proceed, tasks, *args), kwargs)


@around("crew", "arun_tasks")
async def _arun_tasks(
    crew: Crew, proceed: Proceed, tasks: list[Task], *args: Any, **kwargs: Any
) -> Any:
    if kickoff := kickoff_of(crew):
        with _planned(kickoff, tasks):
            return await proceed(tasks, *args, **kwargs)
    if not (guard_of(crew) or _events.is_guarded()):
        return await proceed(tasks, *args, **kwargs)
    return await _hidden(crew).arun(_arun_tasks, (crew, proceed, tasks, *args), kwargs)


def _hidden(crew: Crew) -> Kickoff:
    """The run of a crew whose kickoff we did not see. It inherits the limits of its caller."""
    return Kickoff(crew, crew.name or "crew", guard_of(crew) or NO_GUARD)


@contextmanager
def _planned(kickoff: Kickoff, tasks: list[Task]) -> Iterator[None]:
    for task in tasks:
        _seams.extend(task)
    plan = here().run.plan = CrewPlan(kickoff, tasks)
    try:
        yield
    except Exception:
        plan.is_over = True
        for activity in plan.running():
            detail = "abandoned because another task failed"
            report_dropped([kickoff.name, activity.name], detail, "mend the task that failed.")
            stopping.abandon(activity)
        raise


@around("crew", "join_tasks")
def _join_tasks(crew: Crew, proceed: Proceed, started: list[Any], *args: Any, **kwargs: Any) -> Any:
    """CrewAI awaits async tasks in order, so one that is stuck would hide another's error."""
    if kickoff_of(crew):
        futures = [future for _, future, _ in started]
        concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_EXCEPTION)
        started = [entry for entry in started if entry[1].done()]
    return proceed(started, *args, **kwargs)


@around("crew", "ajoin_tasks")
async def _ajoin_tasks(
    crew: Crew, proceed: Proceed, started: list[Any], *args: Any, **kwargs: Any
) -> Any:
    if kickoff_of(crew):
        # Unlike `wait`, `gather` ends when a task is cancelled, and passes on our cancellation.
        joined = asyncio.gather(*(task for _, task, _ in started))
        await asyncio.gather(joined, return_exceptions=True)
        started = [entry for entry in started if entry[1].done()]
    return await proceed(started, *args, **kwargs)


@around("crew", "context")
def _context(crew: Crew, proceed: Proceed, task: Task, earlier: list[TaskOutput]) -> str:
    read = [other.output for other in task.context] if isinstance(task.context, list) else earlier
    return _outputs.noted(proceed(task, earlier), read if task.context else [])


@around("crew", "store")
def _store(
    crew: Crew, proceed: Proceed, task: Task, output: TaskOutput, *args: Any, **kwargs: Any
) -> Any:
    """A replay gets back little but the text, so that is where the mark must go."""
    if _outputs.is_partial(output):
        output = output.model_copy(update={"raw": _outputs.noted(output.raw, [output])})
    return proceed(task, output, *args, **kwargs)


@around("crew", "result")
def _result(crew: Crew, proceed: Proceed, done: list[TaskOutput]) -> Any:
    # CrewAI passes over empty outputs: it would give an earlier task's as the result, or raise.
    last = next((o for o in reversed(done) if o.raw or _outputs.is_partial(o)), None)
    placeholder = _outputs.noted("", [last]) if last and not last.raw else None
    if last and placeholder:
        last.raw = placeholder
    handlers = _compat.running_handlers() if kickoff_of(crew) else []
    result = proceed(done)
    if last and placeholder and result.raw == placeholder:
        last.raw = result.raw = ""
    if not all(handler.done() for handler in handlers):
        _report_stuck_handlers(crew.name or "crew")
    return result


def _report_stuck_handlers(name: str) -> None:
    """CrewAI has waited for its event handlers, and has given up without a word."""
    root = here()
    parties = [
        Party("an event handler", site=stacks.best_site(stacks.frames_of(strand)))
        for strand, _ in concurrency.owners(root)
        if isinstance(strand, int) and strand != root.thread
    ]
    incident = Incident(
        "stall",
        [name, "an event handler"],
        detail="which has not returned",
        parties=parties,
        fix="make the handler return: CrewAI waits for it after every task, and at exit.",
    )
    reporting.report(incident, current())
