"""Runs a crew's kickoff as a run, and passes its tasks' results on."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from crewai import Crew, Task, TaskOutput

from deadlockguard._core import stopping
from deadlockguard._core.activity import here
from deadlockguard.crewai import _events, _kickoffs, _outputs, _side_work
from deadlockguard.crewai._attached import Guard, attach, guard_of
from deadlockguard.crewai._steps import is_enforced, kickoff_of, report_dropped
from deadlockguard.crewai._task_order import TaskOrder
from deadlockguard.crewai._wrapping import Proceed, cover


def kickoff(crew: Crew, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    def supervised(*args: Any, **kwargs: Any) -> Any:
        with _supervising(crew):
            return proceed(*args, **kwargs)

    return _kickoffs.run(crew, supervised, *args, **kwargs)


async def akickoff(crew: Crew, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    @functools.wraps(proceed)
    async def supervised(*args: Any, **kwargs: Any) -> Any:
        with _supervising(crew):
            return await proceed(*args, **kwargs)

    return await _kickoffs.arun(crew, supervised, *args, **kwargs)


@contextmanager
def _supervising(crew: Crew) -> Iterator[None]:
    opened = kickoff_of(crew)
    if opened is None or here().run.plan is not None:
        yield
        return
    order = here().run.plan = TaskOrder(opened)
    for task in crew.tasks:
        cover(task)
    try:
        with _side_work.bounded_callbacks(opened):
            yield
    except Exception:
        if is_enforced():
            _abandon_running_tasks(opened.name, order)
        raise


def _abandon_running_tasks(name: str, order: TaskOrder) -> None:
    order.is_over = True
    for activity in order.running():
        detail = "abandoned because another task failed"
        report_dropped([name, activity.name], detail, "mend the task that failed.")
        stopping.abandon(activity)


def copy(crew: Crew, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    twin, guard = proceed(*args, **kwargs), guard_of(crew)
    if guard is None:
        return twin
    originals = [*crew.tasks, *crew.agents, crew.manager_agent]
    pairs = zip(originals, [*twin.tasks, *twin.agents, twin.manager_agent], strict=True)
    given = {new: guard.given[old] for old, new in pairs if old in guard.given}
    return attach(twin, Guard(guard.settings, given))


def join_tasks(crew: Crew, proceed: Proceed, /, futures: Any, *args: Any, **kwargs: Any) -> Any:
    """CrewAI awaits async tasks in order, so one that is stuck would hide another's error."""
    if kickoff_of(crew) and is_enforced():
        started = [entry[1] for entry in futures]
        concurrent.futures.wait(started, return_when=concurrent.futures.FIRST_EXCEPTION)
        futures = [entry for entry in futures if entry[1].done()]
    return proceed(futures, *args, **kwargs)


async def ajoin_tasks(
    crew: Crew, proceed: Proceed, /, pending_tasks: Any, *args: Any, **kwargs: Any
) -> Any:
    if kickoff_of(crew) and is_enforced():
        # Unlike `wait`, `gather` ends when a task is cancelled, and passes on our cancellation.
        joined = asyncio.gather(*(entry[1] for entry in pending_tasks))
        await asyncio.gather(joined, return_exceptions=True)
        pending_tasks = [entry for entry in pending_tasks if entry[1].done()]
    return await proceed(pending_tasks, *args, **kwargs)


def context_for(
    crew: Crew, proceed: Proceed, /, task: Task, task_outputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Tell a task which of the results that it reads are partial."""
    read = [t.output for t in task.context] if isinstance(task.context, list) else task_outputs
    return _outputs.noted(
        proceed(task, task_outputs, *args, **kwargs), read if task.context else []
    )


def store_for_replay(
    crew: Crew, proceed: Proceed, /, task: Task, output: TaskOutput, *args: Any, **kwargs: Any
) -> Any:
    """A replay gets back little but the text, so that is where the mark must go."""
    if _outputs.is_partial(output):
        output = output.model_copy(update={"raw": _outputs.noted(output.raw, [output])})
    return proceed(task, output, *args, **kwargs)


def result(crew: Crew, proceed: Proceed, /, task_outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """CrewAI passes over a skipped last task, and would give an earlier result or raise."""
    last = next((o for o in reversed(task_outputs) if o.raw or _outputs.is_partial(o)), None)
    placeholder = _outputs.noted("", [last]) if last and not last.raw else None
    if last and placeholder:
        last.raw = placeholder
    with _events.watching_handlers(kickoff_of(crew)):
        output = proceed(task_outputs, *args, **kwargs)
    if last and placeholder and output.raw == placeholder:
        last.raw = output.raw = ""
    return output
