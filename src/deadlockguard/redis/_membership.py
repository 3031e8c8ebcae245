"""Decides which session with Redis this process has. A fork, or other settings, start a new one."""

from __future__ import annotations

from deadlockguard._api import sharing, wiring
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._model.durations import NEVER, Duration
from deadlockguard.errors import GuardError
from deadlockguard.redis import _settings
from deadlockguard.redis._session import Session
from deadlockguard.redis._settings import RedisSettings


class Membership:
    def __init__(self) -> None:
        #: These are the settings that were given in code.
        self.chosen: RedisSettings | None = None
        self.session: Session | None = None

    def in_child(self) -> None:
        if self.session is not None:
            self.session.server.close_in_child()
            self.session.retired, self.session = True, None


def configure(url: str | None, *, prefix: str | None = None, lease: Duration | None = None) -> None:
    """Share locks, heartbeats and incidents through the Redis at `url`.

    `prefix` starts every key. `lease` is how long a holder keeps a lock without renewing it.
    What is left out comes from the environment, and `configure(None)` hands all back to it.
    """
    member = runtime.part(Membership)
    only_environment = url is None and prefix is None and lease is None
    chosen = None if only_environment else _settings.read(url, prefix, lease)
    if member.session is None or member.session.settings != chosen:
        _retire(member)
    member.chosen, runtime.part(sharing.Sharing).configured = chosen, chosen is not None
    if sharing.is_wanted():
        current().publish(None)


def current() -> Session:
    """Return the session for the settings as they are now. One that is in use keeps its own."""
    wiring.connect()
    member = runtime.part(Membership)
    with mutex:
        session = member.session
        if session is None or not _is_in_use(session):
            wanted = member.chosen or _settings.read()
            if session is None or session.settings != wanted:
                if session is not None:
                    session.retire()
                session = member.session = Session(wanted)
        return session


def expire_leases(now: float) -> float:
    """This is a duty of the watchdog, which acts even while the session waits for Redis."""
    session, due = runtime.part(Membership).session, NEVER
    for lease in list(session.leases.values()) if session else ():
        if lease.is_live():
            due = min(due, lease.ends)
        else:
            lease.lose()
    return due


def _is_in_use(session: Session) -> bool:
    return bool(session.leases or session.waiting)


def _retire(member: Membership) -> None:
    with mutex:
        if member.session is not None and _is_in_use(member.session):
            raise GuardError("Redis cannot be configured while a shared lock is held or awaited.")
        old, member.session = member.session, None
    if old is not None:
        old.sign_off()
        old.retire()
