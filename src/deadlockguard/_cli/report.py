"""`deadlockguard report`: rank stored incidents by the time that they cost, or suggest limits."""

import argparse
import json
import os
import re
import sqlite3
import sys
import time
from pathlib import Path

from deadlockguard._history import database, page, suggestions, summary_text
from deadlockguard._history.summary import summarize
from deadlockguard._history.writer import VARIABLE
from deadlockguard._model.text import printable
from deadlockguard.errors import GuardError

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TOP = {"text": 10, "html": 50}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "store",
        nargs="?",
        default=os.environ.get(VARIABLE) or "incidents.db",
        help=f"the SQLite file (default: ${VARIABLE}, or else incidents.db)",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--format", choices=["text", "json"], default="text")
    output.add_argument(
        "--html",
        nargs="?",
        const="report.html",
        metavar="FILE",
        help="write one self-contained page (default: report.html)",
    )
    output.add_argument(
        "--suggest",
        action="store_true",
        help="print limits for pyproject.toml, from the durations of healthy calls",
    )
    parser.add_argument(
        "--since", type=_since, default=0.0, metavar="AGE", help="only the last 90m, 24h, 7d..."
    )
    parser.add_argument(
        "--top",
        type=_positive,
        metavar="N",
        help=f"causes, resources and durations to show (default: {_TOP['text']} as text, "
        f"{_TOP['html']} on the page, all in JSON)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        output = _report(args)
    except (GuardError, OSError) as error:
        return _refuse(str(error))
    except (sqlite3.Error, json.JSONDecodeError) as error:
        return _refuse(f"{args.store} cannot be read: {error}.")
    print(output)
    return 0


def _report(args: argparse.Namespace) -> str:
    store = Path(args.store).expanduser()
    if args.html and _is_database(Path(args.html)):
        raise GuardError(
            f"--html would overwrite the database {args.html}. "
            "Name the store first: deadlockguard report STORE --html FILE"
        )
    if not store.is_file():
        raise GuardError(
            f"There is no store at {store}. Run your program with {VARIABLE}={store}, "
            "and the file is made at its first guarded call."
        )
    if args.suggest:
        return suggestions.render(database.read_durations(str(store), args.since))
    top = args.top or _TOP.get("html" if args.html else args.format)
    summary = summarize(str(store), since=args.since, top=top)
    if args.html:
        Path(args.html).write_text(page.render(summary, store.name), "utf-8")
        count = summary_text.counted(summary.total.count, "incident")
        return printable(f"Wrote {args.html}, a report of {count}.")
    return json.dumps(summary.to_dict()) if args.format == "json" else summary_text.render(summary)


def _is_database(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def _refuse(message: str) -> int:
    print(f"deadlockguard report: {printable(message)}", file=sys.stderr)
    return 2


def _since(age: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", age)):
        raise argparse.ArgumentTypeError(f"{age!r} is not an age such as 30s, 90m, 24h or 7d")
    return time.time() - float(match[1]) * _UNITS[match[2]]


def _positive(count: str) -> int:
    if not count.isdecimal() or not int(count):
        raise argparse.ArgumentTypeError(f"{count!r} is not a whole number above 0")
    return int(count)
