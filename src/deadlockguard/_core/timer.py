"""The clocks of one activity: its deadline, its last progress and its pauses."""

from __future__ import annotations

from deadlockguard._core import clock
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._model.durations import NEVER

#: After this many seconds of silence the watchdog starts to read an activity's stack.
QUIET = 0.5
#: A run that is ended from outside after this many seconds of silence says what it waited for.
WORTH_TELLING = 5.0
#: The code that follows a result gets this many seconds, however near the deadline that came.
_LEAST_LEFT = 0.1

_watchdog = runtime.watchdog


class Timer:
    __slots__ = (
        *("outer", "first_started", "started", "progress", "limit", "idle_limit", "deadline"),
        *("pauses", "paused_at", "excused", "resumed", "expiries", "quiet_since", "_seen"),
    )

    def __init__(self, outer: Timer | None) -> None:
        """`outer` is the caller's timer."""
        self.outer = outer
        self.started = self.progress = self.first_started = clock.now()
        #: This is its last progress before it ended, since ending is progress too.
        self.quiet_since = self.progress
        self.limit = self.idle_limit = self.deadline = self.paused_at = NEVER
        self.pauses = 0
        #: These seconds have passed without counting against it.
        self.excused = 0.0
        #: While its coroutine is running, this is when that was resumed.
        self.resumed: float | None = None
        #: This is its progress when its waits began to expire, and the times at which they did.
        self.expiries: tuple[float, list[float]] | None = None
        self._seen: dict[str, float] | None = None

    def start(self, limit: float | None, idle_limit: float | None) -> None:
        now = self.started = clock.now()
        if limit is not None:
            self.limit, self.deadline = limit, now + limit
        if idle_limit is not None:
            self.idle_limit = idle_limit
        self.touch(now)

    def schedule(self) -> None:
        """Have the watchdog awake by the time that anything can be due."""
        due = self.progress + (QUIET if self.idle_limit > QUIET else self.idle_limit)
        if due < _watchdog.due or self.deadline < _watchdog.due:
            _watchdog.wake_by(min(due, self.deadline))

    def touch(self, now: float) -> None:
        """Note progress, which is also progress for everything that waits on this."""
        timer: Timer | None = self
        while timer is not None:
            timer.progress = now
            timer = timer.outer

    def end(self) -> None:
        self.quiet_since = self.progress
        self.touch(clock.now())

    def pause(self) -> None:
        with mutex:
            if not self.pauses:
                self.paused_at = clock.now()
            self.pauses += 1

    def resume(self) -> None:
        with mutex:
            if self.pauses == 1:
                now = clock.now()
                self.excuse(now - self.paused_at, now)
            self.pauses -= 1
        self.schedule()

    def excuse(self, seconds: float, now: float) -> None:
        """Give back time that was not the activity's own."""
        with mutex:
            self.deadline += seconds
            self.excused += seconds
            self.progress = now

    def time_left(self) -> float:
        return self.deadline - (self.paused_at if self.pauses else clock.now())

    def shorten(self, time_left: float) -> None:
        """Go on with no more time than an earlier activity had left."""
        if self.deadline != NEVER:
            self.deadline = min(self.deadline, self.started + max(time_left, _LEAST_LEFT))
            _watchdog.wake_by(self.deadline)

    def lift_deadline(self) -> None:
        self.deadline = NEVER

    def seen(self, what: str) -> float | None:
        """Return the occasion on which the watchdog last dealt with `what`."""
        return None if self._seen is None else self._seen.get(what)

    def first_time(self, what: str, occasion: float) -> bool:
        """Remember an occasion, and tell whether it is a new one."""
        is_new = self.seen(what) != occasion
        self._seen = (self._seen or {}) | {what: occasion}
        return is_new

    def count_expiry(self, now: float, window: float) -> list[float]:
        """Note that a wait expired. Return when those in the window did, with no progress since."""
        progress, earlier = self.expiries or (self.progress, [])
        recent = [t for t in earlier if progress == self.progress and now - t <= window]
        self.expiries = self.progress, [*recent[-20:], now]
        return self.expiries[1]
