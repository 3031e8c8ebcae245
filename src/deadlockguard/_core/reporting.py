"""Takes an incident from its detection to its readers.

Guarantees:
- An incident is in `run.incidents` at once.
- It is logged and passed to callbacks once, when its outcome is known, or after a short while if
  recovery is slow, so that a stuck recovery cannot hide it.
- No reader runs on the watchdog or under the mutex.
- A flood of like incidents is summed up in the log. Callbacks and the store get each one.
"""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextvars
import inspect
import logging
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from deadlockguard._core import clock
from deadlockguard._core.activity import Activity, active
from deadlockguard._core.delivery import PATIENCE, logger
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._cpython import stacks
from deadlockguard._model.durations import NEVER
from deadlockguard._model.incident import Action, Incident, Step
from deadlockguard._model.policy import SKIP

_LONGEST_WAIT_FOR_OUTCOME = 1.0
_MOST_INCIDENTS = 10_000
#: Past this many like incidents, each within this many seconds of the first, the log gets a count.
_MOST_LOGGED, _LOG_WINDOW = 20, 10.0

Callback = Callable[[Incident], object]
Receipt = concurrent.futures.Future[None]


@dataclass
class _Readers:
    """Who is to be told of an incident, and by when."""

    due: float
    context: contextvars.Context
    loop: asyncio.AbstractEventLoop | None
    callbacks: list[Callback] = field(default_factory=list)


@dataclass
class _Flood:
    #: This says what the incidents are like. The first itself would keep its error's frames alive.
    like: str
    ends: float
    count: int = 0


class Reports:
    """The incidents that are on their way to their readers. Calling it is a watchdog duty."""

    def __init__(self) -> None:
        self.host = socket.gethostname()
        self.pending: dict[Incident, _Readers] = {}
        self.receipts: WeakKeyDictionary[Incident, list[Receipt]] = WeakKeyDictionary()
        #: These calls tell of a detection. Whichever thread gets to one first makes it.
        self.untold: dict[Incident, Callable[[], object]] = {}
        self._floods: dict[tuple[object, ...], _Flood] = {}
        self._logs_at_exit = False

    def in_child(self) -> None:
        self.pending.clear()
        self.untold.clear()
        self._floods.clear()

    def may_log(self, incident: Incident) -> bool:
        key = incident.kind, incident.action, *incident.chain
        if key not in self._floods:
            self._floods[key] = _Flood(
                f"({incident.action}) like: {incident.headline}", clock.now() + _LOG_WINDOW
            )
            runtime.watchdog.wake_by(self._floods[key].ends)
        flood = self._floods[key]
        flood.count += 1
        if flood.count > _MOST_LOGGED and not self._logs_at_exit:
            self._logs_at_exit = True
            atexit.register(self._log_at_exit)
        return flood.count <= _MOST_LOGGED

    def _summaries(self, now: float) -> list[str]:
        over = [key for key, flood in self._floods.items() if flood.ends <= now]
        lines = []
        for key in over:
            flood = self._floods.pop(key)
            if flood.count > _MOST_LOGGED:
                lines.append(f"{flood.count - _MOST_LOGGED:,} more incidents {flood.like}")
                # While the flood lasts, the next window logs nothing but its count.
                self._floods[key] = _Flood(flood.like, now + _LOG_WINDOW, _MOST_LOGGED)
        return lines

    def _log_at_exit(self) -> None:
        with mutex:
            lines = self._summaries(NEVER)
        for line in lines:
            logger.warning("%s", line)

    def __call__(self, now: float) -> float:
        if self._next_due() <= now:
            with mutex:
                for incident in [each for each, to in self.pending.items() if to.due <= now]:
                    publish(incident)
                for line in self._summaries(now):
                    runtime.delivery.log(logging.WARNING, line)
        return self._next_due()

    def _next_due(self) -> float:
        times = [to.due for to in list(self.pending.values())]
        return min(times + [flood.ends for flood in list(self._floods.values())], default=NEVER)


def record(incident: Incident, activity: Activity | None, *others: Activity | None) -> None:
    """Enter an incident in the runs of the activities concerned. Doing so twice is harmless."""
    mode = runtime.mode() if activity is None else activity.mode
    if mode == "off":
        return
    reports = runtime.part(Reports)
    with mutex:
        is_new = incident not in reports.pending and incident not in reports.receipts
        if is_new:
            if mode == "observe" and not incident.steps:
                incident.steps.append(Step("observed"))
            reports.pending[incident] = _open(incident, activity)
        readers = reports.pending.get(incident)
        # Nobody can get at the run of a lone call.
        own = [a.run for a in (activity, *others) if a is not None]
        own = [run for run in own if run.is_block or run.settings or run.parent]
        for run in {run: None for inner in dict.fromkeys(own) for run in inner.lineage()}:
            if is_new or incident not in reversed(run.incidents):
                _keep(run.incidents, incident)
                if readers and run.on_incident and run.on_incident not in readers.callbacks:
                    readers.callbacks.append(run.on_incident)
        if activity is not None:
            _keep(_outermost(activity).incidents_to_settle(), incident)


def report(incident: Incident, activity: Activity | None, *others: Activity | None) -> None:
    """Record and publish an incident that needs no recovery."""
    record(incident, activity, *others)
    tell_of_detection(incident)
    publish(incident)


def tell_of_detection(incident: Incident) -> None:
    """Mark the incident on its span now, unless that is done or this thread must not.

    A delivery thread tries too, but the span may have ended by the time that it runs.
    """
    untold = runtime.part(Reports).untold
    if untold and not runtime.must_not_wait() and (tell := untold.pop(incident, None)):
        tell()


