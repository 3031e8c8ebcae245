"""`deadlockguard top`: a live table of what every guarded run is waiting for."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from deadlockguard._api import sockets
from deadlockguard._cli.watch import REDIS_VARIABLE, add_redis_arguments, roster_of, shown_labels
from deadlockguard._model.text import printable
from deadlockguard.errors import GuardError

if TYPE_CHECKING:
    from deadlockguard.redis._presence import Roster

#: A process as `snapshots.process_state` describes it, with its "status".
Process = dict[str, Any]
#: An activity as `dg.snapshot` describes it.
Activity = dict[str, Any]

#: The seconds for which a process may keep the live table, or a single look, waiting.
_PATIENCE, _PATIENCE_ONCE = 2.0, 5.0
_NOBODY = (
    "No guarded process is running. One appears with its first run, if it was started by "
    "`deadlockguard run`, calls dg.install() or has DEADLOCKGUARD_TOP=1."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", nargs="?", type=int, metavar="PID", help="only this process")
    parser.add_argument("--once", action="store_true", help="print one table and exit")
    parser.add_argument(
        "--format",
        choices=["text", "json"],
        default="text",
        help="json prints a line for each look",
    )
    parser.add_argument(
        "--limit",
        type=_count,
        default=1000,
        metavar="N",
        help="of each process, show the N activities that have waited longest (default: 1000)",
    )
    parser.add_argument(
        "--redis",
        dest="url",
        metavar="URL",
        help=f"also show the workers that use this Redis (default: ${REDIS_VARIABLE})",
    )
    add_redis_arguments(parser, interval=1.0)


def _count(text: str) -> int:
    if text.isdecimal() and int(text):
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")


def run(args: argparse.Namespace) -> int:
    try:
        has_redis = args.pid is None and (args.url or os.environ.get(REDIS_VARIABLE))
        roster = roster_of(args) if has_redis else None
        _show(lambda: _look(args, roster), args)
    except BrokenPipeError:
        raise
    except (GuardError, ValueError, OSError) as error:
        print(f"deadlockguard top: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        pass
    return 0


def _look(args: argparse.Namespace, roster: Roster | None) -> tuple[list[Process], list[str]]:
    """The processes, and what stood in the way of seeing more."""
    patience = _PATIENCE_ONCE if args.once else _PATIENCE
    replies = sockets.ask({"limit": args.limit}, patience, args.pid)
    if args.pid is not None and not replies:
        raise GuardError(f"You have no guarded process {args.pid} on this machine.")
    host = os.uname().nodename
    processes: dict[str, Process] = {}
    for pid, reply in replies:
        silent = {"worker": f"{host}:{pid}", "live": 0, "activities": [], "status": "frozen"}
        process: Process = (reply | {"status": "alive"} if reply else silent) | {"pid": pid}
        processes[process["worker"]] = process
    try:
        for worker in roster.read()[0] if roster else ():
            name = worker.state["worker"]
            if processes.get(name, {}).get("status") != "alive":
                processes[name] = worker.state | {"status": worker.status}
    except GuardError as error:
        return list(processes.values()), [str(error)]
    return list(processes.values()), []


def _show(look: Callable[[], tuple[list[Process], list[str]]], args: argparse.Namespace) -> None:
    console = Console() if sys.stdout.isatty() else Console(width=1000)
    if console.is_terminal and args.format == "text" and not args.once:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.update(render(*look(), most_rows=console.height), refresh=True)
                time.sleep(args.interval)
    while True:
        if args.format == "json":
            print(json.dumps(_document(*look())), flush=True)
        else:
            console.print(render(*look()))
        if args.once:
            return
        time.sleep(args.interval)


def _document(processes: list[Process], problems: list[str]) -> dict[str, Any]:
    fields = ("worker", "pid", "status", "live")
    return {
        "activities": [activity for _, activity in _rows(processes)],
        "processes": [{field: process.get(field) for field in fields} for process in processes],
        "problems": problems,
    }


def _rows(processes: list[Process]) -> Iterator[tuple[str, Activity]]:
    """Each activity after its parent, with the lines that join them. Longer waits come first."""
    children: dict[object, list[Activity]] = defaultdict(list)
    for process in processes:
        worker = process["worker"]
        listed = {activity["id"] for activity in process["activities"] if "id" in activity}
        for activity in process["activities"]:
            parent = activity.get("parent_id")
            where = {"worker": worker, "pid": process.get("pid"), "status": process["status"]}
            children[(worker, parent) if parent in listed else None].append(activity | where)

    def below(activity: Activity) -> list[Activity]:
        return children.get((activity["worker"], activity.get("id")), [])

    def longest_wait(activity: Activity) -> float:
        return float(max([activity.get("waited") or 0, *map(longest_wait, below(activity))]))

    def tree(activity: Activity, branch: str, indent: str) -> Iterator[tuple[str, Activity]]:
        yield branch, activity
        ordered = sorted(below(activity), key=longest_wait, reverse=True)
        for child in ordered:
            own, further = ("└ ", "  ") if child is ordered[-1] else ("├ ", "│ ")
            yield from tree(child, indent + own, indent + further)

    for root in sorted(children[None], key=longest_wait, reverse=True):
        yield from tree(root, "", "")


def render(processes: list[Process], problems: list[str], most_rows: int | None = None) -> Group:
    rows = list(_rows(processes))
    notes = [*problems, *filter(None, map(_note, processes))]
    parts: list[Any] = [_text(_summary(processes, rows) if processes else _NOBODY, "bold")]
    parts += [_text(note, "yellow") for note in notes]
    if rows:
        parts += [Text(), _table(rows[:most_rows])]
    return Group(*parts)


def _summary(processes: list[Process], rows: list[tuple[str, Activity]]) -> str:
    runs, live = sum(not branch for branch, _ in rows), sum(p["live"] for p in processes)
    more = f" ({live - len(rows)} more are not shown)" if live > len(rows) else ""
    return f"Processes: {len(processes)}   Runs: {runs}   Activities: {len(rows)}{more}"


def _note(process: Process) -> str | None:
    if process["status"] == "alive":
        return None
    why = "has died" if process["status"] == "dead" else "is paused, or holds the GIL"
    known = " Its activities are the last that it reported." if process["activities"] else ""
    return f"{process['worker']} does not answer: it {why}.{known}"


def _table(rows: list[tuple[str, Activity]]) -> Table:
    """The words share the last column, which wraps, so that a narrow terminal loses nothing."""
    table = Table(box=None, pad_edge=False, header_style="bold cyan")
    table.add_column("ID", no_wrap=True)
    for figure in ("AGE", "WAITED", "CALLS", "TOKENS"):
        table.add_column(figure, justify="right", no_wrap=True)
    table.add_column("ACTIVITY", overflow="fold")
    for branch, activity in rows:
        waited = activity.get("waited")
        usage = ["" if branch else f"{activity.get(n, 0):,}" for n in ("model_calls", "tokens")]
        table.add_row(
            _text(activity.get("id", "")),
            _duration(activity["running_for"]),
            Text("" if waited is None else _duration(waited), "yellow"),
            *usage,
            Text.assemble((branch, "dim"), Text("  ").join(_words(activity, is_root=not branch))),
        )
    return table


def _words(activity: Activity, *, is_root: bool) -> Iterator[Text]:
    yield _text(activity["name"], "bold")
    if is_root:
        if not activity["worker"].startswith(f"{os.uname().nodename}:"):
            yield _text(f"on {activity['worker']}", "green")
        yield from (_text(label, "green") for label in shown_labels(activity))
    if activity["holds"]:
        yield _text(f"holds {' and '.join(activity['holds'])}")
    if activity.get("waiting_for"):
        yield _text(f"waits for {activity['waiting_for']}", "yellow")
    if activity["heartbeat"]:
        yield _text(f'last said "{activity["heartbeat"]}"')
    if activity.get("site"):
        yield _text(activity["site"], "magenta")


def _text(text: str, style: str = "") -> Text:
    """Users' names hold no control codes here, and rich does not read them as markup."""
    return Text(printable(text), style)


def _duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    if not minutes:
        return f"{seconds:.1f}s"
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
