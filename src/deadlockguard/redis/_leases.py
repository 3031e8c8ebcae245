"""A holding of a shared lock, and what its holder may believe of it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from deadlockguard._core import clock, reporting, stopping
from deadlockguard._core.runtime import mutex
from deadlockguard._core.wait_graph import Owner, who
from deadlockguard._model.incident import Incident, Party, Step
from deadlockguard.errors import StallError
from deadlockguard.redis import _remote
from deadlockguard.redis._server import SETTLE, Operation

if TYPE_CHECKING:
    from deadlockguard.redis._lock_state import LockState

#: A holder counts on this much of a lease, in case its clock is slower than the server's.
_TRUSTED = 0.99

_LONGER = "keep the process from pausing for that long, or configure a longer lease."
MEND_REDIS = "check that Redis is running and that its URL is right."


class Lease:
    """One holding of a shared lock. `token` is higher than that of every holding before it."""

    def __init__(
        self, state: LockState, ticket: str, token: int, holder: Owner, asked: float
    ) -> None:
        self.token = token
        self.state, self.ticket, self.holder = state, ticket, holder
        #: The latest request that Redis granted was sent then, so its lease began no earlier.
        self.confirmed = asked
        self.error: StallError | None = None

    @property
    def valid(self) -> bool:
        """Whether it is certain that the lock is still held. After a pause, it asks Redis."""
        if not self.is_certain():
            self.state.session.confirm(self)
        return self.is_certain() and self.ticket in self.state.leases

    @property
    def ends(self) -> float:
        return self.confirmed + self.state.session.settings.lease * _TRUSTED

    def is_live(self) -> bool:
        return self.error is None and clock.now() < self.ends

    def is_certain(self) -> bool:
        """Even a server that has restarted since cannot have granted the lock again."""
        return self.is_live() and clock.now() < self.confirmed + SETTLE * _TRUSTED

    def renewal(self) -> Operation:
        session = self.state.session
        note = _remote.holder_note(self.holder, session.name)
        return "renew", self.state.name, self.ticket, session.server.lease_ms, session.id, note

    def renewed(self, priorities: list[int] | None, asked: float) -> None:
        with mutex:
            if self.ticket not in self.state.leases:
                return
            if priorities is None or not self.is_live():
                self.lose()
            else:
                self.confirmed = max(self.confirmed, asked)
                self.state.inherit(max(priorities, default=None))

    def lose(self, cause: str | None = None) -> None:
        """Fail the holder, because another may be in the lock."""
        with mutex:
            if self.error is not None:
                return
            incident, activity = self._incident(cause), self.holder[1]
            self.error = StallError(incident)
            reporting.record(incident, activity)
            if activity is not None and activity.work.kind != "block":
                stopping.stop(activity, self.error)

    def _incident(self, cause: str | None) -> Incident:
        session, lock, name = self.state.session, self.state.name, who(*self.holder)
        cause = cause or session.trouble
        fix = MEND_REDIS
        if cause is None and clock.now() >= self.ends:
            cause, fix = "it was not renewed in time", _LONGER
        party = self.holder[1].party() if self.holder[1] else Party(name)
        party.name, party.holds, party.worker = name, [lock], session.name
        return Incident(
            "stall",
            [name, lock],
            victim=name,
            detail=f"its lease was lost: {cause or 'Redis no longer has it'}",
            parties=[party],
            resources=[lock],
            fix=fix,
            steps=[Step("stopped")],
            time_to_detect=clock.now() - self.confirmed,
        )

    def __repr__(self) -> str:
        return f"<Lease on {self.state.name!r}, token {self.token}>"
