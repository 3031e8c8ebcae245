"""`deadlockguard watch`: the watchdog outside the workers."""

from __future__ import annotations

import argparse
import json
import math
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from deadlockguard._model.incident import Incident
from deadlockguard._model.text import printable
from deadlockguard._model.wording import seconds
from deadlockguard.errors import GuardError

if TYPE_CHECKING:
    from deadlockguard.redis._presence import Presence, Roster

Event = dict[str, Any]

REDIS_VARIABLE = "DEADLOCKGUARD_REDIS_URL"

#: Of the incidents from before it started, it shows this many.
_EARLIER = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", help=f"the Redis (default: ${REDIS_VARIABLE})")
    parser.add_argument("--format", choices=["text", "jsonl"], default="text")
    parser.add_argument(
        "--once", action="store_true", help="look once; exit with 1 if a worker is frozen or dead"
    )
    add_redis_arguments(parser, interval=0.5)


def add_redis_arguments(parser: argparse.ArgumentParser, interval: float) -> None:
    """The options that `top` has too."""
    parser.add_argument("--prefix", help="the prefix of the workers' keys in Redis")
    parser.add_argument(
        "--interval",
        type=_seconds,
        default=interval,
        metavar="S",
        help=f"between looks (default: {interval:g})",
    )
    parser.add_argument(
        "--frozen-after",
        type=_seconds,
        default=3.0,
        metavar="S",
        help="the silence that makes a worker frozen or dead (default: 3)",
    )


def roster_of(args: argparse.Namespace) -> Roster:
    from deadlockguard.redis import _presence, _server, _settings

    given = _settings.read(args.url, args.prefix)
    return _presence.Roster(_server.Server(given), args.frozen_after)


def shown_labels(activity: Event) -> list[str]:
    """Its labels as text, without those that repeat its name or its worker's."""
    labels = activity.get("labels", {})
    return [f"{k}={v}" for k, v in labels.items() if k not in ("host", "pid", "graph")]


def run(args: argparse.Namespace) -> int:
    try:
        roster = roster_of(args)
        watch = _Watch(roster)
        _show(watch.look(), args.format)
    except (GuardError, ValueError) as error:
        print(f"deadlockguard watch: {printable(str(error))}", file=sys.stderr)
        return 2
    if not watch.workers:
        given = roster.server.settings
        empty = f"No workers are known at {given.address} under the prefix {given.prefix}."
        print(printable(empty), file=sys.stderr)
    if args.once:
        return int(any(worker.status != "alive" for worker in watch.workers.values()))
    try:
        while True:
            time.sleep(args.interval)
            _show(watch.look_patiently(), args.format)
    except KeyboardInterrupt:
        return 0


