"""Turns a fallback's result into CrewAI's outputs, and marks them as partial.

The mark is a record in `tool_failures`, CrewAI's own list of what went wrong on the way to a
result. It therefore survives dumps and checkpoints, and leaves `raw` as the fallback gave it.
"""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from crewai import Task, TaskOutput
from crewai.lite_agent_output import LiteAgentOutput
from crewai.tools.tool_failure import ToolFailure, ToolFailureRecord
from pydantic import BaseModel, ValidationError

from deadlockguard._model.incident import Incident
from deadlockguard.crewai import _compat

_SOURCE = "deadlockguard"


def is_partial(output: Any) -> bool:
    """Whether the output of a task, a crew or an agent holds a fallback's result."""
    return bool(_marks(output))


def _marks(output: Any) -> list[ToolFailureRecord]:
    return [r for r in getattr(output, "tool_failures", ()) if r.tool_name == _SOURCE]


def mark(name: str, incident: Incident) -> ToolFailureRecord:
    message = f"The result of {name} is partial: it was stopped by a {incident.kind}."
    failure = ToolFailure(message=message, code="partial", details={"incident": incident.id})
    return ToolFailureRecord(tool_name=_SOURCE, failure=failure, task_name=name)


def noted(text: str, outputs: list[Any]) -> str:
    """`text`, with a line that tells its reader of each output that is partial."""
    notes = [f"[{record.message}]" for output in outputs for record in _marks(output)]
    return "\n\n".join(filter(None, [text, *notes])) if notes else text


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


def task_output(task: Task, role: str, result: Any, record: ToolFailureRecord) -> TaskOutput:
    as_json = _as_model(result, task.output_json)
    return TaskOutput(
        name=task.name or task.description,
        description=task.description,
        expected_output=task.expected_output,
        agent=result.agent if isinstance(result, TaskOutput) else role,
        raw=as_text(result),
        pydantic=_as_model(result, task.output_pydantic),
        json_dict=as_json.model_dump(mode="json")
        if as_json
        else getattr(result, "json_dict", None),
        output_format=_compat.output_format(task),
        tool_failures=[record],
    )


def agent_output(
    role: str, model: type[BaseModel] | None, result: Any, record: ToolFailureRecord
) -> LiteAgentOutput:
    pydantic = _as_model(result, model)
    return LiteAgentOutput(
        raw=as_text(result), pydantic=pydantic, agent_role=role, tool_failures=[record]
    )
