"""Calls a function that makes a graph, crew or Flow, in each way that LangGraph's server would."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, get_type_hints

from deadlockguard._cli.check.subject import BadTarget

_RUNTIME_TYPES = ("ServerRuntime", "_ExecutionRuntime", "_ReadRuntime")


def _server_runtime() -> object:
    """Return the `ServerRuntime` that a factory gets when a graph is only looked at."""
    from langgraph.store.memory import InMemoryStore

    fields: dict[str, Any] = {"access_context": "assistants.read", "store": InMemoryStore()}
    try:
        from langgraph_sdk.runtime import _ReadRuntime
    except ImportError:  # Older releases of the SDK have no such class.
        return SimpleNamespace(**fields, user=None, execution_runtime=None)
    return _ReadRuntime(**fields)


def call_factory(factory: Callable[..., Any], name: str, is_served: bool) -> object:
    """The server takes any parameter that is not its runtime for a config, whatever its name."""
    hints = {}
    with suppress(Exception):  # The names may be imported only for type checkers.
        hints = get_type_hints(factory)
    arguments: dict[str, object] = {}
    needed = []
    for parameter in inspect.signature(factory).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        annotation = f"{parameter.annotation} {hints.get(parameter.name)}"
        is_required = parameter.default is parameter.empty
        is_config = "RunnableConfig" in annotation or parameter.name in ("config", "cfg")
        if any(kind in annotation for kind in _RUNTIME_TYPES):
            arguments[parameter.name] = _server_runtime()
        elif is_required or (is_served and is_config):
            arguments[parameter.name] = {"configurable": {}}
            needed.append((parameter.name, is_served or is_config or "conf" in parameter.name))
    if len(needed) > 1 or not all(is_given for _, is_given in needed):
        raise BadTarget(
            f"{name} needs {', '.join(wanted for wanted, _ in needed)}. Name a function that needs "
            "only a config, a ServerRuntime or both."
        )
    return _result_of(factory(**arguments))


def _result_of(made: Any) -> object:
    if inspect.isawaitable(made) or hasattr(made, "__aenter__"):
        import asyncio

        return asyncio.run(_awaited(made))
    if hasattr(made, "__enter__"):
        with made as app:
            return app
    return made


async def _awaited(made: Any) -> object:
    if inspect.isawaitable(made):
        return await made
    async with made as app:
        return app
