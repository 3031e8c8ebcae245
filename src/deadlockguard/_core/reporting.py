"""Takes an incident from its detection to its readers.

It is in `run.incidents` at once. It is logged and passed to callbacks once, when its outcome is
known, or after a short while if recovery is slow, so that a stuck recovery cannot hide it.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from deadlockguard._core import clock, delivery, watchdog
from deadlockguard._core.activity import NO_INCIDENTS, Activity, active
from deadlockguard._core.runtime import mutex
from deadlockguard._history import store, telemetry
from deadlockguard._model.durations import NEVER
from deadlockguard._model.incident import Action, Incident, Step

_LONGEST_WAIT_FOR_OUTCOME = 1.0
_MOST_INCIDENTS = 10_000

Callback = Callable[[Incident], object]
Receipt = concurrent.futures.Future[None]

#: Told of every incident in the process, each on a thread of its own.
listeners: list[Callback] = []


@dataclass
class _Envelope:
    due: float
    context: contextvars.Context
    loop: asyncio.AbstractEventLoop | None
    callbacks: list[Callback] = field(default_factory=list)


_pending: dict[Incident, _Envelope] = {}
_receipts: WeakKeyDictionary[Incident, list[Receipt]] = WeakKeyDictionary()


def record(incident: Incident, activity: Activity | None, *others: Activity | None) -> None:
    """Enter an incident in the runs of the activities concerned. Doing so twice is harmless."""
    with mutex:
        is_new = incident not in _pending and incident not in _receipts
        if is_new:
            _open(incident, activity)
        envelope = _pending.get(incident)
        # Nobody can get at the run of a lone call.
        own = [a.run for a in (activity, *others) if a is not None]
        own = [run for run in own if run.is_block or run.settings or run.parent]
        for run in {run: None for inner in dict.fromkeys(own) for run in inner.lineage()}:
            if is_new or incident not in reversed(run.incidents):
                _keep(run.incidents, incident)
                if envelope and run.on_incident and run.on_incident not in envelope.callbacks:
                    envelope.callbacks.append(run.on_incident)
        if activity is not None:
            outermost = _outermost(activity)
            if outermost.unsettled is NO_INCIDENTS:
                outermost.unsettled = []
            _keep(outermost.unsettled, incident)


def report(incident: Incident, activity: Activity | None, *others: Activity | None) -> None:
    """Record and publish an incident that needs no recovery."""
    record(incident, activity, *others)
    publish(incident)


def add_step(incident: Incident, action: Action) -> None:
    incident.steps.append(Step(action))
    store.save(incident)


def publish(incident: Incident) -> None:
    """Send an incident to its readers, if that has not been done, without waiting for them."""
    with mutex:
        store.save(incident)
        envelope = _pending.pop(incident, None)
        if envelope is None:
            return
        level = logging.ERROR if incident.action == "raised" else logging.WARNING
        letters: list[tuple[object, Callback]] = [
            (delivery.logger, partial(_log, level)),
            (telemetry, telemetry.count),
            *((_recipient(c), c) for c in (*envelope.callbacks, *listeners)),
        ]
        sent = [delivery.post(to, partial(_deliver, f, incident, envelope)) for to, f in letters]
        _receipts[incident] = [receipt for receipt in sent if receipt is not None]


def see_delivered(activity: Activity) -> None:
    """Before an outermost call returns, give the readers of its incidents a moment."""
    if activity.unsettled:
        concurrent.futures.wait(settle(activity.unsettled), delivery.PATIENCE)


async def asee_delivered(activity: Activity) -> None:
    await await_receipts(settle(activity.unsettled))


async def await_receipts(receipts: list[Receipt]) -> None:
    if receipts:
        await asyncio.wait(map(asyncio.wrap_future, receipts), timeout=delivery.PATIENCE)


def settle(incidents: list[Incident]) -> list[Receipt]:
    """Close incidents that nothing can answer any more. Returns the deliveries in progress."""
    with mutex:
        for incident in incidents:
            if incident.action == "stopped":
                add_step(incident, "raised")
            if incident in _pending:
                publish(incident)
        return [r for incident in incidents for r in _receipts.get(incident, ()) if not r.done()]


def _open(incident: Incident, activity: Activity | None) -> None:
    context, loop = contextvars.Context(), None
    if activity is not None:
        incident.run = incident.run or activity.run.name
        context = activity.context
        tasks = (a.caller for a in activity.lineage() if isinstance(a.caller, asyncio.Task))
        loop = next((task.get_loop() for task in tasks), None)
    due = clock.now() + _LONGEST_WAIT_FOR_OUTCOME
    _pending[incident] = _Envelope(due, context, loop)
    watchdog.wake_by(due)
    store.save(incident)  # now, in case the process does not live to see the outcome
    # The activity's own code may have opened a span since the activity began.
    here = contextvars.copy_context() if active.get() is activity else context.copy()
    here.run(telemetry.mark_span, incident)


def _keep(incidents: list[Incident], incident: Incident) -> None:
    incidents.append(incident)
    if len(incidents) > _MOST_INCIDENTS:
        del incidents[0]


def _outermost(activity: Activity) -> Activity:
    calls = [a for a in activity.lineage() if not a.over and a.work.kind != "block"]
    return calls[-1] if calls else activity


def _recipient(callback: Callback) -> object:
    """Equal bound methods share a queue, even where their object cannot be hashed."""
    return id(getattr(callback, "__self__", callback)), getattr(callback, "__name__", None)


def _log(level: int, incident: Incident) -> None:
    delivery.logger.log(level, "%s", str(incident), extra={"incident": incident})


def _deliver(callback: Callback, incident: Incident, envelope: _Envelope) -> None:
    context = envelope.context.copy()
    context.run(active.set, None)  # the reader is not part of the work that was stopped
    result = context.run(callback, incident)
    if not inspect.iscoroutine(result):
        return
    if envelope.loop is None or not envelope.loop.is_running():
        context.run(asyncio.run, result)
        return
    sent = context.run(asyncio.run_coroutine_threadsafe, result, envelope.loop)
    if concurrent.futures.wait([sent], delivery.PATIENCE).done:  # the loop may close before it runs
        sent.result()


def _publish_overdue(now: float) -> float:
    with mutex:
        for incident, envelope in list(_pending.items()):
            if envelope.due <= now:
                publish(incident)
        return min((envelope.due for envelope in _pending.values()), default=NEVER)


watchdog.duties.append(_publish_overdue)
