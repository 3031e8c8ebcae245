"""What the guard keeps for one LangGraph task, and shares with that task's routers and tools."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from langchain_core.messages import RemoveMessage
from langgraph.graph.message import push_message

from deadlockguard._core.activity import Activity, check_fence, heartbeat
from deadlockguard._model.durations import NEVER
from deadlockguard.langgraph import _compat, _interrupts
from deadlockguard.langgraph._compat import Capability
from deadlockguard.langgraph._graph_run import current_graph_run

Config = Any
#: A task's context is kept under this key of its `config["configurable"]`.
_KEY = "__deadlockguard_task"


class TaskContext:
    """It is made as LangGraph starts a task. `submit` takes over the `@task`s that it calls."""

    __slots__ = (
        *("call", "graph_run", "step", "task_id"),
        *("incident", "turn", "waited", "time_left", "lap", "_outer", "_streamed"),
    )

    def __init__(self, config: Config, submit: Callable[..., Any]) -> None:
        conf = config["configurable"]
        self.graph_run = graph_run = current_graph_run()
        self.step: int = config["metadata"]["langgraph_step"]
        self.task_id = _task_id(conf)
        incidents = graph_run.root.run.incidents
        self.incident = incidents[-1] if incidents else None
        #: The `@task`s that it submits with no wait between them share a turn.
        self.turn, self.waited = 0, False
        #: Its routers get only what the node's code has left of its timeout.
        self.time_left = NEVER
        #: Their model calls belong to the loop detector's record of that code.
        self.lap: Any = None
        #: This is the task around its graph, or its own attempt before LangGraph retried it.
        self._outer: TaskContext | None = conf.get(_KEY)
        #: These are the ids of the replies that have been streamed from inside it.
        self._streamed: tuple[str, ...] = ()
        #: This is LangGraph's own function that starts a `@task`.
        self.call: Any = conf.get(_compat.CALL)
        if self._outer is not None and getattr(self.call, "func", None) is submit:
            self.call = self.call.args[0].call  # LangGraph is retrying the task.
        if self.call is not None and graph_run.prepared.guards_tasks:
            conf[_compat.CALL] = partial(submit, self)
        runner = _compat.runner_of(self.call)
        if graph_run.runner is not None or self._meets(runner):
            graph_run.runner = runner
        _watch_outputs(conf)
        _compat.count_questions(conf)
        conf[_KEY] = self

    def _meets(self, runner: _compat.Runner | None) -> bool:
        """Do what the first task of a run must do. Return whether its runner can be read."""
        if self.call is None:
            _compat.warn_of(Capability.TASKS)
        if runner is None or not _compat.is_readable(runner):
            _compat.warn_of(Capability.SCHEDULER)
            return False
        self.graph_run.unsaved = _interrupts.notes_of_answers(runner, self.graph_run)
        if shared := _compat.runtime_of(runner):  # The tasks of later steps get copies of it.
            _count_writes(shared)
        return True

    def end(self) -> None:
        """Note that the task's code and its recovery are over."""
        graph_run = self.graph_run
        graph_run.running.pop(self.task_id, None)
        incidents = graph_run.root.run.incidents
        if incidents and incidents[-1] is not self.incident and graph_run.runner:
            _compat.uncache(graph_run.runner, self.task_id)  # A fallback may have had a part in it.

    def note_streamed(self, message_id: str) -> None:
        self._streamed += (message_id,)
        if self._outer is not None:
            self._outer.note_streamed(message_id)

    def withdraw(self, name: str, ids: Collection[str] | None = None) -> None:
        """Take back these streamed replies, or all of them, since something else will follow.

        The `messages` stream gets a `RemoveMessage` for each, before the new text begins.
        """
        given_up = [each for each in self._streamed if ids is None or each in ids]
        if not given_up:
            return
        self._streamed = tuple(each for each in self._streamed if each not in given_up)
        logging.getLogger("deadlockguard").warning(
            "%s had already streamed text that is now given up, so its stream may repeat itself. "
            "A RemoveMessage in the messages stream names each message to discard.",
            name,
        )
        with suppress(RuntimeError):  # On Python 3.10, LangGraph cannot do this in an async node.
            for each in given_up:
                push_message(RemoveMessage(each), state_key=None)

    def fell_back(self, name: str) -> None:
        self.graph_run.fallen[name], self.time_left = self.step, NEVER

    def answered(self, activity: Activity) -> None:
        """Let a real result in a later step take the place of a fallback's."""
        if self.graph_run.fallen.get(activity.name, self.step) != self.step:
            self.graph_run.fallen.pop(activity.name, None)
            activity.run.forget_fallback(activity.name)


def task_of(config: Config) -> TaskContext | None:
    """Return the context of the task that `config` belongs to, if that has been made."""
    conf = config.get("configurable", {})
    task: TaskContext | None = conf.get(_KEY)
    return task if task is not None and task.task_id == _task_id(conf) else None


def _task_id(conf: _compat.Conf) -> str:
    return conf.get("checkpoint_ns", "").rpartition(":")[2]  # type: ignore[no-any-return]


def _watch_outputs(conf: _compat.Conf) -> None:
    """Count what a task streams as progress, and drop what it writes once it has been stopped."""
    send, runtime = conf.get(_compat.SEND), conf.get(_compat.RUNTIME)
    if send is None or runtime is None:
        return _compat.warn_of(Capability.CHANNELS)
    conf[_compat.SEND] = partial(_if_not_fenced, send)
    if type(getattr(runtime, "stream_writer", None)) is not _AsProgress:
        _count_writes(runtime)


def _count_writes(runtime: object) -> None:
    """LangGraph makes a runtime for each run and each task, so the user's own is not changed."""
    for name in ("stream_writer", "heartbeat"):
        if (function := getattr(runtime, name, None)) and type(function) is not _AsProgress:
            object.__setattr__(runtime, name, _AsProgress(function))


def _if_not_fenced(function: Callable[[Any], Any], value: Any) -> Any:
    check_fence()
    return function(value)


class _AsProgress(partial[Any]):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        heartbeat()
        return self.func(*args, **kwargs)
