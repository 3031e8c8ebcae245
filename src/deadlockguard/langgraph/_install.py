"""Wraps the public methods through which every graph runs, once for the whole process.

One mechanism thus serves a graph that was given to `guard`, every graph under `install`, and a
subgraph, however a node's code came by it. No graph's class is swapped, and a graph that is none of
these three runs straight through the wrappers.

This module is imported while a program starts, so it loads nothing that only a run needs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from langgraph.pregel import Pregel

from deadlockguard._api.exports import adapter
from deadlockguard._core.relaying import relaying
from deadlockguard._core.runtime import runtime
from deadlockguard.langgraph._wrapping import GUARD, unguarded_copy, wrap_method

if TYPE_CHECKING:
    from deadlockguard._core.settings import Settings


class Installed:
    """What `install` has given to the graphs of this process."""

    def __init__(self) -> None:
        self.before_run: Callable[[], None] = lambda: None
        self.settings: Callable[[], Settings | None] = lambda: None
        #: A child that is forked in the middle of an import could never finish it.
        self.importing = threading.RLock()
        self.before_fork, self.after_fork = self.importing.acquire, self.importing.release


def wrap_entry_points(before_run: Callable[[], None]) -> None:
    """Have `before_run` called as each graph starts, in time for it to call `install`."""
    runtime.part(Installed).before_run = before_run
    _wrap_methods()


def install(settings_for: Callable[[], Settings | None]) -> None:
    """Guard every graph that runs from now on, with the settings that `settings_for` gives then."""
    runtime.part(Installed).settings = settings_for
    wrap_graphs()


def wrap_graphs() -> None:
    from deadlockguard._api import wiring

    wiring.connect()
    _wrap_methods()


def _wrap_methods() -> None:
    for method in (invoke, ainvoke, stream, astream, copy):
        wrap_method(Pregel, method.__name__, method)


def _start(graph: Any) -> Any:
    installed = runtime.part(Installed)
    installed.before_run()
    return _start_module().start_of(graph, installed.settings())


@cache
def _start_module() -> Any:
    with runtime.part(Installed).importing:
        return adapter("langgraph", "_start")


def invoke(original: Any) -> Any:
    def invoke(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (start := _start(self)) is None:
            return original(self, *args, **kwargs)
        from deadlockguard._core.calls import call

        return call(start.work, partial(start.invoke, original), args, kwargs)

    return invoke


def ainvoke(original: Any) -> Any:
    async def ainvoke(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (start := _start(self)) is None:
            return await original(self, *args, **kwargs)
        from deadlockguard._core.calls import acall

        return await acall(start.work, partial(start.ainvoke, original), args, kwargs)

    return ainvoke


def stream(original: Any) -> Any:
    def stream(self: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        if (start := _start(self)) is None:
            yield from original(self, *args, **kwargs)
        else:
            from deadlockguard._core.generators import iterate

            yield from iterate(start.work, partial(start.stream, original), args, kwargs)

    return stream


def astream(original: Any) -> Any:
    @relaying
    @contextmanager
    def astream(self: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        if (start := _start(self)) is None:
            yield original(self, *args, **kwargs)
        else:
            from deadlockguard._core.generators import aiterate

            yield aiterate(start.work, partial(start.astream, original), args, kwargs)

    return astream


def copy(original: Any) -> Any:
    def copy(self: Any, *args: Any, **kwargs: Any) -> Any:
        if GUARD not in vars(self):
            return original(self, *args, **kwargs)
        # LangGraph passes every attribute to the constructor, which does not know ours.
        other = original(unguarded_copy(self), *args, **kwargs)
        vars(other)[GUARD] = vars(self)[GUARD]
        return other

    return copy
