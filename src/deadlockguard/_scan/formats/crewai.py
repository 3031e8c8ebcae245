"""Reads the file that a crew writes for `output_log_file`, as JSON or as text.

The log has a record for the start and the end of each task, and no tool calls. So a task is judged
as a call whose argument is its description and whose result is its output.
"""

from __future__ import annotations

import re

from deadlockguard._model.messages import Fields, Message, ToolResult, call_of, result_text
from deadlockguard._scan.formats.values import described, text_at
from deadlockguard._scan.records import Entry, Excerpt, tool_use

begins_record = re.compile(r'\d{4}-\d\d-\d\d \d\d:\d\d:\d\d: (?=(?:task_name|task)=")').match


def read(record: Fields) -> list[Excerpt] | None:
    if not _is_record(record):
        return None
    agent, task = (text_at(record, "agent") or "None").strip(), text_at(record, "task")
    if record["status"] not in ("started", "completed"):
        status = described(record["status"])
        raise ValueError(f'the status of a task must be "started" or "completed", not {status}')
    if record["status"] == "started":
        return [Excerpt([Entry(agent, Message("system"))])]
    # A task with no name is logged under its description, or as "None".
    name = text_at(record, "task_name")
    call = call_of("a task" if name in (None, "None", task) else f"task {name}", task)
    result = ToolResult(None, None, result_text(record.get("output")))
    return [Excerpt([tool_use(agent, call, result)])]


def task_left_open(record: Fields, earlier: str | None) -> str | None:
    """Follow the task that started last. An earlier one may have been skipped, with no record."""
    if not _is_record(record):
        return earlier
    task = text_at(record, "task")
    if record["status"] == "started":
        return task
    return None if task == earlier else earlier


def _is_record(record: Fields) -> bool:
    return {"timestamp", "task", "agent", "status"} <= record.keys()


def parse_record(text: str) -> dict[str, str]:
    """CrewAI escapes nothing in `key="value"`, so only the fixed order of keys divides them."""
    rest = '", ' + text.partition(": ")[2].rstrip().removesuffix('"')
    record, key = {}, "timestamp"
    for following in ("task_name", "task", "agent", "status", "output"):
        value, found, after = rest.partition(f'", {following}="')
        if found:
            record[key], key, rest = value, following, after
    return {**record, key: rest}
