"""Guards each graph that starts inside a guarded one.

A node's code can reach a graph in any way at all, and that graph is the user's: it may be running
unguarded elsewhere. So it is neither looked for nor changed. When it announces its start, that one
call is switched over to a copy with guarded nodes.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from threading import get_ident
from types import FrameType
from typing import Any
from uuid import UUID

from deadlockguard._core.activity import Activity, active
from deadlockguard._core.work import Work
from deadlockguard._cpython.thread_or_task import current_thread_or_task
from deadlockguard.errors import Abandoned
from deadlockguard.langgraph import _compat, _dropped
from deadlockguard.langgraph._schedule import Nodes, Schedule
from deadlockguard.langgraph._scopes import scope_around
from deadlockguard.langgraph._works import SubgraphWork

_adopted: dict[UUID, Schedule] = {}


def adopt(run_id: UUID, graph: Any, stream: FrameType) -> None:
    from deadlockguard.langgraph._levels import level_of  # whose nodes are what leads here

    caller = active.get()
    scope = scope_around(caller)
    if caller is None or scope is None or type(graph.nodes) is Nodes:
        return
    level = level_of(graph, scope)
    work = Work(graph.get_name(), "run", joins=True)
    # Code that streams a graph also runs between the chunks. It is not waiting for the graph all
    # that time, and its own clock stops only while one of the graph's nodes runs.
    if _compat.is_invoked(stream) or isinstance(caller.work, SubgraphWork):
        work.opens = scope.settings
    root = Activity(work)
    root.run.settings, root.run.lent = scope.settings, caller.run.lent
    if work.opens:
        root.__enter__().enter()
    else:
        root.join()
        root.fenced, root.caller = caller.fenced, current_thread_or_task()
        root.thread = get_ident()
    once, _adopted[run_id] = level.open(graph, root)
    weakref.finalize(once, release, run_id)  # if a later handler raises, no end is announced
    _compat.run_instead(stream, once)


def release(run_id: UUID, *, finished: bool = False) -> None:
    schedule = _adopted.pop(run_id, None)
    if schedule is None:
        return
    if finished:
        _dropped.check_joins(schedule)
    schedule.close()
    root = schedule.root
    root.leave()
    with suppress(Abandoned):
        root.__exit__(None, None, None)
    root.close()
