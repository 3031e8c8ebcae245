"""What the entry points of crews, Flows and agents share: validation, then one run."""

from __future__ import annotations

from typing import Any

from crewai import Crew

from deadlockguard._api.validation import enforce
from deadlockguard._core.work import Kwargs
from deadlockguard.crewai import _compat, _seams
from deadlockguard.crewai._guards import Guard, attach, guard_of, name_of
from deadlockguard.crewai._seams import Proceed
from deadlockguard.crewai._steps import Kickoff, kickoff_of


def run(app: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    if restored := _restored(app, kwargs):
        return restored.kickoff(*args, **kwargs)
    kickoff = _opened(app)
    return proceed(*args, **kwargs) if kickoff is None else kickoff.run(proceed, args, kwargs)


async def arun(app: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    if restored := _restored(app, kwargs):
        return await getattr(restored, proceed.__name__)(*args, **kwargs)
    kickoff = _opened(app)
    return await (kickoff.arun(proceed, args, kwargs) if kickoff else proceed(*args, **kwargs))


def _opened(app: Any) -> Kickoff | None:
    guard = guard_of(app)
    # A stream returns before any work is done, and kicks off again when it is read.
    if guard is None or getattr(app, "stream", False) or kickoff_of(app):
        return None
    if isinstance(app, _compat.BaseAgent):
        return Kickoff(app, f"{name_of(app)}'s kickoff", guard)
    enforce(app, acyclic=guard.settings.acyclic, allow=guard.settings.allow)
    name = app.name if isinstance(app, Crew) else _compat.definition(app).name
    return Kickoff(app, name or "crew", guard)


def _restored(app: Any, kwargs: Kwargs) -> Any:
    """A kickoff from a checkpoint runs a new object in place of `app`. It gets the same guard."""
    config = kwargs.get("from_checkpoint")
    if config is None or config.restore_from is None:
        return None
    cls = Crew if isinstance(app, Crew) else _seams.unguarded_class(app)
    restored = cls.from_checkpoint(config)
    kwargs["from_checkpoint"] = config.model_copy(update={"restore_from": None})
    guard = guard_of(app)
    if guard is None:
        return restored
    by_id = {member.id: policy for member, policy in guard.given.items()}
    members = [*getattr(restored, "tasks", ()), *getattr(restored, "agents", ())] if by_id else []
    given = {member: by_id[member.id] for member in members if member.id in by_id}
    return attach(restored, Guard(guard.settings, given))
