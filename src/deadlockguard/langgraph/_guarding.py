"""`guard` for a compiled graph.

The guarded graph keeps the original's nodes, so drawing it and reading or editing its state are as
they were. Only a run differs: it goes to a short-lived copy whose nodes are guarded.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from types import new_class
from typing import Any

from deadlockguard._api.validation import enforce
from deadlockguard._core.activity import here
from deadlockguard._core.calls import acall, call
from deadlockguard._core.generators import aiterate, iterate, relaying
from deadlockguard._core.settings import Settings
from deadlockguard._core.work import Work, run_work
from deadlockguard._model.text import kind_of
from deadlockguard.langgraph import _compat, _dropped, _outline
from deadlockguard.langgraph._location import Location, keys_of, location_of
from deadlockguard.langgraph._outline import GUARD
from deadlockguard.langgraph._prepared import prepare
from deadlockguard.langgraph._topology_code import is_graph


def guard(app: Any, settings: Settings) -> Any:
    if not is_graph(app):
        raise TypeError(
            f"guard() takes a compiled graph, and this is {kind_of(app)}. For a builder, call "
            "compile() first, or use deadlockguard.langgraph.GuardedStateGraph."
        )
    _compat.check()
    if earlier := getattr(app, GUARD, None):
        settings = settings.over(earlier.settings)
    enforce(app, acyclic=settings.acyclic, allow=settings.allow)
    kind: Any = type(app)
    guarded: Any = object.__new__(kind if earlier else _guarded_class(kind))
    location = Location((settings,))
    vars(guarded).update(vars(app), **{GUARD: location})
    if settings.per:
        settings.check_per(
            k for place in _outline.entries(guarded, location) for k in keys_of(place.path)
        )
    prepare(guarded, location)  # so that a policy that does not fit is refused now
    return guarded


@cache
def _guarded_class(plain: Any) -> type:
    """A subclass under the same name. Every other way to run a graph leads to these four."""

    def invoke(self: Any, *args: Any, **kwargs: Any) -> Any:
        return call(_work(self), partial(_invoke, self, plain), args, kwargs)

    async def ainvoke(self: Any, *args: Any, **kwargs: Any) -> Any:
        return await acall(_work(self), partial(_ainvoke, self, plain), args, kwargs)

    def stream(self: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from iterate(_work(self), partial(_stream, self, plain), args, kwargs)

    def astream(self: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        return aiterate(_work(self), partial(_astream, self, plain), args, kwargs)

    def copy(self: Any, *args: Any, **kwargs: Any) -> Any:
        attributes = {name: value for name, value in vars(self).items() if name != GUARD}
        original = object.__new__(plain)
        vars(original).update(attributes)
        other = original.copy(*args, **kwargs)
        other.__class__ = type(self)
        setattr(other, GUARD, getattr(self, GUARD))
        return other

    methods = (invoke, ainvoke, stream, astream, copy)
    members = {m.__name__: wraps(getattr(plain, m.__name__))(m) for m in methods}
    names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__}
    return new_class(plain.__name__, (plain,), exec_body=lambda body: body.update(members | names))


def _work(graph: Any) -> Work:
    return run_work(graph.get_name(), getattr(graph, GUARD).settings)


@contextmanager
def _opened(graph: Any, plain: type) -> Iterator[Any]:
    root = here()
    location: Location = getattr(graph, GUARD)
    if outer := location_of(root):
        location = outer.under(location.settings)
    once, graph_run = prepare(graph, location).open(graph, root, plain)
    try:
        yield once
        _dropped.check_joins(graph_run)
    finally:
        graph_run.close()


def _invoke(graph: Any, plain: type, /, *args: Any, **kwargs: Any) -> Any:
    with _opened(graph, plain) as once:
        return once.invoke(*args, **kwargs)


async def _ainvoke(graph: Any, plain: type, /, *args: Any, **kwargs: Any) -> Any:
    with _opened(graph, plain) as once:
        return await once.ainvoke(*args, **kwargs)


def _stream(graph: Any, plain: type, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    with _opened(graph, plain) as once:
        yield from once.stream(*args, **kwargs)


@relaying
@contextmanager
def _astream(graph: Any, plain: type, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    with _opened(graph, plain) as once:
        yield once.astream(*args, **kwargs)
