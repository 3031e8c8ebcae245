"""`deadlockguard demo`: a graph refused, then a deadlock named and broken, in each framework."""

import argparse
import importlib
import importlib.util
import logging
import os
import sys
import tempfile
import textwrap

import deadlockguard as dg
from deadlockguard._model.wording import seconds
from deadlockguard.demo import OFFLINE

_FRAMEWORKS = {"langgraph": "LangGraph", "crewai": "CrewAI"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=_FRAMEWORKS, help="default: all that are installed")


def run(args: argparse.Namespace) -> int:
    wanted = [args.only] if args.only else list(_FRAMEWORKS)
    installed = [name for name in wanted if importlib.util.find_spec(name)]
    if not installed:
        print(f"The demo needs the extra {' or '.join(wanted)} to be installed.", file=sys.stderr)
        return 2
    logging.getLogger("deadlockguard").disabled = True  # the reports are printed below
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ.update(OFFLINE, CREWAI_STORAGE_DIR=scratch)
        for name in installed:
            _show(name)
    return 0


def _show(framework: str) -> None:
    print(f"== {_FRAMEWORKS[framework]} ==\n", flush=True)
    team = importlib.import_module(f"deadlockguard.demo.{framework}_team")
    try:
        team.broken()
    except dg.InvalidGraphError as error:
        _section("A team that can never finish is refused before it runs:", error.report)
    with dg.run() as demo:
        result = team.deadlocked()
    for incident in demo.incidents:
        took = seconds(incident.time_to_detect + incident.time_to_recover)
        _section(f"A team that deadlocks as it runs is freed in {took}:", incident)
    print(f"Result: {result}\n", flush=True)


def _section(title: str, body: object) -> None:
    print(f"{title}\n\n{textwrap.indent(str(body), '  ')}\n", flush=True)
