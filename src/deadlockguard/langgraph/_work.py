"""Nodes, tasks and tools as work: what their fallbacks are given, and what they must return."""

from __future__ import annotations

import inspect
import json
from typing import Any

from langchain_core.messages import BaseMessage, ToolCall, ToolMessage
from langgraph.constants import END
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send

from deadlockguard._core.work import Args, Kwargs, Work, endpoint_of
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import DEFAULT, Policy
from deadlockguard._model.wording import for_model
from deadlockguard.errors import GuardError
from deadlockguard.langgraph import _compat
from deadlockguard.langgraph._location import Location


class GraphWork(Work):
    """Work at a place in a graph. `defaults` go between its own policy and the graph's.

    It is called with a `TaskContext`, its input and its config.
    """

    shares_context = False

    def __init__(
        self, kind: str, location: Location, function: object, defaults: Policy = DEFAULT
    ) -> None:
        self.location = location
        endpoint = endpoint_of(function)
        own = location.own(endpoint)
        own = own if defaults is DEFAULT else own.over(defaults)
        name = location.path[-1]
        super().__init__(
            name, kind, own, location.settings, routes=location.routes, endpoint=endpoint
        )

    def shaped(self, result: Any, args: Args, incident: Incident) -> Any:
        args[0].fell_back(self.name)
        return result


class TaskWork(GraphWork):
    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        positional, keywords = args[1]
        return positional, keywords


class NodeWork(GraphWork):
    #: Whether the run ends here unless the node returns a `Command`.
    must_command = False
    tools: ToolNode | None = None

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        _, state, config = args[:3]
        runtime = config["configurable"][_compat.RUNTIME]
        injected = {"runtime": runtime, "store": runtime.store, "writer": runtime.stream_writer}
        return (state,), {"config": config, **injected}

    def skipped(self, args: Args, incident: Incident) -> Any:
        if self.tools is None:
            return None
        return _compat.answer_each(self.tools, args[1], lambda c: tool_message(None, c, incident))

    def routed(self, worker: str | None, args: Args, incident: Incident) -> Any:
        return Command(goto=worker or END)

    def shaped(self, result: Any, args: Args, incident: Incident) -> Any:
        parts = result if isinstance(result, list | tuple) else [result]
        if self.must_command and not any(isinstance(part, Command | Send) for part in parts):
            raise GuardError(
                f"{self.name} routes by Command, so its fallback must return one, or the run would "
                f"end here. To end it, return Command(goto=END). The incident: {incident.headline}"
            )
        if self.tools is not None and not result:  # calls left unanswered are made again for ever
            result = self.skipped(args, incident)
        return super().shaped(result, args, incident)


class SubgraphWork(NodeWork):
    """A node that is a graph. The graph's policy moves its leaves, and need not move it too."""

    def _set_policy(self, policy: Policy) -> None:
        super()._set_policy(policy)
        self.moves = self.own.timeout is not None or self.own.idle_timeout is not None


class RouterWork(Work):
    """It has its node's name and limits. Only its own decorator can give it a fallback."""

    shares_context = False

    def __init__(self, node: NodeWork, endpoint: Work | None) -> None:
        own = node.own.without("fallback", "retries")
        own = own if endpoint is None else endpoint.own.over(own)
        self.location = node.location
        self.has_own_time = endpoint is not None and endpoint.own.sets("timeout")
        super().__init__(
            node.name, "router", own, self.location.settings, routes=True, endpoint=endpoint
        )
        self.degrade = None  # its node has had its turn


class ToolWork(GraphWork):
    """Its input is the tool call, and it is also given the request."""

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        _, call, _, request = args[:4]
        if not self.own.sets("fallback"):  # the whole graph's fallback is written for its state
            return (request.state,), {}
        if self.endpoint is not None and self.policy.fallback is self.endpoint.own.fallback:
            return (), call["args"]
        return tool_input(self.policy.fallback, call)

    def shaped(self, result: Any, args: Args, incident: Incident) -> Any:
        return super().shaped(tool_message(result, args[1], incident), args, incident)


def tool_input(fallback: Any, call: ToolCall) -> tuple[Args, Kwargs]:
    """A tool's arguments by name, and all of them together for a parameter that names none."""
    arguments = call["args"]
    try:
        parameters = inspect.signature(fallback).parameters.values()
    except ValueError:  # a built-in
        return (), {}
    required = {p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL}
    return (arguments,) if required - {*arguments, "incident"} else (), arguments


def tool_message(result: Any, call: ToolCall, incident: Incident) -> Any:
    """What a fallback gave, as the answer to a tool call. Nothing at all says what happened."""
    about: dict[str, Any] = {"name": call["name"], "tool_call_id": call["id"]}
    if isinstance(result, dict) and isinstance(result.get("messages"), list) and result["messages"]:
        last = result["messages"][-1]
        result = last if isinstance(last, BaseMessage) else result
    if isinstance(result, Command):
        return result
    if isinstance(result, ToolMessage):
        return result.model_copy(update=about)
    if isinstance(result, BaseMessage):
        return ToolMessage(result.content, **about)
    if result is None or result == {}:
        text = for_model(call["name"], incident)
        return ToolMessage(text, status="error", **about)
    text = (
        result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    )
    return ToolMessage(text, **about)
