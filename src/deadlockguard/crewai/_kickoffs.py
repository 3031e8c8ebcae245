"""What crews, Flows and agents share: finding their guard, validation, and one run per kickoff."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from crewai import BaseLLM, Crew

from deadlockguard._api.validation import enforce
from deadlockguard._core.activity import current, here
from deadlockguard._core.runs import Run
from deadlockguard._core.runtime import runtime
from deadlockguard._core.settings import Settings
from deadlockguard._core.work import Kwargs
from deadlockguard.crewai import _compat
from deadlockguard.crewai._attached import NO_GUARD, Guard, attach, guard_of
from deadlockguard.crewai._capabilities import FLOWS
from deadlockguard.crewai._method_order import topology_of
from deadlockguard.crewai._names import keep_name, name_of
from deadlockguard.crewai._steps import UNNAMED, Kickoff, is_guarded, kickoff_of
from deadlockguard.crewai._wrapping import Proceed, cover, cover_subclasses

_CONTEXT = "_deadlockguard_context"
_WARNED = "_deadlockguard_warned"


class Installed:
    """This holds the function by which `install` gives its settings to each kickoff."""

    def __init__(self) -> None:
        self.settings_for: Callable[[], Settings | None] = lambda: None


def guard_for(app: Any) -> Guard | None:
    """Return the guard under which `app` is to run now, or None if it runs as CrewAI has it."""
    guard = _over_installed(guard_of(app))
    if is_guarded():
        return guard or NO_GUARD
    return None if guard is None or guard.settings.mode == "off" else guard


def _over_installed(own: Guard | None) -> Guard | None:
    installed, activity = runtime.part(Installed).settings_for(), current()
    if installed is None:
        return own
    if activity is not None and any(map(_is_configured, activity.run.lineage())):
        # The run around this one passes its limits on, and has the budget and the callback.
        installed = Settings(per=installed.per)
    return Guard(installed) if own is None else Guard(own.settings.over(installed), own.given)


def _is_configured(run: Run) -> bool:
    return run.settings is not None and not run.is_block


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
    # A stream returns before any work is done, and kicks off again when it is read.
    if getattr(app, "stream", False) or kickoff_of(app) or (guard := guard_for(app)) is None:
        return None
    cover(app)
    cover_subclasses(BaseLLM)  # planning, guardrails and memory have models of their own
    if isinstance(app, _compat.BaseAgent):
        return Kickoff(app, f"{name_of(app)}'s kickoff", guard)
    # What guarded code kicks off without a guard of its own is not rejected.
    if guard_of(app) or not is_guarded():
        settings, shape = guard.settings, app if isinstance(app, Crew) else topology_of(app)
        enforce(shape, acyclic=settings.acyclic, allow=settings.allow, mode=settings.mode)
    name = app.name if isinstance(app, Crew) else _compat.definition(app).name
    return Kickoff(app, name or UNNAMED, guard)


def warn_if_bypassed(app: Any) -> None:
    """An agent or a Flow has begun. Say so once if it should have opened a run and has not.

    A method that was looked up before we wrapped its class is still CrewAI's own.
    """
    is_flow = isinstance(app, _compat.Flow) and FLOWS.is_on and not _compat.is_internal(app)
    if not (is_flow or isinstance(app, _compat.BaseAgent)) or guard_for(app) is None:
        return
    if is_guarded() and guard_of(app) is None:
        return  # The guard around it is the only one that it has.
    works = [caller.work for caller in here().lineage()] if current() else []
    if any(isinstance(work, Kickoff) and work.app is app for work in works):
        return
    if not _compat.note(app, _WARNED):
        _compat.notes(app)[_WARNED] = True
        logging.getLogger("deadlockguard").warning(
            "%s is running without its guard, because its kickoff method was looked up before "
            "anything was guarded. Look it up after `guard` or `install`, or at each call.",
            type(app).__name__ if is_flow else name_of(app),
        )


def _restored(app: Any, kwargs: Kwargs) -> Any:
    """A kickoff from a checkpoint runs a new object in place of `app`. It gets the same guard."""
    config, guard = kwargs.get("from_checkpoint"), guard_of(app)
    if config is None or config.restore_from is None or guard_for(app) is None:
        return None
    restored = (Crew if isinstance(app, Crew) else type(app)).from_checkpoint(config)
    kwargs["from_checkpoint"] = config.model_copy(update={"restore_from": None})
    if guard is None:
        return restored
    by_id = {member.id: policy for member, policy in guard.given.items()}
    members = [*getattr(restored, "tasks", ()), *getattr(restored, "agents", ())] if by_id else []
    given = {member: by_id[member.id] for member in members if member.id in by_id}
    return attach(restored, Guard(guard.settings, given))


def copy_member(member: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    """Give the copy of a task or an agent the name and the guard of its original."""
    copy, guard = proceed(*args, **kwargs), guard_of(member)
    keep_name(copy, name_of(member))
    return copy if guard is None else cover(attach(copy, guard))


def leave_context(member: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    """Keep this context for the thread that CrewAI is starting, which older releases give none."""
    if is_guarded():
        _compat.notes(member)[_CONTEXT] = copy_context()
    return proceed(*args, **kwargs)


def resume_context(member: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    """On that thread, go on in the context that `leave_context` kept."""
    if _compat.note(member, _CONTEXT) is None:
        return proceed(*args, **kwargs)
    context = _compat.notes(member).pop(_CONTEXT, None)
    if context is None or is_guarded():
        return proceed(*args, **kwargs)
    return context.run(proceed, *args, **kwargs)
