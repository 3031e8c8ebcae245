"""Reaches the classes that many graphs do without: models, tools and the `ToolNode`.

Importing them takes longer than importing all of the guard, so that is left to the program.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from deadlockguard._core.runtime import runtime
from deadlockguard._cpython.import_hook import ImportWatcher
from deadlockguard.langgraph._wrapping import wrap_method

Wrappers = Mapping[str, Callable[[Any], Any]]

_MODULES = {
    "BaseChatModel": "langchain_core.language_models.chat_models",
    "BaseLLM": "langchain_core.language_models.llms",
    "BaseTool": "langchain_core.tools.base",
    "PromptValue": "langchain_core.prompt_values",
    "RunnableWithFallbacks": "langchain_core.runnables.fallbacks",
    "StructuredTool": "langchain_core.tools.structured",
    "Tool": "langchain_core.tools.simple",
    "ToolNode": "langgraph.prebuilt.tool_node",
}


def find(name: str) -> Any:
    """Return the class, or None if the program has not imported it."""
    return getattr(sys.modules.get(_MODULES[name]), name, None)


def is_a(thing: object, name: str) -> bool:
    """Tell whether `thing` is of that class. No code of the user's runs, as a proxy's would."""
    return find(name) in type(thing).__mro__


def wrap(name: str, wrappers: Wrappers) -> None:
    """Wrap these methods of a class of LangChain's, now or as soon as it has been imported."""
    awaited = runtime.part(_Awaited)
    awaited.wrappers[name] = wrappers
    if find(name) is None and _MODULES[name] in sys.modules:
        import_module(_MODULES[name])  # Another thread is importing it, perhaps unwatched.
    _wrap_if_imported(name, wrappers)


class _Awaited:
    def __init__(self) -> None:
        self.wrappers: dict[str, Wrappers] = {}
        ImportWatcher(["langchain_core"], self._after_import)

    def _after_import(self) -> None:
        for name, wrappers in self.wrappers.copy().items():
            _wrap_if_imported(name, wrappers)


def _wrap_if_imported(name: str, wrappers: Wrappers) -> None:
    if (owner := find(name)) is not None:
        for method, around in wrappers.items():
            wrap_method(owner, method, around)
