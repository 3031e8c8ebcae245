"""How long the healthy calls of each name take, and the "auto" limits that follow from that.

Guarantees:

- Memory is bounded, both in names and in what is kept for each.
- Nothing here takes a lock, because `add` is on the path of every call. Two threads that count at
  the same moment may lose one count, which no limit depends on. Readers work on copies.
- A stopped call is never counted as a duration. It can only raise the limit.
"""

from __future__ import annotations

import math
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from deadlockguard._model.durations import AUTO

Key = tuple[str, str]  # A kind, such as "node" or "tool", and a name.

#: This kind is the longest silence in a model request, which is what `model_timeout` caps.
MODEL_SILENCE = "model_silence"

ENOUGH_CALLS = 30
LOWEST_LIMIT = 5.0
MAX_NAMES = 2048
# At this many calls all counts are halved, so that old behaviour fades.
MAX_CALLS = 50_000
_BATCH = 64

# Bucket i holds the durations from 2 ** (i / 8) seconds up to the next bucket. The incident store
# keeps these numbers, so a change to them is a change to its format.
_PER_DOUBLING = 8
_FIRST_BUCKET, _LAST_BUCKET = -14 * _PER_DOUBLING, 20 * _PER_DOUBLING
_BOUNDS = [2 ** (i / _PER_DOUBLING) for i in range(_FIRST_BUCKET + 1, _LAST_BUCKET + 1)]

# A name may have a slow path that has not been seen yet, such as a cache miss. It is allowed this
# many times its median, but no more than lets a hang be stopped within a minute.
_SLOW_PATH_FACTOR = 25
_SLOW_PATH_SECONDS = 50.0

# An identity shows this many characters of the names of its parts.
_LONGEST_PARTS = 40


def identity_of(title: str | None, parts: Iterable[str] = (), traits: Iterable[object] = ()) -> str:
    """Return a name for a graph, crew or Flow that is the same in every process and has no slash.

    Most have no title. Those are told apart by the names of their parts and by any further traits,
    so that a slow node is not held to the limit of another graph's fast node of the same name. The
    first few parts are shown, as in "unnamed-5f0e81c2[research, write]".
    """
    if title is None:
        names = sorted(parts)
        mark = zlib.crc32(ascii([names, sorted(map(ascii, traits))]).encode())
        shown = ", ".join(names)
        cut = shown if len(shown) <= _LONGEST_PARTS else shown[: _LONGEST_PARTS - 1] + "…"
        title = f"unnamed-{mark:08x}[{cut}]"
    return title.replace("/", "-")


def qualified(identity: str | None, name: str) -> str:
    """Return "graph/name". Whatever follows the first slash, if there is one, is `name`."""
    return f"{identity or ''}/{name}" if identity or "/" in name else name


