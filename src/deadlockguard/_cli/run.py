"""`deadlockguard run`: starts a command with every graph, crew and Flow in it guarded.

This process becomes the command, so signals, the terminal and the exit status are the command's
own. The settings travel in the environment, to it and to every Python that it starts.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import sys
from contextlib import suppress

from deadlockguard._api import config
from deadlockguard._cli import unguarded
from deadlockguard._model.text import printable
from deadlockguard.errors import GuardError

_OPTIONS = {
    "mode": ("MODE", "enforce, observe or off"),
    "store": ("FILE", "record incidents and durations in this SQLite file"),
    "timeout": ("S", "cap on each node, task or Flow method, in seconds, or auto"),
    "model_timeout": ("S", "cap on silence in each model request, in seconds, or auto"),
    "tool_timeout": ("S", "cap on each tool call, in seconds, or auto"),
    "idle_timeout": ("S", "cap on time without progress"),
    "human_timeout": ("S", "cap on a wait for a person"),
    "run_timeout": ("S", "cap on a whole run"),
    "max_steps": ("N", "cap on the steps of a run"),
    "max_repeats": ("N", "laps without progress before a loop is stopped"),
    "max_model_calls": ("N", "budget of model calls for a run"),
    "max_tokens": ("N", "budget of tokens for a run"),
    "max_cost": ("USD", "budget of US dollars for a run"),
    "retries": ("N", "fresh attempts after an incident"),
    "priority": ("N", "higher is served first"),
    "fallback": ("WHAT", "skip, or module:function"),
    "on_incident": ("WHAT", "module:function, called with each incident"),
}
_SWITCHES = {
    "wrap_up": "give a stopped agent one last model call",
    "correct": "tell a looping agent so before it is stopped",
    "in_place": "keep sync code on its caller's thread",
    "acyclic": "reject every cycle",
    "degrade": "lower the level of service after repeated incidents",
    "semantic": "detect reworded loops by embeddings",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.epilog = (
        "Options win over [tool.deadlockguard] in the nearest pyproject.toml. "
        "The value none lifts a limit."
    )
    for name, (metavar, summary) in _OPTIONS.items():
        kind = str if metavar in ("MODE", "FILE", "WHAT") else _number_or_word
        parser.add_argument(_option(name), metavar=metavar, type=kind, help=summary)
    for name, summary in _SWITCHES.items():
        parser.add_argument(_option(name), action=argparse.BooleanOptionalAction, help=summary)
    parser.add_argument("--allow", action="append", metavar="RULE", help="a rule to let pass")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="after --, what to start")


def _option(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _number_or_word(text: str) -> object:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        return _refuse("Give a command, as in: deadlockguard run -- python app.py", 2)
    given = {name: getattr(args, name) for name in (*_OPTIONS, *_SWITCHES, "allow")}
    options = {name: value for name, value in given.items() if value is not None}
    try:
        variables = {} if config.is_off() else _variables(options, command)
    except GuardError as error:
        return _refuse(str(error), 2)
    try:
        return _become(command, variables)
    except OSError as error:
        with suppress(KeyError, OSError):  # The message below says all that there is to say.
            os.remove(variables[config.TOUCH_VARIABLE])
        status = 127 if isinstance(error, FileNotFoundError) else 126  # These are a shell's.
        return _refuse(f"{command[0]} cannot be started: {error.strerror}.", status)


def _variables(options: config.Table, command: list[str]) -> dict[str, str]:
    _check_reads_pythonpath(command)
    table, folders = config.read_project(_folders_in(command))
    with config.located("The options"):
        config.keywords(options, folders)
    table |= options
    bootstrap = os.path.join(os.path.dirname(config.__file__), "bootstrap")
    paths = dict.fromkeys(filter(None, [bootstrap, os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": os.pathsep.join(paths), "DEADLOCKGUARD_RUN_PID": str(os.getpid())}
    if store := table.pop("store", None) or os.environ.get(config.STORE_VARIABLE):
        variables[config.STORE_VARIABLE] = _checked_store(store)
    if table.get("mode") != "off" and (path := unguarded.make_file()):
        variables[config.TOUCH_VARIABLE] = path
    return variables | {config.RUN_VARIABLE: json.dumps([table, folders], default=str)}


def _folders_in(command: list[str]) -> list[str]:
    """The folders that the command names, such as its script's, which it may import from."""
    paths = [os.path.abspath(word) for word in command[1:] if os.path.exists(word)]
    return list(dict.fromkeys(p if os.path.isdir(p) else os.path.dirname(p) for p in paths))


def _check_reads_pythonpath(command: list[str]) -> None:
    for word in command[1:] if os.path.basename(command[0]).startswith("python") else ():
        if re.match("-[bBdiOPqsuvx]*[EIS]", word):
            raise GuardError(
                f"With {word}, Python would start without the guard. "
                "Leave that option out, or call deadlockguard.install() in the program."
            )
        if not word.startswith("-") or word in ("-c", "-m"):
            return


def _checked_store(store: str) -> str:
    path = os.path.abspath(os.path.expanduser(store))
    with config.located("The store"), suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read(15) not in (b"", b"SQLite format 3"):
            raise ValueError(f"{path} holds something else. Name a new file.")
    return path


def _become(command: list[str], variables: dict[str, str]) -> int:
    environment, to_touch = os.environ | variables, variables.get(config.TOUCH_VARIABLE)
    if sys.platform == "win32":  # There, exec would return to the shell while the command runs.
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)
        status = subprocess.call(command, env=environment)
        if to_touch:
            unguarded.conclude(to_touch)
        return status
    if to_touch:
        with suppress(
            OSError
        ):  # No process or descriptor is to be had, and the command comes first.
            unguarded.watch(to_touch)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)


def _refuse(message: str, status: int) -> int:
    print(f"deadlockguard run: {printable(message)}", file=sys.stderr)
    return status
