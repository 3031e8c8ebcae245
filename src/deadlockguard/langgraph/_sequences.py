"""Pays for the guard by sparing a node's sequence of steps the work that nobody can see.

LangGraph runs a node as its code, steps that write the result, and a step for each router. It sets
up tracing for each step, even for those that are never traced.
"""

from __future__ import annotations

import copy
from contextvars import copy_context
from functools import partial
from itertools import takewhile
from typing import Any

from langchain_core.runnables import Runnable

from deadlockguard._core.activity import active, here
from deadlockguard.langgraph import _compat, _tracing
from deadlockguard.langgraph._nodes import GuardedNode
from deadlockguard.langgraph._visits import Config, TaskContext, perform
from deadlockguard.langgraph._works import NodeWork, SubgraphWork


def shorten(sequence: Any, code: GuardedNode, channels: dict[str, Any]) -> None:
    """Have `code`, which is the first step of `sequence`, do the later ones where it can."""
    if sequence is None:
        return
    _compat.start_with(sequence, _tracing.start, _tracing.astart)
    writes: list[Any] = list(takewhile(bool, map(_compat.write_of, sequence.steps[1:])))
    rest = sequence.steps[1 + len(writes) :]
    if not rest:
        sequence.steps, code.writes = [code], writes
    elif len(rest) == 1 and _can_route_inside(code.work, rest[0], channels):
        short = copy.copy(sequence)
        short.steps = [_RoutedNode(code, writes, rest[0])]
        sequence.invoke = partial(_invoke, copy.copy(sequence), short)


def _can_route_inside(node: NodeWork, writer: Any, channels: dict[str, Any]) -> bool:
    """Whether a router has just its node's limits, and none of the user's code changes thread."""
    branch = _compat.branch_of(writer)
    if branch is None or isinstance(node, SubgraphWork):
        return False
    router = branch.path.work
    if router.endpoint is not None or router.policy.retries or router.moves != node.moves:
        return False
    homes = (str(getattr(each, "__module__", "")) for each in _compat.readers_of(writer, channels))
    return all(home == "_operator" or home.startswith("langgraph.") for home in homes)


def _invoke(whole: Any, short: Any, input: Any, config: Config) -> Any:
    # A handler expects to hear of a router on the thread on which it heard of the node.
    return (whole if _tracing.is_heard(config) else short).invoke(input, config)


class _RoutedNode(Runnable[Any, Any]):
    """A node's code and its router in one activity, which saves a handover to a worker."""

    def __init__(self, code: GuardedNode, writes: list[Any], route: Any) -> None:
        self.code, self.route = copy.copy(code), route
        self.code.writes = writes  # on a copy, since a traced call leaves them to the later steps
        self.tag = f"seq:step:{len(writes) + 2}"  # the router's, had no step been left out
        self.plain_route = _compat.with_path(route, _compat.branch_of(route).path.plain)

    def invoke(self, input: Any, config: Config = None, **kwargs: Any) -> Any:
        onward = _Onward(self, config)
        return self.code.run(input, config, onward.inside, onward.after)


class _Onward:
    """What follows the code in one call of a routed node."""

    __slots__ = ("_config", "_context", "_is_done", "_node")

    def __init__(self, node: _RoutedNode, config: Config) -> None:
        self._node, self._is_done = node, False
        # Taken now, since the router must not see what the code does to either.
        self._context = copy_context()
        callbacks = config["callbacks"].copy()
        callbacks.tags = [*callbacks.inheritable_tags, node.tag]
        self._config = {**config, "callbacks": callbacks}

    def inside(self, visit: TaskContext, *inputs: Any) -> Any:
        result, activity = perform(visit, *inputs), here()
        if not activity.commit():
            return result
        self._is_done = True
        self._context.run(active.set, activity)
        return self._go_on(visit, result, self._node.plain_route)

    def after(self, visit: TaskContext, result: Any, config: Config) -> Any:
        return result if self._is_done else self._go_on(visit, result, self._node.route)

    def _go_on(self, visit: TaskContext, result: Any, route: Any) -> Any:
        self._node.code.hand_on(visit, result, self._config)
        return self._context.run(route.invoke, result, self._config)
