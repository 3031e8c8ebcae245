"""The `deadlockguard` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`. Only the one
that is asked for is imported, so that no command pays for another's dependencies.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from functools import partial

from deadlockguard._model.text import printable

_COMMANDS = {
    "demo": "watch a hung call, a loop and a deadlock being named and mended",
    "run": "start a command with every graph, crew and Flow in it guarded",
    "top": "show what each live run is waiting for",
    "stop": "stop one activity, as its timeout would",
    "check": "find graphs, crews and Flows that can never finish",
    "scan": "find loops and wait cycles in a recorded conversation",
    "report": "rank stored incidents by the time that they cost",
    "watch": "show who waits for whom across workers",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # Left to find the width itself, argparse would add a tenth to the time that `run` takes.
    layout = partial(argparse.HelpFormatter, width=80)
    chosen = parser = argparse.ArgumentParser(prog="deadlockguard", formatter_class=layout)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    asked = [name for name in words[:1] if name in _COMMANDS]
    for name in asked or _COMMANDS:
        summary = _COMMANDS[name]
        command = commands.add_parser(
            name, help=summary, description=summary, formatter_class=layout
        )
        if asked:
            module = importlib.import_module(f"deadlockguard._cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
            chosen = command
    args, unknown = parser.parse_known_args(words)
    if unknown:  # a misplaced URL may hold a password, so it is not echoed
        shown = ["<URL>" if "://" in word else printable(word) for word in unknown]
        chosen.error(f"unrecognized arguments: {' '.join(shown)}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every pipe can carry an arrow
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
