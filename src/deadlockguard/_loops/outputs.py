"""Reads what a finished step or tool gave into its record."""

from __future__ import annotations

import re
from typing import Any

from deadlockguard._loops import results
from deadlockguard._loops.fingerprint import StepReader
from deadlockguard._loops.laps import StepRecord
from deadlockguard._loops.rule import Call
from deadlockguard._loops.shapes import is_command, is_message
from deadlockguard._model.messages import as_text, read_messages, result_text

_STATUS = 60  # A value that only gives a status has at most this many characters.
_STATUS_FIELDS = 4
_HANDS_OFF = re.compile("transfer|hand_?off", re.IGNORECASE)


def read_step(
    reader: StepReader, step: StepRecord, outputs: tuple[Any, ...], *, waits: bool
) -> None:
    seen = reader.read(step.arguments, outputs, step.state)
    # Each is hashed with what the step's children did, so that a sum says which step did what.
    step.output = hash((seen.exact, step.output))
    step.output_alike = hash((seen.alike, step.output_alike))
    if seen.counts_in_words:
        step.counts_in_words = True
    if waits or _says_pending(outputs[0], step.replies):
        step.waits = True


def read_call(name: str, step: StepRecord, result: Any, *, slept: bool) -> None:
    """Make a tool's record into one call, beside those that were made under it."""
    try:
        text, failed, unseen = _parts_of(result)
        arguments = as_text(step.arguments)
        if is_command(result) and result.graph and _HANDS_OFF.search(name):
            # The reason given for a handoff is prose. Work that it hands on shows in the prompts.
            arguments, text = "", result.goto if isinstance(result.goto, str) else text
        step.calls += (Call(name, arguments, text, failed, slept),)
        if not step.model_calls:  # A graph that the tool ran may have got on with something.
            step.aside += step.output
        if unseen:
            step.aside += StepReader(name).read(None, (unseen,), step.state).exact
    except Exception:  # The user's own objects may raise when they are read.
        step.mark_new()
    # A subagent is asked something, but for its caller that is part of one tool call.
    step.asks = step.answers = False


def _parts_of(result: Any) -> tuple[str, bool, dict[str, Any]]:
    """Return the text that the model gets, whether it is a failure, and what else has changed."""
    if isinstance(result, BaseException):
        return f"{type(result).__name__}: {result}", True, {}
    if is_command(result):
        update = result.update if isinstance(result.update, dict) else {"update": result.update}
        messages = update.get("messages")
        last = messages[-1] if isinstance(messages, list) and messages else messages
        text, failed, _ = _parts_of(last)
        return text, failed, {key: value for key, value in update.items() if key != "messages"}
    answers = read_messages([result], "tool")[0].results if is_message(result) else None
    if not answers:
        return "null" if result is None else result_text(result), False, {}
    artifact = getattr(result, "artifact", None)
    return answers[0].text, answers[0].failed, {} if artifact is None else {"artifact": artifact}


def _says_pending(output: Any, replies: tuple[str, ...]) -> bool:
    """Tell whether a step gives a status such as "pending", which its model did not write."""
    values = output.values() if type(output) is dict and len(output) <= _STATUS_FIELDS else [output]
    for value in values:
        is_status = type(value) is str and len(value) <= _STATUS and value not in replies
        if is_status and results.says_pending(value.lower()):
            return True
    return False
