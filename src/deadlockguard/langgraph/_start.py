"""Decides whether a graph that is starting is guarded, and if so runs a guarded copy of it.

The graph itself is never changed, because it is the user's and may be running unguarded elsewhere.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphRecursionError
from langgraph.types import Command

from deadlockguard._core import stopping
from deadlockguard._core.activity import Activity, current, here
from deadlockguard._core.durations import identity_of
from deadlockguard._core.relaying import relaying
from deadlockguard._core.runtime import runtime
from deadlockguard._core.settings import Settings
from deadlockguard._core.work import Args, Kwargs, Work, run_work
from deadlockguard._loops import live
from deadlockguard._model.incident import Incident
from deadlockguard.errors import Abandoned, DeadlockError
from deadlockguard.langgraph import _checkpoints, _compat, _direct_tools, _dropped, _models, _remote
from deadlockguard.langgraph._graph_run import GraphRun, Nodes
from deadlockguard.langgraph._identity import UNNAMED
from deadlockguard.langgraph._location import Location, location_of
from deadlockguard.langgraph._prepared import PreparedGraph, prepare
from deadlockguard.langgraph._tasks import without_incidents
from deadlockguard.langgraph._wrapping import GUARD, unguarded_copy


def start_of(graph: Any, installed: Settings | None) -> Start | None:
    """Return None if `graph` is to run as it is."""
    if type(graph.nodes) is Nodes:  # This is the guarded copy, whose `invoke` calls its `stream`.
        return None
    caller, own = current(), vars(graph).get(GUARD)
    if outer := location_of(caller):
        if own is None:
            return Start(graph, prepare(graph, outer), _subgraph_work(graph, outer))
        location = outer.under(own.settings)
    elif own is None and installed is None:
        return None
    else:
        location = outermost_location(own, installed, caller)
    settings = location.settings
    if settings.mode == "off":
        return None
    prepared = prepare(graph, location, validate=own is None)
    return Start(graph, prepared, run_work(graph.get_name(), settings), own)


def _subgraph_work(graph: Any, location: Location) -> Work:
    work = Work(graph.get_name(), "run", joins=True)
    work.opens = location.settings
    return work


class _InstalledLocations:
    """The outermost locations of graphs with no guard of their own."""

    def __init__(self) -> None:
        #: A graph inside other guarded work takes its limits from that work.
        self.inheriting = Location((Settings(),))
        self.latest = self.inheriting


def outermost_location(
    own: Location | None, installed: Settings | None, caller: Activity | None
) -> Any:
    if installed is None:
        return own
    locations = runtime.part(_InstalledLocations)
    if caller is not None and any(run.settings for run in caller.run.lineage()):
        return own or locations.inheriting
    if own is not None:
        if (both := own.prepared.get(installed)) is None:
            settings = own.settings.over(installed)
            both = own.prepared[installed] = Location((settings,), matched=own.matched)
        return both
    if (latest := locations.latest).settings is not installed:
        latest = locations.latest = Location((installed,))
    return latest


class Start:
    """One guarded call of a graph. Its methods run inside the activity of `work`."""

    def __init__(
        self, graph: Any, prepared: PreparedGraph, work: Work, own: Location | None = None
    ) -> None:
        self._graph, self._prepared, self.work, self._own = graph, prepared, work, own
        work.title = None if work.name == UNNAMED else work.name
        work.identity = identity_of(work.title) if work.title else prepared.identity
        _models.wrap_models()
        _direct_tools.wrap_tools()
        _remote.wrap_clients()

    def invoke(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._copy(args, kwargs) as graph:
            _check_pool(graph, args, kwargs)
            return original(graph, *args, **kwargs)

    async def ainvoke(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._copy(args, kwargs) as graph:
            return await original(graph, *args, **kwargs)

    def stream(self, original: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with self._copy(args, kwargs) as graph:
            _check_pool(graph, args, kwargs)
            yield from original(graph, *args, **kwargs)

    @relaying
    @contextmanager
    def astream(self, original: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with self._copy(args, kwargs) as graph:
            yield original(graph, *args, **kwargs)

    @contextmanager
    def _copy(self, args: Args, kwargs: Kwargs) -> Iterator[Any]:
        """Yield a copy of the graph with guarded nodes, to be run once."""
        root, graph = here(), unguarded_copy(self._graph)
        input = args[0] if args else kwargs.get("input")
        graph_run = GraphRun(self._prepared, root, input is None or isinstance(input, Command))
        _label(root, _configs(graph, args, kwargs))
        graph.nodes = Nodes(self._prepared.nodes)
        graph.retry_policy = without_incidents(graph.retry_policy)
        _checkpoints.watch(graph, self._graph, graph_run)
        try:
            yield graph
        except GraphRecursionError:
            live.cut_off(root, "recursion_limit")
            raise
        else:
            _dropped.check_joins(graph_run)
            if self._own is not None and self._own.settings.per:
                _report_unmatched(self._own, self._prepared.location)
        finally:
            graph_run.close()


def _configs(graph: Any, args: Args, kwargs: Kwargs) -> list[Any]:
    """Return the configs that LangGraph merges for a run. A later one wins."""
    given = args[1] if len(args) > 1 else kwargs.get("config")
    return [config for config in (var_child_runnable_config.get(), graph.config, given) if config]


def _check_pool(graph: Any, args: Args, kwargs: Kwargs) -> None:
    """Stop a sync run whose only thread would be taken by its own stream, before any node."""
    if not _compat.stream_takes_a_slot(graph, kwargs) or not args or args[0] is None:
        return
    sizes = [each.get("max_concurrency") for each in _configs(graph, args, kwargs)]
    if next(filter(None, reversed(sizes)), None) != 1:
        return
    root = here()
    incident = Incident(
        "deadlock",
        [root.name, "max_concurrency", "its stream", root.name],
        victim=root.name,
        resources=["max_concurrency"],
        fix="the stream holds the only slot. Set max_concurrency above 1, or use langgraph 1.3.",
    )
    if stopping.stop(root, DeadlockError(incident)):
        raise Abandoned


def _label(root: Activity, configs: list[Any]) -> None:
    """Tie the run's incidents to a conversation."""
    found = {"graph": root.work.title or root.work.identity}
    for source in configs:
        for fields in (source, source.get("configurable") or {}):
            found |= {key: str(fields[key]) for key in ("thread_id", "run_id") if fields.get(key)}
    root.run.labels = found | dict(root.run.labels)


def _report_unmatched(own: Location, here: Location) -> None:
    for key in own.settings.per.keys() - own.matched - here.matched:
        _warn_of_key(key)


@cache
def _warn_of_key(key: object) -> None:
    logging.getLogger("deadlockguard").warning(
        "per has the key %r, which matched no node, task or tool in a whole run.", key
    )
