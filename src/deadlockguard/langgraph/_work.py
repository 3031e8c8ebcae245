"""Nodes, tasks and tools as work: what their fallbacks are given, and what they must return."""

from __future__ import annotations

import inspect
import json
from typing import TYPE_CHECKING, Any

from langchain_core.messages import BaseMessage, ToolCall, ToolMessage
from langgraph.constants import END
from langgraph.runtime import DEFAULT_RUNTIME
from langgraph.types import Command, Send

from deadlockguard._core.activity import here
from deadlockguard._core.work import Args, Kwargs, Work, endpoint_of
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import DEFAULT, SKIP, Policy
from deadlockguard._model.wording import for_model
from deadlockguard.errors import GuardError
from deadlockguard.langgraph import _compat
from deadlockguard.langgraph._location import Location
from deadlockguard.langgraph._open_calls import answer, field_of, open_calls

if TYPE_CHECKING:
    from langgraph.prebuilt import ToolNode


class GraphWork(Work):
    """Work at a location in a graph. `defaults` go between its own policy and the graph's.

    It is called with a `TaskContext`, its input and its config. `alias` is a second name for it.
    """

    shares_context = False

    def __init__(
        self,
        kind: str,
        location: Location,
        function: object,
        defaults: Policy = DEFAULT,
        alias: str | None = None,
    ) -> None:
        self.location, self.alias = location, alias
        endpoint = endpoint_of(function)
        own = location.own(endpoint, alias)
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
    #: This is true if the run ends here unless the node returns a `Command`.
    must_command = False
    #: This is true if it leads only back to the nodes that start it, as one that runs tools does.
    reports_back = False
    tools: ToolNode | None = None

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        _, state, config = args[:3]
        runtime = config["configurable"].get(_compat.RUNTIME, DEFAULT_RUNTIME)
        injected = {"runtime": runtime, "store": runtime.store, "writer": runtime.stream_writer}
        return (state,), {"config": config, **injected}

    def skipped(self, args: Args, incident: Incident) -> Any:
        state = args[1]
        if self.tools is not None and _compat.has(_compat.Capability.TOOLS):
            return _compat.answer_each(self.tools, state, lambda c: tool_message(None, c, incident))
        calls = open_calls(field_of(state, "messages")) if self.reports_back else []
        text = for_model(self.name, incident)
        return {"messages": [answer(call, text) for call in calls]} if calls else None

    def routed(self, worker: str | None, args: Args, incident: Incident) -> Any:
        return Command(goto=worker or END)

    def shaped(self, result: Any, args: Args, incident: Incident) -> Any:
        parts = result if isinstance(result, list | tuple) else [result]
        if self.must_command and not any(isinstance(part, Command | Send) for part in parts):
            raise GuardError(
                f"{self.name} routes by Command, so its fallback must return one, or the run would "
                f"end here. To end it, return Command(goto=END). The incident: {incident.headline}"
            )
        if not result:  # A provider rejects a history in which a tool call has no result.
            result = self.skipped(args, incident) or result
        args[0].withdraw(self.name)
        return super().shaped(result, args, incident)


class SubgraphWork(NodeWork):
    """A node that is a graph. The graph's policy moves its leaves, and need not move it too."""

    def _set_policy(self, policy: Policy) -> None:
        super()._set_policy(policy)
        self.moves = self.own.timeout is not None or self.own.idle_timeout is not None


class RouterWork(Work):
    """A router has its node's name and limits. Only its own decorator can give it a fallback."""

    shares_context = False

    def __init__(self, node: NodeWork, endpoint: Work | None) -> None:
        own = node.own.without("fallback", "retries")
        own = own if endpoint is None else endpoint.own.over(own)
        self.location = node.location
        self.has_own_time = endpoint is not None and endpoint.own.sets("timeout")
        super().__init__(
            node.name, "router", own, self.location.settings, routes=True, endpoint=endpoint
        )
        self.degrade = None  # Its node has had its turn.


def may_move(work: Work) -> bool:
    """Tell whether the core would move `work` to a worker, if it were called as sync code here."""
    caller = here()
    inherited = caller.run.inherited
    moves = (work if inherited is None else work.under(inherited)).moves or caller.run.bounded
    return moves and not work.policy.in_place and not caller.observes


def with_tool_timeout(own: Policy, limit: Any) -> Policy:
    """Return a tool's own policy with the `tool_timeout` in force, unless it has its own limit."""
    limit = own.tool_timeout if own.sets("tool_timeout") else limit
    if limit is None or own.sets("timeout"):
        return own
    return own.over(Policy(timeout=limit, fallback=SKIP))


class ToolWork(GraphWork):
    """A tool's input is the tool call, and it is also given the request."""

    def __init__(self, location: Location, tool: Any, defaults: Policy, limit: Any) -> None:
        function, alias = _compat.function_of(tool), _compat.mcp_name(tool)
        own = location.own(endpoint_of(function), alias)
        limited = with_tool_timeout(own, limit)
        super().__init__("tool", location, function, limited.over(defaults), alias)
        if limited is not own:
            self.limit_name = "tool_timeout"

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        _, call, _, request = args[:4]
        if not self.own.sets("fallback"):  # The whole graph's fallback is written for its state.
            return (request.state,), {}
        if self.endpoint is not None and self.policy.fallback is self.endpoint.own.fallback:
            return (), call["args"]
        return tool_input(self.policy.fallback, call["args"])

    def shaped(self, result: Any, args: Args, incident: Incident) -> Any:
        return super().shaped(tool_message(result, args[1], incident), args, incident)


def tool_input(fallback: Any, arguments: Kwargs) -> tuple[Args, Kwargs]:
    """Return a tool's arguments by name, and all together for a parameter that names none."""
    try:
        parameters = inspect.signature(fallback).parameters.values()
    except ValueError:  # It is a built-in.
        return (), {}
    required = {p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL}
    return (arguments,) if required - {*arguments, "incident"} else (), arguments


def tool_message(result: Any, call: ToolCall, incident: Incident) -> Any:
    """Turn a fallback's result into the answer to a call. An empty one says what happened."""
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
