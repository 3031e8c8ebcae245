"""Answers the tool calls that a stopped turn left open, as the thread's next turn begins.

A provider rejects a history in which a tool call has no result. Nothing is written when a run is
stopped, so resuming it still runs the tools, and the stop does not depend on the checkpointer.
Only a new turn gives those calls up, and so that is when they get their results.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import Runnable

from deadlockguard.langgraph import _compat
from deadlockguard.langgraph._graph_run import current_graph_run

_NO_RESULT = "This call was stopped before it gave a result. It may or may not have taken effect."


class TurnStart(Runnable[Any, Any]):
    """It stands for the writer that puts a turn's input into the state."""

    def __init__(self, writer: Runnable[Any, Any]) -> None:
        self._writer = writer

    def invoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        _answer_last_turn(input, config["configurable"])
        return self._writer.invoke(input, config)

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        _answer_last_turn(input, config["configurable"])
        return await self._writer.ainvoke(input, config)


def _answer_last_turn(input: Any, conf: _compat.Conf) -> None:
    graph_run = current_graph_run()
    if graph_run.unfinished is None or graph_run.root.observes:
        return
    if _compat.READ not in conf or _compat.SEND not in conf:
        return _compat.warn_of(_compat.Capability.CHANNELS)
    for key, channel in graph_run.prepared.graph.channels.items():
        history = conf[_compat.READ](key)
        given = {field_of(result, "tool_call_id") for result in _results_in(field_of(input, key))}
        writes = [value for _, to, value in graph_run.unfinished if to == key]
        finished = {field_of(result, "tool_call_id"): result for result in _results_in(writes)}
        results = [
            finished.get(call["id"]) or answer(call, _NO_RESULT)
            for call in open_calls(history)
            if call["id"] not in given
        ]
        if results and _appends(channel, history, results):
            conf[_compat.SEND]([(key, results)])


def open_calls(history: Any) -> list[dict[str, Any]]:
    """Return the tool calls at the end of a list of messages that have no result yet."""
    answered = set()
    for message in reversed(history) if isinstance(history, list) else ():
        if (call_id := field_of(message, "tool_call_id")) is None:
            is_reply = isinstance(message, AIMessage) or field_of(message, "role") == "assistant"
            calls = field_of(message, "tool_calls") if is_reply else None
            return [c for c in calls or () if isinstance(c, dict) and c.get("id") not in answered]
        answered.add(call_id)
    return []


def answer(call: dict[str, Any], text: str) -> Any:
    """Return an error as the result of `call`, in LangChain's form or OpenAI's as the call is."""
    if "function" in call:
        return {"role": "tool", "tool_call_id": call["id"], "content": text}
    return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error")


def _results_in(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for part in value:
            yield from _results_in(part)
    elif field_of(value, "tool_call_id") is not None:
        yield value


def field_of(thing: Any, name: str) -> Any:
    return thing.get(name) if isinstance(thing, dict) else getattr(thing, name, None)


def _appends(channel: Any, history: list[Any], results: list[Any]) -> bool:
    """Tell, by trying it on a copy, whether writing `results` would add them to `history`."""
    try:
        trial = channel.from_checkpoint(list(history))
        trial.update([results])
        return len(trial.get()) == len(history) + len(results)
    except Exception:  # The reducer is the user's, and may take something else.
        return False
