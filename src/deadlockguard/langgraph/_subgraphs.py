"""Guards each graph that starts inside a guarded one.

A node's code can reach a graph in any way at all, and that graph is the user's: it may be running
unguarded elsewhere. So it is neither looked for nor changed. When it announces its start, that one
call is switched over to a copy with guarded nodes.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from types import FrameType
from typing import Any
from uuid import UUID

from deadlockguard._core.activity import Activity, active
from deadlockguard._core.work import Work
from deadlockguard.errors import Abandoned
from deadlockguard.langgraph import _compat, _dropped
from deadlockguard.langgraph._graph_run import GraphRun, Nodes
from deadlockguard.langgraph._location import location_of
from deadlockguard.langgraph._work import SubgraphWork

_adopted: dict[UUID, GraphRun] = {}


def adopt(run_id: UUID, graph: Any, stream: FrameType) -> None:
    from deadlockguard.langgraph._prepared import prepare  # whose nodes are what leads here

    caller = active.get()
    location = location_of(caller)
    if caller is None or location is None or type(graph.nodes) is Nodes:
        return
    prepared = prepare(graph, location)
    work = Work(graph.get_name(), "run", joins=True)
    # Code that streams a graph also runs between the chunks. It is not waiting for the graph all
    # that time, and its own clock stops only while one of the graph's nodes runs.
    if _compat.is_invoked(stream) or isinstance(caller.work, SubgraphWork):
        work.opens = location.settings
    root = Activity(work)
    root.run.settings, root.run.inherited = location.settings, caller.run.inherited
    if work.opens:
        root.__enter__().enter()
    else:
        root.open_untimed()
    once, _adopted[run_id] = prepared.open(graph, root)
    weakref.finalize(once, release, run_id)  # if a later handler raises, no end is announced
    _compat.run_instead(stream, once)


def release(run_id: UUID, *, finished: bool = False) -> None:
    graph_run = _adopted.pop(run_id, None)
    if graph_run is None:
        return
    if finished:
        _dropped.check_joins(graph_run)
    graph_run.close()
    root = graph_run.root
    root.leave()
    with suppress(Abandoned):
        root.__exit__(None, None, None)
    root.close()
