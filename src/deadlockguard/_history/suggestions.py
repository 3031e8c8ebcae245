"""Turns stored durations into a `[tool.deadlockguard]` table."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import tomli_w

from deadlockguard._core.durations import ENOUGH_CALLS, MODEL_SILENCE, Key, Sketch
from deadlockguard._history.summary_text import counted
from deadlockguard._model.figures import duration

# The providers' SDKs try a request this many times by default.
_MODEL_ATTEMPTS = 3
# These are the kinds of work that `per` can name.
_NAMED_KINDS = ("node", "task", "method", "function", "tool")


def render(sketches: Mapping[Key, Sketch]) -> str:
    """Return TOML with a `model_timeout`, and a `timeout` for each name that `per` accepts."""
    models = [sketch for (kind, _), sketch in sketches.items() if kind == MODEL_SILENCE]
    tools = [sketch for (kind, _), sketch in sketches.items() if kind == "tool"]
    tables = [_table({"model_timeout": _limit(models)} if models else {}, models)]
    if not sketches:
        tables.append("# The store has no durations yet. Run the program with it first.")
    # If a node's own limit came first, a hung request or tool inside it would get no second chance.
    for_recovery = _MODEL_ATTEMPTS * _limit(models) + _limit(tools)
    for name, kinds in sorted(_by_per_key(sketches).items()):
        timeout = max(_limit([s]) + (0 if kind == "tool" else for_recovery) for kind, s in kinds)
        tables.append(_table({"per": {name: {"timeout": timeout}}}, [s for _, s in kinds]))
    return "\n\n".join(tables)


def _by_per_key(sketches: Mapping[Key, Sketch]) -> dict[str, list[tuple[str, Sketch]]]:
    """A key of `per` applies to every graph, so the same name in several graphs is one entry."""
    found = defaultdict(list)
    for (kind, qualified), sketch in sketches.items():
        name = qualified.split("/", 1)[-1]
        if kind in _NAMED_KINDS and "".join(name.split()).isprintable():
            found[name].append((kind, sketch))
    return found


def _limit(sketches: Sequence[Sketch]) -> int:
    return math.ceil(max((sketch.limit() for sketch in sketches), default=0))


def _table(settings: dict[str, Any], sketches: Sequence[Sketch]) -> str:
    text = tomli_w.dumps({"tool": {"deadlockguard": settings}}).rstrip()
    if not sketches:
        return text
    calls = sum(sketch.calls for sketch in sketches)
    longest = max(sketch.quantile(1) for sketch in sketches)
    doubt = "; too few to rely on" if calls < ENOUGH_CALLS else ""
    return f"{text}  # {counted(calls, 'healthy call')}, the longest {duration(longest)}{doubt}"
