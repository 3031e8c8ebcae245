"""`guard`: hands a graph, crew or Flow to its framework's adapter."""

from __future__ import annotations

from typing import TypeVar
from weakref import WeakValueDictionary

from typing_extensions import Unpack

from deadlockguard._api.exports import adapter
from deadlockguard._core.runtime import runtime
from deadlockguard._core.settings import GuardFields, Settings
from deadlockguard._model.frameworks import framework_of
from deadlockguard._model.text import kind_of

App = TypeVar("App")


class SwitchedOff:
    """The graphs that `guard` has returned as they were, which `resume_overdue` must accept.

    Each is known by its checkpointer, because the copies that `with_config` makes share that.
    """

    def __init__(self) -> None:
        self._checkpointers: WeakValueDictionary[int, object] = WeakValueDictionary()

    def add(self, graph: object) -> None:
        if not isinstance(saver := getattr(graph, "checkpointer", None), bool | None):
            self._checkpointers[id(saver)] = saver

    def __contains__(self, graph: object) -> bool:
        return id(getattr(graph, "checkpointer", None)) in self._checkpointers


def guard(app: App, /, **settings: Unpack[GuardFields]) -> App:
    """Validate a compiled graph, a Crew, an Agent or a Flow instance, and return it guarded.

    A graph is copied, and the others are guarded in place. The keywords are those of `Policy`,
    for the whole of it, and `per`, `run_timeout`, `max_steps`, `on_incident`, `acyclic`, `allow`,
    `degrade` and `semantic`. With the mode off, `app` is returned as it is.
    """
    checked = Settings(**settings)
    framework = framework_of(app)
    if framework is None:
        raise TypeError(
            f"guard() cannot guard {kind_of(app)}. It takes a compiled LangGraph "
            "graph, or a CrewAI Crew, Agent or Flow instance. For a function, use @agent_endpoint."
        )
    if runtime.forced_mode == "off" or (checked.mode == "off" and runtime.installed is None):
        if framework == "langgraph":
            runtime.part(SwitchedOff).add(app)
        return app
    guarded: App = adapter(framework, "_guarding").guard(app, checked)
    return guarded
