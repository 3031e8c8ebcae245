"""Turns a fallback's result into CrewAI's outputs, and marks them as partial.

The mark is a record in `tool_failures`, CrewAI's own list of what went wrong on the way to a
result. It therefore survives dumps and checkpoints, and leaves `raw` as the fallback gave it. A
release that has no such list gets the mark as a note on the object, which a dump omits.
"""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from crewai import Task, TaskOutput
from crewai.lite_agent_output import LiteAgentOutput
from crewai.tasks.output_format import OutputFormat
from pydantic import BaseModel, ValidationError

from deadlockguard._model.incident import Incident
from deadlockguard.crewai import _compat

Output = TypeVar("Output")

_SOURCE = "deadlockguard"
_MARK, _OWED = "_deadlockguard_partial", "_deadlockguard_owed_mark"


class Mark(NamedTuple):
    name: str
    message: str
    incident_id: str


def is_partial(output: Any) -> bool:
    """Whether the output of a task, a crew or an agent holds a fallback's result."""
    return any(map(_messages, [output, *getattr(output, "tasks_output", ())]))


def _messages(output: Any) -> list[str]:
    if (noted_mark := _compat.note(output, _MARK)) is not None:
        return [noted_mark.message]
    return [r.message for r in getattr(output, "tool_failures", ()) if r.tool_name == _SOURCE]


def mark(name: str, incident: Incident) -> Mark:
    message = f"The result of {name} is partial: it was stopped by a {incident.kind}."
    return Mark(name, message, incident.id)


def marked(output: Output, given: Mark) -> Output:
    failure, record = _compat.find("ToolFailure"), _compat.find("ToolFailureRecord")
    failures = getattr(output, "tool_failures", None)
    if failure is None or record is None or failures is None:
        _compat.notes(output)[_MARK] = given
    else:
        cause = failure(
            message=given.message, code="partial", details={"incident": given.incident_id}
        )
        failures.append(record(tool_name=_SOURCE, failure=cause, task_name=given.name))
    return output


def owe_mark(task: Task, given: Mark | None) -> None:
    """Have the next output that CrewAI makes for `task` marked, or with None, not marked."""
    if given is None:
        _compat.notes(task).pop(_OWED, None)
    else:
        _compat.notes(task)[_OWED] = given


def apply_owed_mark(task: Task, output: object) -> None:
    if output is not None and (given := _compat.note(task, _OWED)) is not None:
        owe_mark(task, None)
        marked(output, given)


def noted(text: str, outputs: list[Any]) -> str:
    """Return `text`, with a line that tells its reader of each output that is partial."""
    notes = [f"[{message}]" for output in outputs for message in _messages(output)]
    return "\n\n".join(filter(None, [text, *notes])) if notes else text


def tool_failure(message: str) -> Any:
    """Return what tells the model, and CrewAI if it can be told, that a tool has failed."""
    failure = _compat.find("ToolFailure")
    return message if failure is None else failure(message=message)


def file_content(output: TaskOutput) -> object:
    return output.json_dict or (
        output.pydantic.model_dump_json() if output.pydantic else output.raw
    )


def as_text(result: Any) -> str:
    if isinstance(result, TaskOutput | LiteAgentOutput):
        return result.raw
    if isinstance(result, BaseModel):
        return result.model_dump_json()
    if isinstance(result, dict | list):
        return json.dumps(result, default=str, ensure_ascii=False)
    return "" if result is None else str(result)


def _as_model(result: Any, model: type[BaseModel] | None) -> BaseModel | None:
    """As in CrewAI, a result that does not fit has only its text. No model is asked to mend it."""
    result = getattr(result, "pydantic", None) or result
    if model is None or isinstance(result, model):
        return result if model else None
    with suppress(ValidationError):
        return model.model_validate_json(as_text(result))
    return None


def _format_of(task: Task) -> OutputFormat:
    if task.output_json:
        return OutputFormat.JSON
    return OutputFormat.PYDANTIC if task.output_pydantic else OutputFormat.RAW


def task_output(task: Task, role: str, result: Any, given: Mark) -> TaskOutput:
    as_json = _as_model(result, task.output_json)
    fields = as_json.model_dump(mode="json") if as_json else getattr(result, "json_dict", None)
    output = TaskOutput(
        name=task.name or task.description,
        description=task.description,
        expected_output=task.expected_output,
        agent=result.agent if isinstance(result, TaskOutput) else role,
        raw=as_text(result),
        pydantic=_as_model(result, task.output_pydantic),
        json_dict=fields,
        output_format=_format_of(task),
    )
    return marked(output, given)


def agent_output(
    role: str, model: type[BaseModel] | None, result: Any, given: Mark
) -> LiteAgentOutput:
    pydantic = _as_model(result, model)
    return marked(LiteAgentOutput(raw=as_text(result), pydantic=pydantic, agent_role=role), given)
