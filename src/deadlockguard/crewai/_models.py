"""Runs each model call of an agent as an activity."""

from __future__ import annotations

from typing import Any

from deadlockguard._core.activity import Activity, check_fence, current, here
from deadlockguard._core.work import Args, Kwargs
from deadlockguard._loops import live
from deadlockguard.crewai import _compat
from deadlockguard.crewai._assignments import AgentStep, Assignment
from deadlockguard.crewai._capabilities import FORCED_ANSWERS
from deadlockguard.crewai._names import name_of
from deadlockguard.crewai._steps import Step, escalating, report_dropped
from deadlockguard.crewai._wrapping import Proceed


class ModelStep(Step):
    def __init__(self, caller: Assignment) -> None:
        super().__init__(f"{name_of(caller.agent)}'s model", "model")

    def begin(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        live.model_started(activity, args[0])

    def end(self, activity: Activity, outcome: Any) -> None:
        live.model_finished(activity)


def _step_for(messages: Any) -> ModelStep | None:
    check_fence()
    activity = current()
    caller = activity.work if activity else None
    if isinstance(caller, AgentStep):
        _report_if_forced(caller, messages)
        caller.model_calls += 1
    return ModelStep(caller) if isinstance(caller, Assignment) else None


def call(llm: Any, proceed: Proceed, /, messages: Any, *args: Any, **kwargs: Any) -> Any:
    step = _step_for(messages)
    if step is None:
        return proceed(messages, *args, **kwargs)
    with escalating():
        return step.run(proceed, (_corrected(messages), *args), kwargs)


async def acall(llm: Any, proceed: Proceed, /, messages: Any, *args: Any, **kwargs: Any) -> Any:
    step = _step_for(messages)
    if step is None:
        return await proceed(messages, *args, **kwargs)
    with escalating():
        return await step.arun(proceed, (_corrected(messages), *args), kwargs)


def _corrected(messages: Any) -> Any:
    advice = live.correction(here()) if isinstance(messages, list) else None
    return [*messages, {"role": "user", "content": advice}] if advice else messages


def _report_if_forced(step: AgentStep, messages: Any) -> None:
    if step.was_forced or not (FORCED_ANSWERS.is_on and isinstance(messages, list) and messages):
        return
    last = messages[-1].get("content") if isinstance(messages[-1], dict) else None
    if not (isinstance(last, str) and last.endswith(_compat.demand_for_an_answer())):
        return
    step.was_forced = True
    cause = "for repeating one tool call"
    if step.model_calls >= step.agent.max_iter:
        cause = f"at max_iter={step.agent.max_iter}"
    above = here().parent
    task = [above.name] if above is not None and above.work.kind == "task" else []
    fix = "find out why it does not finish. If the work needs more steps, raise max_iter."
    report_dropped([*task, step.name], f"made to answer {cause}", fix)