class Sketch:
    """A histogram of durations, whose percentiles are right to within 5%."""

    def __init__(self, counts: Mapping[int, int]) -> None:
        self.counts = dict(sorted(counts.items()))
        self.calls = sum(self.counts.values())

    def plus(self, counts: Mapping[int, int]) -> Sketch:
        """Return this sketch with more calls in it, halved as often as `MAX_CALLS` asks."""
        merged = Sketch(Counter(self.counts) + Counter(counts))
        while merged.calls >= MAX_CALLS:
            merged = Sketch({bucket: n // 2 for bucket, n in merged.counts.items() if n > 1})
        return merged

    def quantile(self, share: float) -> float:
        """Return the duration that this share of the calls did not exceed."""
        left = share * self.calls
        for bucket, count in self.counts.items():
            left -= count
            if left <= 0:
                return _middle(bucket)
        return 0.0

    def limit(self) -> float:
        """Return a duration that fewer than 1 in 10,000 healthy calls should exceed.

        With fewer than `ENOUGH_CALLS` it is only a guess.
        """
        median, longest = self.quantile(0.5), self.quantile(1)
        return max(
            LOWEST_LIMIT,
            min(_SLOW_PATH_FACTOR * median, _SLOW_PATH_SECONDS),
            4 * median,
            2 * self.quantile(0.999),
            1.25 * longest,
            # Two humps that lie far apart look like one very wide one, so the fit is capped.
            min(self._log_normal_tail(), 20 * longest),
        )

    def _log_normal_tail(self) -> float:
        """Fit a log-normal distribution, and return a point far out in its tail."""
        mean = sum(bucket * n for bucket, n in self.counts.items()) / self.calls
        squares = sum((bucket - mean) ** 2 * n for bucket, n in self.counts.items())
        # The second term allows for the error of a fit to few calls.
        deviations = 4 + 20 / self.calls
        return _middle(mean + deviations * math.sqrt(squares / max(self.calls - 1, 1)))


def _middle(bucket: float) -> float:
    return math.pow(2, (bucket + 0.5) / _PER_DOUBLING)


class _Learned:
    """What is known of one name."""

    __slots__ = ("after_stop", "calls", "counts", "limit", "stale_at", "uncounted", "unsaved")

    def __init__(self) -> None:
        self.counts: dict[int, int] = {}
        self.unsaved: dict[int, int] = {}
        self.uncounted: list[float] = []
        self.calls = 0
        self.limit = float(AUTO)
        self.stale_at = 0  # The limit is worked out again once there are this many calls.
        self.after_stop = 0.0  # Stops have raised the limit to at least this.

    def count(self) -> None:
        """Put the durations that have been noted into buckets. A batch is quicker than each."""
        if not self.uncounted:
            return
        taken, self.uncounted = self.uncounted, []
        for index, calls in Counter(map(partial(bisect_right, _BOUNDS), taken)).items():
            bucket = _FIRST_BUCKET + index
            if bucket not in self.counts:
                self.stale_at = 0
            self.counts[bucket] = self.counts.get(bucket, 0) + calls
            self.unsaved[bucket] = self.unsaved.get(bucket, 0) + calls
            self.calls += calls
        if self.calls >= MAX_CALLS:
            self.replace(self.sketch().plus({}))
            self.after_stop /= 2

    def sketch(self) -> Sketch:
        return Sketch(self.counts.copy())

    def replace(self, sketch: Sketch) -> None:
        self.counts, self.calls, self.stale_at = dict(sketch.counts), sketch.calls, 0


class Durations:
    """The durations of healthy calls in this process, by kind and name."""

    def __init__(self) -> None:
        self._learned: dict[Key, _Learned] = {}
        # This is told of each healthy call, on that call's thread. Telemetry sets it.
        self.listener: Callable[[str, str, float], None] | None = None

    def add(self, kind: str, name: str, seconds: float) -> None:
        """Note a call that ended well. Do not call this under the runtime's mutex."""
        learned = self._learned.get((kind, name)) or self._start((kind, name))
        learned.uncounted.append(seconds)
        if len(learned.uncounted) >= _BATCH:
            learned.count()
        if self.listener is not None:
            self.listener(kind, name, seconds)

    def _of(self, kind: str, name: str) -> _Learned | None:
        if (learned := self._learned.get((kind, name))) is not None:
            learned.count()
        return learned

    def limit(self, kind: str, name: str) -> float:
        """Return the "auto" limit of a name, in seconds."""
        learned = self._of(kind, name)
        if learned is None or learned.calls < ENOUGH_CALLS:
            return float(AUTO)
        if learned.calls >= learned.stale_at:
            learned.stale_at = learned.calls + learned.calls // 16 + 1
            learned.limit = max(learned.sketch().limit(), learned.after_stop)
        return learned.limit

    def stopped(self, kind: str, name: str, limit: float) -> None:
        """Note that a call was stopped at its "auto" limit, which was `limit`.

        The call may have been healthy, on a slow path that could never be learned if it were
        always stopped. So the limit doubles, as far as the allowance for a slow path goes.
        """
        learned = self._of(kind, name)
        if learned is None or learned.calls < ENOUGH_CALLS or limit >= AUTO:
            return
        most = max(_SLOW_PATH_SECONDS, _SLOW_PATH_FACTOR * learned.sketch().quantile(0.5))
        learned.after_stop = max(learned.after_stop, min(2 * limit, most))
        learned.stale_at = 0

    def is_usual(self, kind: str, name: str, seconds: float) -> bool:
        """Tell whether at least three healthy calls of a name, and 1 in 20, took about as long."""
        learned = self._of(kind, name)
        if learned is None:
            return False
        counts = learned.counts.copy()
        as_long = sum(n for bucket, n in counts.items() if _middle(bucket + 1) >= seconds)
        return as_long >= max(3, learned.calls / 20)

    def take_unsaved(self) -> dict[Key, dict[int, int]]:
        """Return the counts that were added since the last time, for a store to keep."""
        taken = {}
        for key, learned in self._learned.copy().items():
            learned.count()
            if learned.unsaved:
                counts, learned.unsaved = learned.unsaved, {}
                taken[key] = counts.copy()
        return taken

    def load(self, stored: Mapping[Key, Sketch]) -> None:
        """Adopt a store's sketches, which hold all that `take_unsaved` has handed out."""
        for key, sketch in stored.items():
            learned = self._learned.get(key) or self._start(key)
            learned.replace(sketch.plus(learned.unsaved.copy()))

    def _start(self, key: Key) -> _Learned:
        if len(self._learned) >= MAX_NAMES:
            # Names that are made up for each call must not push out the ones that recur.
            known = self._learned.copy().items()
            ranked = sorted(known, key=lambda item: -item[1].calls - len(item[1].uncounted))
            self._learned = dict(ranked[: MAX_NAMES // 2])
        return self._learned.setdefault(key, _Learned())