class _Watch:
    """Turns looks into events: whatever has changed since the last."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.workers: dict[str, Presence] = {}
        self._waits: set[str] = set()
        self._looked = self._is_down = False
        #: After an outage the workers need a moment to come back, and are not judged before it.
        self._judges_from = 0.0
        self._unheard: set[str] = set()

    def look_patiently(self) -> Iterator[Event]:
        try:
            events = list(self.look())
        except GuardError as error:
            if not self._is_down:
                yield {"event": "redis", "status": "down", "detail": str(error)}
            self._is_down = True
            return
        yield from events

    def look(self) -> Iterator[Event]:
        run = self._roster.server.run
        workers, incidents = self._roster.read()
        if self._is_down or run not in ("", self._roster.server.run):
            yield {"event": "redis", "status": "up", "detail": "Redis answers again"}
            self._is_down = False
            self._judges_from = time.monotonic() + self._roster.frozen_after
            self._unheard = set(self.workers)
        if time.monotonic() >= self._judges_from:
            yield from self._changes(workers)
            yield from self._new_waits(workers)
        for record in incidents if self._looked else incidents[-_EARLIER:]:
            yield {"event": "incident", **record}
        self._looked = True

    def _changes(self, workers: list[Presence]) -> Iterator[Event]:
        before, self.workers = self.workers, {worker.id: worker for worker in workers}
        for worker in workers:
            earlier = before.pop(worker.id, None)
            if earlier is None or earlier.status != worker.status:
                yield _worker_event(worker, worker.status)
        for worker in before.values():
            if worker.id in self._unheard and worker.status != "dead":
                yield _worker_event(worker, "missing")
            elif worker.status == "alive":
                yield _worker_event(worker, "left")
        self._unheard = set()

    def _new_waits(self, workers: list[Presence]) -> Iterator[Event]:
        shared: dict[str, list[Event]] = {}
        for worker in workers:
            for hold in worker.state["holds"]:
                holder = {"name": hold["name"], "worker": worker.state["worker"]}
                shared.setdefault(hold["lock"], []).append(holder | {"status": worker.status})
        waits: dict[str, Event] = {}
        for worker in workers:
            for wait in worker.state["waits"] if worker.status == "alive" else ():
                holders = shared.get(wait["for"], []) if wait["shared"] else _local(worker, wait)
                event = {"worker": worker.state["worker"], **wait, "held_by": holders}
                waits[json.dumps(event | {"waited": None})] = {"event": "wait", **event}
        yield from (event for key, event in waits.items() if key not in self._waits)
        self._waits = set(waits)


def _local(worker: Presence, wait: Event) -> list[Event]:
    names = [a["name"] for a in worker.state["activities"] if wait["for"] in a["holds"]]
    return [{"name": n, "worker": worker.state["worker"], "status": worker.status} for n in names]


def _worker_event(worker: Presence, status: str) -> Event:
    return {"event": "worker", "status": status, "silent_for": worker.silent_for, **worker.state}


def _show(events: Iterator[Event], style: str) -> None:
    for event in events:
        if style == "jsonl":
            print(json.dumps({"at": time.time(), **event}), flush=True)
        else:
            lines = "\n".join(map(printable, _lines(event)))
            print(time.strftime("%H:%M:%S"), lines, flush=True)


def _lines(event: Event) -> list[str]:
    if event["event"] == "redis":
        return [f"{event['detail']}."]
    if event["event"] == "incident":
        incident = Incident.from_dict(event["incident"])
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(incident.at))
        return f"[{event['worker']}] at {when}: {incident}".split("\n")
    if event["event"] == "wait":
        holders = ", ".join(map(_holder, event["held_by"]))
        waiting = f"{event['name']} [{event['worker']}] has waited {seconds(event['waited'])}"
        chain = f"{waiting} for {event['for']}" + (holders and f", held by {holders}")
        return [f"{chain}   {event['site'] or ''}".rstrip()]
    return _worker_lines(event)


def _holder(holder: Event) -> str:
    status = "" if holder["status"] == "alive" else f", {holder['status']}"
    return f"{holder['name']} [{holder['worker']}{status}]"


def _worker_lines(event: Event) -> list[str]:
    worker, status = event["worker"], event["status"]
    if status == "left":
        return [f"{worker} has left."]
    doings = [f"  {_doing(activity)}" for activity in event["activities"]]
    if more := max(event["live"] - len(doings), 0):
        doings.append(f"  and {more} more")
    listed = {(a["name"], lock) for a in event["activities"] for lock in a["holds"]}
    holds = [(hold["name"], hold["lock"]) for hold in event["holds"]]
    doings += [f"  {name}: holds {lock}" for name, lock in holds if (name, lock) not in listed]
    if status == "alive":
        return [f"{worker} is alive.", *doings]
    why = f"no heartbeat for {seconds(event['silent_for'])}"
    if status == "missing":
        why = "no heartbeat since Redis came back"
    known = "Last known:" if doings else "It was idle."
    return [f"{worker} is {status}: {why}. {known}", *doings]


def _doing(activity: Event) -> str:
    clauses = [f"running for {seconds(activity['running_for'])}"]
    if activity["holds"]:
        clauses.append(f"holds {' and '.join(activity['holds'])}")
    if waits_for := activity.get("waiting_for") or " and ".join(activity["waits_for"]):
        clauses.append(f"waits for {waits_for}")
    if activity["heartbeat"]:
        clauses.append(f'last said "{activity["heartbeat"]}"')
    if activity["parent"] is None:
        clauses += shown_labels(activity)
        if calls := activity.get("model_calls"):
            clauses.append(f"model calls: {calls}, tokens: {activity['tokens']}")
    return f"{activity['name']}: {', '.join(clauses)}   {activity.get('site') or ''}".rstrip()


def _seconds(text: str) -> float:
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