def observe(
    incident: Incident,
    activity: Activity | None,
    *others: Activity | None,
    would_have: Action | None = None,
) -> None:
    """Report an incident that would have been acted on, by default by stopping `activity`."""
    incident.would_have = would_have or _first_recovery(incident, activity)
    incident.steps[:] = [Step("observed")]
    report(incident, activity, *others)


def _first_recovery(incident: Incident, activity: Activity | None) -> Action:
    if incident.action not in ("reported", "stopped", "observed"):
        return incident.action
    for caller in activity.lineage() if activity else ():
        policy = caller.work.policy
        if policy.retries and incident.kind not in ("livelock", "budget"):
            return "retried"
        if policy.fallback is not None:
            return "skipped" if policy.fallback is SKIP else "fallback"
    return "raised"


def add_step(incident: Incident, action: Action) -> None:
    incident.steps.append(Step(action))
    runtime.hooks.incident_changed(incident)


def publish(incident: Incident) -> None:
    """Send an incident to its readers, if that has not been done, without waiting for them."""
    reports = runtime.part(Reports)
    with mutex:
        readers = reports.pending.pop(incident, None)
        if readers is None and incident not in reports.receipts:
            return  # It was never recorded, because the mode is off.
        _note_if_caught(incident)
        runtime.hooks.incident_changed(incident)
        if readers is None:
            return
        installed = runtime.installed.on_incident if runtime.installed else None
        own = readers.callbacks or ([installed] if installed else [])
        calls: list[tuple[object, Callback]] = [
            (_recipient(callback), callback) for callback in (*own, *runtime.hooks.on_outcome())
        ]
        if reports.may_log(incident):
            level = logging.ERROR if incident.action == "raised" else logging.WARNING
            calls.insert(0, (logger, partial(_log, level)))
        sent = [_post(to, callback, incident, readers) for to, callback in calls]
        reports.receipts.setdefault(incident, []).extend(filter(None, sent))


def _note_if_caught(incident: Incident) -> None:
    """A traceback starts at the frame that its error has reached, so at a handler that took it."""
    traceback = None if incident.error is None else incident.error.__traceback__
    is_unanswered = traceback is not None and incident.action in ("stopped", "raised")
    if (
        traceback
        and is_unanswered
        and stacks.origin(traceback.tb_frame.f_code.co_filename) == "user"
    ):
        incident.caught_at = stacks.site(traceback.tb_frame, traceback.tb_lineno)
    if incident.action != "stopped" or incident.caught_at:
        incident.error = None


def see_delivered(activity: Activity) -> None:
    """Before an outermost call returns, give the readers of its incidents a moment."""
    if activity.unsettled:
        concurrent.futures.wait(_settle_all(activity), PATIENCE)


async def asee_delivered(activity: Activity) -> None:
    await await_receipts(_settle_all(activity))


async def await_receipts(receipts: list[Receipt]) -> None:
    if receipts:
        await asyncio.wait(map(asyncio.wrap_future, receipts), timeout=PATIENCE)


def _settle_all(activity: Activity) -> list[Receipt]:
    return settle(activity.unsettled or [])


def settle(incidents: list[Incident]) -> list[Receipt]:
    """Close incidents that nothing can answer any more. Return the deliveries in progress."""
    reports = runtime.part(Reports)
    for incident in incidents:
        # Most are closed by now. In an outage, each turn at the mutex would delay a fallback.
        if incident.action == "stopped" or incident in reports.pending:
            with mutex:
                if incident.action == "stopped":
                    incident.steps.append(Step("raised"))
                publish(incident)
    return [r for each in incidents for r in reports.receipts.get(each, ()) if not r.done()]


def _open(incident: Incident, activity: Activity | None) -> _Readers:
    readers = _Readers(clock.now() + _LONGEST_WAIT_FOR_OUTCOME, contextvars.Context(), None)
    labels = {"host": runtime.part(Reports).host, "pid": os.getpid()}
    if activity is not None:
        incident.run = incident.run or activity.run.name
        labels |= activity.labels
        readers.context = activity.context
        tasks = (a.caller for a in activity.lineage() if not isinstance(a.caller, int))
        readers.loop = next((task.get_loop() for task in tasks), None)
    incident.labels = labels | incident.labels
    runtime.watchdog.wake_by(readers.due)
    # It is stored now, in case the process does not live to see the outcome.
    runtime.hooks.incident_changed(incident)
    reports = runtime.part(Reports)
    reports.receipts[incident] = []
    if tell := runtime.hooks.on_detection():
        # The activity's own code may have opened a span since the activity began.
        context = contextvars.copy_context() if active.get() is activity else readers.context.copy()
        if len(reports.untold) < _MOST_INCIDENTS:
            reports.untold[incident] = partial(context.run, tell, incident)
        sent = runtime.delivery.post(tell, partial(tell_of_detection, incident))
        reports.receipts[incident] += [sent] if sent else []
    return readers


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
    logger.log(level, "%s", str(incident), extra={"incident": incident})


def _post(to: object, callback: Callback, incident: Incident, readers: _Readers) -> Receipt | None:
    return runtime.delivery.post(to, partial(_deliver, callback, incident, readers))


def _deliver(callback: Callback, incident: Incident, readers: _Readers) -> None:
    context = readers.context.copy()
    context.run(active.set, None)  # The reader is not part of the work that was stopped.
    result = context.run(callback, incident)
    if not inspect.iscoroutine(result):
        return
    if readers.loop is None or not readers.loop.is_running():
        context.run(asyncio.run, result)
        return
    sent = context.run(asyncio.run_coroutine_threadsafe, result, readers.loop)
    if concurrent.futures.wait([sent], PATIENCE).done:  # The loop may close before it runs.
        sent.result()
