"""Makes each read and write of a run's checkpointer an activity, so it is named and bounded."""

from __future__ import annotations

import uuid
from functools import wraps
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver

from deadlockguard._core.calls import acall, call
from deadlockguard._core.work import Args, Work
from deadlockguard.langgraph import _compat
from deadlockguard.langgraph._graph_run import FALLBACKS, GraphRun

_READS = ("get_tuple", "get_delta_channel_history", "get_transcript")
_WRITES = ("put", "put_writes")
_SYNC = dict.fromkeys(_READS, "checkpointer read") | dict.fromkeys(_WRITES, "checkpointer write")
_NAMES = _SYNC | {f"a{method}": name for method, name in _SYNC.items()}


def watch(graph: Any, original: Any, graph_run: GraphRun) -> None:
    """Watch the checkpointer of `graph`, which may also come from its config or its parent."""

    def wrap(value: Any) -> Any:
        if not isinstance(value, BaseCheckpointSaver):
            return value
        return _Checkpointer(vars(value).get("_unguarded", value), graph_run)

    if _compat.has(_compat.Capability.CHECKPOINTS):
        _compat.wrap_checkpointer(graph, original, wrap)


class _Checkpointer:
    """It stands for a checkpointer in one run, and passes for one of the same class."""

    def __init__(self, saver: Any, graph_run: GraphRun) -> None:
        self._unguarded, self._graph_run = saver, graph_run

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._unguarded)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unguarded.__reduce_ex__(protocol)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._unguarded, name)
        if name in _NAMES:
            value = vars(self)[name] = self._guarded(name, value)
        return value

    def _guarded(self, name: str, method: Any) -> Any:
        policy = self._graph_run.prepared.location.settings.policy.only(
            "timeout", "idle_timeout", "in_place"
        )
        work = Work(_NAMES[name], "checkpointer", policy)
        work.outlives_caller = True
        graph_run, is_read = self._graph_run, name.endswith("get_tuple")

        def guarded(*args: Any, **kwargs: Any) -> Any:
            result = call(work, method, args, kwargs)
            if is_read:
                graph_run.note_checkpoint(result)
            elif note := self._fallback_note(name, args, result):
                call(work, self._unguarded.put_writes, note, {})
            return result

        async def aguarded(*args: Any, **kwargs: Any) -> Any:
            result = await acall(work, method, args, kwargs)
            if is_read:
                graph_run.note_checkpoint(result)
            elif note := self._fallback_note(name[1:], args, result):
                await acall(work, self._unguarded.aput_writes, note, {})
            return result

        return wraps(method)(guarded if name in _SYNC else aguarded)

    def _fallback_note(self, method: str, args: Args, result: Any) -> Args | None:
        """Return a pending write that lets `used_fallback` give the same answers after a resume."""
        names = sorted(self._graph_run.root.run.fallbacks or ())
        if not names or method not in _WRITES or not args:
            return None
        checkpoint = result if method == "put" else args[0]
        key = str(uuid.uuid5(uuid.NAMESPACE_OID, repr(names)))
        return checkpoint, [(FALLBACKS, names)], key
