"""Many runs at once, with faults injected. Exits with 1 unless every one ends as it should.

python benchmarks/soak.py [core] [langgraph] [crewai] [clients]
                          [--runs 100000] [--at-once 1000] [--seed 0]

With no suite named, it mixes all that are installed. To tell a framework's own growth from the
guard's, compare `--only healthy` with `--only healthy --unguarded`.
"""

import argparse
import asyncio
import faulthandler
import functools
import gc
import importlib.util
import linecache
import logging
import os
import random
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from soak_kit import LONG, SCENARIOS, TRIAL, Trial, on_thread

import deadlockguard as dg
from deadlockguard._core import reporting
from deadlockguard._core.runtime import runtime
from deadlockguard._loops import stamps
from deadlockguard._model.durations import NEVER
from deadlockguard.demo import OFFLINE

#: Each module of scenarios, with the package that it needs. LangChain brings LangGraph.
SUITES = {
    "core": "deadlockguard",
    "langgraph": "langchain",
    "crewai": "crewai",
    "clients": "openai",
}
THREADS = 100
#: The threads that stay for the life of a process: ours, the provider's and CrewAI's.
LASTING = "MainThread", "provider", "deadlockguard-watchdog", "CrewAI"
MOST_NEW_BLOCKS = 2000
LRU_CACHE = type(functools.cache(int))


async def one_run(scenario, trial):
    """Returns whether it ended as it should."""
    TRIAL.set(trial)
    try:
        async with dg.run() as run:
            is_async = asyncio.iscoroutinefunction(scenario.play)
            result = shown = await (scenario.play() if is_async else on_thread(scenario.play))
    except Exception as error:
        result, shown = type(error), error
    trial.over.set()
    incidents = [f"{incident.kind}: {incident.victim}" for incident in run.incidents]
    if (result, incidents) == (scenario.result, scenario.incidents):
        return True
    print(f"{scenario.name} gave {shown!r} and {incidents}", *run.incidents, sep="\n", flush=True)
    if isinstance(shown, Exception):
        traceback.print_exception(shown)
    return False


async def soak(plan, at_once, tally):
    async def lane():
        for number, scenario in plan:
            is_right = await asyncio.create_task(one_run(scenario, Trial(number, pool)))
            tally[scenario.name.partition(".")[0] if is_right else "wrong"] += 1
            tally["incidents"] += len(scenario.incidents)

    # Two sync nodes of one async run may wait for each other, and each needs a thread of this.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2 * at_once))
    with ThreadPoolExecutor(THREADS) as pool:
        lanes = {asyncio.create_task(lane()) for _ in range(at_once)}
        while lanes:  # if no run at all ends in this time, show the stacks and exit
            faulthandler.dump_traceback_later(LONG / 4, exit=True)
            before = tally.total()
            while lanes and tally.total() == before:
                ended, lanes = await asyncio.wait(lanes, timeout=1)
                await asyncio.gather(*ended)


def watch_logs(tally):
    """An error that only reaches a log, such as the watchdog's own, counts as wrong."""

    def is_fault(record):
        if record.exc_info or record.name == "asyncio":
            tally["wrong"] += 1
            return True

    for name in "deadlockguard", "asyncio":
        logging.getLogger(name).addFilter(is_fault)


def stray_threads():
    """The threads that do not end. A worker may be idle, or logging the count of a flood."""
    end = time.monotonic() + 30
    while True:
        names = [each.name for each in threading.enumerate() if not each.name.startswith(LASTING)]
        if not names or time.monotonic() > end:
            return names
        time.sleep(0.1)


def level():
    """The allocated blocks, once the guard is at rest. A bounded cache is no leak."""
    end = time.monotonic() + 30
    while runtime.watchdog.due != NEVER and time.monotonic() < end:
        time.sleep(0.1)
    stray_threads()
    linecache.clearcache()
    sys._clear_type_cache()
    stamps._texts.clear()
    for cache in [each for each in gc.get_objects() if type(each) is LRU_CACHE]:
        if cache.cache_info().maxsize is not None:
            cache.cache_clear()
    while gc.collect():
        pass
    return sys.getallocatedblocks()


def arguments():
    installed = [suite for suite, needs in SUITES.items() if importlib.util.find_spec(needs)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=installed)
    for name, default in ("--runs", 100_000), ("--at-once", 1000), ("--seed", 0):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--only", default="", help="the scenarios with this in their names")
    parser.add_argument("--unguarded", action="store_true", help="make dg.guard do nothing")
    return parser.parse_args()


def load(args, scratch):
    os.environ.update(
        OFFLINE,
        CREWAI_DISABLE_TRACKING="true",
        CREWAI_STORAGE_DIR=scratch,
        OTEL_SDK_DISABLED="true",
    )
    if args.unguarded:
        dg.guard = lambda app, **settings: app
    for suite in args.suites:
        importlib.import_module(f"soak_{suite}")
    return [scenario for scenario in SCENARIOS if args.only in scenario.name]


def main(args, scenarios):
    rng, tally, began, levels = random.Random(args.seed), Counter(), time.monotonic(), []
    watch_logs(tally)
    reporting._LOG_WINDOW = 1.0  # `level` waits for two of these.
    drawn = rng.choices(scenarios, [scenario.weight for scenario in scenarios], k=args.runs)
    plan = list(enumerate((scenarios + drawn)[: args.runs]))  # each comes at least once
    warm_up = max(len(scenarios), args.runs // 5)  # fills the caches
    for part in plan[:warm_up], plan[warm_up:]:
        asyncio.run(soak(iter(part), args.at_once, tally))
        levels.append(level())
    strays, live, grown = stray_threads(), dg.snapshot(), levels[1] - levels[0]
    print(dict(tally))
    print(f"{args.runs} runs in {time.monotonic() - began:.0f} s, {tally['wrong']} wrong")
    print(f"afterwards: stray threads {strays}, live activities {live}, {grown:+} blocks")
    return bool(tally["wrong"] or strays or live or grown > MOST_NEW_BLOCKS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="deadlockguard-soak-") as scratch:
        args = arguments()
        sys.exit(main(args, load(args, scratch)))
