"""Finds and breaks hangs, loops and dropped work in teams of agents."""

from deadlockguard._api.exports import on_first_use

TYPE_CHECKING = False  # Importing `typing` would slow the start of every program under `run`.
if TYPE_CHECKING:
    from deadlockguard._api.endpoint import agent_endpoint
    from deadlockguard._api.guarding import guard
    from deadlockguard._api.install import install
    from deadlockguard._api.snapshots import snapshot
    from deadlockguard._api.validation import validate
    from deadlockguard._core.activity import heartbeat
    from deadlockguard._core.degrade import Degrade
    from deadlockguard._core.orchestrator import RoundRobin
    from deadlockguard._core.run_blocks import run, used_fallback
    from deadlockguard._core.runs import Run
    from deadlockguard._core.runtime import stuck_threads
    from deadlockguard._history.store import store_incidents
    from deadlockguard._loops.semantic import Semantic
    from deadlockguard._model.findings import Finding, Report
    from deadlockguard._model.incident import Incident
    from deadlockguard._model.policy import SKIP, Person, Policy
    from deadlockguard._model.usage import Usage
    from deadlockguard._scan.scan import scan
    from deadlockguard._static.prompts import lint_prompts
    from deadlockguard._waits.locks import Lock, Semaphore
    from deadlockguard._waits.values import await_for, provide, wait_for
    from deadlockguard.errors import (
        BudgetError,
        DeadlockError,
        GuardError,
        IncidentError,
        InvalidGraphError,
        LivelockError,
        StallError,
    )

__all__ = [
    "SKIP",
    "BudgetError",
    "DeadlockError",
    "Degrade",
    "Finding",
    "GuardError",
    "Incident",
    "IncidentError",
    "InvalidGraphError",
    "LivelockError",
    "Lock",
    "Person",
    "Policy",
    "Report",
    "RoundRobin",
    "Run",
    "Semantic",
    "Semaphore",
    "StallError",
    "Usage",
    "agent_endpoint",
    "await_for",
    "guard",
    "heartbeat",
    "install",
    "lint_prompts",
    "provide",
    "run",
    "scan",
    "snapshot",
    "store_incidents",
    "stuck_threads",
    "used_fallback",
    "validate",
    "wait_for",
]

_HOMES = {
    "_api.endpoint": "agent_endpoint",
    "errors": "BudgetError DeadlockError GuardError IncidentError InvalidGraphError "
    "LivelockError StallError",
    "_api.guarding": "guard",
    "_api.install": "install",
    "_model.incident": "Incident",
    "_history.store": "store_incidents",
    "_scan.scan": "scan",
    "_loops.semantic": "Semantic",
    "_core.activity": "heartbeat",
    "_core.run_blocks": "run used_fallback",
    "_core.degrade": "Degrade",
    "_waits.locks": "Lock Semaphore",
    "_core.orchestrator": "RoundRobin",
    "_model.policy": "SKIP Person Policy",
    "_model.usage": "Usage",
    "_core.runs": "Run",
    "_api.snapshots": "snapshot",
    "_waits.values": "await_for provide wait_for",
    "_core.runtime": "stuck_threads",
    "_model.findings": "Finding Report",
    "_static.prompts": "lint_prompts",
    "_api.validation": "validate",
}

if not TYPE_CHECKING:  # Otherwise a misspelt name would pass the type checker.
    __getattr__ = on_first_use(__name__, _HOMES)

    def __dir__() -> list[str]:
        return __all__
