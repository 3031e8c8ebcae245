"""Turns stored durations into a `[tool.deadlockguard]` table."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tomli_w

from deadlockguard._core.durations import ENOUGH_CALLS, MODEL_SILENCE, Key, Sketch
from deadlockguard._history.summary_text import counted
from deadlockguard._model.figures import duration
from deadlockguard._model.text import printable

# The providers' SDKs try a request this many times by default.
_MODEL_ATTEMPTS = 3
# These are the kinds of work that `per` can name.
_NAMED_KINDS = ("node", "task", "method", "function", "tool", "agent")


class _Use(NamedTuple):
    """The healthy calls of one name in one graph."""

    graph: str
    kind: str
    sketch: Sketch


def render(sketches: Mapping[Key, Sketch]) -> str:
    """Return TOML with a `model_timeout`, and a limit for each name that `per` accepts."""
    models = [sketch for (kind, _), sketch in sketches.items() if kind == MODEL_SILENCE]
    tools = [sketch for (kind, _), sketch in sketches.items() if kind == "tool"]
    general = _table({"model_timeout": _limit(models)} if models else {})
    tables = [f"{general}  # {_evidence(models)}" if models else general]
    if not sketches:
        tables.append("# The store has no durations yet. Run the program with it first.")
    # If a node's own limit came first, a hung request or tool inside it would get no second chance.
    for_recovery = _MODEL_ATTEMPTS * _limit(models) + _limit(tools)
    tables += [_entry(*each, for_recovery) for each in sorted(_by_per_key(sketches).items())]
    return "\n\n".join(tables)


def _by_per_key(sketches: Mapping[Key, Sketch]) -> dict[str, list[_Use]]:
    found = defaultdict(list)
    for (kind, qualified), sketch in sorted(sketches.items()):
        graph, name = qualified.split("/", 1) if "/" in qualified else ("", qualified)
        if kind in _NAMED_KINDS and "".join(name.split()).isprintable():
            found[name].append(_Use(graph, kind, sketch))
    # In a crew, an agent's work is bounded by the limit of its task.
    crews = {use.graph for uses in found.values() for use in uses if use.kind == "task"}
    return {
        name: uses
        for name, uses in found.items()
        if not all(use.kind == "agent" and use.graph in crews for use in uses)
    }


def _entry(name: str, uses: list[_Use], for_recovery: int) -> str:
    """A key of `per` applies to every graph, so it gets the limit of the slowest."""
    limits = [_limit([use.sketch]) + (0 if use.kind == "tool" else for_recovery) for use in uses]
    # Under `timeout`, a hung tool would end the run. Under this, the model is told and goes on.
    setting = "tool_timeout" if all(use.kind == "tool" for use in uses) else "timeout"
    table = _table({"per": {name: {setting: max(limits)}}})
    if len(uses) == 1:
        return f"{table}  # {_evidence_of(uses[0])}"
    lines = [f"#   {n}: {_evidence_of(use)}" for n, use in zip(limits, uses, strict=True)]
    return "\n".join([f'{table}  # The largest of these. "auto" would give each its own.', *lines])


def _limit(sketches: Sequence[Sketch]) -> int:
    return math.ceil(max((sketch.limit() for sketch in sketches), default=0))


def _table(settings: dict[str, Any]) -> str:
    return tomli_w.dumps({"tool": {"deadlockguard": settings}}).rstrip()


def _evidence_of(use: _Use) -> str:
    return _evidence([use.sketch], f" in {printable(use.graph)}" if use.graph else "")


def _evidence(sketches: Sequence[Sketch], where: str = "") -> str:
    calls = sum(sketch.calls for sketch in sketches)
    longest = max(sketch.quantile(1) for sketch in sketches)
    doubt = "; too few to rely on" if calls < ENOUGH_CALLS else ""
    return f"{counted(calls, 'healthy call')}{where}, the longest {duration(longest)}{doubt}"
