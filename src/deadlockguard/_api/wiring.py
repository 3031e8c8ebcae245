"""Joins the features to the core. This is the one list of what the watchdog does."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import FrameType

from deadlockguard._api import server_errors, sharing
from deadlockguard._api.control import Control
from deadlockguard._api.exports import adapter
from deadlockguard._core import deadlines
from deadlockguard._core.activity import Activity
from deadlockguard._core.blocked_loops import BlockedLoops
from deadlockguard._core.outages import Outages
from deadlockguard._core.reporting import Reports
from deadlockguard._core.runtime import Hooks, runtime
from deadlockguard._core.settings import Settings
from deadlockguard._core.unwinding import Unwinding
from deadlockguard._core.waiting import WaitReview
from deadlockguard._cpython import stacks
from deadlockguard._history import store, telemetry, writer
from deadlockguard._loops.sleepers import Sleepers
from deadlockguard._model.incident import Incident
from deadlockguard._providers import http, pool_blocks, prices
from deadlockguard._providers.alarms import Alarms
from deadlockguard._waits import lock_queue
from deadlockguard._waits.plain import claims
from deadlockguard._waits.plain.looks import Lookout
from deadlockguard.errors import GuardError


def connect() -> None:
    """Give the runtime its duties and hooks, if that has not been done. It starts no thread."""
    if runtime.watchdog.duties:
        return
    runtime.read_environment()
    runtime.hooks = Hooks(
        guarding=_guarding,
        run_opens=runtime.part(_RunSetUp),
        incident_changed=store.save,
        on_detection=_on_detection,
        on_outcome=_on_outcome,
        locks_of=_locks_of,
        shared_lock_class=sharing.lock_class,
    )
    runtime.watchdog.duties = (
        sharing.join,  # This makes the process known to other workers, if a Redis is named.
        runtime.part(Control),  # This lets `top` and `stop` reach the process, if that is wanted.
        runtime.part(WaitReview),  # This ends the waits that have expired or are in vain.
        runtime.part(Alarms),  # This enforces model_timeout.
        deadlines.patrol,  # This enforces deadlines, and notices silence.
        runtime.part(BlockedLoops),  # This names the code that blocks an event loop.
        runtime.part(Lookout),  # This finds deadlocks on plain locks.
        runtime.part(Sleepers),  # This sees whether the steps of a loop are asleep.
        runtime.part(Unwinding),  # This unwinds the threads of stopped calls.
        runtime.part(Outages),  # This starts the calls that wait during an outage.
        sharing.expire_leases,  # This stops the holders of shared locks that have been lost.
        runtime.part(Reports),  # This publishes incidents whose recovery is slow.
    )


def _guarding(settings: Settings | None) -> None:
    """Load whatever the guarded code will need, so that its first call does not pay for that."""
    runtime.read_environment()
    if runtime.forced_mode == "off":
        return
    if settings is not None and settings.semantic:
        from deadlockguard._loops import live

        live.prepare(settings.semantic)
    _wrap_libraries()
    if settings is not None and settings.policy.max_cost is not None:
        prices.load()
    if settings is None and "langgraph.pregel" in sys.modules:
        # A decorated function may call a LangChain model that sends nothing over HTTP.
        with suppress(GuardError):  # This LangGraph is too old for the adapter.
            adapter("langgraph", "_models").wrap_models()
    sharing.prepare()
    writer.current().prepare()


def _wrap_libraries() -> None:
    http.watch()
    pool_blocks.watch()


class _RunSetUp:
    """It is called as each outermost run opens, and does what has become due since the last."""

    def __init__(self) -> None:
        self._writer = writer.current()
        #: Each step is taken once, at the first run after its module has been imported.
        self._steps: dict[str, Callable[[], object]] = {
            __name__: _wrap_libraries,  # The code in a `run()` block may have guarded nothing.
            "httpx": http.watch,  # Its import may have begun before it was watched for.
            "httpx2": http.watch,
            "crewai": lambda: adapter("crewai", "_install").listen(),
            "langgraph_api.serde": server_errors.show_headlines,
            "opentelemetry.metrics": runtime.part(telemetry.Metrics).connect,
        }

    def __call__(self) -> None:
        runtime.follow_gevent()
        self._writer.run_opens()
        if not sys.modules.keys().isdisjoint(self._steps):
            self._take_steps()

    def _take_steps(self) -> None:
        for module, step in self._steps.items():
            if sys.modules.get(module):
                import_module(module)  # Another thread may still be importing it.
                step()
                self._steps = {name: each for name, each in self._steps.items() if name != module}


def _on_detection() -> Callable[[Incident], object] | None:
    return telemetry.mark_span if "opentelemetry.trace" in sys.modules else None


def _on_outcome() -> list[Callable[[Incident], object]]:
    readers: list[Callable[[Incident], object]] = [sharing.publish] if sharing.is_wanted() else []
    if "opentelemetry.metrics" in sys.modules:
        readers.append(runtime.part(telemetry.Metrics).count)
    return readers


def _locks_of(activity: Activity, frames: list[FrameType]) -> tuple[list[str], str | None]:
    held = [lock.name for lock in lock_queue.holdings(activity)]
    # Parsing the source of every library on the stack would delay the first stop by a second.
    users = [frame for frame in frames if stacks.origin(frame.f_code.co_filename) == "user"]
    held += [claim.label for claim in claims.held_in(users)]
    wanted = claims.wanted_in(frames) if users else None
    return held, wanted.label if wanted else None
