"""`deadlockguard demo`: a hung model call, a looping agent and a deadlock, in each framework."""

import argparse
import importlib
import importlib.util
import logging
import os
import sys
import tempfile
import textwrap
from collections.abc import Callable
from functools import partial

import deadlockguard as dg
from deadlockguard.demo import OFFLINE, support

_FRAMEWORKS = {"langgraph": "LangGraph", "crewai": "CrewAI"}
_CLIENTS = {"langgraph": ("langchain", "langchain_openai"), "crewai": ("openai",)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=_FRAMEWORKS, help="default: all that are installed")


def run(args: argparse.Namespace) -> int:
    wanted = [args.only] if args.only else list(_FRAMEWORKS)
    installed = [name for name in wanted if importlib.util.find_spec(name)]
    if not installed:
        print(f"The demo needs the extra {' or '.join(wanted)} to be installed.", file=sys.stderr)
        return 2
    logging.getLogger("deadlockguard").disabled = True  # The reports are printed below.
    # CrewAI warns at each call that it cannot count tokens offline.
    logging.getLogger("crewai.llms.base_llm").disabled = True
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ.update(OFFLINE, CREWAI_STORAGE_DIR=scratch)
        for name in installed:
            _show(name)
    return 0


def _show(framework: str) -> None:
    print(f"== {_FRAMEWORKS[framework]} ==\n", flush=True)
    if all(map(importlib.util.find_spec, _CLIENTS[framework])):
        ask = importlib.import_module(f"deadlockguard.demo.{framework}_agent").ask
        _play("A model call hangs, under model_timeout=2:", partial(support.hung_request, ask))
        _play("An agent loops, with no settings:", partial(support.looping_agent, ask))
    else:
        print("Install the extra demo to see a hung model call and a looping agent too.\n")
    team = importlib.import_module(f"deadlockguard.demo.{framework}_team")
    try:
        team.broken()
    except dg.InvalidGraphError as error:
        _section("A team that can never finish is refused before it runs:", error.report)
    _play("A team deadlocks as it runs:", team.deadlocked)


def _play(title: str, scene: Callable[[], str]) -> None:
    with dg.run() as demo:
        result = scene()
    _section(title, "\n".join([*map(str, demo.incidents), f"Result: {result}"]))


def _section(title: str, body: object) -> None:
    print(f"{title}\n\n{textwrap.indent(str(body), '  ')}\n", flush=True)
