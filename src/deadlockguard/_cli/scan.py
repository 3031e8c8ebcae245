"""`deadlockguard scan`: find loops and wait cycles in a recording."""

import argparse
import gzip
import json
import sqlite3
import sys
import time
import zlib
from collections.abc import Callable
from typing import BinaryIO

from deadlockguard._model.text import printable
from deadlockguard._scan.background import within
from deadlockguard._scan.scan import READING, scan
from deadlockguard._scan.stream import read_values
from deadlockguard.errors import GuardError

_EXIT_CODES = {"NORMAL": 0, "DEADLOCK_DETECTED": 1, "INCOMPLETE": 3}
_BAD_INPUT = 2
_CHUNK = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", default="-", help="JSON, JSON Lines or a CrewAI log (default: stdin)"
    )
    parser.add_argument("--objective", help="what the run is for (default: the user's request)")
    parser.add_argument("--format", choices=("json", "text"), default="json")
    parser.add_argument(
        "--budget", type=_seconds, default=10.0, help="seconds to answer within (default: 10)"
    )
    detector = parser.add_mutually_exclusive_group()
    detector.add_argument(
        "--model", help="an ONNX embedding model: a Hugging Face name or a folder"
    )
    detector.add_argument("--lexical", action="store_true", help="compare words, with no model")
    parser.epilog = "Exit code: 0 normal, 1 detected, 2 bad input, 3 not read in full."


def run(args: argparse.Namespace) -> int:
    # Starting the interpreter came out of the budget too.
    budget = args.budget - min(time.process_time(), args.budget / 2)
    try:
        verdict = scan(
            read_values(_reader(args.file, time.monotonic() + budget * READING)),
            objective=args.objective,
            semantic=False if args.lexical else args.model,
            budget=budget,
        )
    except (GuardError, OSError, sqlite3.Error, EOFError, zlib.error) as error:
        print(f"deadlockguard scan: {printable(str(error))}", file=sys.stderr)
        return _BAD_INPUT
    print(verdict if args.format == "text" else json.dumps(verdict.to_dict(), indent=2))
    return _EXIT_CODES[verdict.status]


def _reader(path: str, deadline: float) -> Callable[[], bytes]:
    """Read on another thread: a pipe may stay open and silent for longer than the budget."""
    # The file is unbuffered, because a thread left holding a buffer's lock aborts the exit.
    source = sys.stdin.fileno() if path == "-" else path
    file: BinaryIO | gzip.GzipFile = (
        gzip.open(path)  # noqa: SIM115
        if path.endswith(".gz")
        else open(source, "rb", buffering=0, closefd=path != "-")  # noqa: SIM115
    )

    def next_chunk() -> bytes:
        chunk = b"" if file.closed else file.read(_CHUNK)
        if not chunk:
            file.close()
        return chunk

    return lambda: within(deadline - time.monotonic(), next_chunk)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0.0
    if not 0 < seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"expected seconds, above 0 and up to 86400, not {text!r}")
    return seconds
