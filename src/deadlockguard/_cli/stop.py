"""`deadlockguard stop`: stops one activity of a live process, as its timeout would."""

from __future__ import annotations

import argparse
import sys

from deadlockguard._api import sockets
from deadlockguard._model.text import printable
from deadlockguard.errors import GuardError

_PATIENCE = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the activity, as `deadlockguard top` shows it")


def run(args: argparse.Namespace) -> int:
    pid, _, serial = args.id.partition("-")
    if not (pid.isdecimal() and serial):
        return _refuse(f"{args.id!r} is not an ID. Copy one from `deadlockguard top`.", 2)
    try:
        if len(sockets.ask({"limit": 0}, 0, int(pid))) > 1:
            return _refuse(f"Several containers have a process {pid}. Give each its own folder.", 1)
        replies = sockets.ask({"stop": args.id}, _PATIENCE, int(pid))
    except (GuardError, OSError) as error:
        return _refuse(str(error), 2)
    if not replies:
        return _refuse(f"You have no guarded process {pid} on this machine.", 1)
    if (reply := replies[0][1]) is None:
        return _refuse(f"Process {pid} does not answer. It is paused, or holds the GIL.", 1)
    if "error" in reply:
        return _refuse(reply["error"], 1)
    print(printable(f"Stopped {reply['stopped']}."))
    return 0


def _refuse(message: str, status: int) -> int:
    print(f"deadlockguard stop: {printable(message)}", file=sys.stderr)
    return status
