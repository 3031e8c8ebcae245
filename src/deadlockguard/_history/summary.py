"""Sums up a store: its incidents by cause and cost, and its durations as percentiles."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import median
from typing import Any, NamedTuple, TypeVar

from deadlockguard._core.durations import ENOUGH_CALLS, Sketch
from deadlockguard._history import database
from deadlockguard._history.database import Row
from deadlockguard._model.durations import AUTO
from deadlockguard._model.incident import Incident

Key = TypeVar("Key")

_NUMBER_OR_ID = re.compile(r"[0-9a-f]{8}[0-9a-f-]*|\d+")
_NO_RECOVERY = ("reported", "stopped", "observed")


class Spread(NamedTuple):
    median: float
    worst: float


@dataclass(frozen=True)
class Totals:
    """What a set of incidents adds up to. Times are in seconds."""

    count: int
    time_lost: float
    time_to_detect: Spread | None
    #: This covers only the incidents that recovery acted on.
    time_to_recover: Spread | None
    #: This counts the incidents by their last action, the commonest first.
    actions: dict[str, int]
    first: float | None
    last: float | None


class Cause(NamedTuple):
    tally: Totals
    latest: Incident


class Percentiles(NamedTuple):
    """How long the healthy calls of one name took, in seconds."""

    kind: str
    name: str
    calls: int
    p50: float
    p90: float
    p99: float
    longest: float
    auto_limit: float


@dataclass(frozen=True)
class Summary:
    """Kinds, causes and resources come costliest first, and durations slowest first.

    All but the kinds may be cut short.
    """

    rows: list[Row]
    total: Totals
    kinds: dict[str, Totals]
    causes: list[Cause]
    cause_count: int
    resources: dict[str, Totals]
    resource_count: int
    durations: list[Percentiles]
    duration_count: int

    def share_of_incidents(self, tally: Totals) -> float:
        return tally.count / self.total.count

    def share_of_time(self, tally: Totals) -> float:
        return tally.time_lost / self.total.time_lost if self.total.time_lost else 0.0

    def to_dict(self) -> dict[str, Any]:
        return _figures(self.total) | {
            "cause_count": self.cause_count,
            "resource_count": self.resource_count,
            "durations": [each._asdict() for each in self.durations],
            "kinds": [{"kind": kind} | self._part(tally) for kind, tally in self.kinds.items()],
            "causes": [
                {"kind": latest.kind, "chain": latest.chain, "fix": latest.fix}
                | {"graph": latest.labels.get("graph")}
                | self._part(tally)
                | {"latest": latest.to_dict()}
                for tally, latest in self.causes
            ],
            "resources": [{"name": name} | self._part(t) for name, t in self.resources.items()],
        }

    def _part(self, tally: Totals) -> dict[str, Any]:
        return _figures(tally) | {
            "share_of_incidents": self.share_of_incidents(tally),
            "share_of_time_lost": self.share_of_time(tally),
        }


def summarize(path: str, *, since: float = 0.0, top: int | None = None) -> Summary:
    """Summarize the store at `path`, with the `top` costliest causes and resources."""
    rows = database.read_rows(path, since)
    by_kind, by_cause, by_resource = _group(rows)
    causes = [(by_cause[cause], tally) for cause, tally in _rank(by_cause, top).items()]
    ids = [max(group, key=attrgetter("at")).id for group, _ in causes]
    latest = database.read_incidents(path, ids)
    sketches = database.read_durations(path, since)
    durations = [_percentiles(*key, sketch) for key, sketch in sorted(sketches.items())]
    return Summary(
        rows,
        _tally(rows),
        _rank(by_kind, None),
        [Cause(t, latest[id]) for (_, t), id in zip(causes, ids, strict=True) if id in latest],
        len(by_cause),
        _rank(by_resource, top),
        len(by_resource),
        sorted(durations, key=lambda each: -each.p99)[:top],
        len(durations),
    )


def _percentiles(kind: str, name: str, sketch: Sketch) -> Percentiles:
    p50, p90, p99, longest = map(sketch.quantile, (0.5, 0.9, 0.99, 1))
    limit = sketch.limit() if sketch.calls >= ENOUGH_CALLS else float(AUTO)
    return Percentiles(kind, name, sketch.calls, p50, p90, p99, longest, limit)


def _group(rows: list[Row]) -> tuple[dict[str, list[Row]], ...]:
    """Return the rows by kind, by cause and by resource."""
    alike = defaultdict(list)
    for row in rows:
        alike[row.kind, row.graph, row.chain, row.resources].append(row)
    by_kind, by_cause, by_resource = (defaultdict[Any, list[Row]](list) for _ in range(3))
    for (kind, graph, chain, listed), group in alike.items():
        resources = dict.fromkeys(json.loads(listed))
        by_kind[kind] += group
        by_cause[(kind, graph, *_pattern(json.loads(chain), resources))] += group
        for resource in resources:
            by_resource[resource] += group
    return by_kind, by_cause, by_resource


def _pattern(chain: list[str], resources: dict[str, None]) -> list[str]:
    """Leave out what differs by chance: where a ring was entered, and the 17 of `order:17`."""
    names = [_NUMBER_OR_ID.sub("#", name) if name in resources else name for name in chain]
    if len(chain) < 2 or chain[0] != chain[-1]:
        return names
    ring, least = names[:-1], min(names)
    return min([*ring[i:], *ring[:i], least] for i, name in enumerate(ring) if name == least)


def _rank(groups: dict[Key, list[Row]], top: int | None) -> dict[Key, Totals]:
    order = sorted(groups, key=lambda key: (-_time_lost(groups[key]), -len(groups[key])))
    return {key: _tally(groups[key]) for key in order[:top]}


def _time_lost(rows: Iterable[Row]) -> float:
    # The sum is exact, so that a part that is the whole has a share of 1 in any order.
    return math.fsum(row.time_to_detect + row.time_to_recover for row in rows)


def _tally(rows: Sequence[Row]) -> Totals:
    times = [row.at for row in rows]
    return Totals(
        len(rows),
        _time_lost(rows),
        _spread([row.time_to_detect for row in rows]),
        _spread([row.time_to_recover for row in rows if row.action not in _NO_RECOVERY]),
        dict(Counter(row.action for row in rows).most_common()),
        min(times, default=None),
        max(times, default=None),
    )


def _spread(durations: list[float]) -> Spread | None:
    return Spread(median(durations), max(durations)) if durations else None


def _figures(tally: Totals) -> dict[str, Any]:
    return {k: v._asdict() if isinstance(v, Spread) else v for k, v in vars(tally).items()}
